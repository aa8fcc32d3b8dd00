"""DiLoCo and its family as their papers give them: a model and a torch.optim optimizer per worker.

From the packages it takes only the order of each worker's stream.
"""

import copy
import math
from fnmatch import fnmatchcase

import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.utils.data import default_collate

from auxfed_client.data.stream import stream_places
from auxfed_client.randomness import Purpose, derive


class Muon(torch.optim.Optimizer):
    """As torch.optim.Muon, which iterates in bfloat16 and so agrees with nothing to many digits."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                b = self.state[w]["b"] = 0.95 * self.state[w].get("b", 0) + w.grad
                x = w.grad + 0.95 * b
                x = x / x.norm()
                for _ in range(5):
                    a = x @ x.T
                    x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
                w *= 1 - group["lr"] * group["weight_decay"]
                w -= group["lr"] * math.sqrt(max(1, w.shape[0] / w.shape[1])) * x


def quantized(v, bits):
    sent = v.clone()
    for block in sent.split(512):
        for group in block.abs().argsort(stable=True).tensor_split(2 ** (bits - 1)):
            block[group] = torch.where(block[group] < 0, -1, 1) * block[group].abs().mean()
    return sent


def largest_in_blocks(tensor, fraction):
    kept = torch.zeros_like(tensor, dtype=torch.bool)
    for top in range(0, len(tensor), 64 if tensor.ndim == 2 else 4096):
        for left in range(0, tensor.shape[1], 64) if tensor.ndim == 2 else [None]:
            where = (
                slice(top, top + 4096)
                if left is None
                else (slice(top, top + 64), slice(left, left + 64))
            )
            block = tensor[where].abs()
            marks = torch.zeros(block.numel(), dtype=torch.bool)
            order = block.flatten().argsort(descending=True, stable=True)
            marks[order[: math.ceil(fraction * block.numel())]] = True
            kept[where] = marks.view_as(block)
    return kept.flatten()


class Worker:
    """`hidden` says of a parameter's name whether Muon takes it. `own` makes another optimizer."""

    def __init__(self, experiment, model, batch_loss, hidden, own=None):
        self.local, self.model = experiment.local, copy.deepcopy(model).train()
        self.batch_loss, self.hidden, self.own, self.steps = batch_loss, hidden, own, 0
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.reset()

    def reset(self):
        local = self.local

        def groups(wanted=lambda name: True):
            return [
                {"params": [p], "weight_decay": 0 if self.is_exempt(name) else local.weight_decay}
                for name, p in self.model.named_parameters()
                if wanted(name) and p.requires_grad
            ]

        adam = {"lr": local.lr, "betas": local.betas, "eps": local.eps}
        if self.own:
            made = self.own(self.model)
            self.optimizers = made if isinstance(made, list) else [made]
        elif local.optimizer == "muon":
            adam["lr"] *= local.adamw_factor
            rest = torch.optim.AdamW(groups(lambda name: not self.hidden(name)), **adam)
            self.optimizers = [Muon(groups(self.hidden), local.lr), rest]
        elif local.optimizer == "sgd":
            self.optimizers = [torch.optim.SGD(groups(), local.lr, local.momentum)]
        else:
            kind = torch.optim.AdamW if local.optimizer == "adamw" else torch.optim.Adam
            self.optimizers = [kind(groups(), **adam)]
        self.groups = [(g, g["lr"]) for each in self.optimizers for g in each.param_groups]

    def is_exempt(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.local.no_decay)

    @property
    def weights(self):
        return parameters_to_vector(self.parameters).detach()

    @weights.setter
    def weights(self, vector):
        vector_to_parameters(vector.clone(), self.parameters)

    def factor(self):
        """A linear warm-up and then a cosine, by step. Any other schedule is constant."""
        schedule, total = self.local.schedule, self.local.schedule.rounds * self.local.steps
        if schedule.unit != "step":
            return 1
        if self.steps < schedule.warmup:
            return (self.steps + 1) / schedule.warmup
        progress = (self.steps - schedule.warmup) / (total - schedule.warmup)
        return (1 + math.cos(math.pi * progress)) / 2

    def step(self, batches, shares=(1,)):
        """Takes one step on the weighted mean of the batches' losses. Returns its η."""
        self.model.zero_grad()
        each = zip(shares, batches, strict=True)
        sum(p * self.batch_loss(self.model, batch) for p, batch in each).backward()
        if self.local.clip:
            norm = clip_grad_norm_(self.parameters, math.inf)  # torch's own adds 1e-6 to the norm
            for parameter in self.parameters:
                parameter.grad *= min(1, self.local.clip / norm)
        for group, lr in self.groups:
            group["lr"] = lr * self.factor()
        for optimizer in self.optimizers:
            optimizer.step()
        lr, self.steps = self.local.lr * self.factor(), self.steps + 1
        return lr


def stream(experiment, client, dataset, collate):
    size = min(len(dataset), experiment.local.batch_size * experiment.local.accumulate)
    key = derive(experiment.seed, Purpose.STREAM, client)
    for start in range(0, 10**9, size):
        yield collate([dataset[i] for i in stream_places(len(dataset), key, start, size).tolist()])


def train(
    experiment,
    model,
    datasets,
    batch_loss,
    collate=default_collate,
    hidden=None,
    own=None,
    fragment=None,
):
    """Returns the global weights. `fragment` gives a parameter's, from its name."""
    local, outer, sync, name = (
        experiment.local,
        experiment.outer,
        experiment.sync,
        experiment.algorithm.name,
    )
    workers = [Worker(experiment, model, batch_loss, hidden, own) for _ in datasets]
    streams = [stream(experiment, i, dataset, collate) for i, dataset in enumerate(datasets)]
    shares = [len(dataset) / sum(map(len, datasets)) for dataset in datasets]
    if name == "data_parallel":
        for _ in range(experiment.rounds * local.steps):
            workers[0].step([next(own) for own in streams], shares)
        return workers[0].weights

    def mean(values):
        return sum(p * value for p, value in zip(shares, values, strict=True))

    trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
    owners = torch.cat(
        [torch.full([p.numel()], fragment(n) if fragment else 0) for n, p in trained]
    )
    x, period = workers[0].weights, local.steps // sync.fragments
    v, errors, m = 0 * x, [0 * x for _ in workers], [0 * x for _ in workers]
    a, rates = experiment.algorithm.a if name == "auxmom" else 0, 0

    def sent(i, delta):
        compression = experiment.compression.update
        if compression.kind is None:
            return delta
        whole = compression.feedback_decay * errors[i] + delta
        kept = torch.ones_like(whole, dtype=torch.bool)
        if compression.kind == "block_topk":
            parts = zip(whole.split([p.numel() for _, p in trained]), trained, strict=True)
            kept = torch.cat(
                [largest_in_blocks(e.view_as(p), compression.fraction) for e, (_, p) in parts]
            )
        message = torch.zeros_like(whole).masked_scatter(
            kept, quantized(whole[kept], compression.bits)
        )
        errors[i] = whole - message
        return message

    for step in range(1, experiment.rounds * local.steps + 1):
        for worker, own_stream, own_m in zip(workers, streams, m, strict=True):
            lr = worker.step([next(own_stream)])
            worker.weights = worker.weights - lr * own_m / 2
        rates += lr
        part = owners == (step - 1) // period % sync.fragments
        if (step + sync.overlap_steps) % period == 0:
            moves = [worker.weights - x for worker in workers]
            delta = mean(sent(i, move) for i, move in enumerate(moves))
        if step % period == 0:
            v = torch.where(part, outer.beta * v + delta, v)
            direction = delta + outer.beta * v if outer.optimizer == "nesterov" else delta
            x = torch.where(part, x + outer.alpha * direction, x)
            for i, worker in enumerate(workers):
                y = worker.weights
                worker.weights = torch.where(part, sync.mix * y + (1 - sync.mix) * x, y)
                m[i] = (1 - a) * m[i] + a * ((moves[i] - delta) / rates + m[i] / 2)
            rates = 0
        if step % local.steps == 0 and local.state == "reset":
            for worker in workers:
                worker.reset()
        periods = experiment.algorithm.periods if name == "desloc" else ()
        for moment, rounds in zip(("exp_avg", "exp_avg_sq"), periods, strict=False):
            if step % (rounds * local.steps) == 0:
                for states in zip(*(w.optimizers[0].state.values() for w in workers), strict=True):
                    average = mean(state[moment] for state in states)
                    for state in states:
                        state[moment] = average.clone()
    return x
