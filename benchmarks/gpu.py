"""auxfed's batched engine against a bare loop over the clients, on one GPU, in one process.

With --device cpu it runs the same code without a GPU, which only shows that the script works.
"""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import torch
from measuring import table

sys.path.insert(0, str(Path(__file__).parent / "simulators"))
import auxfed_run
import workloads

from auxfed import simulate


def bare_loop(w, rounds, device):
    """Its data is on the device too."""
    x, y = workloads.dealt()
    workloads.dealt = functools.cache(lambda: (x.to(device), y.to(device)))
    model, times = workloads.make_model(w.model).to(device), []
    for round in range(1, rounds + 1):
        started = time.perf_counter()
        start = {name: value.clone() for name, value in model.state_dict().items()}
        total = {name: torch.zeros_like(value) for name, value in start.items()}
        for client in workloads.cohort(w, round):
            model.load_state_dict(start)
            workloads.train(model, w, round, client)
            for name, value in model.state_dict().items():
                total[name] += value / w.per_round
        model.load_state_dict(total)
        next(model.parameters()).sum().item()  # waits for the device
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def ours(w, rounds, device, *overrides):
    where = ["execution.backend=inline", f"execution.device={device}", *overrides]
    model = functools.partial(workloads.make_model, w.model)
    result = simulate(auxfed_run.experiment(w, rounds).override(where), model=model, progress=False)
    return statistics.median(record["seconds"] for record in result.history[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--rounds", type=int, default=20)
    args, rows = parser.parse_args(), []
    for job in ("mlp", "cnn"):
        given = workloads.WORKLOADS[job], args.rounds, args.device
        times = [ours(*given), ours(*given, "algorithm.name=auxmom")]
        bare = bare_loop(*given)
        rows.append(
            [job, f"{1000 * bare:.1f}", *(f"{1000 * t:.1f} ({bare / t:.1f}×)" for t in times)]
        )
    name = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    table(f"Milliseconds a round on {name}", ["job", "bare loop", "FedAvg", "AuxMOM"], rows)


if __name__ == "__main__":
    main()
