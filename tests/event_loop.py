"""FedBuff as a plain event loop. Each client trains when it starts, from a copy of the weights."""

import copy
import math

import numpy as np

from reference import robust

_CLIENT_STATE = ("personal", "own", "last", "optimizers", "c_i", "r")


class EventLoop:
    """Client i takes `seconds[i]`, and is online for the stretches `hours[i]` of each `day`."""

    def __init__(self, reference, draws, seconds, hours=None, day=math.inf):
        self.ref, self.e, self.draws = reference, reference.e, draws
        self.seconds, self.day = seconds, day
        self.hours = hours or [[(0, math.inf)] for _ in seconds]
        self.now, self.round, self.m = 0, 1, None
        self.at_work, self.visits = {}, [0] * len(seconds)

    def leaves(self, i):
        time = self.now % self.day
        return next(
            (self.now - time + end for start, end in self.hours[i] if start <= time < end), None
        )

    def play(self):
        """Runs a round, and returns its clients and their staleness."""
        settings, rng, buffer = self.e.asynchrony, self.draws.starters(self.round), []
        while len(buffer) < settings.buffer:
            due = sorted(i for i, visit in self.at_work.items() if visit["ends"] == self.now)
            if due:
                visit = self.at_work.pop(due[0])
                visit["tau"] = self.round - visit["round"]
                limit = math.inf if settings.max_staleness is None else settings.max_staleness
                if not visit["lost"] and visit["tau"] <= limit:
                    self.accept(visit)
                    buffer.append(visit)
                continue
            idle = [i for i in range(len(self.seconds)) if i not in self.at_work and self.leaves(i)]
            if count := min(len(idle), settings.concurrency - len(self.at_work)):
                for place in rng.choice(len(idle), count, replace=False):
                    self.start(idle[place])
            times = [visit["ends"] for visit in self.at_work.values()]
            if len(self.at_work) < settings.concurrency:
                midnight = self.now - self.now % self.day
                starts = [start for stretches in self.hours for start, _ in stretches]
                times += [
                    t
                    for s in starts
                    for t in (midnight + s, midnight + self.day + s)
                    if t > self.now
                ]
            self.now = min(times)
        self.step(buffer)
        return [visit["client"] for visit in buffer], [visit["tau"] for visit in buffer]

    def start(self, i):
        self.visits[i] += 1
        k, own, name = self.visits[i], copy.copy(self.ref), self.e.algorithm.name
        for state in _CLIENT_STATE:
            setattr(own, state, copy.copy(getattr(self.ref, state)))
        own.e = self.e.override(
            {"local.lr": self.e.local.lr * self.e.local.schedule.factor(self.round)}
        )
        rows = {"g": own.probe(own.x, k, i)} if name in ("auxmom", "mimelite") else {}
        own.sent_m = rows.get("g") if self.m is None else self.m
        move, raw = own.local_steps(k, i, own.c if name == "scaffold" else own.s)
        rows["delta"] = move / (len(raw) if name == "fednova" else 1)
        if name == "scaffold":
            rows["c"], own.c_i[i] = np.mean(raw, axis=0) - own.c_i[i], np.mean(raw, axis=0)
        ends = self.now + self.seconds[i]
        self.at_work[i] = {
            "client": i, "visit": k, "round": self.round, "own": own, "rows": rows, "move": move,
            "steps": len(raw), "ends": min(ends, self.leaves(i)), "lost": ends > self.leaves(i),
        }  # fmt: skip

    def accept(self, visit):
        """Only an update that is used changes its client."""
        i, ref, attack = visit["client"], self.ref, self.e.attack
        for state in _CLIENT_STATE:
            new = getattr(visit["own"], state).items()
            getattr(ref, state).update({k: v for k, v in new if np.ravel(k)[0] in (i, str(i))})
        visit["discount"] = (1 + visit["tau"]) ** -self.e.asynchrony.staleness_exponent
        ref.r[i] = ref.r[i] + visit["discount"] * visit["move"]
        for name, row in visit["rows"].items():
            row = -row if attack.kind == "sign_flip" and i in attack.clients else row
            row = ref.channels.compress("update" if name == "delta" else "probe", row, (name, i))
            visit["rows"][name] = row * (visit["discount"] if name == "delta" else 1)

    def step(self, buffer):
        ref, algorithm, rule = self.ref, self.e.algorithm, self.e.aggregation
        q = ref.weights(range(len(self.seconds)))
        share = sum(q[visit["client"]] for visit in buffer)

        def mean(of):
            if rule.rule == "mean":
                return sum(q[visit["client"]] / share * of(visit) for visit in buffer)
            return robust(rule.rule, np.array([*map(of, buffer)]), rule.tolerate, 0)

        got = {name: mean(lambda v, name=name: v["rows"][name]) for name in buffer[0]["rows"]}
        delta = got["delta"]
        match algorithm.name:
            case "auxmom":
                a = 1 if self.m is None else algorithm.a
                self.m = (1 - a) * (0 if self.m is None else self.m) + a * got["g"]
            case "mimelite":
                ref.s = (1 - algorithm.beta) * got["g"] + algorithm.beta * ref.s
            case "scaffold":
                ref.c = ref.c + share * got["c"]
            case "fednova":
                delta = delta * mean(lambda visit: visit["steps"])
            case "feddyn":
                ref.mean_r = ref.mean_r + share * delta
                delta = delta + ref.mean_r
        change = self.e.outer.alpha * ref.outer_direction(delta)
        ref.x = ref.x + ref.channels.compress("broadcast", change, "x")
        self.round += 1
