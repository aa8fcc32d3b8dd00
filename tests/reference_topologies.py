"""The rounds on a graph and in a hierarchy again, in NumPy, with dense matrices and full batches.

It shares no code with the packages.
"""

import math

import numpy as np

from reference import topk


def adjacency(kind, n, round=1):
    i, j = np.indices((n, n))
    if kind == "torus":  # of three rows
        (a, b), (c, d), width = divmod(i, n // 3), divmod(j, n // 3), n // 3
        return (a != c) & (b == d) | (a == c) & np.isin((b - d) % width, (1, width - 1))
    if kind == "exponential":
        return i ^ j == 2 ** ((round - 1) % math.ceil(math.log2(n)))
    return np.isin((i - j) % n, (1, n - 1)) if kind == "ring" else i != j


def metropolis(linked, q, present):
    here = np.isin(np.arange(len(q)), present)
    linked = linked & here & here[:, None]
    around = q + linked @ q
    w = linked * q / np.maximum.outer(around, around)
    return w + np.diag(1 - w.sum(1))


class _Nodes:
    def __init__(self, experiment, x, data, gradient):
        self.e, self.data, self._gradient = experiment, data, gradient
        sizes = np.array([len(labels) for _, labels in data], float)
        sizes = sizes if experiment.cohort.weighting == "examples" else np.ones(len(data))
        self.q, self.first = sizes / sizes.sum(), x
        self.span = experiment.local.steps * experiment.local.lr

    def gradient(self, w, i):
        return self._gradient(w, *self.data[i])

    def move(self, x, i, correction):
        y = x
        for _ in range(self.e.local.steps):
            y = y - self.e.local.lr * (self.gradient(y, i) + correction)
        return y - x


class OnGraph(_Nodes):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.x = np.tile(self.first, (len(self.q), 1))
        self.c, self.v, self.public = 0 * self.x, 0 * self.x, self.x.copy()

    def play(self, round, present):
        e, name = self.e, self.e.algorithm.name
        w = metropolis(adjacency(e.topology.kind, len(self.q), round), self.q, present)
        if name == "auxmom":
            g = np.array([self.gradient(x, i) for i, x in enumerate(self.x)])
            self.c = w @ g - g
        moves = 0 * self.x
        for i in present:
            moves[i] = self.move(self.x[i], i, self.c[i])
        rate, fraction = e.topology.gossip_rate, e.compression.update.fraction

        def compressed(rows):
            kept = math.ceil((fraction or 1) * len(self.first))
            return np.array([topk(row, kept) * (i in present) for i, row in enumerate(rows)])

        def mixed_models(x):
            self.public += compressed(x - self.public)
            return x + rate * (w @ self.public - self.public)

        delta = moves + rate * (w @ compressed(moves) - compressed(moves))
        if name == "gradient_tracking":
            self.c = self.c + (moves - delta) / self.span
        if e.outer.optimizer == "momentum":
            self.v[present] = (e.outer.beta * self.v + delta)[present]
            self.x[present] = (mixed_models(self.x) + e.outer.alpha * self.v)[present]
        elif name == "gradient_tracking":
            self.x = mixed_models(self.x) + e.outer.alpha * delta
        else:
            self.x = mixed_models(self.x + e.outer.alpha * moves)

    def mean(self):
        return self.q @ self.x


class InHierarchy(_Nodes):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.groups = np.array_split(np.arange(len(self.q)), self.e.topology.groups)
        self.shares = np.array([self.q[group].sum() for group in self.groups])
        self.x, self.last, self.v = np.tile(self.first, (len(self.groups), 1)), self.first, 0
        self.c, self.z = 0 * self.x, np.zeros((len(self.q), len(self.first)))
        self.known_c, self.pending = 0 * self.z, 0 * self.z

    def play(self, round, present):
        e, name, meets = self.e, self.e.algorithm.name, round % self.e.topology.every == 0
        q = self.q * np.isin(np.arange(len(self.q)), present)
        home = np.concatenate([[j] * len(group) for j, group in enumerate(self.groups)])
        g = np.array([self.gradient(self.x[j], i) for i, j in enumerate(home)])
        self.z[present] += self.pending[present]
        self.pending *= 0
        if (round - 1) % e.topology.every == 0:
            self.z *= 0
            self.known_c[present] = self.c[home[present]]
        for j, group in enumerate(self.groups):
            if not q[group].any():
                continue
            p = q[group] / q[group].sum()
            g_f = q @ g / q.sum() if meets else p @ g[group]
            corrections = g_f - g if name == "auxmom" else self.z + self.known_c
            moves = np.array([self.move(self.x[j], i, corrections[i]) for i in group])
            # In a meeting, each client counts as it would on a star.
            self.x[j] += (q[group] / q.sum() / self.shares[j] if meets else p) @ moves
            if name == "mtgc":
                self.pending[group] = (moves - p @ moves) * (p[:, None] > 0) / self.span
        if meets and (self.x != self.last).any():
            if name == "mtgc" and present:
                self.c += (self.x - self.mean()) / (self.span * e.topology.every)
            beta = e.outer.beta if e.outer.optimizer == "momentum" else 0
            self.v = beta * self.v + self.mean() - self.last
            self.x[:] = self.last = self.last + e.outer.alpha * self.v

    def mean(self):
        return self.shares @ self.x
