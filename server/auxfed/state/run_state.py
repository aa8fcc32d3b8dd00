"""What one round hands to the next, apart from the per-client store, and what it reports."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aux_opt import Vectors

Record = dict[str, Any]
"""A round's line of metrics.jsonl.

Every record has these keys:

- `round` counts from 1, and `clients` lists the ids of those whose updates were used.
- `local_loss` is the mean loss over the local steps, or `null` in an empty round.
- `seconds` is the wall time from sampling to the outer step. `probe_seconds` and `steps_seconds`
  are parts of it, and `evaluation_seconds` isn't.

Its costs are what a deployment would spend on the round, where each client keeps its own state:

- `exchanges` counts the trips to the clients and back, and `bytes_up` and `bytes_down` measure the
  tensors that travel. Buffers that training changes travel once each way, and constant ones never.
- `f_calls` and `h_calls` count the minibatch gradients of the target and of the helpers, and
  `f_examples` and `h_examples` count the examples in them. A client's part of g_f is also its g_i
  and counts once, unless the helper is another loss. A probe of the coordinator's own examples
  needs no exchange.
- `tokens` counts the tokens in those gradients, for text or token sequences of one length.
- `loss_queries` and `loss_examples` count the requests for a loss, and the examples that took a
  forward pass alone.
- `simulated_seconds` is the round's time on the simulated clock.
- `bytes_saved` is how many more bytes the same messages would have taken without compression.

An evaluated round also has scores, whose losses leave out the weight decay:

- `test_loss`, `test_accuracy`, and `test_` or `validation_` before any metric's name, score the
  global model on the whole split. They are left out if part of the model is personal.
- `train_loss` and `grad_norm` are those of f at the global model, with each owner's personal
  weights.
- `personal_loss`, `personal_accuracy`, and `personal_` or `personal_validation_` before any
  metric's name, score each client's own model on its own examples, pooled over all clients. A loss
  of the whole batch is taken for each client, and averaged by their numbers of targets.
- `unscheduled` is 1 if the round was evaluated only because it was the last. If the run is then
  extended, those scores no longer count for selection or patience.

Other keys come with a feature, and a hook may add its own:

- `drift` and `momentum_norm` are the root mean square over clients of ‖y_i − x‖ and of AuxMOM's
  ‖m‖. They need a metrics port or `evaluation.metrics: [drift]`.
- Under privacy, `epsilon` is the ε so far, `noise_multiplier` is z, and `clipped_fraction` is the
  share of the updates or the examples that were clipped. `clip` is an adaptive clip, and
  `weights_noise` is the deviation of all correlated noise so far, in clips.
- `secure_clipped` counts the values beyond secure aggregation's range. `skipped` is true if secure
  aggregation or a rule had too few rows.
- `attack_success` is a backdoor's success.
- `unused` counts the updates that were asked for and not used, and `online` the clients that a
  trace has online.
- Under asynchrony, `staleness` and `most_staleness` are the mean and the largest age of the
  updates, in rounds.
- Under `local.lr: auto`, `lr`, `dissimilarity` and `smoothness` are η, δ and L. `undone` is 1 if
  the round was unstable, and `unmeasured` is 1 if no measurement arrived.
- On a graph or in a hierarchy, the `test_` scores and `train_loss` are those of the nodes' mean
  model, and `consensus` is the mean squared distance from a node's model to it. Both means are
  weighted by q.
- On a graph, the `personal_` scores are each node's own. If the clients have no test examples, the
  test set is dealt out among them at random. `bytes_peer` is the traffic between clients, and
  `links` counts the links that the round's last exchange used, in each direction.
- In a hierarchy, `bytes_backhaul` is the traffic between the edge servers and the coordinator, and
  `bytes_up` and `bytes_down` are between clients and edge servers.
"""
CLOCK = "clock"


@dataclass(frozen=True)
class RunState:
    """The coordinator's state after a round."""

    round: int
    x: Tensor
    """The global weights. Like the buffers, they leave out what is personal."""
    buffers: Vectors
    algorithm: Vectors
    """What the algorithm's hooks keep."""
    outer: Vectors = field(default_factory=dict)
    """What the outer step keeps."""
    pipeline: Vectors = field(default_factory=dict)
    """What privacy, compression and rules keep."""
    personal: Vectors = field(default_factory=dict)
    """The personal part of the first model, which a resumed run may be unable to make again."""
    best: Vectors = field(default_factory=dict)
    """The round, the weights and the buffers that `evaluation.select` has picked so far."""
    participation: dict[Any, Tensor] = field(default_factory=dict)
    """The clock, a selector's state, and the clients at work with the weights that they took."""
    step_size: Vectors = field(default_factory=dict)
    """What `local.lr: auto` keeps."""

    @property
    def first_personal(self) -> Tensor | None:
        return self.personal.get("first")

    @property
    def clock(self) -> float:
        """The simulated seconds so far."""
        return float(self.participation.get(CLOCK, 0))


def is_finite(before: RunState, after: RunState) -> bool:
    """Returns whether a round kept all finite. A buffer, such as a mask, may start infinite."""
    lost = (before.buffers[n].isfinite() & ~b.isfinite() for n, b in after.buffers.items())
    # NaN spreads to these, and they need no temporary.
    largest = torch.stack(after.x.aminmax()) if len(after.x) else after.x
    return bool(largest.isfinite().all()) and not any(mask.any() for mask in lost)
