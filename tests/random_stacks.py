"""Seeded random stacks of convolutions in float32, on a fast path and on the loop engine.

It is a program, since a fault in oneDNN ends the process: random_stacks.py FIRST STOP KERNELS
"""

import random
import sys

import torch
from torch import nn

from support import clients, run
from zoo import Lambda

SETTINGS = "rounds=1 dtype=float32 algorithm.name=fedavg local.steps=2 local.lr=0.01"
LOOP = "execution.engine=loop"
CHANNELS = [1, 2, 3, 4, 7, 8, 12, 16, 24, 32]
CRASHED = [
    ((3, 16, 16), lambda: [nn.Conv2d(3, 16, 1, stride=2)]),
    ((1, 12, 12), lambda: [nn.Conv2d(1, 12, 1, stride=4)]),
    ((3, 16, 16), lambda: [nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 16, 1, stride=(2, 1))]),
    ((16, 16, 3), lambda: [Lambda(lambda m, x: x.permute(0, 3, 1, 2)), nn.Conv2d(3, 16, 1, 2)]),
    ((3, 16, 16), lambda: [nn.Conv2d(3, 16, 1, 2).to(memory_format=torch.channels_last)]),
]
"""Stacks on which oneDNN writes past its workspace if the channels are last. They come first."""


def convolution(rng, channels, axes):
    groups = rng.choice([1, 1, 1, channels, *(g for g in (2, 4) if channels % g == 0)])
    outputs = groups * rng.choice(CHANNELS if groups == 1 else [1, 1, 2, 4])
    size = rng.choice([1, 1, 1, 2, 3, 3, 5, tuple(rng.choice([1, 3]) for _ in range(axes))])
    settings = {"stride": rng.choice([1, 1, 2, 2, 3]), "padding": rng.choice([0, 0, 1, 1, 3])}
    settings |= {"dilation": rng.choice([1, 1, 1, 2]), "bias": rng.random() < 0.5}
    kind = f"ConvTranspose{axes}d" if rng.random() < 0.2 else f"Conv{axes}d"
    return getattr(nn, kind)(channels, outputs, size, groups=groups, **settings)


def between(rng, channels, axes):
    kind, *arguments = rng.choice(
        [("Tanh",), (f"BatchNorm{axes}d", channels, 0.1), ("GroupNorm", 1, channels, 0.1)]
        + [(f"{pool}Pool{axes}d", 2) for pool in ("Max", "Avg", "AdaptiveAvg")]
    )
    return getattr(nn, kind)(*arguments)


def random_stack(rng):
    """Returns an example's shape, and layers that fit it."""
    axes = rng.choice([1, 2, 2, 2, 2, 3])
    lengths = [5, 8, 12, 16] if axes < 3 else [4, 7]
    shape = rng.choice([1, 3, 3, 4, 16]), *(rng.choice(lengths) for _ in range(axes))
    x, layers = torch.zeros(2, *shape), []
    for make in [convolution, between] * rng.randint(1, 3):
        layer = make(rng, x.shape[1], axes)
        try:
            y = layer(x)
        except RuntimeError:  # the image has become too small for it
            continue
        if 0 < y[0].numel() < 20_000:
            x, layers = y, [*layers, layer]
    return shape, layers


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def check(seed, kernels):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    if seed < len(CRASHED):
        shape, layers = CRASHED[seed][0], CRASHED[seed][1]()
    else:
        shape, layers = random_stack(rng)
    body = nn.Sequential(*layers, nn.Flatten())
    model = nn.Sequential(body, nn.Linear(body(torch.zeros(2, *shape)).shape[1], 3))
    print(seed, shape, body, flush=True)
    *train, test = clients([16, 16, 130], shape)
    words = SETTINGS, f"local.batch_size={rng.choice([4, 8, 16])}"
    fast, loop = (
        run(*words, engine, model=model, train=train, test=test)
        for engine in (f"execution.engine=batched execution.kernels={kernels}", LOOP)
    )
    moves = [weights(result.model) - weights(model) for result in (fast, loop)]
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm()
    scores = [result.history[-1]["test_loss"] for result in (fast, loop)]
    torch.testing.assert_close(*scores, rtol=1e-3, atol=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check(seed, sys.argv[3])
