"""The manual's equations again, in the plainest form: NumPy, one client and one step at a time.

It shares no code with the packages. Tests compare their weights with its.
"""

import math
from collections import defaultdict

import numpy as np
from scipy import linalg, stats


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


def mlp_contrast(shapes):
    """The gradient of MOON's loss on that network's hidden layer, by hand."""

    def hidden(w, x):
        w1, b1 = np.split(w[: math.prod(shapes[0]) + shapes[0][0]], [math.prod(shapes[0])])
        return np.tanh(x @ w1.reshape(shapes[0]).T + b1)

    def gradient(w, towards, away, x, temperature):
        z, near, far = (hidden(each, x) for each in (w, towards, away))
        u, near, far = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in (z, near, far))
        e_near, e_far = (np.exp((u * v).sum(1, keepdims=True) / temperature) for v in (near, far))
        by_u = e_far / (e_near + e_far) * (far - near) / temperature / len(x)
        by_z = (by_u - u * (u * by_u).sum(1, keepdims=True)) / np.linalg.norm(z, axis=1)[:, None]
        back = by_z * (1 - z**2)
        first = np.concatenate([(back.T @ x).ravel(), back.sum(0)])
        return np.pad(first, (0, len(w) - len(first)))

    return gradient


def clip(v, bound):
    norm = np.linalg.norm(v)
    return v * bound / norm if norm > bound else v


def topk(v, k):
    kept = np.argsort(-np.abs(v), kind="stable")[:k]
    return np.where(np.isin(np.arange(len(v)), kept), v, 0)


def sign(v):
    return np.where(v >= 0, 1, -1) * np.abs(v).sum() / len(v)


def randk(v, places):
    return np.where(np.isin(np.arange(len(v)), places), v * len(v) / len(places), 0)


def qsgd(v, bits, uniform):
    out = []
    for start in range(0, len(v), 512):
        block = v[start : start + 512]
        step = np.linalg.norm(block) / (2 ** (bits - 1) - 1)
        for value, chance in zip(block / step, uniform[start:], strict=False):
            out.append(step * (math.floor(value) + (chance < value - math.floor(value))))
    return np.array(out)


def eden(v, levels, signs):
    rotation = linalg.hadamard(len(signs)) * signs / math.sqrt(len(signs))
    r = rotation[:, : len(v)] @ v
    scaled = r * math.sqrt(len(r)) / np.linalg.norm(v)
    q = levels[np.abs(scaled[:, None] - levels).argmin(1)]
    return (rotation.T @ q * (v @ v) / (r @ q))[: len(v)]


def nearest(rows, row):
    return sorted(rows, key=lambda other: np.linalg.norm(other - row))


def robust(rule, rows, f, previous, radius=1.0):
    n = len(rows)
    scores = [
        sum(((o - row) ** 2).sum() for o in nearest(rows, row)[1 : n - f - 1]) for row in rows
    ]
    match rule:
        case "mean":
            return rows.mean(0)
        case "median":
            return np.median(rows, axis=0)
        case "trimmed_mean":
            return np.sort(rows, axis=0)[f : n - f].mean(0)
        case "krum":
            return rows[np.argmin(scores)]
        case "multi_krum":
            return rows[np.argsort(scores, kind="stable")[: n - f]].mean(0)
        case "centered_clip":
            return previous + np.mean([clip(row - previous, radius) for row in rows], axis=0)
    point = rows.mean(0)
    for _ in range(500):
        weights = 1 / np.linalg.norm(rows - point, axis=1).clip(1e-18)
        point = weights @ rows / weights.sum()
    return point


class Channels:
    """All that happens to messages. `draws` gives the run's random numbers."""

    def __init__(self, experiment, population, draws):
        self.e, self.population, self.draws = experiment, population, draws
        self.private = experiment.privacy.clip and experiment.privacy.level == "client"
        self.clip, self.kept = experiment.privacy.clip, defaultdict(int)

    def expected(self, size):
        size = self.e.cohort.size if size == "cohort" else size
        return self.population if size == "all" else size

    def compress(self, kind, v, key):
        settings = getattr(self.e.compression, kind, None)
        if not (settings and settings.kind):
            return v
        p = v + self.kept[key]
        c = sign(p) if settings.kind == "sign" else topk(p, math.ceil(settings.fraction * len(p)))
        if settings.error_feedback:
            self.kept[key] = p - c
        return c

    def attacked(self, rows):
        attack = self.e.attack
        honest = np.array([row for i, row in rows.items() if i not in (attack.clients or ())])
        n, f, scale = len(rows), len(rows) - len(honest), attack.scale or 1
        if not f:
            return rows
        if attack.kind == "alie" and attack.scale is None:
            scale = stats.norm.ppf((n - f - (n // 2 + 1 - f)) / (n - f))
        lies = {
            "ipm": -scale * honest.mean(0),
            "alie": honest.mean(0) - scale * honest.std(0),
            "mimic": scale * honest[0],
        }
        own = -scale if attack.kind == "sign_flip" else scale
        return rows | {i: lies.get(attack.kind, own * rows[i]) for i in rows if i in attack.clients}

    def mean(self, name, kind, rows, p, round, size="cohort"):
        """The coordinator's estimate of Σ p_i·row_i."""
        settings, rows = self.e.aggregation, self.attacked(rows)
        if self.private:
            return self.noised(name, kind, rows, round, self.expected(size))
        rows = {i: self.compress(kind, row, (name, i)) for i, row in rows.items()}
        if settings.rule == "mean" and not settings.before:
            return sum(p[i] * rows[i] for i in rows)
        rows, f = np.array([rows[i] for i in sorted(rows)]), settings.tolerate
        if settings.before == "nnm":
            rows = np.array([np.mean(nearest(rows, row)[: len(rows) - f], axis=0) for row in rows])
        if settings.before == "bucketing":
            mixed = rows[self.draws.buckets(round, len(rows))]
            rows = np.array([mixed[at : at + 2].mean(0) for at in range(0, len(rows), 2)])
        self.kept[name] = robust(settings.rule, rows, f, self.kept[name], **settings.args)
        return self.kept[name]

    def noised(self, name, kind, rows, round, expected):
        privacy = self.e.privacy
        bound, z = self.clip, privacy.noise_multiplier
        if kind == "probe":
            share = privacy.probe_share or 0.5
            bound = privacy.probe_clip
            z = privacy.probe_noise_multiplier or z * math.sqrt((1 - share) / share)
        scale = self.expected("cohort") / (privacy.noise_cohort or self.expected("cohort"))
        total = z * bound * scale * self.draws.noise(round, name)
        for i, row in rows.items():
            total = total + clip(self.compress(kind, clip(row, bound), (name, i)), bound)
        if kind == "update" and privacy.clip_quantile:
            count = sum((np.linalg.norm(row) <= bound) - 0.5 for row in rows.values())
            b = 0.5 + (count + expected / 20 * self.draws.noise(round, "/count")[0]) / expected
            self.clip *= math.exp(-0.2 * (b - privacy.clip_quantile))
        return total / expected


class Reference:
    """`batches(purpose, round, client)` gives a client's batches; by default they are full.

    The last `personal` of the first weights stay on the clients.
    """

    def __init__(
        self, experiment, x, data, gradient, batches=None, draws=None, personal=0, contrast=None
    ):
        x, first = np.split(x, [len(x) - personal])
        self.personal, self.own, self.last = defaultdict(lambda: first), {}, {}
        self.e, self.x, self.data, self._gradient = experiment, x, data, gradient
        self._contrast = contrast
        self.draws, self.channels = draws, Channels(experiment, len(data), draws)
        self.undoes = (experiment.algorithm.name, experiment.algorithm.form) == ("auxmom", "undo")
        self.by_example = experiment.privacy.level == "example"
        self.batches = batches or self._full_batches
        zero = np.zeros_like(x)
        self.m, self.seen, self.optimizers = {}, {}, {}
        self.c_i, self.r = defaultdict(lambda: zero), defaultdict(lambda: zero)
        self.c = self.s = self.v = self.mean_r = zero
        self.u = zero + experiment.outer.tau**2
        self.shared_m = self.previous = None

    def _full_batches(self, purpose, round, client):
        count = 1 if purpose == "probe" else self.e.local.steps or self.e.local.epochs
        return [slice(None)] * count * (self.e.algorithm.head_passes if purpose == "head" else 1)

    def whole(self, shared, client):
        return np.concatenate([shared, self.personal[client]])

    def h(self, w, client, rows, noise=None, less=None):
        """∇h_i(w), or ∇h_i(w) − ∇h_i(less). `noise` is DP-SGD's clip, deviation and batch size."""
        decay = 0 if self.e.local.optimizer == "adamw" else self.e.local.weight_decay
        x, y = self.data[client]
        if self.e.attack.kind == "label_flip" and client in self.e.attack.clients:
            y = 2 - y

        def gradient(rows):
            at_less = 0 if less is None else self._gradient(less, x[rows], y[rows])
            return self._gradient(w, x[rows], y[rows]) - at_less

        decayed = decay * (w if less is None else w - less)
        if noise is None:
            return gradient(rows) + decayed
        bound, normal, size = noise
        total = sum(clip(gradient([row]), bound) for row in rows) + normal
        return total / (len(y) if size == "full" else min(size, len(y))) + decayed

    def weights(self, clients):
        mass = {
            i: 1 if self.e.cohort.weighting == "uniform" else len(self.data[i][1]) for i in clients
        }
        return {i: value / sum(mass.values()) for i, value in mass.items()}

    def probe(self, w, round, client, point="x"):
        algorithm, privacy = self.e.algorithm, self.e.privacy
        full = algorithm.name in ("mime", "mimelite")
        rows = np.arange(len(self.data[client][1]))
        rows, noise = rows if full else self.batches("probe", round, client)[0], None
        if self.by_example:
            normal = next(self.draws.example_noise(round, client, "probe", point))
            normal *= privacy.probe_clip * privacy.probe_noise_multiplier
            noise = privacy.probe_clip, normal, "full" if full else algorithm.probe_batch_size
        return self.h(self.whole(w, client), client, rows, noise)[: len(w)]

    def g_f(self, w, round, cohort, point="x"):
        size = self.e.algorithm.probe_clients
        p = self.weights(range(len(self.data)) if size == "all" else cohort)
        rows = {i: self.probe(w, round, i, point) for i in p}
        return self.channels.mean(f"/probe/{point}", "probe", rows, p, round, size)

    def down(self, name, v):
        """What clients decode of a vector in the algorithm's message."""
        return self.channels.compress("probe", v, ("down", name))

    def play(self, round, cohort):
        algorithm, x, channels = self.e.algorithm, self.x, self.channels
        name, p, q = algorithm.name, self.weights(cohort), self.weights(range(len(self.data)))
        probes = name in ("auxmom", "auxmvr", "mime", "mimelite", "naive", "target_only")
        g_f = self.g_f(x, round, cohort) if probes else None
        if name in ("auxmom", "auxmvr"):
            self.refresh_momentum(round, cohort, g_f)
        s = (1 - algorithm.beta) * g_f + algorithm.beta * self.s if "mime" in name else 0
        sent = {"scaffold": self.c, "mime": s, "mimelite": self.s, "naive": g_f, "target_only": g_f}
        message = self.down("x", sent[name]) if name in sent else None
        moves, taus, changes = {}, {}, {}
        for i in cohort:
            moves[i], raw = self.local_steps(round, i, message)
            k, rho = len(raw), self.e.local.momentum
            taus[i] = np.array([(k - rho * (1 - rho**k) / (1 - rho)) / (1 - rho)])
            changes[i] = np.mean(raw, axis=0) - self.c_i[i]
            self.c_i[i], self.r[i] = np.mean(raw, axis=0), self.r[i] + moves[i]
            moves[i] = moves[i] / (taus[i] if name == "fednova" else 1)
            if self.undoes:
                moves[i] = moves[i] + k * self.e.local.lr * self.m[i]
        if name == "local":
            return
        if name == "target_only" and not channels.private:  # the coordinator takes that step
            delta = sum(p[i] * moves[i] for i in cohort)
        else:
            delta = channels.mean("delta", "update", moves, p, round)
        privacy, local = self.e.privacy, self.e.local
        if self.undoes and privacy.probe_share and not privacy.clip_quantile:
            gamma = min(local.lr * (local.steps or local.epochs), privacy.clip / privacy.probe_clip)
            delta = (1 - privacy.probe_share) * delta - privacy.probe_share * gamma * g_f
        share = sum(q[i] for i in cohort)
        share = channels.expected("cohort") / len(q) if channels.private else share
        if name == "fednova":
            delta = delta * channels.mean("tau", "number", taus, p, round)
        if name == "scaffold":
            self.c = self.c + share * channels.mean("c", "probe", changes, p, round)
        if name == "feddyn":
            self.mean_r = self.mean_r + share * delta
            delta = delta + self.mean_r
        self.s, self.previous = s, x
        change = self.e.outer.alpha * self.outer_direction(delta)
        self.x = x + channels.compress("broadcast", change, "x")

    def refresh_momentum(self, round, cohort, g_f):
        a, mvr = self.e.algorithm.a, self.e.algorithm.name == "auxmvr"
        if round == 1:
            self.shared_m = g_f
        elif mvr:
            g_f_before = self.g_f(self.previous, round, cohort, "previous")
            self.shared_m = g_f + (1 - a) * (self.shared_m - g_f_before)
            g_f_before = self.down("previous", g_f_before)
        else:
            self.shared_m = (1 - a) * self.shared_m + a * g_f
        self.sent_m, g_f = self.down("m", self.shared_m), self.down("x", g_f)
        for i in cohort:
            g_i = self.probe(self.x, round, i)
            d = g_f - (clip(g_i, self.e.privacy.probe_clip) if self.undoes else g_i)
            if i not in self.m or (mvr and self.seen[i] != round - 1):
                self.m[i] = d
            elif mvr:
                d_before = g_f_before - self.probe(self.previous, round, i, "previous")
                self.m[i] = d + (1 - a) * (self.m[i] - d_before)
            else:
                self.m[i] = (1 - a) * self.m[i] + a * d
            self.seen[i] = round

    def direction(self, i, step, y, at_y, less_at_x, message):
        algorithm, x = self.e.algorithm, self.x
        match algorithm.name:
            case "auxmom" | "auxmvr" if algorithm.form == "shared":
                return less_at_x + self.sent_m
            case "auxmom" | "auxmvr" if not self.undoes:
                return at_y + self.m[i]
            case "naive" | "target_only" if step == 0:
                return message
            case "fedprox":
                return at_y + algorithm.mu * (y - x)
            case "scaffold":
                return at_y - self.c_i[i] + message
            case "feddyn":
                return at_y + algorithm.mu * (y - x + self.r[i])
            case "mime":
                return (1 - algorithm.beta) * less_at_x + message  # (1 − β)·g_f + β·s
            case "mimelite":
                return (1 - algorithm.beta) * at_y + algorithm.beta * message
        return at_y

    def local_steps(self, round, i, message):
        """Returns the shared weights' move, and their uncorrected gradients."""
        name, shared = self.e.algorithm.name, len(self.x)
        y = self.whole(self.x, i)
        is_shared = np.arange(len(y)) < shared
        if name == "ditto":
            self.own[i], _ = self.descend(round, i, None, self.own.get(i, y), "own")
        if name == "fedrep":
            y, _ = self.descend(round, i, None, y, "head", ~is_shared)
        y, raw = self.descend(round, i, message, y, "steps", is_shared | (name != "fedrep"))
        self.last[i], self.personal[i] = y[:shared], y[shared:]
        return y[:shared] - self.x, [g[:shared] for g in raw]

    def descend(self, round, i, message, y, purpose, moved=True):
        local, algorithm, raw, shared = self.e.local, self.e.algorithm, [], len(self.x)
        kept = local.state == "keep" and (i, purpose) in self.optimizers
        first, second, t = self.optimizers[i, purpose] if kept else (0, 0, 0)
        batches, privacy, noise = self.batches(purpose, round, i), self.e.privacy, None
        normals = self.by_example and self.draws.example_noise(round, i, "update", None)
        x, last = self.whole(self.x, i), self.whole(self.last.get(i, self.x), i)
        for step, rows in enumerate(batches[:1] if algorithm.name == "target_only" else batches):
            if self.by_example:
                normal = next(normals) * privacy.clip * privacy.noise_multiplier
                noise = privacy.clip, normal, local.batch_size
            g, less_at_x = self.h(y, i, rows, noise), self.h(y, i, rows, noise, x)
            if algorithm.name == "fedsam":
                g = self.h(y + algorithm.rho * g / np.linalg.norm(g), i, rows)
            if algorithm.name == "moon":
                inputs = self.data[i][0][rows]
                g = g + algorithm.mu * self._contrast(y, x, last, inputs, algorithm.temperature)
            raw.append(g)
            corrected = self.direction(i, step, y[:shared], g[:shared], less_at_x[:shared], message)
            if purpose == "own":
                corrected = corrected + algorithm.mu * (y[:shared] - self.x)
            g = np.concatenate([corrected, g[shared:]]) * moved
            if local.clip and np.linalg.norm(g) > local.clip:
                g = g * local.clip / np.linalg.norm(g)
            if local.optimizer == "sgd":
                g = first = local.momentum * first + g
            else:
                t, first, second = t + 1, 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
                g = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + local.eps)
                g = g + (local.weight_decay * y if local.optimizer == "adamw" else 0)
            if self.undoes:
                g = g + np.pad(self.m[i], (0, len(y) - shared))
            y = y - local.lr * g * moved
        self.optimizers[i, purpose] = first, second, t
        return y, raw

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
