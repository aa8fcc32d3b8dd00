"""Tokens a second of DiLoCo on a Llama of 0.9M weights, beside the same in plain PyTorch."""

import copy
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import HERE, measure, table

CONFIG = HERE.parent / "configs" / "diloco-llama.yaml"
WORKERS, ROUNDS, STEPS, BATCH, LENGTH = 4, 4, 20, 8, 128


def corpus():
    """Returns a text for each worker. Python's own modules are on every machine."""
    names = "argparse", "inspect", "tarfile", "typing"
    return [Path(os.__file__).with_name(f"{name}.py").read_bytes() for name in names]


def with_auxfed():
    from auxfed import Experiment, simulate

    with tempfile.TemporaryDirectory() as folder:
        for worker, text in enumerate(corpus()):
            Path(folder, f"{worker}.txt").write_bytes(text)
        data = {"source": "text", "path": folder, "test_fraction": 0}
        settings = {"rounds": ROUNDS + 1, "data": data, "execution.device": "cpu"}
        os.environ["AUXFED_TOKEN_CACHE"] = str(Path(folder, ".tokens"))
        ends = []
        result = simulate(
            Experiment.from_file(CONFIG, settings | {"evaluation.every": 99}),
            callbacks=[lambda _: ends.append(time.perf_counter())],
            progress=False,
        )
    assert result.history[0]["tokens"] == WORKERS * STEPS * BATCH * LENGTH
    return ends[:ROUNDS]  # the last round is also evaluated


def plain(threads):
    import torch
    from torch.nn.utils import clip_grad_norm_

    from auxfed_client.model.language import llama

    torch.set_num_threads(threads)
    texts, ends = [torch.tensor([*text]) for text in corpus()], []
    blocks = [text.unfold(0, LENGTH, LENGTH) for text in texts]
    model = copy.deepcopy(server := llama((LENGTH,), 257))
    outer = torch.optim.SGD(server.parameters(), 0.7, 0.5, nesterov=True)
    inner = [torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95)) for _ in blocks]
    for _ in range(ROUNDS):
        for own, optimizer in zip(blocks, inner, strict=True):
            model.load_state_dict(server.state_dict())
            for _ in range(STEPS):
                batch = own[torch.randint(len(own), (BATCH,))]
                optimizer.zero_grad()
                model(batch, labels=batch).loss.backward()
                clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            for x, y in zip(server.parameters(), model.parameters(), strict=True):
                x.grad = (x - y).detach() / WORKERS + (0 if x.grad is None else x.grad)
        outer.step()
        outer.zero_grad()
        ends.append(time.perf_counter())
    return ends


RUNS = {
    "auxfed": with_auxfed,
    "plain PyTorch": lambda: plain(len(os.sched_getaffinity(0))),
    "plain PyTorch on one core": lambda: plain(1),
}


def report(passes):
    rates = {name: [] for name in RUNS}
    for name in [*RUNS] * passes:
        rates[name].append(measure(sys.executable, HERE / "language.py", name)["tokens_per_s"])
    medians = {name: statistics.median(each) for name, each in rates.items()}
    rows = [[n, f"{rate:,.0f}", f"{medians['auxfed'] / rate:.2f}×"] for n, rate in medians.items()]
    table(
        "DiLoCo on a Llama, after its first round", ["", "tokens a second", "auxfed's lead"], rows
    )


if __name__ == "__main__":
    ends = RUNS[sys.argv[1]]()
    rate = (len(ends) - 1) * WORKERS * STEPS * BATCH * LENGTH / (ends[-1] - ends[0])
    print(json.dumps({"peer": sys.argv[1], "tokens_per_s": rate}))
