"""The coordinator's end of the channels: rules and noise coming in, and compression going out."""

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.pipeline.rules import Defence
from auxfed.coordinator.state import Record
from auxfed_client.randomness import Purpose, derive, generator, seed_globals, torch_generator
from auxfed_client.workers.hooks import checked_vector, errors_of
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Sent, stacked
from auxfed_client.workers.pipeline import BUFFERS, Compression, Route, residual_name

_CLIP = "clip"
_CLIP_RANGE = 1e-18, 1e18


class TooFewAnswers(Exception):
    """The round can't go on with the clients that answered, and so changes nothing."""


class Receiver:
    """One round's end of the channels. `kept` starts as what the last round left."""

    def __init__(self, job: Job, round: int, kept: Vectors) -> None:
        self._job, self._pipeline, self._round = job, job.pipeline, round
        self.kept = dict(kept)
        self.clip = kept[_CLIP].item() if _CLIP in kept else None
        """The updates' clip in this round, once it has adapted."""

    def mean(self, name: str, route: Route, sent: Sent, expected: int) -> Tensor:
        """Returns the estimate of a channel's mean. Under privacy, it is over `expected` rows."""
        if route.defence:
            return self._combined(name, route.defence, stacked(sent.rows[name]))
        if (mechanism := route.mechanism(self.clip)) is None:
            return sent.sums.vectors[name].clone()
        noise = self._noise(name, route.size).mul_(mechanism.multiplier * mechanism.clip / expected)
        return noise.add_(sent.sums.vectors.get(name, 0))  # an empty cohort still gets noise

    def adapt_clip(self, sent: Sent, expected: int) -> Record:
        """Steers the next round's clip, if it adapts. Returns what to record of this one's."""
        record: Record = {}
        if self._pipeline.is_private:
            checked, within = sent.rows_checked, sent.rows_within
            record["clipped_fraction"] = (checked - within) / checked if checked else None
        if adaptive := self._pipeline.adaptive:
            routes = (route for route in self._pipeline.channels.values() if route.counted)
            (clip,) = (m.clip for route in routes if (m := route.mechanism(self.clip)))
            noise = adaptive.deviation * self._noise("/count", 1).item()
            share = 0.5 + (sent.rows_within - sent.rows_checked / 2 + noise) / expected
            following = torch.tensor(adaptive.next_clip(clip, share), dtype=torch.float64)
            record["clip"], self.kept[_CLIP] = clip, following.clamp(*_CLIP_RANGE)
        return record

    def message(self, message: Vectors, x: Tensor) -> Vectors:
        """Returns the algorithm's message, as the clients decode it."""
        pipeline, decoded = self._pipeline, dict(message)
        for name, value in message.items():
            if pipeline.message and pipeline.compresses(value, x):
                decoded[name] = self._compressed(pipeline.message, f"/message/{name}", value)
        return decoded

    def weights(self, before: Tensor, after: Tensor) -> Tensor:
        """Returns the new slow weights: the old ones, and their change as the clients decode it."""
        compression = self._pipeline.broadcast
        return (
            before + self._compressed(compression, "/x", after - before) if compression else after
        )

    def _compressed(self, compression: Compression, name: str, value: Tensor) -> Tensor:
        residual = None
        if compression.error_feedback:
            key = residual_name(name)
            residual = self.kept[key] = self.kept.get(key, torch.zeros_like(value)).clone()
        return compression(value, residual, self._job.seed, self._round, name)

    def _combined(self, name: str, defence: Defence, rows: Tensor) -> Tensor:
        key, seed = f"previous/{name}", derive(self._job.seed, Purpose.RULE, self._round)
        previous = self.kept.get(key, torch.zeros_like(rows[0])).clone()
        seed_globals(derive(seed, name))
        with errors_of(defence.rule, f"by the rule, in round {self._round}"):
            found = defence.combine(rows, previous, torch_generator(seed))
            found = None if found is None else checked_vector(found, previous).clone()
        if found is None:
            raise TooFewAnswers
        if defence.rule.remembers and name != BUFFERS:  # their rows start from the last result
            self.kept[key] = found.clone()
        return found

    def _noise(self, name: str, size: int) -> Tensor:
        """Draws standard normals from the noise's seed, the round and the channel."""
        rng = generator(self._job.privacy_seeds.noise, Purpose.NOISE, self._round, name)
        single = self._job.model.dtype == torch.float32
        return torch.from_numpy(rng.standard_normal(size, "float32" if single else "float64"))
