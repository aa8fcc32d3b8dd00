"""docs/algorithms.md again, in the plainest form: NumPy, one client and one step at a time.

It shares no code with the packages. Tests compare their weights with its.
"""

from collections import defaultdict

import numpy as np


def mlp_gradient(shapes):
    """The gradient of a tanh network's mean cross-entropy, by hand, on flat weights."""

    def gradient(w, x, labels):
        cuts = np.cumsum([np.prod(shape) for shape in shapes])[:-1]
        w1, b1, w2, b2 = (p.reshape(s) for p, s in zip(np.split(w, cuts), shapes, strict=True))
        hidden = np.tanh(x @ w1.T + b1)
        error = np.exp(hidden @ w2.T + b2)
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(x)), labels] -= 1
        error /= len(x)
        back = error @ w2 * (1 - hidden**2)
        parts = back.T @ x, back.sum(0), error.T @ hidden, error.sum(0)
        return np.concatenate([part.ravel() for part in parts])

    return gradient


class Reference:
    """`batches(purpose, round, client)` gives a client's batches; by default they are full."""

    def __init__(self, experiment, x, data, gradient, batches=None):
        self.e, self.x, self.data, self._gradient = experiment, x, data, gradient
        self.batches = batches or self._full_batches
        zero = np.zeros_like(x)
        self.m, self.seen, self.optimizers = {}, {}, {}
        self.c_i, self.r = defaultdict(lambda: zero), defaultdict(lambda: zero)
        self.c = self.s = self.v = zero
        self.u = zero + experiment.outer.tau**2
        self.shared_m = self.previous = None

    def _full_batches(self, purpose, round, client):
        count = 1 if purpose == "probe" else self.e.local.steps or self.e.local.epochs
        return [slice(None)] * count

    def h(self, w, client, rows):
        decay = 0 if self.e.local.optimizer == "adamw" else self.e.local.weight_decay
        x, y = self.data[client]
        return self._gradient(w, x[rows], y[rows]) + decay * w

    def weights(self, clients):
        mass = {
            i: 1 if self.e.cohort.weighting == "uniform" else len(self.data[i][1]) for i in clients
        }
        return {i: value / sum(mass.values()) for i, value in mass.items()}

    def probe(self, w, round, client):
        full = self.e.algorithm.name in ("mime", "mimelite")
        return self.h(w, client, slice(None) if full else self.batches("probe", round, client)[0])

    def g_f(self, w, round, cohort):
        everyone = self.e.algorithm.probe_clients == "all"
        p = self.weights(range(len(self.data)) if everyone else cohort)
        return sum(p[i] * self.probe(w, round, i) for i in p)

    def play(self, round, cohort):
        algorithm, x = self.e.algorithm, self.x
        name, p, q = algorithm.name, self.weights(cohort), self.weights(range(len(self.data)))
        g_f = self.g_f(x, round, cohort)
        if name in ("auxmom", "auxmvr"):
            self.refresh_momentum(round, cohort, g_f)
        moves, taus, c = {}, {}, self.c
        for i in cohort:
            moves[i], raw = self.local_steps(round, i, g_f)
            k, rho = len(raw), self.e.local.momentum
            taus[i] = (k - rho * (1 - rho**k) / (1 - rho)) / (1 - rho)
            c = c + q[i] * (np.mean(raw, axis=0) - self.c_i[i])
            self.c_i[i], self.r[i] = np.mean(raw, axis=0), self.r[i] + moves[i]
        delta = sum(p[i] * moves[i] for i in cohort)
        if name == "fednova":
            delta = sum(p[i] * taus[i] for i in p) * sum(p[i] * moves[i] / taus[i] for i in p)
        if name == "feddyn":
            delta = delta + sum(q[i] * self.r[i] for i in q)
        if name in ("mime", "mimelite"):
            self.s = (1 - algorithm.beta) * g_f + algorithm.beta * self.s
        self.c, self.previous = c, x
        self.x = x + self.e.outer.alpha * self.outer_direction(delta)

    def refresh_momentum(self, round, cohort, g_f):
        a, mvr = self.e.algorithm.a, self.e.algorithm.name == "auxmvr"
        if round == 1:
            self.shared_m = g_f
        elif mvr:
            g_f_before = self.g_f(self.previous, round, cohort)
            self.shared_m = g_f + (1 - a) * (self.shared_m - g_f_before)
        else:
            self.shared_m = (1 - a) * self.shared_m + a * g_f
        for i in cohort:
            d = g_f - self.probe(self.x, round, i)
            if i not in self.m or (mvr and self.seen[i] != round - 1):
                self.m[i] = d
            elif mvr:
                d_before = g_f_before - self.probe(self.previous, round, i)
                self.m[i] = d + (1 - a) * (self.m[i] - d_before)
            else:
                self.m[i] = (1 - a) * self.m[i] + a * d
            self.seen[i] = round

    def direction(self, i, step, y, at_y, at_x, g_f):
        algorithm, x = self.e.algorithm, self.x
        match algorithm.name:
            case "auxmom" | "auxmvr" if algorithm.form == "shared":
                return at_y - at_x + self.shared_m
            case "auxmom" | "auxmvr":
                return at_y + self.m[i]
            case "naive" | "target_only" if step == 0:
                return g_f
            case "fedprox":
                return at_y + algorithm.mu * (y - x)
            case "scaffold":
                return at_y - self.c_i[i] + self.c
            case "feddyn":
                return at_y + algorithm.mu * (y - x + self.r[i])
            case "mime":
                return (1 - algorithm.beta) * (at_y - at_x + g_f) + algorithm.beta * self.s
            case "mimelite":
                return (1 - algorithm.beta) * at_y + algorithm.beta * self.s
        return at_y

    def local_steps(self, round, i, g_f):
        local, y, raw = self.e.local, self.x, []
        kept = local.state == "keep" and i in self.optimizers
        first, second, t = self.optimizers[i] if kept else (0, 0, 0)
        batches = self.batches("steps", round, i)
        for step, rows in enumerate(
            batches[:1] if self.e.algorithm.name == "target_only" else batches
        ):
            raw.append(self.h(y, i, rows))
            g = self.direction(i, step, y, raw[-1], self.h(self.x, i, rows), g_f)
            if local.clip and np.linalg.norm(g) > local.clip:
                g = g * local.clip / np.linalg.norm(g)
            if local.optimizer == "sgd":
                g = first = local.momentum * first + g
            else:
                t, first, second = t + 1, 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
                g = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + local.eps)
                g = g + (local.weight_decay * y if local.optimizer == "adamw" else 0)
            y = y - local.lr * g
        self.optimizers[i] = first, second, t
        return y - self.x, raw

    def outer_direction(self, delta):
        outer = self.e.outer
        if outer.optimizer == "lookahead":
            return delta
        if outer.optimizer in ("momentum", "nesterov"):
            self.v = outer.beta * self.v + delta
            return self.v if outer.optimizer == "momentum" else delta + outer.beta * self.v
        self.v = outer.beta * self.v + (1 - outer.beta) * delta
        if outer.optimizer == "adam":
            self.u = outer.beta2 * self.u + (1 - outer.beta2) * delta**2
        elif outer.optimizer == "yogi":
            self.u = self.u - (1 - outer.beta2) * delta**2 * np.sign(self.u - delta**2)
        else:
            self.u = self.u + delta**2
        return self.v / (np.sqrt(self.u) + outer.tau)
