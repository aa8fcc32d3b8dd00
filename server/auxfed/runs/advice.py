"""What to tell the user of a run that diverged, or that never trained."""

from collections.abc import Sequence

from auxfed.config.defaults import is_about_drift
from auxfed.config.experiment import Experiment
from auxfed.state.run_state import Record


def on_form(experiment: Experiment) -> str | None:
    """Returns a warning, if the run has a form of AuxMOM that has done harm in its like."""
    algorithm, optimizer = experiment.algorithm, experiment.local.optimizer
    corrects = algorithm.is_aux and algorithm.form != "moves" and is_about_drift(experiment)
    if corrects and algorithm.form != "undo" and experiment.privacy.protects == "client":
        return (
            f"In this form of {algorithm.name}, the probe's noise enters every local step, which "
            "has cost much accuracy. auxmom's form undo is for client-level privacy."
        )
    if not corrects or algorithm.form == "undo" or optimizer not in ("adam", "adamw", "muon"):
        return None
    return (
        f"{algorithm.name} corrects the gradient, which under Adam has often done worse than no "
        "correction. auxmom's form moves is for such optimizers."
    )


def on_divergence(experiment: Experiment, round: int) -> str:
    lr = experiment.local.lr
    knobs = [
        "give local.lr a small value" if isinstance(lr, str) else f"lower local.lr (now {lr:g})"
    ]
    lags = experiment.algorithm.a != 1 and experiment.algorithm.form != "moves"
    if experiment.algorithm.is_aux and lags:
        knobs.append(f"raise algorithm.a (now {experiment.algorithm.a:g}), so corrections lag less")
    knobs.append(f"lower outer.alpha (now {experiment.outer.alpha:g})")
    knobs.append(f"take fewer local.{'epochs' if experiment.local.epochs else 'steps'}")
    if experiment.topology.is_graph and experiment.compression.update.kind:
        knobs.append(f"lower topology.gossip_rate (now {experiment.topology.gossip_rate:g})")
    if experiment.local.clip is None:
        knobs.append("set local.clip")
    if not experiment.data.normalize:
        how = "to a {mean, std} that is public" if experiment.privacy.protects else "to true"
        knobs.append(f"set data.normalize {how}")
    return (
        f"The run diverged in round {round + 1}; the weights of round {round} are "
        "kept. To make it stable:\n" + "\n".join(f"  - {knob}" for knob in knobs)
    )


def on_no_update(experiment: Experiment, records: Sequence[Record]) -> str:
    system, cohort = experiment.system, experiment.cohort
    needy = "secure.threshold" if experiment.aggregation.secure.enabled else "rule"
    causes = {
        f"aggregation.{needy} needs more clients than answered": any(
            "skipped" in r for r in records
        ),
        "local.lr: auto undid the rounds": any(record.get("undone") for record in records),
        "system.dropout": system.dropout,
        "system.late_dropout": system.late_dropout,
        "system.deadline_seconds": system.deadline_seconds,
        "the hours in system.trace": system.trace,
        "asynchrony.max_staleness": experiment.asynchrony.max_staleness is not None,
        "cohort.size, which is only a mean under poisson": cohort.sampling == "poisson",
    }
    found = [cause for cause, applies in causes.items() if applies] or ["cohort.sampling"]
    return f"No round had an update, so the model has learnt nothing. Check: {'; '.join(found)}"
