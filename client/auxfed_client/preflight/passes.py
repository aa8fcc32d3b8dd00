"""The preflight: two real batches, to refuse what can't be exact and to choose the engines' graphs.

The preflight approves nothing. A graph is right because of how it was recorded, and comparing it
with plain PyTorch here can only rule it out.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor

from auxfed_client.capture.branches import READS_VALUES, Conditions
from auxfed_client.capture.counted_masks import as_in_graph
from auxfed_client.capture.graph import Graph
from auxfed_client.capture.step import capture
from auxfed_client.data.batches import Batch, ListedStep, Step
from auxfed_client.data.examples import digest
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import BatchIndices, Sampler
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.flat import batched_engine
from auxfed_client.engines.graphs import paddable_form
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.native import NativeEngine
from auxfed_client.engines.outputs import PIECE, CompiledOutputs
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.personal import ClientModels
from auxfed_client.model.purity import Uncapturable
from auxfed_client.model.unreadable import StateError
from auxfed_client.preflight.separability import check_separable
from auxfed_client.randomness import Purpose, generator
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError

_MOST_GRAPHS = 24
_MOST_COMPILED, _LEAST_SHARE = 6, 0.03
_SAMPLED_CLIENTS, _SAMPLED_STEPS = 16, 8
_USUALLY = 0.75
"""The share of batches that must take the recorded branches, for batching to pay."""
_NEXT_WIDTH = 0.75
"""Of the graphs that take padded batches, each is at least this much narrower than the last."""


def preflight_client(worker: Worker, clients: Indices) -> int:
    """Returns the largest client whose batch isn't huge, or else the smallest."""
    sizes = worker.problem.helper.partition.sizes[clients]
    huge = worker.trial.step_sampler.pass_width(int(sizes.max())) > worker.plan.info.largest_batch()
    modest = np.where(sizes <= worker.plan.info.largest_batch(), sizes, 0) if huge else sizes
    if huge and modest.max() < 2:
        return int(clients[np.where(sizes > 1, sizes, sizes.max()).argmin()])
    return int(clients[modest.argmax()])


def examine(worker: Worker, clients: Indices, batched: bool) -> ModelInfo:
    """Completes the plan's info. The weights and the buffers are left as they were."""
    network = worker.network
    x, buffers = network.weights(), network.buffers()

    def worker_with(info: ModelInfo) -> Worker:
        network.load(x)
        network.load_buffers(buffers)
        network.module.train()
        return worker.with_plan(replace(worker.plan, info=info, engine="loop"))

    steps = _preflight_steps(worker_with(worker.plan.info), clients)
    info, y = _check_purity(worker_with, worker.plan.info, steps, worker.trial.local.nominal_lr)
    moving = sorted({*info.moving_buffers, *worker.trial.algorithm.changed_buffers})
    info = replace(info, unchecked=worker.trial.pipeline.is_private, moving_buffers=(*moving,))
    if worker.trial.pipeline.examples:
        held = worker.problem.helper.partition.indices(preflight_client(worker, clients))
        check_separable(worker_with(info), steps[0].batch(0), held)
    if batched:
        info = _choose_graphs(worker_with, info, steps, torch.stack([x, y]), clients)
    worker_with(info)
    return info


def _check_purity(
    worker_with: Callable[[ModelInfo], Worker], info: ModelInfo, steps: list[Step], lr: float
) -> tuple[ModelInfo, Tensor]:
    """Refuses a pass that depends on earlier ones. Also returns the weights after a short step."""
    loop = worker_with(info).loop
    network, results, moving = loop.network, list[str](), set[str]()
    points, frozen = [network.weights()], digest(*network.unwritten_frozen())

    def run(engine: LoopEngine, which: int) -> None:
        nonlocal info
        buffers = ClientBuffers(loop.first_buffers, 1)
        loss, gradient = engine.client_gradient(
            points[which].clone(), steps[which], 0, buffers, True
        )
        if appeared := dict(network.module.named_buffers()).keys() - buffers.start.keys():
            raise InputError(
                f"model: buffer {min(appeared)} must have a value before the first batch"
            )
        results.append(digest(loss, gradient, *buffers.own.values()))
        moving.update(buffers.own)
        if len(points) == 1:
            info = replace(info, first_loss=loss.item())
            reach = 0.01 * (points[0].norm() + 1) / gradient.norm()
            points.append(points[0] - (reach.clamp(max=lr) * gradient).nan_to_num(0, 0, 0))

    scratch = loop.learner.purity.find_scratch(*(partial(run, loop, n) for n in (0, 1, 0)))
    if not loop.learner.trains:
        raise InputError("model: the loss doesn't depend on any trainable parameter")
    if digest(*network.unwritten_frozen()) != frozen:
        raise InputError("model: it overwrites frozen weights. Keep what changes in a buffer")
    info = replace(info, scratch=scratch, moving_buffers=tuple(sorted(moving)))
    written = scratch.notes | scratch.caches
    if written and results[0] == results[2]:
        try:
            run(worker_with(info).loop, 1)
        except StateError:
            raise
        except Exception:
            raise StateError.naming(written) from None
    if results[0] != results[2] or results[3:] not in ([], [results[1]]):
        raise InputError(
            f"model: {type(network.module).__name__} gives different outputs for the same weights, "
            "buffers, batch and seed, so it or the loss keeps state elsewhere"
            + (f" ({', '.join(sorted(written)[:3])})" if written else "")
            + ". Put that in a buffer of the model, with register_buffer. A loss that has state "
            "belongs in the model, under loss: model"
        )
    _check_evaluation(worker_with(info), points[1], frozen)
    return info, points[1]


def _check_evaluation(worker: Worker, weights: Tensor, frozen: str) -> None:
    """Refuses an evaluation that rewrites the weights, or that depends on earlier passes."""
    network, learner = worker.network, worker.learner
    network.load(weights)
    worker.begin(training=False)
    if digest(*network.unwritten_frozen()) != frozen or digest(network.weights()) != digest(
        weights
    ):
        raise InputError(
            "model: its train() or eval() rewrites its weights, as when adapters are merged, and a "
            "run loads other weights in either mode. Leave the weights as they are there"
        )
    with torch.no_grad(), learner.purity.guarded():
        learner.losses(worker.few_examples)
    worker.begin(training=True)


def _choose_graphs(
    worker_with: Callable[[ModelInfo], Worker],
    info: ModelInfo,
    steps: list[Step],
    weights: Tensor,
    clients: Indices,
) -> ModelInfo:
    """Finds which shapes of batch get a graph, or why none can."""
    worker, batches = worker_with(info), [step.batch(0) for step in steps]
    loop, stacked = worker.loop, worker.problem.helper.examples.form.stacked
    huge = len(batches[0]) > info.largest_batch()
    try:
        graph = capture(
            loop.learner, batches[0], loop.first_buffers, info.moving_buffers, huge, branches=None
        )
    except Uncapturable as error:
        return replace(info, obstacle=str(error))
    if graph.conditions and not _usually_holds(graph, worker, clients, steps[0].shapes[0]):
        return replace(info, obstacle=READS_VALUES)
    branches = tuple(answer for _, answer in graph.conditions)
    alone = len(batches[0]) < 2 or paddable_form(graph) is not None
    info = replace(info, branches=branches, paddable=stacked and alone and not branches)
    if not huge:
        both = ListedStep(batches, stacked)
        only = replace(info, shapes=frozenset(both.shapes[:1]), paddable=False)
        engine = batched_engine(worker_with(only).loop, {both.shapes[0]: graph})
        if obstacle := _disagreement(engine, loop, both, weights):
            return replace(info, obstacle=obstacle)
    counts = _count_sizes(worker, clients) if stacked else _count_shapes(worker, clients)
    shapes = _choose(counts, info)
    common = _worth_compiling(shapes, counts, info.paddable)
    main = steps[0].shapes[0] if steps[0].shapes[0] in shapes else next(iter(shapes), None)
    return replace(info, shapes=frozenset(shapes), main_shape=main, compiled_shapes=common)


def try_kernels(worker: Worker, clients: Indices) -> ModelInfo:
    """Compiles the plan's kernels, and notes what speaks against them in steps or evaluations."""
    assert worker.plan.kernels
    network = worker.network
    x, buffers = network.weights(), network.buffers()
    worker.begin(training=True)
    batches = [step.batch(0) for step in _preflight_steps(worker, clients)]
    both = ListedStep(batches, worker.problem.helper.examples.form.stacked)
    assert isinstance(worker.engine, NativeEngine)
    obstacle = _disagreement(worker.engine, worker.loop, both, torch.stack([x, x]))
    network.load(x)
    network.load_buffers(buffers)
    scores = not obstacle and _outputs_agree(
        worker, CompiledOutputs(worker.loop, worker.plan.kernels, worker.plan.memo)
    )
    network.load(x)
    network.load_buffers(buffers)
    worker.begin(training=True)
    return replace(worker.plan.info, kernel_obstacle=obstacle, scores_with_kernels=scores)


@torch.no_grad()
def _outputs_agree(worker: Worker, outputs: CompiledOutputs) -> bool:
    network = worker.network
    examples = worker.problem.target.examples
    splits = [worker.problem.target.examples, *worker.problem.data.splits().values()]
    if worker.problem.loss.built_in == "model" or not all(each.form.stacked for each in splits):
        return False
    if any(getattr(part, "use_nested_tensor", False) and not getattr(part, "mask_check", True)
           for part in network.module.modules()):  # fmt: skip
        return False  # unrecorded, such an encoder gives zeros at masked positions
    worker.begin(training=False)
    indices = torch.arange(4 * PIECE) % len(examples)
    batch = Batch(
        *worker.feed(examples).plain(indices), torch.ones(len(indices), dtype=torch.float64)
    )
    if (found := outputs(network.weights(), network.buffers(), batch)) is None:
        return False
    with worker.learner.purity.guarded():
        expected = worker.learner.output(batch.inputs)
    return bool((found - expected).norm() <= 1e-3 * expected.norm())


def _preflight_steps(worker: Worker, clients: Indices) -> list[Step]:
    model = ClientModels(worker.network.weights(), worker.network.buffers())
    client = [preflight_client(worker, clients)]
    sampler = worker.trial.step_sampler.taking(1)
    sampler = replace(sampler, batch_size=sampler.micro or sampler.batch_size)
    drawn = (
        BatchIndices.draw(sampler, worker.problem.helper.partition, client, Purpose.PREFLIGHT, n)
        for n in (1, 2)
    )
    return [next(worker.steps(worker.problem.helper, indices, model)) for indices in drawn]


def _disagreement(
    batched: BatchedEngine, loop: LoopEngine, step: Step, weights: Tensor
) -> str | None:
    """Gives two clients different weights and batches, and compares each parameter's gradient."""
    network, buffers = loop.network, ClientBuffers(loop.first_buffers, 2)
    alone = []
    for client, own in enumerate(weights):
        with as_in_graph(step.seed(client), own.device):
            alone.append(loop.client_gradient(own, step, client, buffers, keep=False)[1])
    try:
        together = batched.data_gradient(weights, step, buffers, keep=False)[1]
    except (RuntimeError, IndexError) as error:
        return f"its graph fails for two clients ({error})".splitlines()[0]
    rough = 0.3 if loop.learner.precision != "full" else 0.03
    tolerance = 1e-6 if weights.dtype == torch.float64 else rough
    expected = torch.stack(alone)
    for found, own in zip(network.views(together), network.views(expected), strict=True):
        if (found - own).norm() > tolerance * (own.norm() + 0.01 * expected.norm()):
            return "its graph gives other gradients than its code"
    return None


def _samplers(worker: Worker) -> list[Sampler]:
    """Returns the samplers of steps and probes, cut short.

    One epoch has every size that several do.
    """
    step = worker.trial.step_sampler
    if worker.trial.pipeline.examples:  # each example is a batch
        return [Sampler(1, _SAMPLED_STEPS)]
    step = (
        replace(step, epochs=1, dealt=()) if step.epochs else step.taking(min(step.steps or 1, 99))
    )
    return [step, worker.trial.probe_sampler] if worker.trial.algorithm.probe else [step]


def _count_sizes(worker: Worker, clients: Indices) -> Counter[Hashable]:
    """Counts how often each size of batch occurs when every client trains once."""
    counts = Counter[Hashable]()
    phases = worker.problem.phases.values() or [worker.problem]
    holdings = [
        np.concatenate([each.helper.partition.sizes[clients] for each in phases]),
        np.concatenate([each.target.partition.sizes for each in phases]),
    ]
    for sampler, sizes in zip(_samplers(worker), holdings, strict=False):
        for examples, holders in zip(*np.unique(sizes[sizes > 0], return_counts=True), strict=True):
            for size, times in Counter(sampler.pass_sizes(int(examples))).items():
                counts[size] += times * int(holders)
    largest = worker.plan.info.largest_batch()
    return Counter(
        {size: n for size, n in counts.items() if isinstance(size, int) and size <= largest}
    )


def _count_shapes(worker: Worker, clients: Indices) -> Counter[Hashable]:
    """Counts the shapes in a sample of batches, since their sizes don't tell."""
    return Counter(step.shapes[0] for step in _sampled_steps(worker, clients))


def _usually_holds(graph: Graph, worker: Worker, clients: Indices, shape: Hashable) -> bool:
    """Returns whether most of a sample of batches of the graph's shape take its branches."""
    conditions, steps = Conditions(graph), _sampled_steps(worker, clients)
    alike = (step for step in steps if step.shapes[0] == shape)
    holds = [conditions(step.stacked(slice(0, 1), step.sizes[0]))[0] for step in alike]
    return sum(holds) >= _USUALLY * len(holds)


def _sampled_steps(worker: Worker, clients: Indices) -> Iterator[Step]:
    """Yields the first steps of some clients, one client at a time."""
    model, helper = (
        ClientModels(worker.network.weights(), worker.loop.first_buffers),
        worker.problem.helper,
    )
    sample = generator(worker.trial.seed, Purpose.PREFLIGHT).choice(clients, _SAMPLED_CLIENTS)
    count = 0
    for client, sampler in product(sample.tolist(), _samplers(worker)):
        if (
            sampler.pass_width(int(helper.partition.sizes[client]))
            <= worker.plan.info.largest_batch()
        ):
            indices = BatchIndices.draw(sampler, helper.partition, [client], count)
            passes = (
                part for step in worker.steps(helper, indices, model) for part in step.passes()
            )
            for step in islice(passes, _SAMPLED_STEPS):
                count += 1
                yield step


def _choose(counts: Counter[Hashable], info: ModelInfo) -> list[Hashable]:
    """Returns the commonest shapes, or a ladder of widths that the other sizes can be padded to."""
    common = [shape for shape, _ in counts.most_common(_MOST_GRAPHS)]
    if not info.paddable:
        return common
    ladder: list[int] = []
    for size in sorted((size for size in counts if isinstance(size, int)), reverse=True):
        if not ladder or size < _NEXT_WIDTH * ladder[-1] or size == common[0]:
            ladder.append(size)
    return [*ladder]


def _worth_compiling(
    shapes: list[Hashable], counts: Counter[Hashable], paddable: bool
) -> frozenset[Hashable]:
    """Returns the shapes whose graphs take a fair share of the examples."""
    work, widths = Counter[Hashable](), sorted(s for s in shapes if paddable and isinstance(s, int))
    for shape, count in counts.items():
        size = shape if isinstance(shape, int) else 1
        work[next((width for width in widths if width >= size), shape)] += count * size
    fair = (s for s, own in work.most_common(_MOST_COMPILED) if own >= _LEAST_SHARE * work.total())
    return frozenset(fair) & frozenset(shapes)
