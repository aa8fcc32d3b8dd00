"""The manual's other rounds again, in plain PyTorch: one client and one step at a time.

It shares no code with the packages. Models are `nn.Sequential`s that end in a linear head, and the
loss is cross-entropy. The run's random numbers come from `draws`.
"""

import copy
import math
import statistics
from collections import defaultdict

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy


def vector(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def slope(function, w):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(function(w), w)[0]


def split(model, w):
    shapes = {name: p.shape for name, p in model.named_parameters()}
    parts = w.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


class FedAvg:
    """`data` has each client's inputs and labels, and `down` and `up` count a round's bytes."""

    def __init__(self, experiment, model, data, draws):
        self.settings, self.local = experiment.algorithm, experiment.local
        self.e, self.model, self.data, self.draws = experiment, copy.deepcopy(model), data, draws
        self.x = vector(model.parameters())
        self.buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self.head = len(vector(model[-1].parameters()))
        self.state, self.own, self.velocity = {}, {}, defaultdict(int)
        self.begin()

    def begin(self):
        pass

    def logits(self, w, inputs, buffers=None, training=False):
        tensors = split(self.model, w) | (buffers or self.buffers)
        return functional_call(self.model.train(training), tensors, inputs)

    def loss(self, w, batch, buffers=None, training=False):
        return cross_entropy(self.logits(w, batch[0], buffers, training), batch[1])

    def h(self, w, batch, buffers=None):
        gradient = slope(lambda w: self.loss(w, batch, buffers, training=True), w)
        return gradient + self.local.weight_decay * w

    def batches(self, i, draw=0, scoring=False):
        inputs, labels = self.data[i]
        drawn = self.draws.batches(self.round, i, len(labels), draw, scoring)
        return [(inputs[rows], labels[rows]) for rows in drawn]

    def descend(self, y, batches, direction):
        velocity = 0
        for batch in batches:
            velocity = self.local.momentum * velocity + direction(y, batch)
            y = y - self.local.lr * velocity
        return y

    def shares(self, clients):
        uniform = self.e.cohort.weighting == "uniform"
        mass = {i: 1 if uniform else len(self.data[i][1]) for i in clients}
        return {i: value / sum(mass.values()) for i, value in mass.items()}

    def stepped(self, x, delta, name="x"):
        outer = self.e.outer
        if outer.optimizer == "momentum":
            delta = self.velocity[name] = outer.beta * self.velocity[name] + delta
        return x + outer.alpha * delta

    def bill(self, down, up):
        self.down, self.up = self.down + 8 * down, self.up + 8 * up

    def play(self, round, cohort):
        self.round, self.down, self.up, p = round, 0, 0, self.shares(cohort)
        self.mean_steps = sum(p[i] * len(self.batches(i)) for i in p)
        self.update(p)

    def update(self, p):
        self.x = self.stepped(self.x, self.mean_move(p))

    def mean_move(self, p):
        self.bill(len(p) * len(self.x), len(p) * len(self.x))
        return sum(p[i] * (self.train(i) - self.x) for i in p)

    def train(self, i):
        return self.descend(self.x, self.batches(i), self.h)

    def weights_of(self, i):
        return self.own.get(i, self.x)

    def predict(self, i, inputs):
        """The logits on which a client is scored after the latest round."""
        return self.logits(self.weights_of(i), inputs)


class FedCM(FedAvg):
    def begin(self):
        self.state["m"] = 0 * self.x

    def train(self, i):
        a, m = self.settings.a, self.state["m"]
        self.bill(len(m), 0)
        return self.descend(self.x, self.batches(i), lambda y, b: a * self.h(y, b) + (1 - a) * m)

    def update(self, p):
        delta = self.mean_move(p)
        self.state["m"] = -delta / (self.local.lr * self.mean_steps)
        self.x = self.stepped(self.x, delta)


class Scafcom(FedAvg):
    def begin(self):
        self.state["c"] = zero = 0 * self.x
        self.c_i, self.v = defaultdict(lambda: zero), defaultdict(lambda: zero)

    def compressed(self, v):
        settings = self.e.compression.update
        if not settings.kind:
            self.up += 8 * len(v)
            return v
        kept = v.abs().argsort(descending=True)[: math.ceil(settings.fraction * len(v))]
        self.up += 8 * len(kept) + math.ceil(len(kept) * math.ceil(math.log2(len(v))) / 8)
        return torch.zeros_like(v).index_copy(0, kept, v[kept])

    def sent_by(self, i):
        beta, c, c_i, batches = self.settings.beta, self.state["c"], self.c_i[i], self.batches(i)
        self.bill(2 * len(c), 0)
        y = self.descend(self.x, batches, lambda y, batch: self.h(y, batch) - c_i + c)
        d = (self.x - y) / (self.local.lr * len(batches)) - c
        self.v[i] = (1 - beta) * self.v[i] + beta * (d + c_i)
        sent = self.compressed(self.v[i] - c_i)
        self.c_i[i] = c_i + sent
        return sent

    def update(self, p):
        c, q = self.state["c"], self.shares(range(len(self.data)))
        mean = sum(p[i] * self.sent_by(i) for i in p)
        self.x = self.stepped(self.x, -self.local.lr * self.mean_steps * (mean + c))
        self.state["c"] = c + sum(q[i] for i in p) * mean


class PFedMe(FedAvg):
    def train(self, i):
        settings, self.own[i] = self.settings, self.x

        def direction(y, batch):
            for _ in range(settings.inner_steps):
                theta = self.own[i]
                pulled = self.h(theta, batch) + settings.lam * (theta - y)
                self.own[i] = theta - settings.inner_lr * pulled
            return settings.lam * (y - self.own[i])

        return self.descend(self.x, self.batches(i), direction)


class PerFedAvg(FedAvg):
    def adapted(self, w, batch):
        return w - self.settings.inner_lr * self.h(w, batch)

    def train(self, i):
        pairs = zip(self.batches(i), self.batches(i, draw=1), strict=True)
        return self.descend(self.x, pairs, lambda y, two: self.h(self.adapted(y, two[0]), two[1]))

    def predict(self, i, inputs):
        return self.logits(self.adapted(self.x, self.batches(i, scoring=True)[0]), inputs)


class APFL(FedAvg):
    def begin(self):
        self.v, self.alpha = {}, defaultdict(lambda: self.settings.mix)

    def train(self, i):
        def direction(y, batch):
            v, alpha, lr = self.v.get(i, self.x), self.alpha[i], self.local.lr
            s = self.h(alpha * v + (1 - alpha) * y, batch)
            self.v[i] = v - lr * alpha * s
            if self.settings.adaptive:
                self.alpha[i] = min(1, max(0, alpha - lr * float((v - y) @ s)))
            return self.h(y, batch)

        y = self.descend(self.x, self.batches(i), direction)
        self.own[i] = self.alpha[i] * self.v[i] + (1 - self.alpha[i]) * y
        return y


class FedBABU(FedAvg):
    def train(self, i):
        self.bill(-self.head, -self.head)
        is_body = torch.arange(len(self.x)) < len(self.x) - self.head
        return self.descend(self.x, self.batches(i), lambda y, batch: self.h(y, batch) * is_body)

    def predict(self, i, inputs):
        draws = range(self.settings.fine_tune_passes)
        batches = [batch for draw in draws for batch in self.batches(i, draw, scoring=True)]
        return self.logits(self.descend(self.x, batches, self.h), inputs)


class FedALA(FedAvg):
    def begin(self):
        self.w = defaultdict(lambda: torch.ones(self.head, dtype=self.x.dtype))
        self.visits, self.passes = defaultdict(int), set()

    def start(self, i):
        """Returns the weights that a client starts from, and its new W."""
        if not self.visits[i]:
            return self.x, self.w[i]
        (inputs, labels), head, size = self.data[i], self.head, self.local.batch_size
        w, v, x = self.w[i], self.own[i][-head:], self.x[-head:]
        order = torch.randperm(len(labels), generator=self.draws.on_client(self.round, i))
        sample = order[: math.ceil(self.settings.sample * len(labels))]
        cut = sample.split(len(sample) if size == "full" else size)
        batches, losses = [(inputs[rows], labels[rows]) for rows in cut], []

        def mixed(w):
            return torch.cat([self.x[:-head], v + w * (x - v)])

        for _ in range(100 if self.visits[i] == 1 else 1):
            for batch in batches:
                loss = float(self.loss(mixed(w), batch))
                gradient = slope(lambda y, batch=batch: self.loss(y, batch), mixed(w))[-head:]
                w = (w - self.settings.inner_lr * gradient * (x - v)).clamp(0, 1)
            losses.append(loss)
            if len(losses) >= 11 and statistics.pstdev(losses[-10:]) < 0.1:
                break
        self.passes.add(len(losses))
        return mixed(w), w

    def train(self, i):
        start, self.w[i] = self.start(i)
        self.own[i] = self.descend(start, self.batches(i), self.h)
        self.visits[i] += 1
        return self.own[i]

    def predict(self, i, inputs):
        return self.logits(self.start(i)[0], inputs)

    def weights_of(self, i):
        return self.x


class FedProto(FedAvg):
    def features(self, w, inputs):
        body = self.model[:-1]
        return functional_call(body, split(body, w[: -self.head]), inputs)

    def train(self, i):
        """Returns the mean feature of each class that the client's steps met."""
        met = defaultdict(list)

        def penalty(y, inputs, labels):
            features, total = self.features(y, inputs), 0 * y.sum()
            for z, label in zip(features, labels.tolist(), strict=True):
                met[label].append(z.detach())
                if label in self.state:
                    total = total + ((z - self.state[label]) ** 2).sum()
            return self.settings.lam * total / features.numel()

        def direction(y, batch):
            return self.h(y, batch) + slope(lambda y: penalty(y, *batch), y)

        self.own[i] = self.descend(self.weights_of(i), self.batches(i), direction)
        width = self.model[-1].in_features
        self.bill(width * len(self.state), width * len(met))
        return {label: sum(features) / len(features) for label, features in met.items()}

    def update(self, p):
        sent = [self.train(i) for i in p]
        for label in set().union(*sent):
            means = [each[label] for each in sent if label in each]
            self.state[label] = sum(means) / len(means)

    def predict(self, i, inputs):
        z = self.features(self.weights_of(i), inputs)
        near = {c: -((z - p) ** 2).mean(1) for c, p in self.state.items()}
        absent = torch.stack([*near.values()]).amin(0) - 1
        return torch.stack([near.get(c, absent) for c in range(self.model[-1].out_features)], 1)


class IFCA(FedAvg):
    def begin(self):
        self.state["model0"], self.chosen = self.x, []
        rng, spread = self.draws.at_start(), self.settings.spread

        def varied(part):
            if spread:
                return part + spread * torch.randn(part.shape, generator=rng, dtype=part.dtype)
            return part.flatten()[torch.randperm(part.numel(), generator=rng)]

        for k in range(1, self.settings.clusters):
            self.state[f"model{k}"] = vector(map(varied, self.model.parameters()))

    def choice(self, i):
        return min(self.state, key=lambda name: self.loss(self.state[name], self.data[i]))

    def update(self, p):
        self.bill(len(p) * len(self.state) * len(self.x), len(p) * len(self.x))
        choices, mass = {i: self.choice(i) for i in p}, {}
        self.chosen.append(set(choices.values()))
        for name, w in self.state.items():
            if members := [i for i in p if choices[i] == name]:
                mass[name] = sum(p[i] for i in members)
                moves = (p[i] * (self.descend(w, self.batches(i), self.h) - w) for i in members)
                self.state[name] = self.stepped(w, sum(moves) / mass[name], name)
        self.x = self.state[max(mass, key=mass.get)]

    def predict(self, i, inputs):
        return self.logits(self.state[self.choice(i)], inputs)


class HeteroFL(FedAvg):
    def window(self, units, rate):
        return torch.arange(math.ceil(rate * units))

    def narrowed(self, rate):
        """Returns a model of smaller layers, and the place in x of each of its weights."""
        whole = split(self.model, torch.arange(len(self.x)))
        layers, places, kept, units = [], [], None, None
        for name, layer in self.model.named_children():
            weight, bias = whole.get(f"{name}.weight"), whole.get(f"{name}.bias")
            if isinstance(layer, nn.Linear | nn.Conv2d):
                if kept is not None:  # a flatten lays each channel's pixels side by side
                    weight = weight[:, torch.arange(weight.shape[1]).view(units, -1)[kept].ravel()]
                units = len(weight)
                kept = self.window(units, rate) if layer is not self.model[-1] else [*range(units)]
                sizes = weight.shape[1], len(kept)
                if isinstance(layer, nn.Linear):
                    layer = nn.Linear(*sizes)
                else:
                    layer = nn.Conv2d(*sizes, layer.kernel_size, layer.stride, layer.padding)
            elif weight is not None:
                layer = type(layer)(len(kept), track_running_stats=False)
            if weight is not None:
                places += [weight[kept], bias[kept]]
            layers.append(layer)
        return nn.Sequential(*layers), vector(places)

    def move(self, i):
        rate = self.settings.widths[i % len(self.settings.widths)]
        small, places = self.narrowed(rate)
        for layer in small[:-1]:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(lambda layer, inputs, output: output / rate)

        def direction(y, batch):
            def loss(y):
                return cross_entropy(functional_call(small, split(small, y), batch[0]), batch[1])

            return slope(loss, y) + self.local.weight_decay * y

        self.bill(len(places), len(places))
        return places, self.descend(self.x[places], self.batches(i), direction) - self.x[places]

    def update(self, p):
        total, mass = 0 * self.x, 0 * self.x
        for i in p:
            places, move = self.move(i)
            total[places] += p[i] * move
            mass[places] += p[i]
        self.x = self.stepped(self.x, torch.where(mass > 0, total / mass, 0))


class FedRolex(HeteroFL):
    def window(self, units, rate):
        return (super().window(units, rate) + self.round - 1) % units


class FedDF(FedAvg):
    """It must be given the `public` inputs, and any `validation` inputs and labels."""

    def begin(self):
        self.public = self.validation = None
        self.endings = []
        """For each round, the step whose student was kept, and how many were taken."""

    def update(self, p):
        ys, buffers = {}, {i: copy.deepcopy(self.buffers) for i in p}
        for i, own in buffers.items():
            ys[i] = self.descend(self.x, self.batches(i), lambda y, b, own=own: self.h(y, b, own))
            size = len(self.x) + sum(buffer.numel() for buffer in own.values())
            self.bill(size, size)
        teacher = (sum(self.logits(ys[i], self.public, buffers[i]) for i in p) / len(p)).softmax(1)
        for name, buffer in self.buffers.items():
            if buffer.is_floating_point():
                self.buffers[name] = sum(p[i] * buffers[i][name] for i in p)
            else:
                self.buffers[name] = max(buffers[i][name] for i in p)
        student = self.distilled(sum(p[i] * ys[i] for i in p), teacher)
        self.x = self.stepped(self.x, student - self.x)

    def distilled(self, w, teacher):
        settings, rng = self.settings, self.draws.on_coordinator(self.round)
        students, first, second, best = [w], 0, 0, 0

        def divergence(w):
            rows = torch.randperm(len(teacher), generator=rng)[: settings.distil_batch_size]
            logs = self.logits(w, self.public[rows]).log_softmax(1)
            return (teacher[rows] * (teacher[rows].log() - logs)).sum(1).mean()

        for t in range(1, settings.distil_steps + 1):
            g = slope(divergence, w)
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
            lr = settings.distil_lr * (1 + math.cos(math.pi * (t - 1) / settings.distil_steps)) / 2
            w = w - lr * first / (1 - 0.9**t) / ((second / (1 - 0.999**t)).sqrt() + 1e-8)
            students.append(w)
            held = self.validation
            if held is None or self.loss(w, held) < self.loss(students[best], held):
                best = t
            elif t - best >= settings.patience:
                break
        self.endings.append((best, len(students) - 1))
        return students[best]


KINDS = FedProto, IFCA, HeteroFL, FedRolex, FedDF, FedCM, Scafcom, PFedMe, APFL, FedBABU, FedALA
REFERENCES = {kind.__name__.lower(): kind for kind in KINDS} | {"per_fedavg": PerFedAvg}
