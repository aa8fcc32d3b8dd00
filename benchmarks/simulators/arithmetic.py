"""Counts the multiplications in each job's round, and times one core on a large product."""

import json
import timeit

import numpy as np
import torch
import workloads
from torch.utils.flop_counter import FlopCounterMode


def multiplications(w):
    model = workloads.make_model(w.model)
    # The counter doesn't see into oneDNN's LSTM.
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        images = np.zeros((w.batch, 1, 28, 28), np.uint8)
        model(workloads.tensors(images, images[:, 0, 0, 0], w.model == "llama")[0]).sum().backward()
    return counter.get_total_flops() // 2 * w.steps * w.per_round


def rate():
    """The faster of torch's two libraries, at its best."""
    a = torch.randn(1024, 1024)
    products = lambda: a @ a, lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], "")
    return 1024**3 / min(min(timeit.repeat(each, number=1, repeat=30)) for each in products)


if __name__ == "__main__":
    torch.set_num_threads(1)
    counts = {name: multiplications(w) for name, w in workloads.WORKLOADS.items()}
    print(json.dumps({"peer": None, "rate": rate(), **counts}))
