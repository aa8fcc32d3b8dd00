"""Deciding a run's noise and its accounts, and refusing what privacy can't cover.

Besides the features that can't be combined with privacy, these are refused at both levels:

- A buffer that training changes, such as BatchNorm's statistics, unless it is personal at the
  client level.
- A noise multiplier between 0 and 0.001, or one that is too small for the `prv` accountant.
- A hook that reads `context.losses`.
- `evaluation.select` and `evaluation.patience`, if the validation examples are the clients' own or
  the target is a client.
- Clients that share examples.

These are refused at the client level:

- A sample of fixed size, which has twice the sensitivity.
- `system.budget_seconds`, which one slow client would use up.
- A `round` that reads who was drawn or who answered, or that uses a channel twice.
- Late dropouts and deadlines, under secure aggregation.

These are refused at the example level:

- Any BatchNorm, and a loss that compares the examples of a batch.
- A weighted mean with one target for each example, however it is written, since the weights cancel
  in a batch of one.
- An algorithm that reads `steps.loss` or the clients' examples, or has a task other than the probe
  and the steps.
- Personal weights with the `shared` forms, Mime or MimeLite.
"""

import logging
import math
from dataclasses import dataclass, field, replace

from aux_opt import Probe
from aux_opt.pipeline.correlation import Correlation
from aux_opt.pipeline.privacy import AdaptiveClip, Gaussian
from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.privacy.accountant import LEAST_MULTIPLIER, Accountant, Release
from auxfed.privacy.accounting import Accounting, ClientAccounting, ExampleAccounting
from auxfed.privacy.schedule import Schedule
from auxfed_client.data.limits import check_size
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial
from auxfed_common.errors import InputError
from auxfed_common.settings.pipeline import PrivacySettings

log = logging.getLogger("auxfed")

_COUNT_NOISE = 1 / 20
"""Of the cohort's size, as Andrew et al. advise."""


@dataclass(frozen=True)
class Noise:
    """A run's clips and noise. As it stands, there is none."""

    channels: dict[str, Gaussian] = field(default_factory=dict)
    """Under client-level privacy, the mechanism of each kind of channel."""
    probe: Gaussian | None = None
    adaptive: AdaptiveClip | None = None
    correlation: Correlation | None = None
    examples: dict[str, Gaussian] = field(default_factory=dict)
    """These two are as in a `Pipeline`."""


def calibrate(
    experiment: Experiment,
    problem: Problem,
    trial: Trial,
    roles: Roles,
    kinds: list[str],
    batch_norm: bool,
) -> tuple[Noise, Accounting | None]:
    """Returns the noise and the accounts of a run whose channels are of these `kinds`."""
    if experiment.privacy.protects and problem.partition.starts[-1] > len(problem.data.train):
        raise InputError(
            "partition.path: clients share training examples, and privacy's accounts assume that "
            "each example has one client. List each row once"
        )
    if experiment.privacy.protects == "client":
        _check_bands(experiment.privacy, problem, trial.algorithm.probe, kinds)
        return _for_clients(experiment, trial.algorithm.probe, roles, kinds)
    if experiment.privacy.protects == "example":
        _check_examples(problem, trial, batch_norm)
        return _for_examples(experiment, problem, trial, roles)
    return Noise(), None


def check_stopping(experiment: Experiment) -> None:
    """Refuses an end, or a best round, that the clients' data would decide without noise."""
    evaluation, level = experiment.evaluation, experiment.privacy.protects
    if level == "client" and experiment.system.budget_seconds:
        raise InputError(
            "system.budget_seconds: one slow client would decide when the run ends, which "
            "client-level privacy can't cover. Set rounds"
        )
    theirs = evaluation.by_client or experiment.partition.kind in ("natural", "file")
    theirs |= experiment.target.kind == "client"  # its labels weigh the validation examples
    if theirs and (evaluation.select or evaluation.patience):
        raise InputError(
            f"evaluation.{'patience' if evaluation.patience else 'select'}: the validation "
            "examples are the clients', or are weighed by them, so those would choose the weights "
            "without any noise. "
            "Under privacy, take the last round's"
        )


def _for_clients(
    experiment: Experiment, probe: Probe | None, roles: Roles, kinds: list[str]
) -> tuple[Noise, Accounting]:
    settings = experiment.privacy
    _check_clients(experiment, roles, kinds)
    population, cohort = _deployment(settings, roles)
    scale, sampled = roles.cohort_size / cohort, roles.cohort_size
    updates = [*kinds]
    updates += ["count"] if settings.clip_quantile is not None else []
    probes = ("probe",) * probe.points if probe and roles.target != "server" else ()
    if probes and roles.target == "average":  # the probed clients contain the cohort
        sampled = roles.probe_size
    if (rate := sampled * cohort / (roles.cohort_size * population)) > 1:
        raise InputError(
            f"privacy.population: a deployment would draw {rate * population:,.0f} clients in a "
            f"round, and it has {population:,}"
        )
    schedule = Schedule.of(settings)
    if schedule.correlation or schedule.separation > 1:
        _check_turns(settings, roles, bool(probes))
        rate = min(1.0, rate * schedule.separation)
    releases = [Release((*updates, *probes), rate)]
    if probes and roles.target == "client":
        releases = [Release(tuple(updates), rate), Release(probes, 1.0)]

    noiseless = settings.noise_multiplier == 0
    count_noise = settings.count_noise
    if count_noise is None:
        count_noise = 0.0 if noiseless else _COUNT_NOISE * cohort
    adaptive = None
    if settings.clip_quantile is not None:
        adaptive = AdaptiveClip(settings.clip_quantile, settings.clip_rate, count_noise)
    given = _multipliers(settings, "probe" in (*updates, *probes))
    given |= {"count": adaptive.multiplier} if adaptive else {}
    accounting = _settled(
        experiment, ClientAccounting(_accountant(settings, given), releases, schedule)
    )
    scale *= schedule.sensitivity

    def scaled(kind: str, factor: float) -> Gaussian:
        mechanism = _mechanism(settings, accounting, kind)
        return replace(mechanism, multiplier=mechanism.multiplier * factor)

    return Noise(
        channels={kind: scaled(kind, scale) for kind in kinds},
        probe=scaled("probe", scale if roles.target == "average" else 1.0) if probes else None,
        adaptive=adaptive and replace(adaptive, deviation=count_noise * scale),
        correlation=schedule.correlation,
    ), accounting


def _for_examples(
    experiment: Experiment, problem: Problem, trial: Trial, roles: Roles
) -> tuple[Noise, Accounting]:
    settings, probe = experiment.privacy, trial.algorithm.probe
    sends, helpers = probe is not None and roles.target != "server", bool(probe and probe.helpers)
    # On its own data, a client's part of g_f is its g_i. Otherwise they are two gradients.
    both = roles.target == "average" and helpers and problem.helper is not problem.target
    gradients = 2 if both else int(sends or helpers)
    probes = ("probe",) * gradients * (probe.points if probe else 0)
    accountant = _accountant(settings, _multipliers(settings, bool(probes)))
    samplers = trial.step_sampler, trial.probe_sampler
    accounting = _settled(
        experiment, ExampleAccounting(accountant, roles, *samplers, probes, helpers)
    )
    kinds = accounting.accountant.multipliers
    examples = {kind: _mechanism(settings, accounting, kind) for kind in kinds}
    return Noise(examples=examples), accounting


def _deployment(settings: PrivacySettings, roles: Roles) -> tuple[int, int]:
    """Returns the population and the cohort that ε is for."""
    population = settings.population or len(roles.population)
    return population, settings.noise_cohort or roles.cohort_size


def _multipliers(settings: PrivacySettings, probes: bool) -> dict[str, float | None]:
    """Returns each kind of message's multiplier, or None where it is to be calibrated."""
    if not probes:
        return {"update": settings.noise_multiplier}
    if settings.probe_clip is None:
        raise InputError(
            "privacy.probe_clip: this algorithm takes gradients besides its steps, as a probe or a "
            "control variate. They need a clip of their own"
        )
    z, own = settings.noise_multiplier, settings.probe_noise_multiplier
    return {"update": z, "probe": z and z * _probe_ratio(settings) if own is None else own}


def _probe_ratio(settings: PrivacySettings) -> float:
    """Returns the probe's multiplier over the update's. Their z⁻² are what they spend."""
    share = settings.probe_share or 0.5
    return math.sqrt((1 - share) / share)


def _accountant(settings: PrivacySettings, given: dict[str, float | None]) -> Accountant:
    for kind, z in given.items():
        if z and z < LEAST_MULTIPLIER:
            raise InputError(
                f"privacy.{_key(settings, kind)}: it is too small for the accountant, which needs "
                f"a multiplier of {LEAST_MULTIPLIER} or more. For no noise and no ε, set it to 0"
            )
    multipliers = {kind: math.nan if z is None else z for kind, z in given.items()}
    return Accountant(multipliers, settings.delta, settings.accountant)


def _key(settings: PrivacySettings, kind: str) -> str:
    if kind == "count":
        return "count_noise"
    own = kind == "probe" and settings.probe_noise_multiplier is not None
    return "probe_noise_multiplier" if own else "noise_multiplier"


def _settled(experiment: Experiment, accounting: Accounting) -> Accounting:
    """Calibrates the noise, if ε is given, and refuses a run that would spend more."""
    settings, accountant = experiment.privacy, accounting.accountant
    if settings.epsilon:
        assert settings.rounds is not None
        ratios = {"update": 1.0, "probe": _probe_ratio(settings)}
        unknown = {
            kind: ratios[kind] for kind, z in accountant.multipliers.items() if math.isnan(z)
        }
        found = accountant.calibrated(
            unknown, accounting.planned(settings.rounds), settings.epsilon
        )
        if found is None:
            fixed = [_key(settings, kind) for kind in accountant.multipliers if kind not in unknown]
            advice = "".join(f", or raise privacy.{key}" for key in fixed)
            advice += ", or try privacy.accountant: prv" if settings.accountant == "rdp" else ""
            raise InputError(
                f"privacy.epsilon: no noise on the updates keeps {settings.rounds:,} rounds within "
                f"{settings.epsilon:g}. Raise it{advice}"
            )
        accountant = found
    if not all(accountant.multipliers.values()):
        log.warning("privacy: a message has no noise, so the run only clips, and has no ε.")
    elif settings.epsilon or settings.accountant == "prv":
        planned = accounting.planned(experiment.rounds)
        if not accountant.can_account(planned):
            raise InputError(
                f"privacy.{'epsilon' if settings.epsilon else 'noise_multiplier'}: the noise is "
                "too small for privacy.accountant: prv, over this many steps. Use rdp"
            )
        if settings.epsilon and (spent := accountant.epsilon(planned)) > settings.epsilon:
            raise InputError(
                f"rounds: {experiment.rounds:,} would spend ε = {spent:.4g}, past the budget of "
                f"privacy.epsilon, {settings.epsilon:g}. The noise is calibrated for "
                f"privacy.rounds, {settings.rounds:,}"
            )
    return replace(accounting, accountant=accountant)


def _mechanism(settings: PrivacySettings, accounting: Accounting, kind: str) -> Gaussian:
    clip = settings.probe_clip if kind == "probe" else settings.clip
    assert clip is not None
    return Gaussian(clip, accounting.accountant.multipliers[kind])


def _check_clients(experiment: Experiment, roles: Roles, kinds: list[str]) -> None:
    settings = experiment.privacy
    population, cohort = _deployment(settings, roles)
    if experiment.cohort.sampling != "poisson" and roles.cohort_size < len(roles.population):
        raise InputError(
            "cohort.sampling: under client-level privacy, a sample of fixed size has twice the "
            "sensitivity that the noise covers. Use poisson, or cohort.size: all"
        )
    if cohort > population:
        key = "noise_cohort" if settings.noise_cohort else "population"
        raise InputError(
            f"privacy.{key}: a cohort of {cohort:,} is more than the population, {population:,}. "
            "Set privacy.population to the deployment's"
        )
    if settings.clip_quantile is not None and "update" not in kinds:
        raise InputError("privacy.clip_quantile: the algorithm has no channel of kind update")


def _check_turns(settings: PrivacySettings, roles: Roles, probes: bool) -> None:
    """Refuses a separation that the cohorts can't keep, or that a probe would break."""
    separation = settings.separation or 1
    key = "bands" if settings.bands == separation else "separation"
    for clients, cohort in (
        _deployment(settings, roles),
        (len(roles.population), roles.cohort_size),
    ):
        if cohort * separation > clients:
            raise InputError(
                f"privacy.{key}: {cohort:,} clients in each of {separation:,} rounds, and none "
                f"twice, are more than the {clients:,} that there are. Set it to "
                f"{clients // cohort:,} or less, or lower cohort.size"
            )
    if probes and (roles.target != "average" or roles.probe_size != roles.cohort_size):
        raise InputError(
            f"privacy.{key}: the probe would ask clients out of their turn. It needs "
            "algorithm.probe_clients: cohort, and a target.kind other than client"
        )


def _check_bands(
    settings: PrivacySettings, problem: Problem, probe: Probe | None, kinds: list[str]
) -> None:
    if settings.noise == "banded" and settings.bands and settings.rounds:
        rows = min(settings.bands, settings.rounds) * (len(kinds) + (probe.points if probe else 0))
        check_size(
            rows * problem.size * problem.model.dtype.itemsize,
            f"privacy.bands: the noise of the last {settings.bands:,} rounds",
            "Use fewer, or privacy.noise: blt",
        )


def _check_examples(problem: Problem, trial: Trial, batch_norm: bool) -> None:
    reason = None
    if batch_norm:
        reason = "BatchNorm mixes the examples of a batch. Use GroupNorm or LayerNorm"
    elif problem.personal.weights and trial.algorithm.costs.gradients_per_step > 1:
        reason = "model.personal would need one for the shared weights and another for the rest"
    if reason:
        raise InputError(f"privacy.level: example clips each example's own gradient, and {reason}")
