"""One round: the algorithm's exchanges on a network, and the state and the record that follow."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
from torch import Tensor, nn

from aux_opt import Correction, HookError, State, Vectors
from aux_opt.transforms import Adaptive, Corrected, Momentum, Step, Transform, chain, lookahead
from auxfed.coordinator.auto_lr import AutoStepSize, BlownUp, StepSize
from auxfed.network.base import Network
from auxfed.network.bill import no_costs
from auxfed.network.dispatch import Dispatcher
from auxfed.network.system import System
from auxfed.privacy.accounting import Accounting
from auxfed.privacy.clipping import adapt_clip
from auxfed.state.run_state import Record, RunState
from auxfed_client.aggregators.base import TooFewAnswers, added
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.engines.own_optimizer import OWN, OwnOptimizer
from auxfed_client.exchange.examples import ExampleSet
from auxfed_client.hooks.running import is_built_in
from auxfed_client.randomness import Purpose, derive, preserved_globals
from auxfed_client.workers.worker import Worker
from auxfed_common.settings.training import OuterSettings


@dataclass(frozen=True)
class Coordinator:
    """Runs rounds. A state goes in and the next comes out. The clients' are staged in the store."""

    dispatcher: Dispatcher
    system: System
    new_network: Callable[..., Network]
    """Takes the arguments of `Network`."""
    run_round: Callable[..., tuple[State, Vectors]]
    """Runs the algorithm on such a network."""
    outer: OuterSettings
    model: nn.Module
    accounting: Accounting | None = None
    measured: Collection[str] = ()
    """Which of drift and momentum_norm to add to the records. Neither changes the weights."""

    def network(self, state: RunState) -> Network:
        """Returns the network of the round after `state`."""
        x = state.x if is_built_in(self.dispatcher.trial.algorithm) else state.x.clone()
        return self.new_network(self.dispatcher, self.system, state, x, bool(self.measured))

    def round(self, state: RunState) -> tuple[RunState, Record]:
        """Runs the round after `state`. Nothing counts until a journal commits it."""
        started, trial = time.perf_counter(), self.dispatcher.trial
        self.dispatcher.store.discard()
        net = self.network(state)
        auto = trial.local.lr == "auto"
        step_size = AutoStepSize(net, state, self.outer) if auto else StepSize(net)
        try:
            state, record = self._attempt(state, net, step_size)
        except (TooFewAnswers, BlownUp) as reason:
            net.discard()
            record = {"clients": [], "local_loss": None}
            if isinstance(reason, TooFewAnswers) and trial.pipeline.rule:
                record["skipped"] = True
        record, kept = record | step_size.record(), state.pipeline
        if self.accounting:
            kept, spent = self.accounting.charge(kept, net.round, net.trained, net.probed)
            record |= spent
        state = replace(
            state,
            round=net.round,
            pipeline=kept,
            participation=net.kept(),
            step_size=step_size.kept(),
        )
        seconds = {"seconds": time.perf_counter() - started}
        return state, {"round": net.round, **record, **net.seconds, **seconds, **net.record()}

    def _attempt(
        self, state: RunState, net: Network, step_size: StepSize
    ) -> tuple[RunState, Record]:
        """Runs the algorithm's round, or raises `TooFewAnswers` or `BlownUp`."""
        net.draw()
        offers: dict[str, Callable[[], object]] = {
            "model": lambda: self.model,
            "population": lambda: len(self.dispatcher.problem.partition),
            "public": partial(self._examples, "server", state, net),
            "validation": partial(self._examples, "validation", state, net),
        }
        optimizer = partial(self._server_step, net.round)
        local_step = partial(self._local_step, net)
        new, recorded = self.run_round(
            net, state, optimizer, local_step, offers, step_size.after_probe
        )
        record = self._record(net) | {name: value.item() for name, value in recorded.items()}
        step_size.check(new._delta, record["local_loss"])
        x = net.broadcast(new.x.detach().to(state.x.dtype))
        record |= adapt_clip(net)
        return replace(
            state,
            x=x,
            buffers=net.buffers,
            algorithm=dict(new),
            outer=new._moments,
            pipeline=net.decoder.kept,
        ), record

    def _record(self, net: Network) -> Record:
        training = [each for answers in net.answers for each in answers.training]
        counted = training
        if self.dispatcher.trial.pipeline.bounds_clients:  # one that diverged spoils nothing
            counted = [each for each in training if math.isfinite(each.loss)]
        loss, weight = sum(t.weight * t.loss for t in counted), sum(t.weight for t in counted)
        record: Record = {"clients": net.used, "local_loss": loss / weight if weight else None}
        sums = reduce(added, (answers.recorded for answers in net.answers), Vectors())
        record |= {name: (value[0] / value[1]).item() for name, value in sums.items()}
        squares = {"drift": "squared_move", "momentum_norm": "squared_offset"}
        for name in self.measured:
            if values := [getattr(each, squares[name]) for each in training]:
                record[name] = math.sqrt(sum(values) / len(values))
        return record

    def _server_step(self, round: int, moments: Vectors, x: Tensor, delta: Tensor) -> Tensor:
        outer, transforms = self.outer, list[Transform]()
        assert outer.alpha is not None
        if outer.is_adaptive:
            transforms = [Adaptive(outer.optimizer, outer.beta, outer.beta2, outer.tau)]
        elif outer.optimizer != "lookahead":
            transforms = [Momentum(outer.beta, nesterov=outer.optimizer == "nesterov")]
        moments |= {name: value.clone() for name, value in moments.items()}
        direction = chain(
            transforms, delta.clone() if transforms else delta, Step(round, x, x, moments)
        )
        return lookahead(x, direction, outer.alpha * outer.schedule.factor(round))

    def _local_step(
        self, net: Network, moments: Vectors, x: Tensor, gradient: Tensor, step: int
    ) -> Tensor:
        trial, y = self.dispatcher.trial, x.clone()[None]
        if trial.has_personal_models or step not in range(trial.step_sampler.common_steps or 0):
            raise HookError("state.descend takes one of local.steps, on a model that is all shared")
        recipe, factors = trial.optimizer, trial.local.factors(net.round)
        lr = trial.local.nominal_lr * factors[step % len(factors)]
        state, own = {}, []
        for name, width in recipe.state_widths(len(x)).items():
            state[name] = moments[name].clone() if name in moments else x.new_zeros(1, width)
        if recipe.own:
            seed = derive(trial.seed, Purpose.OPTIMIZER, net.round, step)
            own = [OwnOptimizer(recipe.own, self._worker.network, moments.get(OWN), seed)]
        LocalOptimizer(recipe.transforms, lr, state, own).step(
            gradient.clone()[None], Step(0, y, x, {}), Corrected(Correction(), len(x))
        )
        if own and (saved := own[0].state()) is not None:
            state[OWN] = saved
        moments |= state
        return y[0]

    def _examples(self, split: str, state: RunState, net: Network) -> ExampleSet | None:
        """Returns the coordinator's own examples of a split, which it evaluates itself."""
        examples = self.dispatcher.problem.data.splits().get(split)
        if examples is None and split == "server":
            raise HookError("context.public needs the algorithm to set public_fraction")
        if examples is None or (split == "validation" and self.accounting):
            return None
        model = self._worker.models(state.x, net.buffers, state.first_personal, [None]).of(0)
        return ExampleSet(self._worker, split, np.arange(len(examples)), model, no_costs(1)[0])

    @cached_property
    def _worker(self) -> Worker:
        plan = replace(self.dispatcher.plan, engine="loop", kernels=None)
        with preserved_globals():
            return Worker(self.dispatcher.problem, plan, "cpu").working_for(self.dispatcher.trial)
