"""The preflight as one task for a worker, whose device it then speaks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed.config.experiment import Experiment
from auxfed.evaluation.choosing import with_metrics
from auxfed.network.base import refuse_changing_buffers
from auxfed.preparation.kernels import choose_kernels
from auxfed.state.run_state import RunState
from auxfed_client.data.names import described
from auxfed_client.data.partition import Indices
from auxfed_client.model.info import ModelInfo
from auxfed_client.preflight import passes
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.trial import Trial
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, attributed_errors


class Findings(NamedTuple):
    plan: Plan
    metrics: tuple[str, ...]
    """Those of the problem's that fit."""
    kernels: str
    """As `execution.kernels` names them."""


@dataclass(frozen=True)
class Preflight:
    """Tries the first model, and chooses the engine and perhaps the kernels."""

    experiment: Experiment
    trial: Trial
    first_state: RunState
    clients: Indices
    """Those that can train."""
    cohort_size: int
    held_out: Mapping[str, NDArray[np.float64]]
    is_new: bool
    chooses_kernels: bool

    def __call__(self, worker: Worker) -> Findings:
        execution, state = self.experiment.execution, self.first_state
        x = state.x.to(worker.device)
        worker.network.load(worker.models(x, {}, state.first_personal, [None]).of(0).weights)
        plan = self._with_engine(worker.working_for(self.trial))
        problem, plan = with_metrics(self.experiment.evaluation, worker, plan, self.held_out)
        kernels: str = execution.kernels
        if self.chooses_kernels:
            tried = worker.with_plan(plan)
            plan, kernels = choose_kernels(tried, self.clients, self.cohort_size, execution)
        if worker.device.type == "cuda":
            whole = torch.cuda.mem_get_info(worker.device)[1]
            plan = replace(plan, device_bytes=whole * execution.gpus_per_worker)
        return Findings(plan, problem.metrics, kernels)

    def _with_engine(self, worker: Worker) -> Plan:
        asked = self.experiment.execution.engine
        problem, pipeline = worker.problem, self.trial.pipeline
        tried = described(passes.preflight_client(worker, self.clients), problem.data.names)
        with attributed_errors(f"on client {tried}, in the preflight"):
            info = passes.examine(worker, self.clients, asked != "loop")
        if pipeline.is_private:  # at the example level, a personal buffer would pass examples on
            kept = () if pipeline.examples else problem.personal.buffers
            refuse_changing_buffers([name for name in info.moving_buffers if name not in kept])
        info = replace(info, must_be_batched=asked == "batched" and self.is_new)
        if asked != "loop" and self.is_new and not (info.obstacle or info.shapes):
            info = replace(info, obstacle="all its batches are very large")
        return replace(worker.plan, info=info, engine=_engine(asked, info))


def _engine(asked: str, info: ModelInfo) -> Literal["loop", "batched"]:
    if asked == "batched" and info.obstacle:
        raise InputError(
            f"execution.engine: batched can't run this model, because {info.obstacle}. "
            "Use auto or loop"
        )
    return "loop" if asked == "loop" or info.obstacle else "batched"
