"""Seeded random models and losses, put together from the things that researchers write.

Each block maps [batch, STEPS, WIDTH] to the same shape.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from zoo import Lambda

STEPS, WIDTH, CLASSES = 4, 6, 3


def linear(inputs=WIDTH, outputs=WIDTH, **options):
    return nn.Linear(inputs, outputs, **options)


def weights(*shape):
    return nn.Parameter(torch.rand(shape) - 0.5)


def as_image(*layers):
    return Lambda(lambda m, x: m.net(x.unflatten(2, (2, 3))).flatten(2), net=nn.Sequential(*layers))


def recurrent(rng):
    both = rng.random() < 0.5
    kind, first = rng.choice([nn.LSTM, nn.GRU, nn.RNN]), rng.random() < 0.5
    layers = rng.choice([{}, {"num_layers": 2, "dropout": 0.2}])
    rnn = kind(WIDTH, WIDTH // (1 + both), batch_first=first, bidirectional=both, **layers)
    if first:
        return Lambda(lambda m, x: m.rnn(x)[0], rnn=rnn)
    return Lambda(lambda m, x: m.rnn(x.transpose(0, 1))[0].transpose(0, 1), rnn=rnn)


def transformer(rng):
    options = {"dropout": rng.choice([0, 0.2]), "batch_first": True}
    options |= {"norm_first": rng.random() < 0.5, "activation": rng.choice(["relu", "gelu"])}
    mask = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1)
    if rng.random() < 0.3:
        layer = nn.TransformerDecoderLayer(WIDTH, 2, 5, **options)
        return Lambda(lambda m, x: m.layer(x, x.flip(1), m.mask), layer=layer, mask=mask)
    layer = nn.TransformerEncoderLayer(WIDTH, 3, 5, **options)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return (
        Lambda(lambda m, x: m.net(x, m.mask), net=encoder, mask=mask)
        if rng.random() < 0.5
        else layer
    )


def wide(rng):
    """Its middle layer is wide enough to stay low-rank, and its activations to stay apart."""
    width = rng.choice([40, 150, 400])
    middle = rng.choice([nn.Tanh(), nn.Dropout(0.1), nn.LayerNorm(width), nn.BatchNorm1d(STEPS)])
    flat = linear(STEPS * width, 90), nn.Tanh(), linear(90, STEPS * WIDTH)
    return nn.Sequential(
        linear(WIDTH, width), middle, nn.Flatten(), *flat, nn.Unflatten(1, (STEPS, -1))
    )


def writes_to_a_view(m, x):
    y = m.f(x)
    before = y[:, 1:]
    y[:, :, ::2] += x[:, :, 1::2]
    y.transpose(1, 2)[:, 0].mul_(2)
    return y + before.sum(1, keepdim=True)


def fills_a_blank(m, x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    for step in range(STEPS):
        y[:, step] = m.f(x[:, step]).tanh() + y[:, step - 1].clone()
    return y


def masked_rows(m, x):
    y, keep = x.clone(), x[:, 0, 0] > -1
    y[keep] = m.f(x[keep])
    return y


def running_mean(m, x):
    if m.training:
        m.mean.lerp_(x.detach().mean(0), 0.3)
        m.seen = m.seen + len(x)
    return x - m.mean + 1 / m.seen.to(x.dtype)


def remembers(m, x):
    y = x + m.f(m.older.clone())
    if m.training:
        m.older.copy_(m.newer)
        m.newer.copy_(x.detach().mean(0))
    return y


def adapted(m, x):
    return F.linear(x, m.f.weight + m.up @ m.down)


def writes_in_place(rng):
    name, argument = rng.choice(
        [("gt_", 0.1), ("eq_", 0), ("pow_", 2), ("clamp_", -0.2), ("fmod_", 2)]
    )

    def forward(m, x):
        y = getattr(x.detach().clone(), name)(argument)
        return m.f(x) * (y + y / 3).cos()

    return Lambda(forward, f=linear())


def noise_in_a_view(m, x):
    noise = torch.zeros(x.shape, dtype=x.dtype)
    noise[:, :, 1:].normal_()
    return m.f(x) + 0.1 * noise


def clamps_its_weights(m, x):
    m.f.weight.data.clamp_(-0.3, 0.3)
    return m.f(x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient.mean(0) - gradient


def hooked_activation(m, x):
    y = m.f(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    return y


def hooked_parameter(rng):
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return layer


def partly_frozen(rng):
    layer = linear()
    rng.choice([layer, layer.weight, layer.bias]).requires_grad_(False)
    return layer


def on_linear(forward):
    return lambda rng: Lambda(forward, f=linear(bias=rng.random() < 0.7))


def by_size(forward):
    """`forward(m, x, k)` also gets a threshold near the batches' sizes."""

    def block(rng):
        k = rng.randint(2, 8)
        return Lambda(lambda m, x: forward(m, x, k), f=linear())

    return block


ACTIVATIONS = [nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus, nn.Mish, nn.PReLU, nn.LogSigmoid]
ACTIVATIONS += [nn.Hardswish, nn.LeakyReLU, nn.Sigmoid, nn.Softsign, nn.RReLU, nn.SELU]
ROW_BY_ROW = [
    lambda rng: linear(bias=rng.random() < 0.7),
    lambda rng: rng.choice(ACTIVATIONS)(),
    lambda rng: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    lambda rng: rng.choice([nn.LayerNorm(WIDTH), nn.LayerNorm((STEPS, WIDTH), bias=False)]),
    lambda rng: rng.choice([nn.RMSNorm(WIDTH), nn.GroupNorm(2, STEPS), nn.Softmax(1)]),
    lambda rng: nn.Conv1d(STEPS, STEPS, 3, padding=1, groups=rng.choice([1, 2])),
    lambda rng: as_image(nn.Conv2d(STEPS, STEPS, 2, padding=1), nn.MaxPool2d(2, 1)),
    lambda rng: as_image(nn.ConvTranspose2d(STEPS, STEPS, 2, bias=False), nn.AvgPool2d(2, 1)),
    lambda rng: as_image(nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d((2, 3))),
    lambda rng: Lambda(lambda m, x: x + m.position, position=weights(STEPS, WIDTH)),
    lambda rng: Lambda(lambda m, x: x @ m.w + (x @ m.w.T).tanh(), w=weights(WIDTH, WIDTH)),
    lambda rng: Lambda(lambda m, x: x * m.scale.exp(), scale=weights()),
    lambda rng: Lambda(
        lambda m, x: torch.cat([m.token.expand(len(x), -1, -1), x[:, 1:]], 1),
        token=weights(1, 1, WIDTH),
    ),
    lambda rng: Lambda(
        lambda m, x: x + m.table((x[..., 0].abs() * 9).long() % 5),
        table=nn.Embedding(5, WIDTH, padding_idx=0, scale_grad_by_freq=rng.random() < 0.3),
    ),
    lambda rng: Lambda(
        lambda m, x: torch.einsum("bsw,swv->bsv", x, m.w), w=weights(STEPS, WIDTH, WIDTH)
    ),
    on_linear(lambda m, x: x + m.f(m.f(x).tanh())),
    on_linear(lambda m, x: m.f(x.transpose(0, 1)).cumsum(0).transpose(0, 1)),
    on_linear(lambda m, x: torch.where(x > 0, m.f(x), x.sin()).masked_fill(x > 1, 0.5)),
    on_linear(
        lambda m, x: F.scaled_dot_product_attention(m.f(x)[:, None], x[:, None], x[:, None])[:, 0]
    ),
    on_linear(
        lambda m, x: torch.stack(m.f(x).unbind(1)[::-1], 1) / x.norm(dim=2, keepdim=True).add(1)
    ),
    on_linear(lambda m, x: m.f(x).sort(2).values + x.amax(1, keepdim=True)),
    on_linear(
        lambda m, x: (
            m.f(x.view(-1, WIDTH)).view(x.size(0), STEPS, -1) if x.is_contiguous() else m.f(x)
        )
    ),
    lambda rng: Lambda(adapted, f=linear(), up=weights(WIDTH, 2), down=weights(2, WIDTH)),
    lambda rng: Lambda(lambda m, x: x * m.f(m.query), query=weights(STEPS, WIDTH), f=linear()),
    on_linear(lambda m, x: x @ (m.f.weight @ m.f.weight.T)),
    writes_in_place,
    on_linear(writes_to_a_view),
    on_linear(fills_a_blank),
    lambda rng: nn.utils.parametrizations.weight_norm(linear()),
    partly_frozen,
    recurrent,
    transformer,
    wide,
]
RANDOM = [
    lambda rng: rng.choice([nn.Dropout, nn.Dropout1d, nn.AlphaDropout])(0.3),
    lambda rng: as_image(nn.Conv2d(STEPS, STEPS, 1), nn.Dropout(0.3)),
    on_linear(lambda m, x: m.f(x) + 0.1 * torch.randn_like(x.transpose(0, 2)).transpose(0, 2)),
    on_linear(noise_in_a_view),
    on_linear(lambda m, x: m.f(x) * torch.rand_like(x).lt_(0.7).div_(0.7)),
    on_linear(lambda m, x: m.f(x) * (torch.rand(len(x), 1, 1) > 0.3)),
    on_linear(lambda m, x: m.f(x) * F.dropout(torch.ones(WIDTH, dtype=x.dtype), 0.3, m.training)),
    on_linear(lambda m, x: 0.7 * m.f(x) + 0.3 * x[torch.randperm(len(x))]),
]
ACROSS_THE_BATCH = [
    lambda rng: nn.BatchNorm1d(STEPS, affine=rng.random() < 0.7, momentum=rng.choice([0.1, 0.5])),
    lambda rng: as_image(nn.Conv2d(STEPS, STEPS, 1, bias=False), nn.BatchNorm2d(STEPS, eps=0.01)),
    lambda rng: nn.InstanceNorm1d(STEPS, affine=True, track_running_stats=rng.random() < 0.5),
    lambda rng: Lambda(running_mean, mean=torch.zeros(STEPS, WIDTH), seen=torch.tensor(1)),
    lambda rng: Lambda(lambda m, x: m.net(x, x, x)[0], net=nn.MultiheadAttention(WIDTH, 2)),
    lambda rng: Lambda(
        remembers, f=linear(), older=torch.rand(STEPS, WIDTH), newer=torch.rand(STEPS, WIDTH)
    ),
    on_linear(lambda m, x: m.f(x - x.mean(0))),
    on_linear(lambda m, x: m.f(x) / (1 + x.abs().max())),
    on_linear(lambda m, x: m.f(x).softmax(0) + x.roll(1, 0)),
    on_linear(lambda m, x: m.f(x).cumsum(0) + x[0] - x[-1]),
    on_linear(lambda m, x: m.f(x.reshape(STEPS, -1, WIDTH).cumsum(0)).reshape(x.shape)),
    on_linear(
        lambda m, x: ((y := x.flatten(1)) @ y.T).softmax(1).mm(m.f(x).flatten(1)).view(x.shape)
    ),
    on_linear(lambda m, x: Reversed.apply(m.f(x))),
    on_linear(hooked_activation),
    hooked_parameter,
]
BY_SIZE = [
    by_size(lambda m, x, k: m.f(x - x.mean(0) if len(x) >= k else x)),
    by_size(lambda m, x, k: torch.cat([m.f(part) - part.mean() for part in x.split(k)])),
    by_size(lambda m, x, k: m.f(x) * (1 if len(x) % k else 2)),
    by_size(lambda m, x, k: m.f(x) + (x.detach() if len(x) < k else x)),
    by_size(lambda m, x, k: torch.cat([m.f(x[:k]), x[k:]])),
    on_linear(lambda m, x: m.f(x) / len(x) ** 0.5),
    on_linear(lambda m, x: m.f(x) + torch.arange(len(x))[:, None, None] / 8),
    on_linear(lambda m, x: m.f(x) * torch.tensor(len(x), dtype=x.dtype).rsqrt()),
    on_linear(lambda m, x: m.f(x) + torch.full_like(x, 1 / len(x))),
]
UNCAPTURABLE = [
    on_linear(lambda m, x: checkpoint(m.f, x, use_reentrant=False)),
    on_linear(lambda m, x: m.f(x) * (0.5 + random.random())),
    on_linear(lambda m, x: checkpoint(lambda y: F.dropout(m.f(y), 0.2), x, use_reentrant=False)),
    lambda rng: nn.BatchNorm1d(STEPS, momentum=None),
    on_linear(lambda m, x: m.f(x) if x.sum() > 0.1 else x),
    on_linear(lambda m, x: m.f(x) / (1 + x.abs().max().item())),
    on_linear(
        lambda m, x: (
            m.f(x) * torch.tensor(x.detach().mean(2).tolist(), dtype=x.dtype)[..., None].cos()
        )
    ),
    on_linear(lambda m, x: m.f(x) + torch.from_numpy(x.detach().numpy().clip(0, 1))),
    on_linear(masked_rows),
    on_linear(clamps_its_weights),
    lambda rng: nn.utils.parametrizations.spectral_norm(linear()),
]

W = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def each(output, target, **options):
    return F.cross_entropy(output, target, reduction="none", **options)


def cox(output, target):
    at_risk = target[None] >= target[:, None]
    return (target == 0) * (
        output[:, 0].expand(len(target), -1).masked_fill(~at_risk, -50).logsumexp(1) - output[:, 0]
    )


def contrastive(output, target):
    alike = (target[:, None] == target[None]).to(output.dtype)
    return -((output @ output.T).log_softmax(1) * alike).sum() / alike.sum()


def flipped(output, target):
    return each(output, torch.where(torch.rand(len(target)) < 0.3, (target + 1) % CLASSES, target))


def rare_rows(output, target):
    return each(output, target)[target > 0].sum() / len(target)


def one_hot(target):
    return F.one_hot(target, CLASSES).double()


LOSSES = [
    *[None] * 4,
    nn.CrossEntropyLoss(weight=W),
    nn.CrossEntropyLoss(weight=W, reduction="sum", ignore_index=1),
    nn.CrossEntropyLoss(label_smoothing=0.1),
    nn.CrossEntropyLoss(weight=W, reduction="none"),
    nn.MultiMarginLoss(),
    lambda o, y: each(o, y, weight=W) / W[y].mean(),
    lambda o, y: (1 - (-each(o, y)).exp()) ** 2 * each(o, y),
    lambda o, y: each(o, y) * (1 + (len(y) > 4)),
    lambda o, y: each(o, y).topk(-(-len(y) // 2)).values.mean(),
    rare_rows,
    lambda o, y: F.mse_loss(o, one_hot(y)) + F.smooth_l1_loss(o, -one_hot(y), reduction="sum") / 9,
    lambda o, y: F.binary_cross_entropy_with_logits(o, one_hot(y), pos_weight=W),
    lambda o, y: F.binary_cross_entropy(o.sigmoid(), one_hot(y), reduction="none").sum(1),
    lambda o, y: F.huber_loss(o, one_hot(y), reduction="none").mean(1),
    lambda o, y: each(o, y).mean() + 0.01 * F.gelu(o).sum(),
    cox,
    contrastive,
    flipped,
]
HEADS = [
    lambda: nn.Sequential(nn.Flatten(), linear(STEPS * WIDTH, CLASSES)),
    lambda: Lambda(lambda m, x: m.f(x.mean(1)), f=linear(WIDTH, CLASSES), spare=linear()),
    lambda: Lambda(lambda m, x: m.f(x)[:, -1], f=linear(WIDTH, CLASSES)),
]


def _blocks(rng):
    """Most models have at most one block that isn't row by row, so that padding is tried."""
    others = [RANDOM, ACROSS_THE_BATCH, ACROSS_THE_BATCH, BY_SIZE, BY_SIZE, UNCAPTURABLE]
    kinds = [ROW_BY_ROW] * rng.randint(1, 3) + rng.choices(others, k=rng.choice([0, 1, 1, 2, 3]))
    rng.shuffle(kinds)
    return [rng.choice(kind) for kind in kinds]


def model(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    return nn.Sequential(*(block(rng) for block in _blocks(rng)), rng.choice(HEADS)()).double()


def is_capturable(seed, loss):
    return loss is not rare_rows and not set(_blocks(random.Random(seed))) & set(UNCAPTURABLE)
