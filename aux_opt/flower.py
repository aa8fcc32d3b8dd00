"""AuxMOM for a Flower deployment: a strategy, and two functions for a client's own training loop.

It is the per-client form. In a round, the sampled clients send g_i = ∇h_i(x), and get back their
weighted mean g_f. Each sets m_i ← (1 − a)·m_i + a·(g_f − g_i), and steps along ∇h_i(y) + m_i.
It needs Flower and torch, and nothing else of auxfed's.
"""

from collections.abc import Callable, Iterable
from logging import INFO, WARNING
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, fedavg
from torch import Tensor, nn

from aux_opt.algorithms.auxmom import momentum_

__all__ = ["AuxMOM", "correction", "probe_reply"]

_ROUND, _GRADIENT, _MOMENTUM = "auxmom.round", "auxmom.gradient", "auxmom.momentum"
"""The records that it adds to messages and to `Context.state`."""
_UNUSED = (
    "AuxMOM: this client's last probe corrected no step. Unless it missed that round, its `train` "
    "function doesn't call the function that `correction` returns."
)
_LATE = "AuxMOM: the weights moved before the first correction. Correct before `optimizer.step`."


class AuxMOM(FedAvg):
    """Sends each sampled node a `train.probe` message, and then trains those that answered.

    Args:
        a: The weight of the newest g_f − g_i in m_i, in (0, 1].
        alpha: Lookahead's step, x ← x + α·(mean y_i − x). Buffers are only averaged.
        probe_timeout: The seconds to wait for the probe's replies.
        settings: Those of Flower's `FedAvg`, such as `fraction_train`.
    """

    def __init__(
        self, a: float = 1.0, alpha: float = 1.0, probe_timeout: float = 3600, **settings: Any
    ) -> None:
        if not 0 < a <= 1:
            raise ValueError(f"a must be above 0 and at most 1, not {a}")
        if not 0 < alpha < float("inf"):
            raise ValueError(f"alpha must be positive, not {alpha}")
        super().__init__(**settings)
        self.a, self.alpha, self.probe_timeout = a, alpha, probe_timeout
        self._x: dict[str, Array] = {}
        """This round's global weights, of the parameters that are trained."""

    def summary(self) -> None:
        log(INFO, "\t├──> AuxMOM: a = %g, alpha = %g", self.a, self.alpha)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = super().configure_train(server_round, arrays, config, grid)
        nodes = [message.metadata.dst_node_id for message in sampled]
        content: dict[str, Any] = {self.arrayrecord_key: arrays, self.configrecord_key: config}
        content[_ROUND] = ConfigRecord({"round": server_round, "a": float(self.a)})

        def messages(kind: str) -> list[Message]:
            records = RecordDict(content)
            return [Message(records, node, kind, group_id=str(server_round)) for node in nodes]

        answers = {}
        for reply in grid.send_and_receive(messages("train.probe"), timeout=self.probe_timeout):
            if reply.has_error():
                node, reason = reply.metadata.src_node_id, reply.error.reason
                log(WARNING, "Node %s failed the probe, and sits the round out: %s", node, reason)
            else:
                answers[reply.metadata.src_node_id] = reply.content
        if not (nodes := [node for node in nodes if node in answers]):
            return []
        if any(_GRADIENT not in answer for answer in answers.values()):
            raise ValueError("A client answered `train.probe` without aux_opt.flower.probe_reply")
        mean = fedavg.aggregate_arrayrecords  # type: ignore[attr-defined]
        g_f = mean([answers[node] for node in nodes], "num-examples")
        content[_GRADIENT] = g_f
        if self.alpha != 1 and (missing := g_f.keys() - arrays.keys()):
            raise ValueError(
                f"alpha needs the arrays to have their parameters' names, and none is called "
                f"{min(missing)!r}. Make them with ArrayRecord(model.state_dict())"
            )
        self._x = {name: arrays[name] for name in g_f if name in arrays}
        return messages("train")

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is not None and self.alpha != 1:
            for name, x in self._x.items():
                arrays[name] = Array(_tensor(x).lerp(_tensor(arrays[name]), self.alpha))
        return arrays, metrics


def probe_reply(message: Message, context: Context, model: nn.Module, examples: int) -> Message:
    """Returns the reply to a `train.probe` message, after one backward pass at its weights.

    Args:
        message: The probe.
        context: Its context, where the gradient is kept until the round's `train` message.
        model: The model, with the gradient of the mean loss in its parameters' `grad`.
        examples: The client's weight in g_f, which is usually its number of training examples.
    """
    named = model.named_parameters(remove_duplicate=False)
    trained = {name: parameter for name, parameter in named if parameter.requires_grad}
    if all(parameter.grad is None for parameter in trained.values()):
        raise ValueError("The model has no gradient. Call loss.backward() before probe_reply")
    g_i = ArrayRecord({name: _gradient(parameter) for name, parameter in trained.items()})
    if _GRADIENT in context.state:
        log(WARNING, _UNUSED)
    context.state[_GRADIENT], context.state[_ROUND] = g_i, _settings(message)
    content = RecordDict({_GRADIENT: g_i, "metrics": MetricRecord({"num-examples": examples})})
    return Message(content, reply_to=message)


def correction(message: Message, context: Context, model: nn.Module) -> Callable[[], None]:
    """Refreshes m_i from a `train` message, and returns a function that adds it to the gradients.

    Call that function once in each step, after `backward` and before any clipping.
    """
    settings, state = _settings(message), context.state
    if _ROUND not in state or state[_ROUND] != settings:
        raise ValueError(
            f"This client has no probe of round {settings['round']!r} to use. Answer `train.probe` "
            "with probe_reply, and call correction once for each `train` message"
        )
    g_f, g_i = message.content.array_records[_GRADIENT], state.array_records[_GRADIENT]
    m = {name: _tensor(g_f[name]) - _tensor(g_i[name]) for name in g_i}
    if (a := settings["a"]) != 1:  # at a = 1 the past has no weight
        assert isinstance(a, float)
        for name, before in state.array_records.get(_MOMENTUM, ArrayRecord()).items():
            m[name] = momentum_(_tensor(before), m[name], a)
        state[_MOMENTUM] = ArrayRecord(m)
    del state[_ROUND]
    named = model.named_parameters()
    pairs = [(parameter, m[name].to(parameter)) for name, parameter in named if name in m]
    if len(pairs) != sum(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model doesn't train the parameters that answered the probe")

    versions = [parameter._version for parameter, _ in pairs]

    def correct() -> None:
        is_first = state.pop(_GRADIENT, None) is not None
        if is_first and versions != [parameter._version for parameter, _ in pairs]:
            log(WARNING, _LATE)
        for parameter, m_i in pairs:
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = m_i + _gradient(parameter).to(m_i)
            else:
                parameter.grad.add_(m_i)

    return correct


def _settings(message: Message) -> ConfigRecord:
    if _ROUND not in message.content:
        raise ValueError("This message isn't from the strategy aux_opt.flower.AuxMOM")
    return message.content.config_records[_ROUND]


def _gradient(parameter: Tensor) -> Tensor:
    """Returns a dense gradient, which is 0 if the loss didn't depend on the parameter."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(array.numpy())
