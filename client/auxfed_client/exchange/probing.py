"""Clients' gradients on the probe's batch."""

from functools import partial, reduce

from torch import Tensor

from aux_opt import Rows
from aux_opt.interface.checks import shaped
from aux_opt.rows import DenseRows
from auxfed_client.caching import cached_property
from auxfed_client.data.batches import SplitStep
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.messages import Cost
from auxfed_client.hooks.draws import engines_turn


class ProbeRows(Rows):
    """Each client's gradient at a point. If only their sum is asked for, none is ever formed.

    It is of f in the probe's own task and under asynchrony, and otherwise of h_i.
    """

    def __init__(self, group: Group, point: Tensor, of_target: bool = False) -> None:
        problem, trial = group.worker.problem, group.worker.trial
        of_target |= group.request.task.probes
        self._group, self._objective = group, problem.target if of_target else problem.helper
        named = group.points.items() if group.request.task.probes else ()
        self._name = next((name for name, own in named if own is point), "x")
        shapes = [problem.size], group.x.shape
        self._point = shaped("local.probe takes", point, *shapes).detach().to(group.x, copy=True)
        held = self._objective.partition.sizes[group.ids].tolist()
        calls, examples = (
            (Cost.f_calls, Cost.f_examples) if of_target else (Cost.h_calls, Cost.h_examples)
        )
        group.costs[:, calls] += 1
        group.costs[:, examples] += [*map(trial.probe_sampler.width, held)]

    @cached_property
    def _rows(self) -> DenseRows:
        with engines_turn():
            return DenseRows(self._group.probe(self._objective, self._name, self._point))

    def dense(self) -> Tensor:
        return self._rows.dense()

    def norms(self) -> Tensor:
        return self._rows.norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        group, worker = self._group, self._group.worker
        own = worker.problem.personal.weights or self._point.ndim == 2
        if own or "_rows" in vars(self) or group.protects(self._objective):
            return self._rows.weighted_sum(weights)
        with engines_turn():
            step = group.probe_batch(self._objective)
            buffers = group.models.client_buffers(len(weights))
            probe = partial(worker.engine.weighted_probe, self._point, buffers=buffers)
            if not isinstance(step, SplitStep):
                return probe(step, weights=weights)
            each = (probe(part, weights=weights[: len(s)] * s) for part, s in step.parts())
            return reduce(Tensor.add_, each)
