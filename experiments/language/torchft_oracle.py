"""Prints what torchft's own Streaming DiLoCo gives, as tests/fixtures/torchft.json holds it.

Run it in an environment of its own, with torchft 0.2.0 and opentelemetry-sdk 1.39.1. Each worker is
a thread, and the manager that would join them across machines is a barrier.
"""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import torch
from torch import nn
from torchft.local_sgd import DiLoCo

WORKERS, ROUNDS, STEPS = 3, 3, 6
CASES = [(2, 0, 0.0), (2, 2, 0.5), (3, 1, 0.25)]  # P, τ and a


def manager(barrier, posted, worker):
    own = MagicMock(_use_async_quorum=False)

    def allreduce(tensor, should_quantize):
        posted[worker] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(posted) / WORKERS)
        barrier.wait()
        return MagicMock()

    own.allreduce, own.current_step = allreduce, lambda: own.should_commit.call_count
    return own


def train(model, x, y, joined, fragments, overlap, mix):
    """Returns the global weights, which each fragment keeps beside the worker's own."""
    layers = [layer for layer in model if isinstance(layer, nn.Linear)]
    parts = [nn.ModuleList(layers[p::fragments]) for p in range(fragments)]
    inner = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    outer = [torch.optim.SGD(part.parameters(), 0.7, 0.9, nesterov=True) for part in parts]
    settings = {"fragment_sync_delay": overlap, "fragment_update_alpha": mix}
    with DiLoCo(joined, parts, inner, outer, STEPS, **settings) as diloco:
        for _ in range(ROUNDS * STEPS):
            inner.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            inner.step()
    for fragment in diloco._fragments:
        fragment.restore_parameters()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def main():
    torch.manual_seed(0)
    layers = nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)
    model = nn.Sequential(*layers).double()
    xs, ys = torch.randn(WORKERS, 4, 2).double(), torch.randint(2, (WORKERS, 4))
    first, cases = nn.utils.parameters_to_vector(model.parameters()).tolist(), []
    for case in CASES:
        shared = threading.Barrier(WORKERS, timeout=60), [None] * WORKERS
        with ThreadPoolExecutor(WORKERS) as pool:
            runs = [
                pool.submit(train, copy.deepcopy(model), xs[i], ys[i], manager(*shared, i), *case)
                for i in range(WORKERS)
            ]
        sync = dict(zip(("fragments", "overlap_steps", "mix"), case, strict=True))
        cases.append({"sync": sync, "weights": runs[0].result()})
    print(json.dumps({"first": first, "x": xs.tolist(), "y": ys.tolist(), "cases": cases}))


if __name__ == "__main__":
    main()
