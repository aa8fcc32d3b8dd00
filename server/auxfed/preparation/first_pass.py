"""A first pass of the model and the loss in evaluation mode, and the info that it shows."""

from contextlib import ExitStack

import torch

from auxfed.preparation.inspection import Cost
from auxfed.preparation.model import classifies
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import IGNORED
from auxfed_client.model.criterion import NoLoss
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.learner import Learner
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.purity import untouched


@torch.no_grad()
def first_pass(
    learner: Learner, batch: Batch, in_training_mode: bool = False
) -> tuple[ModelInfo, bool]:
    """Returns the info, and whether the model seems to classify. It also finds the head."""
    module, calls = learner.network.module, LossCalls()
    learner.eval(in_training_mode)
    weighted = {m: name for name, m in module.named_modules() if [*m.parameters(recurse=False)]}
    called = [[*weighted.values()][-1]]
    try:
        with (
            untouched(module, learner.criterion.function),
            Cost(module) as cost,
            calls,
            ExitStack() as hooks,
        ):
            for layer in (m for m in weighted if not isinstance(m, torch.jit.ScriptModule)):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda m, _: called.append(weighted[m]))
                )
            output, losses = learner.losses(batch)
    except NoLoss:
        if in_training_mode:
            raise
        return first_pass(learner, batch, in_training_mode=True)
    learner.network.head = called[-1]
    ignored = {call.ignored for call in calls.of_classes}
    return ModelInfo(
        work=cost.work // len(batch),
        activations=max(1, cost.activations // len(batch)),
        per_example=losses.ndim > 0,
        ignored=ignored.pop() if len(ignored) == 1 else IGNORED,
        class_axis=learner.criterion.class_axis,
        scores_in_training_mode=in_training_mode,
        takes_probabilities=any(kind == "probabilities" for kind, _ in calls.inputs),
    ), classifies(learner.criterion, output, batch.targets, calls)
