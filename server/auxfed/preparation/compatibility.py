"""What goes with what. Each feature says what it needs and what it breaks, and the rest follows.

`python -m auxfed.preparation.compatibility` prints docs/combine-features.md.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from aux_opt import Algorithm, Attack
from aux_opt.algorithms.feddyn import FedDyn
from aux_opt.algorithms.gradient_tracking import GradientTracking
from aux_opt.algorithms.mtgc import MTGC
from aux_opt.algorithms.scafcom import Scafcom
from aux_opt.algorithms.scaffold import Scaffold
from aux_opt.interface.algorithm import overrides
from auxfed.config.experiment import Experiment
from auxfed_client.aggregators.base import Aggregator, Collected
from auxfed_client.aggregators.privacy import Private
from auxfed_client.aggregators.robustness import Robust, Watched
from auxfed_client.aggregators.secure import SecureMean
from auxfed_common.errors import InputError


class Need(Flag):
    """Something that holds in a plain run."""

    SUMS = auto()
    CLIPS = auto()
    POISSON = auto()
    NOISE = auto()
    EXAMPLES = auto()
    ROWS = auto()
    NO_BARRIER = auto()
    FORECAST = auto()
    FIXED_COHORT = auto()
    EXACT = auto()
    PROBE_FIRST = auto()
    SGD = auto()
    AUXMOM = auto()
    AVERAGE = auto()
    OWN_DATA = auto()
    CLIENTS_HOLD_F = auto()
    ONE_EXCHANGE = auto()
    CHANCE = auto()
    SENDS_X = auto()
    CLIENT_PRIVACY = auto()
    SECRET_ROWS = auto()
    INTEGERS = auto()
    BARRIER = auto()
    USUAL_ROUND = auto()
    NO_CENTRE = auto()
    ONE_MODEL = auto()
    GRAPH = auto()
    HIERARCHY = auto()
    FIXED_HOLDINGS = auto()
    FIXED_WEIGHTS = auto()


_WORDS = {
    Need.SUMS: "secret rows, since its noise covers only their sum",
    Need.CLIPS: "a clip and noise on all that is sent",
    Need.POISSON: "Poisson sampling, in which no client's part depends on who else came",
    Need.NOISE: "noise on every number that comes from training examples",
    Need.EXAMPLES: "one descent, on gradients that each depend on a single example",
    Need.ROWS: "to combine the rows of every channel itself",
    Need.NO_BARRIER: "clients that never wait for one another, and aren't chosen by the weights",
    Need.FORECAST: "to know a message's size before it is computed",
    Need.FIXED_COHORT: "a cohort of fixed size to go beyond",
    Need.EXACT: "exact and honest measurements, and a Δ about as long as the clients' moves",
    Need.PROBE_FIRST: "a probe ahead of the steps",
    Need.SGD: "local.optimizer: sgd",
    Need.AUXMOM: "algorithm.name: auxmom or auxmvr",
    Need.AVERAGE: "target.kind: average, so that whoever holds f also takes steps",
    Need.OWN_DATA: "helper.kind: own",
    Need.CLIENTS_HOLD_F: "clients that hold f",
    Need.ONE_EXCHANGE: "all of a round's local steps in one exchange",
    Need.CHANCE: "batches that each example joins by chance",
    Need.SENDS_X: "all the clients to be sent the global weights, and nothing else of the model",
    Need.CLIENT_PRIVACY: "privacy.level: client",
    Need.SECRET_ROWS: "a coordinator that sees only sums over several clients",
    Need.INTEGERS: "whole vectors to mask, which aggregation.secure.bits makes shorter",
    Need.BARRIER: "a cohort that answers together",
    Need.USUAL_ROUND: "the usual round and plain means, which each node takes for itself",
    Need.NO_CENTRE: "a round in which no single coordinator sees or steers all the clients",
    Need.ONE_MODEL: "one model on each client, all of it shared",
    Need.GRAPH: "a graph as topology.kind",
    Need.HIERARCHY: "topology.kind: hierarchy",
    Need.FIXED_HOLDINGS: "clients that hold the same examples in every round",
    Need.FIXED_WEIGHTS: "each client's weight in a mean to stay the same",
}


_INTRODUCTION = """# Combine features

Any algorithm goes with any server optimizer, sampler, compressor, rule, attack, topology and level
of privacy, unless this table says otherwise. Such a pair is refused before the run. The table is
generated from what each feature needs and what it breaks.

Among the built-in algorithms, FedNova has a channel of kind number, and FedDF has collected ones.
FedProto, IFCA, HeteroFL, FedRolex, DES-LOC and Streaming DiLoCo have channels with keys. They,
FedSAM, MOON, FedRep, Ditto, pFedMe, Per-FedAvg, APFL, FedBABU, FedALA and `data_parallel` take
steps of their own. Streaming DiLoCo and `data_parallel` split their steps among exchanges. The
rounds of `lora.aggregate` and `lora.ranks` have keys and steps of their own. Those other than
`mean` are collected, and `exact` and `stack` change the buffers. AuxMVR probes at other points, and
MimeLite with the update. The attacks that read honest messages are `ipm`, `alie` and `mimic`.
"""


class Run(NamedTuple):
    """What decides which features are on."""

    e: Experiment
    algorithm: Algorithm
    attack: Attack | None


@dataclass(frozen=True)
class Feature:
    """Something that a run may have. `key` is the setting that a refusal names."""

    name: str
    key: str
    is_on: Callable[[Run], object]
    needs: Need = Need(0)  # noqa: RUF009
    breaks: Need = Need(0)  # noqa: RUF009
    advice: str = ""
    aggregator: type[Aggregator] | None = None
    """The one that it adds, whose properties say more of what it needs and breaks."""

    def conflict(self, other: "Feature") -> Need:
        """Returns what this needs and the other breaks."""
        bounds = self.aggregator and self.aggregator.bounds_sensitivity
        hides = self.aggregator and self.aggregator.hides_rows
        reads = other.aggregator and other.aggregator.needs_rows
        needs = self.needs | (Need.SUMS | Need.CLIPS if bounds else Need(0))
        needs |= Need.SECRET_ROWS if hides else Need(0)
        return needs & (other.breaks | (Need.SUMS | Need.SECRET_ROWS if reads else Need(0)))


def _waits_for_probe(run: Run) -> bool:
    probe = run.algorithm.probe
    return bool(
        probe and (not probe.with_update or overrides(run.algorithm, "probe_at", "gradient"))
    )


def _has_unusual_probe(run: Run) -> bool:
    probe, of_others = run.algorithm.probe, run.e.algorithm.probe_clients != "cohort"
    return bool(probe and (of_others or probe.with_update or overrides(run.algorithm, "probe_at")))


def _changes_classes(run: Run) -> bool:
    return any(phase.classes for phase in run.e.data.phases)


def _has_channel(test: Callable[..., object]) -> Callable[[Run], bool]:
    return lambda run: any(map(test, run.algorithm.channels.values()))


FEATURES = (
    Feature(
        "client-level privacy",
        "privacy",
        lambda run: run.e.privacy.protects == "client",
        needs=Need.POISSON | Need.NOISE | Need.ONE_EXCHANGE | Need.FIXED_HOLDINGS,
        breaks=Need.EXACT | Need.NO_CENTRE,
        aggregator=Private,
    ),
    Feature(
        "example-level privacy",
        "privacy.level",
        lambda run: run.e.privacy.protects == "example",
        needs=Need.EXAMPLES | Need.NOISE | Need.ONE_EXCHANGE | Need.CHANCE | Need.FIXED_HOLDINGS,
        breaks=Need.EXACT,
    ),
    Feature(
        "asynchrony",
        "asynchrony",
        lambda run: run.e.asynchrony.is_on,
        needs=Need.NO_BARRIER | Need.FORECAST | Need.ONE_EXCHANGE,
        breaks=Need.POISSON | Need.PROBE_FIRST | Need.BARRIER,
    ),
    Feature(
        "a robust rule",
        "aggregation.rule",
        lambda run: run.e.aggregation.is_robust,
        needs=Need.ROWS,
        breaks=Need.NO_CENTRE,
        aggregator=Robust,
    ),
    Feature(
        "secure aggregation",
        "aggregation.secure",
        lambda run: run.e.aggregation.secure.enabled,
        needs=Need.INTEGERS | Need.BARRIER,
        breaks=Need.NO_CENTRE,
        aggregator=SecureMean,
    ),
    Feature(
        "a graph",
        "topology.kind",
        lambda run: run.e.topology.is_graph,
        needs=Need.USUAL_ROUND | Need.NO_CENTRE | Need.BARRIER | Need.AVERAGE | Need.ONE_MODEL,
        breaks=Need.SENDS_X | Need.HIERARCHY,
    ),
    Feature(
        "a hierarchy",
        "topology.kind",
        lambda run: run.e.topology.kind == "hierarchy",
        needs=Need.USUAL_ROUND | Need.NO_CENTRE | Need.BARRIER | Need.AVERAGE,
        breaks=Need.SENDS_X | Need.GRAPH,
    ),
    Feature(
        "a star",
        "topology.kind",
        lambda run: run.e.topology.kind == "star",
        breaks=Need.GRAPH | Need.HIERARCHY,
    ),
    Feature(
        "gradient_tracking",
        "algorithm.name",
        lambda run: isinstance(run.algorithm, GradientTracking),
        needs=Need.GRAPH | Need.FIXED_WEIGHTS,
    ),
    Feature(
        "mtgc",
        "algorithm.name",
        lambda run: isinstance(run.algorithm, MTGC),
        needs=Need.HIERARCHY | Need.FIXED_WEIGHTS,
    ),
    Feature(
        "local.lr: auto",
        "local.lr",
        lambda run: run.e.local.lr == "auto",
        needs=Need.AUXMOM | Need.SGD | Need.AVERAGE | Need.OWN_DATA | Need.PROBE_FIRST | Need.EXACT,
        breaks=Need.SECRET_ROWS | Need.NO_CENTRE,
    ),
    Feature(
        "AuxMOM's form moves",
        "algorithm.form",
        lambda run: (run.e.algorithm.name, run.e.algorithm.form) == ("auxmom", "moves"),
        needs=Need.AVERAGE | Need.OWN_DATA,
    ),
    Feature(
        "AuxMOM's form undo",
        "algorithm.form",
        lambda run: (run.e.algorithm.name, run.e.algorithm.form) == ("auxmom", "undo"),
        needs=Need.CLIENT_PRIVACY | Need.AVERAGE | Need.OWN_DATA,
    ),
    Feature(
        "a run without client-level privacy",
        "privacy",
        lambda run: run.e.privacy.protects != "client",
        breaks=Need.CLIENT_PRIVACY,
    ),
    Feature(
        "personal weights",
        "model.personal",
        lambda run: run.e.model.personal or run.algorithm.personal_patterns,
        needs=Need.AVERAGE,
        breaks=Need.ONE_MODEL,
    ),
    Feature(
        "a second model on each client",
        "algorithm",
        lambda run: run.algorithm.keeps_own_model,
        breaks=Need.ONE_MODEL,
    ),
    Feature(
        "over-selection",
        "cohort.extra",
        lambda run: run.e.cohort.extra,
        needs=Need.FIXED_COHORT,
        breaks=Need.POISSON | Need.NO_BARRIER | Need.NO_CENTRE,
    ),
    Feature(
        "power_of_choice",
        "cohort.sampling",
        lambda run: run.e.cohort.sampling == "power_of_choice",
        needs=Need.CLIENTS_HOLD_F,
        breaks=Need.NOISE | Need.POISSON | Need.NO_BARRIER | Need.SECRET_ROWS | Need.NO_CENTRE,
    ),
    Feature(
        "by_size or a selector of your own",
        "cohort.sampling",
        lambda run: run.e.cohort.sampling not in ("uniform", "poisson", "power_of_choice"),
        breaks=Need.POISSON | Need.NO_CENTRE,
    ),
    Feature(
        "poisson sampling",
        "cohort.sampling",
        lambda run: run.e.cohort.sampling == "poisson",
        breaks=Need.NO_BARRIER | Need.FIXED_COHORT,
    ),
    Feature("an attack", "attack.kind", lambda run: run.attack, breaks=Need.EXACT),
    Feature(
        "an attack that reads honest messages",
        "attack.kind",
        lambda run: run.attack and run.attack.omniscient,
        aggregator=Watched,
    ),
    Feature(
        "randk on the updates",
        "compression.update",
        lambda run: run.e.compression.update.kind == "randk",
        breaks=Need.EXACT,
    ),
    Feature(
        "compressed updates or probes",
        "compression",
        lambda run: run.e.compression.update.kind or run.e.compression.probe.kind,
        breaks=Need.INTEGERS,
    ),
    Feature(
        "a compressed broadcast",
        "compression.broadcast",
        lambda run: run.e.compression.broadcast.kind,
        needs=Need.ONE_EXCHANGE | Need.SENDS_X,
    ),
    Feature(
        "lora.aggregate or lora.ranks",
        "lora",
        lambda run: run.e.lora.has_own_round,
        breaks=Need.SENDS_X,
    ),
    Feature(
        "steps that are split among exchanges",
        "algorithm",
        lambda run: run.algorithm.splits_steps,
        breaks=Need.ONE_EXCHANGE,
    ),
    Feature(
        "a stream of examples",
        "local.sampling",
        lambda run: run.e.local.sampling == "stream",
        breaks=Need.CHANCE,
    ),
    Feature(
        "a collected channel",
        "algorithm",
        lambda run: run.algorithm.collected,
        breaks=Need.ROWS | Need.USUAL_ROUND,
        aggregator=Collected,
    ),
    Feature(
        "changes to the buffers",
        "algorithm",
        lambda run: run.algorithm.changed_buffers,
        breaks=Need.NOISE | Need.FORECAST,
    ),
    Feature(
        "a channel with keys",
        "algorithm",
        _has_channel(lambda channel: channel.keys),
        breaks=Need.CLIPS | Need.FORECAST | Need.USUAL_ROUND,
    ),
    Feature(
        "a channel of kind number",
        "algorithm",
        _has_channel(lambda channel: channel.kind == "number"),
        breaks=Need.CLIPS,
    ),
    Feature(
        "a probe that is a barrier",
        "algorithm",
        _waits_for_probe,
        breaks=Need.NO_BARRIER,
        advice=" Use an algorithm without one, or auxmom with algorithm.form: shared",
    ),
    Feature(
        "a running sum over all the clients (scaffold, scafcom or feddyn)",
        "algorithm",
        lambda run: isinstance(run.algorithm, Scaffold | Scafcom | FedDyn),
        needs=Need.FIXED_WEIGHTS,
        breaks=Need.NO_CENTRE,
        advice=" Use gradient_tracking on a graph, mtgc in a hierarchy, or auxmom",
    ),
    Feature(
        "a round, a personalise or a predict of the algorithm's own",
        "algorithm",
        lambda run: overrides(run.algorithm, "round", "personalise", "predict"),
        breaks=Need.USUAL_ROUND,
    ),
    Feature(
        "a probe of other clients, at other points, or with the update",
        "algorithm",
        _has_unusual_probe,
        breaks=Need.USUAL_ROUND,
    ),
    Feature(
        "steps of the algorithm's own",
        "algorithm",
        lambda run: overrides(run.algorithm, "gradient", "train", "take_steps", "train_client"),
        breaks=Need.EXAMPLES,
    ),
    Feature(
        "an algorithm other than auxmom or auxmvr with a probe",
        "algorithm",
        lambda run: not run.algorithm.allows_auto_lr,
        breaks=Need.AUXMOM,
    ),
    Feature(
        "a local optimizer other than SGD",
        "local.optimizer",
        lambda run: run.e.local.optimizer != "sgd",
        breaks=Need.SGD,
    ),
    Feature(
        "a client as the target",
        "target.kind",
        lambda run: run.e.target.kind == "client",
        breaks=Need.AVERAGE | Need.SECRET_ROWS,
    ),
    Feature(
        "the server as the target",
        "target.kind",
        lambda run: run.e.target.kind == "server",
        breaks=Need.AVERAGE | Need.CLIENTS_HOLD_F,
    ),
    Feature(
        "other helpers than the clients' own data",
        "helper.kind",
        lambda run: run.e.helper.kind != "own",
        breaks=Need.OWN_DATA,
    ),
    Feature(
        "a coreset",
        "helper.kind",
        lambda run: run.e.helper.kind == "coreset",
        breaks=Need.EXAMPLES,
    ),
    Feature(
        "MixUp or CutMix",
        "data.augment",
        lambda run: run.e.data.mixes,
        breaks=Need.EXAMPLES,
    ),
    Feature("a run in phases", "data.phases", lambda run: run.e.data.phases, needs=Need.BARRIER),
    Feature(
        "phases that change the classes",
        "data.phases",
        _changes_classes,
        breaks=Need.FIXED_HOLDINGS,
    ),
    Feature(
        "phases that change the classes under cohort.weighting: examples",
        "data.phases",
        lambda run: _changes_classes(run) and run.e.cohort.weighting == "examples",
        breaks=Need.FIXED_WEIGHTS,
        advice=" Set cohort.weighting to uniform",
    ),
)


def conflicts(features: tuple[Feature, ...]) -> Iterator[tuple[Feature, Need, Feature]]:
    """Yields each feature, something that it needs, and another that breaks it."""
    for feature in features:
        for other in features:
            if other is not feature and (broken := feature.conflict(other)):
                yield feature, next(iter(broken)), other


def check(experiment: Experiment, algorithm: Algorithm, attack: Attack | None = None) -> None:
    """Refuses two features that can't go together. The experiment must have its defaults."""
    run = Run(experiment, algorithm, attack)
    for feature, need, other in conflicts(tuple(each for each in FEATURES if each.is_on(run))):
        whose = f" ({experiment.algorithm.name})" if other.key == "algorithm" else ""
        raise InputError(
            f"{feature.key}, {other.key}: {feature.name} needs {_WORDS[need]}, so it can't go with "
            f"{other.name}{whose}.{other.advice}"
        )


def table() -> str:
    """Returns the conflicts, as a table in Markdown."""
    rows: dict[tuple[str, Need], list[str]] = {}
    for feature, need, other in conflicts(FEATURES):
        rows.setdefault((feature.name, need), []).append(other.name)
    lines = [f"| {name} | {_WORDS[need]} | {'; '.join(rows[name, need])} |" for name, need in rows]
    return "\n".join(["| feature | needs | and so is refused with |", "|---|---|---|", *lines])


if __name__ == "__main__":
    print(_INTRODUCTION, table(), sep="\n")
