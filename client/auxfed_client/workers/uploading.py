"""What an algorithm has its clients send after their steps, and keep."""

from collections.abc import Mapping

from torch import Tensor

from aux_opt import Clients, Rows, Vectors
from aux_opt.rows import DenseRows
from auxfed_client.engines.base import Moves, Summary
from auxfed_client.workers.hooks import Hooks, declares_channels, overrides
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Sent, Sums
from auxfed_client.workers.pipeline import Route, residual_name
from auxfed_client.workers.sending import Sender


class _Discounted(Moves):
    """Late moves as `upload` is shown them, since nothing can scale what it returns."""

    def __init__(self, steps: Moves, discounts: Tensor) -> None:
        self._rows, self.count = steps.scaled(discounts), steps.count
        self.mean_gradient, self.known_loss = steps.mean_gradient, steps.known_loss

    def dense(self) -> Tensor:
        return self._rows.dense().contiguous()

    def norms(self) -> Tensor:
        return self._rows.norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._rows.weighted_sum(weights)


def upload(
    job: Job, hooks: Hooks, sender: Sender, clients: Clients, steps: Moves, state: Vectors
) -> Sent:
    """Returns what the algorithm has these clients send, and stores their new states."""
    algorithm, routes, message = job.algorithm, job.pipeline.channels, sender.broadcast.message
    rows: dict[str, Rows] = {"delta": steps}
    sent = Sent()
    with hooks.running("send" if routes else "upload"):
        if not routes:
            shown = steps if sender.discounts is None else _Discounted(steps, sender.discounts)
            parts = Sums(algorithm.upload(message, clients, shown)).copied()
            sent = Sent(Sums(parts, algorithm.collected))
        elif declares_channels(algorithm):
            rows = _checked_rows(
                algorithm.send(message, clients, steps), routes, clients.weight, job.size
            )
        _keep_assigned(clients.state, state)
    for name, route in routes.items():
        sent += sender.send(name, route, rows[name], state.get(residual_name(name)))
    return sent


def _checked_rows(
    returned: Mapping[str, Rows | Tensor], routes: Mapping[str, Route], weights: Tensor, size: int
) -> dict[str, Rows]:
    """Returns what `send` returned, as rows that share no memory with the states, or raises."""
    if returned.keys() != routes.keys():
        raise KeyError(f"send must give the channels {sorted(routes)}, not {sorted(returned)}")
    rows = {}
    for name, value in returned.items():
        if isinstance(value, Rows) and (routes[name].size != size or routes[name].kind == "number"):
            value = value.dense()  # to see its width
        if not isinstance(value, Rows):
            shape = [len(weights), routes[name].size][: 1 if routes[name].kind == "number" else 2]
            if list(value.shape) != shape:
                raise ValueError(
                    f"send's {name!r} must have a row for each client, and so shape {shape}, not "
                    f"{list(value.shape)}"
                )
            value = DenseRows(value.to(weights.dtype, copy=True).reshape(len(weights), -1))
        rows[name] = value
    return rows


def summary(job: Job, sender: Sender) -> Summary | None:
    """Returns a request for the sum of the moves, if nothing will look at any client's own."""
    algorithm, route, broadcast = (
        job.algorithm,
        job.pipeline.channels.get("delta"),
        sender.broadcast,
    )
    if declares_channels(algorithm) or algorithm.needs_mean_gradient or broadcast.attacking:
        return None
    if route is None or not route.only_sums or job.personal.weights:
        return None
    if overrides(algorithm, "take_steps"):
        return None
    weights = sender.weights if sender.discounts is None else sender.weights * sender.discounts
    return Summary(weights, broadcast.measure, route.clip(broadcast.clip))


def _keep_assigned(assigned: Vectors, stored: Vectors) -> None:
    """Stores the tensors that a hook assigned. Each is read before any is overwritten."""
    if unknown := assigned.keys() - stored.keys():
        raise KeyError(f"{min(unknown)!r} isn't one of the algorithm's client_state")
    changed = {name: value for name, value in assigned.items() if value is not stored[name]}
    if len(changed) > 1:  # one may be what another is to replace
        changed = {name: value.clone() for name, value in changed.items()}
    for name, value in changed.items():
        stored[name].copy_(value)
