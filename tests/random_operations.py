"""Seeded operations with random shapes and settings. Each is a function and its tensors' shapes."""

import math

import torch
from torch.nn import functional as F

SIZES = [1, 2, 3, 5, 7, 8, 10, 13, 16, 17, 24, 33]


def sizes(rng, count, most=33):
    return [rng.choice([size for size in SIZES if size <= most]) for _ in range(count)]


def product(rng):
    m, k, n = (rng.choice([*SIZES, 70, 300]) for _ in range(3))
    return rng.choice([
        (lambda a, b: a @ b, [(m, k), (k, n)]),
        (lambda a, w, b: F.linear(a, w, b).relu(), [(2, m, k), (n, k), (n,)]),
        (lambda a, b: a.mT @ b.mT, [(3, k, m), (3, n, k)]),
        (lambda a: a @ a.T, [(m, k)]),
        (lambda a, b: a[::2] @ b.expand(k, n), [(m, k), (k, 1)]),
    ])  # fmt: skip


def convolution(rng):
    axes, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 8])
    inputs, outputs = (groups * n for n in sizes(rng, 2, 33 // groups))
    size, stride, gap = ([rng.randint(1, most) for _ in range(axes)] for most in (6 - axes, 3, 2))
    padding = [rng.randint(0, 2) for _ in size]
    image = [
        (k - 1) * d + rng.randint(1, 30 // axes**2 + 2) for k, d in zip(size, gap, strict=True)
    ]
    x, settings = (*sizes(rng, 1), inputs, *image), {"groups": groups, "dilation": gap}
    settings |= {"stride": stride, "padding": padding}
    bias = [(outputs,)] * rng.randint(0, 1)
    if rng.random() < 0.25:
        settings |= {"output_padding": [rng.randrange(step) for step in stride]}
        settings |= {"padding": [min(p, k // 2) for p, k in zip(padding, size, strict=True)]}
        layer, weight = getattr(F, f"conv_transpose{axes}d"), (inputs, outputs // groups, *size)
    else:
        layer, weight = getattr(F, f"conv{axes}d"), (outputs, inputs // groups, *size)
    return lambda *tensors: layer(*tensors, **settings), [x, weight, *bias]


def pooling(rng):
    size = [rng.randint(1, 4) for _ in range(2)]
    settings = {"stride": rng.choice([size, [rng.randint(1, 3) for _ in size]])}
    settings |= {"padding": [rng.randint(0, k // 2) for k in size], "ceil_mode": rng.random() < 0.4}
    shape = (*sizes(rng, rng.choice([1, 2, 2]), 17), rng.randint(7, 18), rng.randint(7, 18))
    if rng.random() < 0.4:
        settings |= {"count_include_pad": rng.random() < 0.5}
        settings |= {"divisor_override": rng.choice([None, None, 3])}
        return lambda x: F.avg_pool2d(x, size, **settings), [shape]
    gap, ties = rng.choice([1, 1, 2]), rng.choice([lambda x: x, torch.relu])
    return lambda x: F.max_pool2d(ties(x), size, dilation=gap, **settings), [shape]


def norm(rng):
    groups = rng.choice([1, 2, 3])
    shape = (rng.randint(4, 17), groups * rng.randint(3, 9), *sizes(rng, rng.randint(0, 2), 17))
    affine, training = rng.choice([0, 1, 2, 2]), rng.random() < 0.7

    def batch_norm(x, *weights):
        running = [torch.linspace(start, 2, shape[1], dtype=x.dtype) for start in (-1, 1)]
        y = F.batch_norm(x, *running, *weights, training=training, momentum=0.3)
        return torch.cat([y.flatten(), *running])

    last = shape[rng.randrange(2) :]
    return rng.choice([
        (batch_norm, [shape, *[shape[1:2]] * affine]),
        (lambda x, *w: F.layer_norm(x, last, *w), [shape, *[last] * affine]),
        (lambda x, *w: F.group_norm(x, groups, *w), [shape, *[shape[1:2]] * (affine // 2 * 2)]),
    ])  # fmt: skip


def first_layers(rng):
    """A wide layer on an image has its channels last, and two layers may pad the same image."""
    colours, width, groups = rng.choice([1, 3]), rng.choice([16, 18, 32]), rng.choice([1, 2])

    def layers(x, first, beside, second, *affine):
        y = F.conv2d(x, first, padding=1) + F.conv2d(x, beside, padding=1).sigmoid()
        y = F.group_norm(y, groups, *affine)
        return F.conv2d(y, second / width, padding=1) + F.max_pool2d(y, 3, 1, 1)[:, :2]

    filters = [(width, colours, 3, 3)] * 2 + [(2, width, 3, 3)]
    return layers, [(rng.randint(1, 4), colours, *sizes(rng, 2, 7)), *filters, (width,), (width,)]


def along_an_axis(rng):
    shape = tuple(sizes(rng, rng.randint(1, 4), 17))
    axis = rng.randrange(-len(shape), len(shape))
    return rng.choice([
        lambda x: x.softmax(axis),
        lambda x: (10 * x).log_softmax(axis),
        lambda x: x.sum(axis, keepdim=True) * x,
        lambda x: x.mean(axis) + x.sum(),
        lambda x: torch.cat([x, x.tanh(), x.narrow(axis, 0, 1)], axis),
        lambda x: torch.stack(x.unbind(axis)[::-1], -1),
        lambda x: x.movedim(axis, 0).flatten()[-9::2],
        lambda x: F.pad(x, (1, 2), value=0.5).select(axis, -1),
        lambda x: math.prod(x.split(1, axis)[:3]),
        lambda x: (y := 2 * x).narrow(axis, 0, 1).sigmoid_() * y,
    ]), [shape]  # fmt: skip


ELEMENTWISE = [
    *(torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.neg, F.relu6, F.silu, F.gelu),
    *(F.leaky_relu, F.hardtanh, torch.square, lambda x: F.gelu(x, approximate="tanh")),
    lambda x: (x * x + 1).log() + (x * x + 1).rsqrt() - (x * x + 2).sqrt() / (x * x + 3),
    lambda x: torch.where((x > 0) & ~(x >= 1), x**3, 2 - x).masked_fill(x < -1, 7),
    lambda x: x.clamp(-0.5, 0.7) * (x != 0),
]


def elementwise(rng):
    shape, function = tuple(sizes(rng, rng.randint(0, 3))), rng.choice(ELEMENTWISE)
    other = tuple(rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :])
    return lambda x, y: torch.sub(function(3 * x), y, alpha=2) * y, [shape, other]


def loss(rng):
    examples, classes = rng.randint(2, 20), rng.choice([2, 3, 10, 16, 37])
    ignored, reduction = rng.choice([-100, 1]), rng.choice(["none", "mean", "sum"])
    labels = [0, *(rng.choice([ignored, *range(classes)]) for _ in range(examples - 1))]
    weighted = rng.random() < 0.5

    def cross_entropy(x):
        weight = torch.linspace(1, 2, classes, dtype=x.dtype) if weighted else None
        return F.cross_entropy(x, torch.tensor(labels), weight, None, ignored, None, reduction)

    if rng.random() < 0.3:
        return lambda x, y: F.mse_loss(x, y, reduction=reduction), [(examples, classes)] * 2
    return cross_entropy, [(examples, classes)]


def attention(rng):
    batch, heads, queries, keys, width = sizes(rng, 5, 17)
    allowed = torch.rand(queries, keys, generator=torch.Generator().manual_seed(0)) < 0.6
    options = rng.choice([{}, {"is_causal": True}, {"attn_mask": allowed}, {"scale": 0.3}])
    shapes = [(batch, heads, length, width) for length in (queries, keys, keys)]
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), shapes


def recurrent(rng):
    (batch, inputs, size), steps = sizes(rng, 3, 17), rng.randint(1, 4)
    layers, both, bias = rng.choice([1, 1, 2]), rng.random() < 0.4, rng.random() < 0.8
    kind, gates = rng.choice(
        [(torch.lstm, 4), (torch.lstm, 4), (torch.gru, 3), (torch.rnn_tanh, 1)]
    )
    shapes = []
    for width in [inputs, size * (1 + both)][:layers]:
        own = [(gates * size, width), (gates * size, size), *[(gates * size,)] * (2 * bias)]
        shapes += own * (1 + both)

    def run(x, state, *weights):
        first = (state, state.tanh()) if kind is torch.lstm else state
        found = kind(x, first, [0.3 * w for w in weights], bias, layers, 0.0, True, both, False)
        return torch.cat([part.flatten() for part in found])

    return run, [(steps, batch, inputs), (layers * (1 + both), batch, size), *shapes]


KINDS = [
    product,
    convolution,
    pooling,
    norm,
    first_layers,
    along_an_axis,
    elementwise,
    loss,
    attention,
    recurrent,
]
