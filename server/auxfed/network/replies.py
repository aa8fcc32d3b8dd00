"""The coordinator's end of an exchange, which decodes each channel when it is first read."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from aux_opt import HookError, Vectors
from aux_opt.interface.algorithm import overrides
from auxfed.network.dispatch import Dispatcher
from auxfed.network.noise import NoiseSource
from auxfed_client.aggregators.base import Collected, Receiver, TooFewAnswers
from auxfed_client.aggregators.pipeline import Route, probe_name
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Request
from auxfed_common.errors import InputError


@dataclass
class Decoder:
    """What a round's exchanges share. `kept` starts as what the last round left."""

    dispatcher: Dispatcher
    round: int
    kept: Vectors

    @cached_property
    def noise(self) -> NoiseSource:
        trial, dtype = self.dispatcher.trial, self.dispatcher.problem.model.dtype
        correlation = trial.pipeline.correlation
        return NoiseSource(trial.privacy_seeds.noise, self.round, dtype, correlation, self.kept)


class Received:
    """An `aux_opt.Replies`. `probe` has any gradients that came with the answers."""

    def __init__(
        self, decoder: Decoder, request: Request, answers: Answers, probe: Answers | None
    ) -> None:
        self._decoder, self.request, self.answers, self._probe = decoder, request, answers, probe
        self._roles, self._problem = decoder.dispatcher.roles, decoder.dispatcher.problem
        self._trial, self._decoded = decoder.dispatcher.trial, dict[str, Tensor]()
        self._routes = request.task.routes or self._trial.pipeline.channels
        self._private = self._trial.pipeline.protects_clients

    @property
    def _ids(self) -> Indices:
        if self._private:
            raise InputError("privacy: the algorithm reads who answered, which must stay secret")
        return torch.tensor(sorted(client for client, _ in self.answers.visits)).long().numpy()

    @property
    def clients(self) -> list[int]:
        return self._ids.tolist()  # type: ignore[no-any-return]

    @property
    def channels(self) -> list[str]:
        if not (self.answers.visits or self._private):
            raise TooFewAnswers
        sent = self._routes if self._private else self.answers.channels  # which tells of nobody
        return [] if self.request.task.probes else [name for name in self._routes if name in sent]

    @property
    def share(self) -> Tensor:
        population = self._roles.population
        if population.evenly:
            raise InputError(
                "cohort.sampling: the algorithm reads the cohort's share, but a cohort that is "
                "drawn by size is averaged equally, which can't keep a mean over all the clients' "
                "examples"
            )
        if population.is_reweighed:
            raise InputError(
                "data.phases: the algorithm reads the cohort's share to keep a mean over all the "
                "clients, whose weights change with the classes. Set cohort.weighting to uniform"
            )
        if self._private:
            return self._tensor(self._roles.cohort_size / len(population))
        return self._tensor(population.shares(self._ids).sum())

    def mean(self, channel: str) -> Any:
        if channel == "probe" and (self.request.task.probes or channel not in self._routes):
            if "x" not in (gradients := self.gradients()):
                raise HookError("it probed at other points than x, so it must read `gradients()`")
            return gradients["x"]
        route = self._route(channel)
        if type(route.aggregator.find(Collected)) is Collected:
            rows = self.rows(channel)
            if route.keys:
                return {key: self._mean_of_key(channel, key, own) for key, own in rows.items()}
            return torch.tensordot(self.weights(), rows, 1) if route.weighted else rows.mean(0)
        if not route.keys:
            return self.decoded(channel, route, route.shape)
        means, keys = {}, self.weights(channel)
        for key in keys:
            with suppress(TooFewAnswers):  # for a rule
                means[key] = self.decoded(f"{channel}/{key}", route, route.keys[key])
        if keys and not means:
            raise TooFewAnswers
        return means

    def _mean_of_key(self, channel: str, key: Hashable, rows: Tensor) -> Tensor:
        senders = [client for client, _ in self.answers.sent.rows[f"{channel}/{key}"]]
        weights = self.weights()[self._ids.searchsorted(sorted(senders))]
        weights = weights if self._routes[channel].weighted else torch.ones_like(weights)
        return torch.einsum("i,i...", weights / weights.sum(), rows)

    def sum(self, channel: str) -> Tensor:
        if self._route(channel).keys:
            raise HookError(f"the channel {channel!r} has keys, and so only a mean for each")
        return self.share * self.mean(channel)  # type: ignore[no-any-return]

    def rows(self, channel: str) -> Any:
        route = self._route(channel)
        if type(route.aggregator.find(Collected)) is not Collected:
            raise HookError(
                f"it reads the rows of {channel!r}, so it must list that in `collected`"
            )
        if keys := route.keys:
            return {
                k: self.decoded(f"{channel}/{k}", route, keys[k]) for k in self.weights(channel)
            }
        return self.decoded(channel, route, route.shape)

    def weights(self, channel: str | None = None) -> Any:
        if channel is None or not (keys := self._route(channel).keys):
            if self._trial.pipeline.hides_rows:
                raise InputError("aggregation.secure: the algorithm reads each client's weight")
            return self._tensor(self._roles.population.weights(self._ids, self._ids))
        sums = self.answers.sent.sums
        names: dict[Hashable, str] = {key: f"{channel}/{key}/weight" for key in keys}
        return {key: sums[name].clone() for key, name in names.items() if name in sums}

    def buffers(self) -> list[Vectors]:
        if "buffers" not in self._trial.algorithm.collected:
            raise HookError(
                'it reads the clients\' buffers, so it must list "buffers" in `collected`'
            )
        each = (buffers for _, buffers in sorted(self.answers.own_buffers.items()))
        return [{name: value.clone() for name, value in own.items()} for own in each]

    def gradients(self) -> Vectors:
        if self._probe is None:
            raise HookError("it reads g_f from an exchange that took no probe")
        route, points = self._trial.pipeline.probe, self.request.messages[0].points or ["x"]
        return {name: self.decoded(probe_name(name), route, route.shape) for name in points}

    def decoded(self, name: str, route: Route, shape: tuple[int, ...]) -> Tensor:
        """Returns what the route's aggregator makes of a channel: a copy, if a hook will see it."""
        if name not in self._decoded:
            probe, size = name.startswith(probe_name("")) and self._probe, math.prod(shape)
            receiver = Receiver(
                channel=name,
                seed=self.request.seed,
                round=self.request.round,
                noise=partial(self._decoder.noise.draw, name, size),
                expected=self._roles.probe_size if probe else self._roles.cohort_size,
                clip=self.request.clip,
                kept=self._decoder.kept,
            )
            value = route.aggregator.decode((probe or self.answers).sent, receiver)
            self._decoded[name] = value.reshape((*value.shape[:-1], *shape))
        seen = route.kind != "update" or overrides(self._trial.algorithm, "round", "aggregate")
        return self._decoded[name].clone() if seen else self._decoded[name]

    def _route(self, channel: str) -> Route:
        if channel not in self.channels:
            raise HookError(f"it reads {channel!r}, and the clients sent only {self.channels}")
        return self._routes[channel]

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=self._problem.model.dtype)
