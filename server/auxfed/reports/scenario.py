"""The report's sections on scenarios: each client's shift in each phase, and its local work."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from auxfed.reports import figures
from auxfed.reports.runs import Group, Run
from auxfed.reports.section import Section
from auxfed.reports.table import Table
from auxfed_common.settings.scenario import Phase, ShiftSettings, dealt, from_first_round
from auxfed_common.settings.training import LocalSettings

_MOST_ROWS, _MOST_SCENARIOS = 12, 10
_CHARACTERS = 130
"""How many fit across the figure's timeline."""
_HELD_OUT = {
    "own": "A client's own test and validation examples follow it. Shared ones stay as they are.",
    "all": "All the test and validation examples follow a client.",
    "none": "The test and validation examples stay as they are.",
}


@dataclass(frozen=True)
class _Scenario:
    phases: list[Phase]
    local: LocalSettings
    clients: int
    held_out: str

    @classmethod
    def of(cls, run: Run) -> "_Scenario":
        given, keys = run.settings, ShiftSettings.known_keys()
        shift = ShiftSettings(**{key: given[f"partition.shift.{key}"] for key in keys})
        phases = from_first_round([Phase(**each) for each in given["data.phases"]], shift)
        local = LocalSettings(steps=given["local.steps"], epochs=given["local.epochs"])
        local = local if local.differs_by_client else LocalSettings()
        return cls(phases, local, given["partition.clients"], given["partition.shift_held_out"])

    @property
    def changes_examples(self) -> bool:
        return any(phase.classes or phase.shift.keys_in_use for phase in self.phases)

    @property
    def period(self) -> int:
        """After how many clients all the lists have come round again."""
        lists = [self.local.work, *(values for p in self.phases for _, values in p.shift)]
        return min(self.clients, math.lcm(*(len(values) or 1 for values in lists)))


def scenario_sections(groups: Sequence[Group]) -> Iterator[Section]:
    """Yields a section for each distinct scenario that has shifts, phases or unequal work."""
    found: dict[str, tuple[_Scenario, list[Group]]] = {}
    for group in (group for group in groups if "data.phases" in group.settings):
        scenario = _Scenario.of(group.runs[0])
        if scenario.changes_examples or scenario.local.differs_by_client:
            found.setdefault(repr(scenario), (scenario, []))[1].append(group)
    for scenario, own in [*found.values()][:_MOST_SCENARIOS]:
        rounds = max(1, *(run.rounds for group in own for run in group.runs))
        shown = min(scenario.period, _MOST_ROWS)
        names = [own[0].runs[0].client_name(client) for client in range(shown)]
        note = "" if len(own) == len(groups) else f"Of {'; '.join(g.name for g in own)}. "
        note += f"The first {shown} of {scenario.clients:,} clients. " * (shown < scenario.clients)
        note += "The others repeat them in turn. " * (shown == scenario.period < scenario.clients)
        note += _HELD_OUT[scenario.held_out] * scenario.changes_examples
        table = _table(scenario, names)
        yield Section("What each client sees", note, _figure(scenario, names, rounds), data=table)


def _in_words(shift: ShiftSettings, client: int) -> str:
    """Describes one client's shift."""
    own: dict[str, Any] = {key: dealt(values, client) for key, values in shift if values}
    forms = {
        "rotate": "rotated by {:g}°",
        "input_noise": "input noise {:g}",
        "label_noise": "{:.3g} of the labels wrong",
        "permute_labels": "its own permutation of the labels"
        if own.get("permute_labels") is True
        else "permutation {} of the labels",
        "function": "{}",
    }
    return ", ".join(forms[key].format(value) for key, value in own.items() if value) or "no shift"


def _classes(phase: Phase) -> str:
    return ", ".join(map(str, phase.classes or ["all"]))


def _table(scenario: _Scenario, names: Sequence[str]) -> Table:
    work = scenario.local.work
    unit = ["epochs" if scenario.local.epochs else "steps"] if work else []
    rows = [
        [name, phase.round, _classes(phase), _in_words(phase.shift, client)]
        + [dealt(work, client) for _ in unit]
        for client, name in enumerate(names)
        for phase in scenario.phases
    ]
    return Table(["client", "from round", "classes", "shift", *unit], rows)


def _figure(scenario: _Scenario, names: Sequence[str], rounds: int) -> str:
    """Draws a row for each client across the rounds, and beside it the client's local work."""
    has_classes, work = any(phase.classes for phase in scenario.phases), scenario.local.work
    with figures.styled():
        figure = Figure((9.6, 0.8 + 0.42 * (len(names) + has_classes)), layout="constrained")
        widths = [6, 1] if work else [1]
        timeline, *bars = figure.subplots(
            1, len(widths), sharey=True, squeeze=False, width_ratios=widths
        )[0]
        _draw_phases(timeline, scenario.phases, len(names), rounds, has_classes)
        labels = ["classes"] * has_classes + [figures.label(name, 20) for name in names]
        timeline.set_yticks(range(-has_classes, len(names)), labels)
        timeline.set(xlabel="round", ylabel="client", xlim=(0.5, rounds + 0.5))
        timeline.set_ylim(len(names) - 0.5, -0.5 - has_classes)
        for panel in bars:
            counts = [dealt(work, client) for client in range(len(names))]
            panel.bar_label(panel.barh(range(len(names)), counts, color="#999999"), padding=2)
            panel.set_xlabel("local epochs" if scenario.local.epochs else "local steps")
            panel.margins(x=0.25)
        for panel in (timeline, *bars):
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return figures.svg(figure)


def _draw_phases(
    panel: Axes, phases: Sequence[Phase], clients: int, rounds: int, has_classes: bool
) -> None:
    """Gives each distinct shift a colour, and its words where they fit."""
    palette = mpl.colormaps["Pastel2"]
    colours: dict[str, Any] = {"no shift": "#f2f2f2"}
    reached = [phase for phase in phases if phase.round <= rounds]
    for phase, stop in zip(reached, [*(p.round for p in reached[1:]), rounds + 1], strict=True):
        length = stop - phase.round
        cells = {client: _in_words(phase.shift, client) for client in range(clients)}
        for words in cells.values():
            colours.setdefault(words, palette((len(colours) - 1) % palette.N))
        for row, words in (cells | ({-1: _classes(phase)} if has_classes else {})).items():
            fill, edge = (colours[words], "white") if row >= 0 else ("white", "#999999")
            panel.barh(row, length, 0.9, phase.round - 0.5, color=fill, edgecolor=edge)
            if (room := _CHARACTERS * length // rounds) > 3:
                lines = textwrap.wrap(words, room, max_lines=2, placeholder="…")
                text, middle = "\n".join(map(figures.label, lines)), (phase.round + stop - 1) / 2
                panel.text(middle, row, text, ha="center", va="center", fontsize=7.5)
