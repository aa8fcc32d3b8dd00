"""Says which docstrings make up each page of the reference.

`python -m doctools.reference` writes the pages in docs/reference.
"""

from collections.abc import Callable, Iterator
from importlib import import_module

import aux_opt
import auxfed
from aux_opt import pipeline
from aux_opt.algorithms.auxmom import AsynchronousAuxMOM
from aux_opt.algorithms.lora import FederatedLoRA
from aux_opt.algorithms.streaming import StreamingDiLoCo
from aux_opt.layout import Part
from aux_opt.pipeline import attacks, compressors, rules
from auxfed.config.flower import ReplaySettings
from auxfed.studies.stability.cases import StabilitySettings
from auxfed.sweeps.spec import SweepSettings
from auxfed_client.data import synthetic
from auxfed_client.model import metrics
from auxfed_common.settings import reading
from auxfed_common.settings.base import Settings
from auxfed_common.settings.scenario import ShiftSettings
from doctools import ROOT, commands, docstrings, interface, methods, prometheus, settings

FOLDER = ROOT / "docs/reference"
_NOTICE = "<!-- `make generated` writes this page from docstrings. Edit those instead. -->"
_OPTIMIZERS = ("Lookahead", "AuxMOM", "AuxMVR")
_DATA, _MODEL = "auxfed_client.data", "auxfed_client.model"
_INTERFACE, _RUN_STATE = "aux_opt.interface", "auxfed.state.run_state"

Paragraphs = Iterator[str]


def _topic(title: str, *modules: str) -> Paragraphs:
    """Yields a section with what these modules' docstrings say after their first paragraphs."""
    yield f"## {title}"
    yield from map(docstrings.details, modules)
    yield docstrings.source_link(modules[0])


def _options(section: type[Settings]) -> Paragraphs:
    """Yields a list of the keys that a source takes in `data.args`."""
    entries = {}
    for name, field in section.model_fields.items():
        label = settings.label(name, field.annotation, field.metadata, field.default)
        entries[label] = settings.meaning(section, name)
    yield from ("It takes these keys in `data.args`:", docstrings.bullets(entries))


def _public(package: str, names: list[str]) -> Paragraphs:
    for name in names:
        value = getattr(import_module(package), name)
        if hasattr(value, "__qualname__") and docstrings.is_ours(value):
            yield from interface.describe(f"{package}.{name}", value)
        else:
            yield from interface.constant(f"{package}.{name}", "aux_opt.interface.declarations")


def _settings() -> Paragraphs:
    yield from ("# The experiment file", docstrings.details("auxfed.config"))
    yield "A key that shows no default is unset, empty, or chosen as its description says."
    yield "## The run"
    sections = settings.Sections({ShiftSettings: "partition.shift"})
    yield from sections.fields(auxfed.Experiment, "")
    yield from sections.describe(SweepSettings, "sweep")
    yield from sections.describe(StabilitySettings, "stability")
    yield "## Keys of single algorithms"
    yield from methods.algorithm_keys()


def _commands() -> Paragraphs:
    yield "# Commands"
    yield from commands.describe()
    yield from _topic("Exit status", "auxfed_common.errors")


def _python() -> Paragraphs:
    yield "# The Python interface"
    yield "These are all the public names of `auxfed`. Every submodule is private."
    yield from _public("auxfed", sorted(auxfed.__all__, key=lambda name: name[0].isupper()))


def _hooks() -> Paragraphs:
    yield from ("# Hooks, and what they are given", docstrings.text(docstrings.module(_INTERFACE)))
    names = {*aux_opt.__all__} - {"bounds", "Algorithm", *_OPTIMIZERS}  # type: ignore[attr-defined]
    yield from _public("aux_opt", ["Algorithm", *sorted(names)])
    yield from interface.describe("Part", Part)


def _optimizers() -> Paragraphs:
    yield "# Optimizers and bounds"
    yield from _public("aux_opt", [*_OPTIMIZERS])
    yield from ("## `aux_opt.bounds`", docstrings.text(docstrings.module("aux_opt.bounds")))
    yield from _public("aux_opt.bounds", aux_opt.bounds.__all__)


def _algorithms() -> Paragraphs:
    yield from ("# Algorithms", docstrings.details("aux_opt.algorithms"))
    yield "The server optimizers' equations are under [`outer`](settings.md#outeroptimizer)."
    yield from methods.built_in_algorithms()
    yield from methods.algorithm("Asynchronous AuxMOM", AsynchronousAuxMOM, listed=False)
    yield from methods.algorithm("Streaming DiLoCo", StreamingDiLoCo, listed=False)
    yield from methods.algorithm("Federated LoRA", FederatedLoRA, listed=False)
    yield from _topic("The automatic step size", "aux_opt.auto_lr")


def _messages() -> Paragraphs:
    yield "# Compressors, rules and attacks"
    yield from methods.family("Compressors", compressors, pipeline.COMPRESSORS)
    yield from methods.family("Rules", rules, pipeline.RULES, "aggregation.args.")
    yield from methods.family("Attacks", attacks, pipeline.ATTACKS, "attack.args.")


def _privacy() -> Paragraphs:
    yield "# Privacy mechanisms"
    yield "[The guarantee](../train-privately.md#what-is-protected) is stated in the guide."
    yield from _topic("Client level", "auxfed_client.aggregators.privacy")
    yield from _topic("Example level", "auxfed_client.privacy")
    yield from _topic("Accounting", "auxfed.privacy.accounting")
    yield from _topic("Adaptive clipping", "auxfed.privacy.clipping")
    yield from _topic("Correlated noise", "auxfed.privacy.schedule")
    yield from _topic("Reading data privately", "auxfed.privacy.public_statistics")
    yield from _topic("What is refused", "auxfed.privacy.calibration")
    yield from _topic("Secure aggregation", "aux_opt.pipeline.secure")


def _data() -> Paragraphs:
    yield "# Data formats"
    yield from _topic("Sources", f"{_DATA}.sources")
    yield from _topic("Folders", f"{_DATA}.layout")
    yield from _topic("Tables", f"{_DATA}.tables", f"{_DATA}.table_files")
    yield from _options(reading.CsvOptions)
    yield from _topic("Hugging Face and Flower Datasets", f"{_DATA}.huggingface")
    yield from _options(reading.HubOptions)
    yield from _topic("Text", f"{_DATA}.text")
    yield from _options(reading.TextOptions)
    yield from _topic("LEAF", f"{_DATA}.leaf")
    yield from _options(reading.LeafOptions)
    yield "## LIBSVM"
    yield from _options(reading.LibsvmOptions)
    yield from ("## Synthetic data", docstrings.text(docstrings.module(f"{_DATA}.synthetic")))
    yield methods.arguments(synthetic.generate, "data.args.")
    yield from _topic("Datasets from Python", f"{_DATA}.datasets")
    yield from _topic("Partition files", f"{_DATA}.published")
    yield from _topic("Clients' own test sets", f"{_DATA}.holdout")
    yield from _topic("Clients' names", f"{_DATA}.names")


def _models() -> Paragraphs:
    yield "# Models, losses and metrics"
    yield from _topic("What a model may do", f"{_MODEL}.purity")
    yield from _topic("Examples and batches", f"{_DATA}.items")
    yield from _topic("Frozen weights", f"{_MODEL}.frozen")
    yield from _topic("Language models", f"{_MODEL}.language")
    yield from _topic("Exporting to Hugging Face", "auxfed.runs.hugging_face")
    yield from _topic("Losses", f"{_MODEL}.criterion")
    yield from _topic("Metrics", f"{_MODEL}.metrics")
    for name, kind in metrics._BUILT_IN.items():
        yield from (f"### `{name}`", docstrings.text(docstrings.definition(kind)))
    yield from _topic("Your own metrics", f"{_MODEL}.metrics.own")
    yield from _topic("Logits or probabilities", "auxfed.evaluation.outputs")
    yield "## Losses that read targets in their own way"
    yield docstrings.details("auxfed.evaluation.alignment")


def _networks() -> Paragraphs:
    yield "# Simulated networks"
    yield from _topic("Simulated time", "auxfed.network.system")
    yield from _topic("Traces", "auxfed.network.trace_files")
    yield from _topic("Asynchrony", "auxfed.network.asynchronous")
    yield from _topic("Graphs", "auxfed.network.topology.gossip")
    yield from _topic("Files of edges", "auxfed.network.topology.edge_files")
    yield from _topic("Hierarchies", "auxfed.network.topology.hierarchy")


def _runs() -> Paragraphs:
    yield "# Run folders and records"
    yield from _topic("The run folder", "auxfed.storage.folder")
    yield from ("## Records", docstrings.text(docstrings.module(_RUN_STATE)["Record"]))
    yield from _topic("Resuming", "auxfed.runs.launch")
    yield from _topic("Failures", "auxfed.storage.journal")
    yield from ("## Earlier formats", docstrings.details("auxfed.migrate").partition("\n\n")[2])
    yield from _topic("Prometheus", "auxfed.monitor.prometheus")
    yield from prometheus.describe()
    yield "Each built-in metric has a gauge like `auxfed_test_auroc` for each split."
    yield from _topic("gRPC", "auxfed.control")


def _execution() -> Paragraphs:
    yield "# Backends, kernels and GPUs"
    yield from _topic("The automatic backend", "auxfed.backends.automatic")
    yield from _topic("CPU kernels", "auxfed.preparation.kernels")
    yield from _topic("GPUs", "auxfed_client.gpus")
    yield from _topic("States that stay on workers", "auxfed.backends.residence")


def _flower() -> Paragraphs:
    yield "# Flower apps"
    yield from _topic("Running an app", "auxfed.flower.launch")
    yield from _topic("What is recorded", "auxfed.flower.journal")
    yield from _topic("Resuming", "auxfed.flower.replay")
    yield from _topic("Caches", "auxfed.flower.caches")
    yield from settings.Sections().describe(ReplaySettings, "checkpoint")
    yield from ("## `aux_opt.flower`", docstrings.text(docstrings.module("aux_opt.flower")))
    yield from _public("aux_opt.flower", import_module("aux_opt.flower").__all__)


PAGES: dict[str, Callable[[], Paragraphs]] = {
    "settings.md": _settings,
    "commands.md": _commands,
    "python.md": _python,
    "hooks.md": _hooks,
    "optimizers.md": _optimizers,
    "algorithms.md": _algorithms,
    "messages.md": _messages,
    "privacy.md": _privacy,
    "data.md": _data,
    "models.md": _models,
    "networks.md": _networks,
    "runs.md": _runs,
    "execution.md": _execution,
    "flower.md": _flower,
}


def page(name: str) -> str:
    """Returns one of the `PAGES`, in Markdown."""
    return "\n\n".join(filter(None, [_NOTICE, *PAGES[name]()])) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file in PAGES:
        (FOLDER / file).write_text(page(file), encoding="utf-8")
