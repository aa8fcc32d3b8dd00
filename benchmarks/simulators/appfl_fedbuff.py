"""FedBuff in APPFL's virtual-time simulator, with its own draws of clients and batches.

Its clients share one model, and its garbage collection after each step is off. Both make it faster.
"""

import logging
import tempfile

import numpy as np
import workloads
from appfl.agent import SimClientAgent, SimServerAgent
from appfl.vsim import AsyncSimDriver, ClientProfile
from torch.utils.data import TensorDataset


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--concurrency", type=int, required=True)
    parser.add_argument("--buffer", type=int, required=True)
    args = parser.parse_args()
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()
    logging.disable()

    class Client(SimClientAgent):
        model = workloads.make_model(w.model)

        @staticmethod
        def metric(labels, scores):  # its trainer needs one
            return np.mean(labels == scores.argmax(1))

    class Server(SimServerAgent):
        arrivals = 0

        def _load_model(self):
            self.model = workloads.make_model(w.model)

        def global_update(self, *given, **named):
            weights = super().global_update(*given, **named)
            self.arrivals += 1
            if self.arrivals % w.per_round == 0:
                meter.round_done()
            return weights

    with tempfile.TemporaryDirectory() as logs:
        shared = {"optimize_memory": False, "logging_output_dirname": logs}
        training = shared | {"trainer": "VanillaTrainer", "loss_fn": "CrossEntropyLoss"}
        training |= {"mode": "step", "num_local_steps": w.steps, "train_batch_size": w.batch}
        training |= {"optim": "SGD", "optim_args": {"lr": workloads.LR}, "send_gradient": True}
        fedbuff = {"K": args.buffer, "alpha": w.clients / args.buffer}  # it divides by all clients
        fedbuff |= {"staleness_fn": "polynomial", "staleness_fn_kwargs": {"a": 0.5}}
        serving = shared | {"num_clients": w.clients, "scheduler": "AsyncScheduler"}
        serving |= {"aggregator": "FedBuffAggregator", "aggregator_kwargs": shared | fedbuff}
        serving |= {"scheduler_kwargs": shared, "num_global_epochs": args.rounds * w.per_round}
        server = Server({"client_configs": {"train_configs": training}, "server_configs": serving})
        settings = {"train_configs": training, "optimize_memory": False}
        shards = (TensorDataset(*workloads.shard(w, number)) for number in range(w.clients))
        clients = [Client(settings, str(number), shard) for number, shard in enumerate(shards)]
        slowness = np.random.default_rng(workloads.SEED).lognormal(0, 0.5, w.clients)
        profiles = {str(number): ClientProfile(float(s)) for number, s in enumerate(slowness)}
        log = logging.getLogger("appfl")
        AsyncSimDriver(server, clients, profiles, args.concurrency, log, base_step_time=1).run()
    server.model.load_state_dict(server.get_parameters(serial_run=True))
    meter.report("appfl", args, server.model)


if __name__ == "__main__":
    main()
