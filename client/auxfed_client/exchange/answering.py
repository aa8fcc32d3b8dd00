"""A chunk's answer to an exchange. It is a pure function of its arguments."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aux_opt import Correction, HookError, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.interface.checks import named
from aux_opt.rows import DenseRows
from auxfed_client.aggregators.pipeline import BUFFERS, probe_name
from auxfed_client.exchange.groups import Group, groups
from auxfed_client.exchange.local import LocalSteps
from auxfed_client.exchange.messages import Answers, Chunk, Request, Training, to_host
from auxfed_client.exchange.probing import ProbeRows
from auxfed_client.exchange.sending import Sending, check_declared, checked_rows
from auxfed_client.hooks.draws import DrawWatch
from auxfed_client.hooks.memory import MemoryCheck
from auxfed_client.hooks.running import is_built_in
from auxfed_client.model.buffers import MergedBuffers, discounted, float_changes
from auxfed_client.numerics import without_tf32
from auxfed_client.workers.states import PROBE_RESIDUALS, Changes
from auxfed_client.workers.trial import Trial
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors, memory_advice

_IN_TRAIN = ("train", "correct", "take_steps", "train_client", "send", "after_send")

Outcome = tuple[Answers, list[Changes]]


def calls_users_hooks(trial: Trial, task: object) -> bool:
    hooks = _IN_TRAIN if task == "train" else [task] if isinstance(task, str) else []
    return not is_built_in(trial.algorithm) and overrides(trial.algorithm, *hooks)


def answer(worker: Worker, request: Request, chunk: Chunk, stored: Sequence[Vectors]) -> Outcome:
    """Runs the request's task on the chunk. Also returns the changes to each client's state."""
    trial, run = worker.trial, partial(_answer, worker, request, chunk, stored)
    if not calls_users_hooks(trial, request.task.function):
        return run()

    def apart_where_needed() -> Outcome:
        """Gives the hooks one client at a time, where the others could reach its result.

        They would through shared random draws. Under client-level privacy no hook may see them.
        """
        if trial.hooks_by_chunk:
            return run()
        draws, protected = DrawWatch(worker.device), trial.pipeline.protects_clients
        alone = protected or worker.plan.engine == "loop" or len(chunk.seats) == 1
        outcome = run(alone, draws)
        return run(True, draws) if draws.drew and not alone else outcome

    memory = MemoryCheck(trial.algorithm, trial.attributes)
    answers, changes = memory.run(apart_where_needed, elsewhere=request.changed_attributes)
    return replace(answers, changed_attributes=frozenset(memory.changed)), changes


def _answer(
    worker: Worker,
    request: Request,
    chunk: Chunk,
    stored: Sequence[Vectors],
    alone: bool = False,
    draws: DrawWatch | None = None,
) -> Outcome:
    worker.begin(training=True)
    worker.engine.take_passes()  # those of other tasks
    answers, changes = Answers(), list[Changes]()
    clips_on_gpu = worker.trial.pipeline.is_private and worker.device.type == "cuda"
    with without_tf32() if clips_on_gpu else nullcontext():
        for group in groups(worker, request, chunk, stored, alone, draws):
            with (
                memory_advice(partial(_to_save_memory, group)),
                attributed_errors(group.hooks.place),
            ):
                answers += (own := _answer_group(group))
                changes += group.states.changes(not own.training, on_host=not chunk.resident)
    return replace(answers, passes=worker.engine.take_passes()), changes


def _to_save_memory(group: Group) -> str:
    if (clients := len(group.ids)) > 1:
        return f"{clients} clients were advanced together. Set execution.chunk_size={clients // 2}"
    key = "algorithm.probe_batch_size" if group.request.task.probes else "local.batch_size"
    on_gpu = group.worker.device.type == "cuda"
    room = "a larger execution.gpus_per_worker" if on_gpu else "fewer execution.workers"
    return f"One client doesn't fit. Set a smaller {key}, or {room}"


def _answer_group(group: Group) -> Answers:
    trial, task = group.worker.trial, group.request.task
    local, sending = LocalSteps(group), Sending(group)
    if task.function == "train" and trial.probes_with_steps:
        _probe_with_steps(group, sending)
    if isinstance(name := task.function, str):
        with group.hooks.running(name):
            returned = getattr(trial.algorithm, name)(group.message, group, local)
            returned = named("what it returns", returned)
        name = "send" if name == "train" and not overrides(trial.algorithm, name) else name
    else:
        returned, name = name(group.message, group, local), name.__name__
    with group.hooks.errors(name):
        _send(group, sending, returned)
        if local.latest or "state" in vars(group):
            group.keep_state()
    if overrides(trial.algorithm, "after_send") and not (task.probes or task.routes):
        with group.hooks.running("after_send"):
            trial.algorithm.after_send(group, sending.delivered)
            if "state" in vars(group):
                group.keep_state()
    answers = _with_training(
        local, sending, Answers(group.visits, group.costs, (*sorted(returned),))
    )
    recorded = {n: _weighted(values, group) for n, values in group.hooks.recorded.items()}
    return replace(answers, sent=sending.sent + local.counts, recorded=recorded)


def _send(group: Group, sending: Sending, returned: Mapping[str, Any]) -> None:
    trial, task = group.worker.trial, group.request.task
    if task.probes:
        if [*returned] != [*group.points]:
            raise HookError(f"it must give the gradients at the points {[*group.points]}")
        for place, (point, value) in enumerate(returned.items()):
            rows = checked_rows(group, point, trial.pipeline.probe, value)
            sending.send(probe_name(point), trial.pipeline.probe, rows, f"{PROBE_RESIDUALS}{place}")
        return
    routes = task.routes or trial.pipeline.channels
    check_declared(returned, routes)
    if not task.routes and trial.sends_every_channel and len(returned) < len(routes):
        raise HookError(f"it must give the channels {sorted(routes)}, not {sorted(returned)}")
    checked = {name: checked_rows(group, name, routes[name], v) for name, v in returned.items()}
    for name, rows in checked.items():
        sending.send(name, routes[name], rows)


def _probe_with_steps(group: Group, sending: Sending) -> None:
    """Sends the part of g_f that travels with the updates. On its own data, that is also g_i."""
    problem, trial = group.worker.problem, group.worker.trial
    rows = ProbeRows(group, group.x, of_target=True)
    if trial.algorithm.probe and trial.algorithm.probe.helpers and problem.helper is problem.target:
        group.gradients = {"x": rows.dense().clone()}  # a hook may overwrite it
    sending.send(probe_name("x"), trial.pipeline.probe, rows, f"{PROBE_RESIDUALS}0")


def _with_training(local: LocalSteps, sending: Sending, answers: Answers) -> Answers:
    """Adds the losses and the buffers of any local steps, and stores the clients' models."""
    group, trial, finite = local.group, local.group.worker.trial, local.store_models()
    if (steps := local.latest) is None or local.losses is None or local.taken is None:
        return answers
    buffers = local.sent.buffers.only(group.buffers)
    if group.is_late:
        buffers = discounted(buffers, group.staleness[:, 0] > 0, group.discounts)
    if route := trial.pipeline.buffers:
        sending.send(BUFFERS, route, DenseRows(float_changes(buffers, group.p.dtype)))
    figures = group.p.new_zeros(4, len(group.ids))
    figures[0], figures[1] = local.taken, local.losses
    if finite is not None:
        figures[1].masked_fill_(~finite, torch.nan)
    if group.request.measure:
        correction = vars(local).get("correction", Correction())
        offset = correction.shift if correction.offset is None else correction.offset
        figures[2] = steps.norms().square() if group.has_x or local.sent.x is not group.x else 0
        figures[3] = 0 if offset is None else offset.square().sum(-1)
    each = zip(group.visits, group.seats, figures.T.tolist(), strict=True)
    own = {}
    if "buffers" in trial.algorithm.collected:
        own = {visit: to_host(buffers.of(place)) for place, visit in enumerate(group.visits)}
    return replace(
        answers,
        training=[Training(visit, seat.weight, *numbers) for visit, seat, numbers in each],
        buffers=MergedBuffers.of(buffers, group.p),
        own_buffers=own,
    )


def _weighted(values: Tensor, group: Group) -> Tensor:
    p = values.new_tensor([seat.weight for seat in group.seats])
    return torch.stack([p @ values, p.sum()])
