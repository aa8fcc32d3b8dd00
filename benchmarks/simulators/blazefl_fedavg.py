"""FedAvg in BlazeFL: its stock server, with its process pool (shared memory) or thread pool."""

import threading

import torch
import workloads
from blazefl.contrib import FedAvgBaseServerHandler
from blazefl.contrib.fedavg import FedAvgUplinkPackage
from blazefl.core import (
    IPCMode,
    ModelSelector,
    ProcessPoolClientTrainer,
    SHMHandle,
    ThreadPoolClientTrainer,
    deserialize_model,
    serialize_model,
)


class Models(ModelSelector):
    def select_model(self, model_name):
        return workloads.make_model(model_name)


def fit(model, w, rnd, client, payload):
    deserialize_model(model, payload.model_parameters)
    n = workloads.train(model, w, rnd, client)
    return FedAvgUplinkPackage(client, serialize_model(model), n)


class Trainer:
    device, ipc_mode = "cpu", IPCMode.SHARED_MEMORY

    def __init__(self, w, workers):
        self.w, self.num_parallels, self.rnd, self.cache = w, workers, 0, []
        self.stop_event = threading.Event()

    def uplink_package(self):
        packages, self.cache = self.cache, []
        return packages


class Threads(Trainer, ThreadPoolClientTrainer):
    def worker(self, cid, device, payload, stop_event):
        model = workloads.scratch_model(self.w.model, per_thread=True)
        return fit(model, self.w, self.rnd, cid, payload)


class NoStop:
    """A picklable stop event that costs nothing; the workers here never look at it."""

    def set(self): ...
    def clear(self): ...


class Processes(Trainer, ProcessPoolClientTrainer):
    def __init__(self, w, workers):
        super().__init__(w, workers)
        self.stop_event = NoStop()
        self.blank = serialize_model(workloads.scratch_model(w.model))

    def get_client_config(self, cid):
        return self.w, self.rnd, cid

    def prepare_uplink_package_buffer(self):
        return FedAvgUplinkPackage(-1, torch.empty_like(self.blank), 0)

    @staticmethod
    def worker(config, payload, device, stop_event, *, shm_buffer=None):
        package = fit(workloads.scratch_model(config[0].model), *config, payload)
        shm_buffer.model_parameters.copy_(package.model_parameters)
        package.model_parameters = SHMHandle()
        return package


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--pool", choices=["threads", "processes"], default="threads")
    args = parser.parse_args()
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()
    torch.set_num_threads(1)

    # The process pool is forked anew every round, so load the data and torch's lazy imports here.
    torch.multiprocessing.set_start_method("fork")
    workloads.train(workloads.make_model(w.model), w, 0, 0)

    server = FedAvgBaseServerHandler(
        Models(),
        w.model,
        None,
        args.rounds,
        w.clients,
        w.per_round / w.clients,
        "cpu",
        w.batch,
        workloads.SEED,
    )
    trainer = (Threads if args.pool == "threads" else Processes)(w, args.workers)
    while not server.if_stop():
        trainer.rnd = server.round + 1
        trainer.local_process(server.downlink_package(), workloads.cohort(w, trainer.rnd))
        for package in trainer.uplink_package():
            server.load(package)
        meter.round_done(server.model if args.evaluate else None)
    meter.report("blazefl", args, server.model)


if __name__ == "__main__":
    main()
