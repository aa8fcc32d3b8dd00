"""The same jobs in auxfed, as a user would run them: with its defaults, and a run folder."""

import functools
import sys
import tempfile
import time
from pathlib import Path

import workloads
import yaml
from torch.utils.data import TensorDataset

from auxfed import Experiment, simulate


def experiment(w, rounds):
    data = {"source": "fashion_mnist", "path": workloads.FASHION_MNIST, "augment": w.augment}
    return Experiment(
        seed=workloads.SEED,
        rounds=rounds,
        data={"normalize": False} | ({} if w.model == "llama" else data),
        partition={"kind": "iid", "clients": w.clients},
        cohort={"size": w.per_round},
        algorithm={"name": "fedavg", "probe_batch_size": w.batch},
        local={"steps": w.steps, "batch_size": w.batch, "lr": workloads.LR} | w.local,
        evaluation={"every": rounds},
    )


class Turns:
    """Prints a round's seconds, and waits until it is told to begin the next."""

    began = 0.0

    def __call__(self):
        print(time.perf_counter() - self.began, flush=True)
        sys.stdin.readline()
        self.began = time.perf_counter()


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--write", type=Path, help="only write the job, as an experiment file")
    parser.add_argument("--turns", action="store_true", help="read a line before each round")
    args = parser.parse_intermixed_args()
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()

    overrides = ["execution.workers=2", *["evaluation.every=1"] * args.evaluate, *args.overrides]
    asked = experiment(w, args.rounds).override(overrides)
    if args.write:
        model = {"name": "models:make_model", "args": {"name": w.model}}
        whole = asked.override({"code": Path(__file__).resolve().parent, "model": model})
        args.write.write_text(yaml.safe_dump(whole.model_dump(mode="json", exclude_defaults=True)))
        return
    together = w.per_round // (asked.asynchrony.buffer or asked.cohort.size)  # timed as one round

    turn = Turns() if args.turns else lambda: None

    def round_done(record):
        if record["round"] % together == 0:
            meter.round_done()
            turn()
        if record["round"] == args.rounds * together:
            meter.sample()  # while the workers are still up

    splits = {"train": "train", "test": "t10k"} if w.model == "llama" else {}
    tokens = {
        name: TensorDataset(*workloads.tensors(*workloads.read(split), as_tokens=True))
        for name, split in splits.items()
    }
    with tempfile.TemporaryDirectory() as out:
        result = simulate(
            experiment(w, args.rounds * together).override(overrides),
            out,
            model=functools.partial(workloads.make_model, w.model),
            callbacks=[round_done],
            progress=False,
            **tokens,
        )
    meter.report("auxfed", args, result.model, result.history[-1]["test_loss"])


if __name__ == "__main__":
    main()
