"""FedAvg in Apple's pfl. With --workers N, this process is rank 0 and starts the others."""

import dataclasses
import functools
import itertools
import os
import socket
import subprocess
import sys

import numpy as np
import torch
import workloads


class Classifier(torch.nn.Module):
    """pfl wants the loss and the metrics as methods of the module."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self.net(x), y)

    def metrics(self, x, y):
        return {}


def start_other_ranks(workers):
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{s.getsockname()[1]}"  # pfl uses only the first address
    os.environ.update(
        PFL_WORKER_ADDRESSES=",".join([address] * workers),
        PFL_WORKER_RANK="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    return [
        subprocess.Popen(
            [sys.executable, *sys.argv], env={**os.environ, "PFL_WORKER_RANK": str(rank)}
        )
        for rank in range(1, workers)
    ]


def run(args, meter):
    # Imported late: importing pfl's PyTorch model joins the process group.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    w = workloads.WORKLOADS[args.workload]

    class Shard(Dataset):
        """The stock Dataset never shuffles, and ends local_num_steps early after one epoch."""

        def __init__(self, turn):
            self.rnd, self.client = turn
            super().__init__(workloads.shard(w, self.client), user_id=str(self.client))

        def iter(self, batch_size):
            return workloads.batches(w, self.rnd, self.client)

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            if meter:
                meter.round_done(net if args.evaluate else None)
            return False, Metrics()

    class NoEvalFedAvg(FederatedAveraging):
        """Whatever evaluation_frequency says, pfl evaluates on every client in round 1."""

        def get_next_central_contexts(self, *a, **kw):
            contexts, model, metrics = super().get_next_central_contexts(*a, **kw)
            if contexts:
                contexts = tuple(dataclasses.replace(c, do_evaluation=False) for c in contexts)
            return contexts, model, metrics

    np.random.seed(workloads.SEED)
    turns = ((rnd, client) for rnd in itertools.count(1) for client in workloads.cohort(w, rnd))
    data = FederatedDataset(Shard, lambda: next(turns))
    net = workloads.make_model(w.model)
    postprocessor = WeightByDatapoints()
    if args.clip:
        postprocessor = CentrallyAppliedPrivacyMechanism(GaussianMechanism(args.clip, args.noise))
    NoEvalFedAvg().run(
        NNAlgorithmParams(
            central_num_iterations=args.rounds,
            evaluation_frequency=args.rounds,
            train_cohort_size=w.per_round,
            val_cohort_size=0,
        ),
        SimulatedBackend(data, None, postprocessors=[postprocessor]),
        PyTorchModel(
            Classifier(net),
            functools.partial(workloads.make_optimizer, w),
            torch.optim.SGD(net.parameters(), lr=1.0),
        ),
        NNTrainHyperParams(
            local_learning_rate=w.local.get("lr", workloads.LR),
            local_max_grad_norm=w.local.get("clip"),
            local_num_epochs=None,
            local_num_steps=w.steps,
            local_batch_size=w.batch,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    if meter:
        meter.report("pfl", args, net)


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clip", type=float, help="for client-level privacy")
    parser.add_argument("--noise", type=float, default=workloads.NOISE_MULTIPLIER)
    parser.add_argument("--step-sizes", default=str(workloads.LR), help="a sweep's, with commas")
    parser.add_argument("--seeds", default=str(workloads.SEED))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    first = "PFL_WORKER_RANK" not in os.environ
    others = start_other_ranks(args.workers) if first and args.workers > 1 else []
    try:
        for lr, seed in itertools.product(args.step_sizes.split(","), args.seeds.split(",")):
            workloads.LR, workloads.SEED = float(lr), int(seed)
            run(args, workloads.Meter() if first else None)
        if args.workers > 1:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        for process in others:
            process.wait()
    finally:
        for process in others:
            process.kill()


if __name__ == "__main__":
    main()
