"""Trains every pair of twins on one pool, and sums each case up."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from aux_opt import bounds
from aux_opt.bounds import Bound
from auxfed.backends.opening import coordinating, one_worker, open_pool
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.preparation.data import Datasets, Objects
from auxfed.preparation.setup import prepare
from auxfed.studies.stability.cases import Case
from auxfed.studies.stability.convex import Convex, analyse, obstacle
from auxfed.studies.stability.twins import Outcome, Study, measure
from auxfed_common.errors import InputError
from auxfed_common.settings.pipeline import PIPELINE_SECTIONS
from auxfed_common.usercode import bundle


@dataclass(frozen=True)
class Finding:
    """What one case of a study measured, and the bounds that apply to it."""

    case: Case
    convex: Convex | None
    steps: int | None
    """T·k."""
    measured: dict[str, tuple[float, float]]
    """Each quantity's mean over the pairs, and its standard error."""
    bounds: dict[str, Bound] = field(default_factory=dict)
    unbounded: dict[str, str] = field(default_factory=dict)
    """Why each of the other theorems doesn't apply."""


def study(cases: Sequence[Case]) -> Iterator[Finding]:
    experiment, datasets = cases[0].experiment, Datasets()
    with coordinating(experiment) as code:
        prepared = [_prepare(case, datasets) for case in cases]
        pairs = [(i, pair) for i, c in enumerate(cases) for pair in range(c.settings.replacements)]
        with open_pool(experiment.execution, bundle(code), len(pairs)) as pool:
            outcomes = pool.map(measure, [each for each, _, _ in prepared], pairs)
            for case, each in zip(cases, prepared, strict=True):
                yield _summarise(case, *each, list(islice(outcomes, case.settings.replacements)))


def _prepare(case: Case, datasets: Datasets) -> tuple[Study, Convex | None, str | None]:
    if case.experiment.target.kind == "server":
        raise InputError(
            "target.kind: twins differ in a client's example, and f must be the clients'"
        )
    sections = {"asynchrony", "topology", "sync", *PIPELINE_SECTIONS}
    for name in case.experiment.model_dump(include=sections, exclude_defaults=True):
        raise InputError(f"{name}: a stability study is of plain rounds, so leave this section out")
    if case.experiment.data.phases:
        raise InputError("data.phases: twins differ in one example of a fixed set, so leave it out")
    if isinstance(with_defaults(case.experiment).local.lr, str):
        raise InputError("local.lr: twins take the same steps, so a stability study needs a number")
    experiment, n = case.experiment.override(one_worker("cpu")), case.settings.examples
    setup = prepare(experiment, Objects(), datasets.read(experiment))
    if not setup.plan.info.per_example:
        raise InputError("loss: a stability study needs a loss with one value per example")
    if setup.trial.has_personal_models:
        raise InputError("model.personal, algorithm.name: a stability study is of one shared model")
    convex = analyse(
        setup.problem,
        setup.trial.optimizer.coupled.rate,
        setup.network.module,
        setup.roles.target_clients,
    )
    reason = obstacle(setup.experiment, convex, n)
    if rule := case.settings.rule:
        try:
            lr, k, rounds = _schedule(rule, setup.experiment, n, convex, reason)
        except ValueError as error:
            raise InputError(f"stability.rule: {rule} doesn't apply: {error}") from None
        experiment = experiment.override({"local.lr": lr, "local.steps": k, "rounds": rounds})
        setup = prepare(experiment, Objects(), datasets.read(experiment))
    return Study(setup, n, traced=reason is None), convex, reason


def _schedule(
    rule: str, experiment: Experiment, n: int, convex: Convex | None, reason: str | None
) -> bounds.Schedule:
    if reason or convex is None or convex.optimal_risk is None:
        raise ValueError(reason or "the optimal risk couldn't be found")
    local, alpha = experiment.local, experiment.outer.alpha
    b, smoothness = int(local.batch_size), convex.smoothness
    assert local.common_steps and alpha
    if rule == "theorem_6":
        return bounds.theorem_6(n=n, b=b, alpha=alpha, L=smoothness, mu=convex.strong_convexity)
    optimum = convex.optimal_risk
    return bounds.corollary_4(n=n, b=b, k=local.common_steps, L=smoothness, optimal_risk=optimum)


def _summarise(
    case: Case, study: Study, convex: Convex | None, reason: str | None, outcomes: list[Outcome]
) -> Finding:
    experiment = study.setup.experiment
    optimum = convex.optimal_risk if convex and convex.optimal_risk is not None else math.nan
    samples = {
        "l1": [o.distance for o in outcomes],
        "l2_squared": [o.distance * o.distance for o in outcomes],
        "gap": [o.risk - o.training_risk for o in outcomes],
        "excess": [o.risk - optimum for o in outcomes],
        "averaged_excess": np.array([o.averaged_risk for o in outcomes], float) - optimum,
    }
    with np.errstate(all="ignore"):  # twins that diverge have no finite distance
        measured = {
            name: (float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(outcomes))))
            for name, values in samples.items()
        }
    steps = experiment.local.common_steps and experiment.local.common_steps * experiment.rounds
    if reason or convex is None:
        return Finding(case, convex, steps, measured, unbounded={"Theorems 2 and 5": str(reason)})
    finding = Finding(case, convex, steps, measured)
    risks = torch.stack([o.fast_risks for o in outcomes if o.fast_risks is not None]).mean(0)
    given: dict[str, Any] = {"n": study.examples, "b": experiment.local.batch_size}
    given |= {"alpha": experiment.outer.alpha, "lr": experiment.local.lr, "L": convex.smoothness}
    theorems: dict[str, Callable[..., Bound]] = {"Theorem 2": bounds.theorem_2}
    if convex.strong_convexity:
        theorems["Theorem 5"] = partial(bounds.theorem_5, mu=convex.strong_convexity)
    for name, theorem in theorems.items():
        try:
            finding.bounds[name] = theorem(risks, **given)
        except ValueError as error:
            finding.unbounded[name] = str(error)
    return finding
