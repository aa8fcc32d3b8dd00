"""What an algorithm has its clients send after their steps, and keep."""

from collections.abc import Mapping

from torch import Tensor

from aux_opt import Clients, Rows, Vectors
from aux_opt.rows import DenseRows
from auxfed_client.engines.base import DenseSteps, Moves, Summary
from auxfed_client.workers.hooks import (
    Hooks,
    collected_names,
    named,
    named_tensors,
    overrides,
    shaped,
)
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Sent, Sums
from auxfed_client.workers.pipeline import Route, residual_name
from auxfed_client.workers.sending import Sender


def upload(
    job: Job,
    hooks: Hooks,
    sender: Sender,
    message: Vectors,
    clients: Clients,
    steps: Moves,
    state: Vectors,
) -> Sent:
    """Returns what the algorithm has these clients send, and stores their new states."""
    algorithm, routes = job.algorithm, job.pipeline.channels
    rows: dict[str, Rows] = {}
    sent = Sent()
    with hooks.running("send" if routes else "upload"):
        if routes:
            returned = named("what it returns", algorithm.send(message, clients, steps))
            rows = _checked_rows(returned, routes, clients.weight, job.size)
        else:
            sent = _uploaded(job, sender, message, clients, steps)
        _keep_assigned(clients.state, state)
    for name, route in routes.items():
        sent += sender.send(name, route, rows[name], state.get(residual_name(name)))
    return sent


def _uploaded(job: Job, sender: Sender, message: Vectors, clients: Clients, steps: Moves) -> Sent:
    """Calls `upload`. Late moves are discounted first, since nothing can scale what it returns."""
    if sender.discounts is not None:
        moves, loss = steps.scaled(sender.discounts).dense().contiguous(), steps.known_loss
        steps = DenseSteps(steps.count, steps.mean_gradient, moves)
        steps.known_loss = loss
    returned = named_tensors("what it returns", job.algorithm.upload(message, clients, steps))
    sums, rows = Sums(returned).copied(), {}
    for name in sorted(collected_names(job.algorithm)):
        if name not in sums:
            raise KeyError(f"collected has {name!r}, and upload gave only {sorted(returned)}")
        if (value := sums.pop(name)).shape[:1] != (len(clients.ids),):
            raise ValueError(
                f"{name!r} is collected, so it must have a row for each of the {len(clients.ids)} "
                f"clients, and not the shape {list(value.shape)}"
            )
        rows[name] = dict(zip(sender.visits, value.cpu(), strict=True))
    return Sent(Sums(sums), rows)


def _checked_rows(
    returned: Mapping[str, Rows | Tensor], routes: Mapping[str, Route], weights: Tensor, size: int
) -> dict[str, Rows]:
    """Returns what `send` returned, as rows that share no memory with the states, or raises."""
    if returned.keys() != routes.keys():
        raise KeyError(
            f"send must give the channels {sorted(routes)}, not {sorted(returned)}. Declare what "
            "it gives in the algorithm's `channels`"
        )
    rows = {}
    for name, value in returned.items():
        if isinstance(value, Rows) and (routes[name].size != size or routes[name].kind == "number"):
            value = value.dense()  # to see its width
        if not isinstance(value, Rows):
            shape = [len(weights), routes[name].size][: 1 if routes[name].kind == "number" else 2]
            shaped(f"send's {name!r} must have a row for each client, and so be", value, shape)
            value = DenseRows(value.to(weights.dtype, copy=True).reshape(len(weights), -1))
        rows[name] = value
    return rows


def summary(job: Job, sender: Sender) -> Summary | None:
    """Returns a request for the sum of the moves, if nothing will look at any client's own."""
    algorithm, routes, broadcast = job.algorithm, job.pipeline.channels, sender.broadcast
    if overrides(algorithm, "send") or overrides(algorithm, "take_steps"):
        return None
    if algorithm.needs_mean_gradient or broadcast.attacking or job.personal.weights:
        return None
    if (route := routes.get("delta")) is None or route.size != job.size or not route.only_sums:
        return None
    if route.kind != "update":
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
