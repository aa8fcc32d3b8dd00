"""What a run prints: its settings, its progress, and where its results are."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from auxfed.config.experiment import Experiment
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.monitor.wording import endpoints, summarise, whereabouts
from auxfed.state.run_state import Record
from auxfed_client.data.examples import Encoding
from auxfed_client.data.names import described
from auxfed_client.workers.problem import Problem
from auxfed_common.settings.topology import TopologySettings
from auxfed_common.terminal import printable

_LINES = 20
_QUIET_SECONDS = 30


class ConsoleObserver(Observer[LiveRun]):
    """A progress bar on a terminal, and about twenty plain lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            "round",
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True),
            "left",
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._latest: Record = {}
        self._scored: int | None = None
        """The round whose scores those are."""

    @contextmanager
    def watching(self, run: LiveRun) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            if self._bar.live.is_started:
                self._bar.stop()
            if run.status != "running":
                self._conclude(run, time.monotonic() - began)

    def started(self, run: LiveRun) -> None:
        for heading, text in _overview(run).items():
            self._print(f"{heading:<10} {text}")
        self._print("")
        self._first: tuple[int, float] | None = None
        self._where, self._reduction = run.backend.where, run.backend.reduction
        self._printed = time.monotonic()
        rounds = run.experiment.rounds
        self._task = self._bar.add_task("starting workers", total=rounds, completed=run.state.round)
        if self._console.is_terminal or self._console.is_jupyter:
            self._bar.start()

    def round_done(self, run: LiveRun, record: Record) -> None:
        if self._where != run.backend.where:
            self._where, self._first = run.backend.where, None
            self._print(f"{run.backend.workers} workers on {self._where} have taken over.")
        if run.backend.reduction and not self._reduction:
            self._reduction = run.backend.reduction
            self._print(f"Clients stay on their workers, whose sums go through {self._reduction}.")
        self._scored = record["round"] if "train_loss" in record else self._scored
        for mark in ("undone", "skipped"):
            self._latest.pop(mark, None)
        self._latest |= record
        done, rounds, now = record["round"], run.experiment.rounds, time.monotonic()
        if (budget := run.experiment.system.budget_seconds) and run.state.clock:
            rounds = max(done, round(min(rounds, done * budget / run.state.clock)))
        self._first = self._first or (done, now)
        if self._bar.live.is_started:
            summary = printable(summarise(self._latest))
            self._bar.update(self._task, total=rounds, completed=done, description=summary)
        elif done % -(-rounds // _LINES) == 0 or now - self._printed > _QUIET_SECONDS:
            pace = record["seconds"]
            if done > self._first[0]:
                pace = (now - self._first[1]) / (done - self._first[0])
            left = timedelta(seconds=round(pace * (rounds - done)))
            self._print(f"round {done}/{rounds}  {summarise(record)}  {left} left")
            self._printed = now

    def evaluated_late(self, run: LiveRun, scores: Record) -> None:
        self._latest, self._scored = self._latest | scores, run.state.round

    def _print(self, line: str) -> None:
        self._console.print(printable(line, self._console.file))

    def _conclude(self, run: LiveRun, seconds: float) -> None:
        ending = f"{run.status.capitalize()} after round {run.state.round}, in {seconds:.1f} s"
        old = self._scored and self._scored != run.state.round
        when = f"  (scores from round {self._scored})" if old else ""
        self._print(f"{ending}.  {summarise(self._latest)}{when}".rstrip())
        if goal := (selection := run.journal.selection).goal:
            name = goal.record.replace("_", " ")
            if selection.best is None:
                self._print(f"No round is the best, since the {name} was never defined.")
            else:
                waited = f", and {selection.waited} evaluations since have been no better"
                best = f"Round {selection.round} has the best {name}, {selection.best.value:.4g}"
                self._print(f"{best}{waited if selection.exhausted else ''}.")
        if run.out:
            for line in whereabouts(run.out, run.status, run.state.round):
                self._print(line)


def _pipeline(run: LiveRun) -> dict[str, str]:
    """Describes those of privacy, compression, the rule and the attack that are on."""
    experiment, pipeline, lines = run.experiment, run.trial.pipeline, {}
    if accountant := run.accountant:
        privacy = experiment.privacy
        noise = ", ".join(f"{z:g} ({kind})" for kind, z in accountant.multipliers.items())
        lines["privacy"] = f"for each {privacy.level}, at δ = {privacy.delta:g}; z = {noise}"
        if privacy.noise != "independent":
            bands = f"{privacy.bands} bands" if privacy.noise == "banded" else "a BLT"
            lines["privacy"] += f"; noise correlated by {bands}"
        if privacy.separation:
            lines["privacy"] += f"; visits {privacy.separation:,} or more rounds apart"
        if privacy.noise_cohort or privacy.population:
            lines["privacy"] += "; ε is a deployment's, and not this run's"
        if earlier := " and ".join(map(str, run.earlier_privacy)):
            lines["privacy"] += f"; model.weights has spent {earlier}"
    if used := [f"{key}: {each.kind}" for key, each in experiment.compression if each.kind]:
        lines["compress"] = ", ".join(used)
    if defence := pipeline.rule and pipeline.rule.defence:
        before = f" after {defence.before}" if defence.before else ""
        lines["rule"] = f"{experiment.aggregation.rule}{before}, tolerating {defence.f}"
    if (secure := experiment.aggregation.secure).enabled:
        lines["secure"] = f"SecAgg+, {secure.bits} bits within ±{secure.range:g}"
        lines["secure"] += f", {secure.neighbours} neighbours, threshold {secure.threshold:.3g}"
    if pipeline.attack:
        lines["attack"] = f"{experiment.attack.kind}, by {len(pipeline.attackers):,} clients"
    return lines


def _topology(settings: TopologySettings) -> dict[str, str]:
    if settings.kind == "hierarchy":
        groups = settings.groups if isinstance(settings.groups, int) else len(settings.groups or ())
        return {"topology": f"{groups:,} edge servers, which meet every {settings.every:,} rounds"}
    details = {"random": f", of degree {settings.degree}", "file": f", {settings.path}"}
    rate = f"; gossip rate {settings.gossip_rate}" if settings.gossip_rate != 1 else ""
    graph = f"{settings.kind}{details.get(settings.kind, '')}{rate}"
    return {"topology": graph} if settings.is_graph else {}


def _cohort(run: LiveRun) -> str:
    cohort, size = run.experiment.cohort, f"{run.roles.cohort_size:,}"
    how = "" if cohort.sampling in ("uniform", "poisson") else f", chosen by {cohort.sampling}"
    if at_work := run.experiment.asynchrony.concurrency:
        return f"{size} arrivals, with {at_work:,} clients at work{how}"
    if cohort.extra:
        return (
            f"the first {size} of {run.roles.cohort_size + cohort.extra:,} clients to answer{how}"
        )
    varies = cohort.sampling == "poisson" and cohort.size != "all"
    return f"{'about ' if varies else ''}{size} clients{how}"


def _target(run: LiveRun) -> str:
    if run.roles.target == "client":
        return f"client {described(run.roles.target_clients.ids[0], run.problem.data.names)}"
    return "the clients' average" if run.roles.target == "average" else "the server set"


def _encoding(encoding: Encoding) -> str:
    counts = {"missing values filled": encoding.filled_cells, "rows dropped": encoding.dropped_rows}
    counts |= {f"codes for {name}": len(words) for name, words in encoding.codes.items()}
    return "".join(f"; {count:,} {what}" for what, count in counts.items() if count)


def _scenario(experiment: Experiment, problem: Problem) -> dict[str, str]:
    """Names the shifts and the phases, and any held-out split that doesn't follow them."""
    parts = [*dict.fromkeys(key for phase in experiment.phases for key in phase.shift.keys_in_use)]
    parts += [f"{len(problem.phases)} phases"] if problem.phases else []
    which, splits = experiment.partition.shift_held_out, problem.data.held_out().items()
    is_shared = which == "own" and experiment.target.kind != "client"
    plain = [name for name, (_, own) in splits if which == "none" or (is_shared and own is None)]
    note = f"; the {' and '.join(plain)} examples stay as they are" if plain else ""
    return {"scenario": ", ".join(parts) + note} if parts else {}


def _overview(run: LiveRun) -> dict[str, str]:
    experiment, problem, plan = run.experiment, run.problem, run.plan
    algorithm, local, execution = experiment.algorithm, experiment.local, experiment.execution
    sizes = problem.partition.sizes
    counts = ", ".join(f"{len(each):,} {name}" for name, each in problem.data.splits().items())
    own = algorithm.args | {key: getattr(algorithm, key) for key in algorithm.parameters()}
    details: list[str] = [algorithm.form] if algorithm.is_aux else []
    details += [f"{key} = {value}" for key, value in own.items()]
    name = f"{algorithm.name} ({', '.join(details)})" if details else algorithm.name
    for section in (experiment.sync, experiment.lora):
        changed = section.model_dump(exclude_defaults=True).items()
        name += "".join(f", {key} = {value}" for key, value in changed)
    batch = f"{local.accumulate} × " * (local.accumulate > 1) + f"{local.batch_size}"
    work = f"{' or '.join(map(str, local.work))} {'epochs' if local.epochs else 'steps'}"
    why = f", since {plan.info.obstacle}" if plan.info.obstacle else ""
    why_not = f", since {plan.info.kernel_obstacle}" if plan.info.kernel_obstacle else ""
    resumed = f", resuming after round {run.state.round}" if run.state.round else ""
    lr = local.lr if local.lr == "auto" else f"{run.trial.local.nominal_lr:g}"
    personal = (
        f", of which {problem.personal.weights:,} are personal" if problem.personal.weights else ""
    )
    packed = problem.data.packed
    blocks = f" of {packed.length:,} tokens, by the tokenizer {packed.tokenizer}" if packed else ""
    return {
        "data": f"{counts} examples{blocks}{_encoding(problem.data.encoding)}",
        "clients": f"{len(sizes):,}, {experiment.partition.kind}, "
        f"with {sizes.min():,} to {sizes.max():,} examples each",
        **_scenario(experiment, problem),
        "model": f"{run.model_name}, {problem.layout.size:,} trainable weights{personal}",
        "algorithm": name,
        "losses": f"f is {_target(run)}; helpers: {experiment.helper.kind}",
        "rounds": f"{experiment.rounds:,}, of {_cohort(run)}{resumed}",
        **_topology(experiment.topology),
        "local": f"{work} of {local.optimizer}, batch {batch}, η = {lr}",
        "outer": f"{experiment.outer.optimizer}, α = {experiment.outer.alpha:g}",
        **_pipeline(run),
        "execution": f"{run.backend.device} on {run.backend.where}, "
        f"in chunks of {execution.chunk_size}; {plan.engine} engine{why}",
        "kernels": f"auxfed's, {execution.kernels}" if plan.kernels else f"PyTorch's{why_not}",
    } | endpoints(experiment.monitor)
