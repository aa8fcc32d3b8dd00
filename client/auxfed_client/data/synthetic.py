"""Synthetic(α, β) of Li et al. (2020), "Federated Optimization in Heterogeneous Networks".

Every number is a hash of where it stands, so any example can be made on its own, and a million
clients take no more memory than their sizes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from auxfed_client.data.examples import Data, Examples, digest
from auxfed_client.data.limits import check_listable, check_size
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.randomness import Purpose, derive, generator
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import MAX_CLIENTS

_TESTED_CLIENTS = 300
"""The test set has examples of the first this many clients."""
_CLIENT_BYTES = 64
"""A run keeps each client's size, place, id and weight, and copies them as it works."""
_PIECE, _PIECE_NUMBERS = 256, 2**24
"""Each example is made with a copy of its client's model. So they are made in pieces of this many
examples, or of as many more as fit in this many numbers."""


def _normals(seed: int, places: Indices, count: int) -> Tensor:
    """Returns [len(places), count] standard normals, by SplitMix64 and the inverse distribution."""
    counters = places.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(
        count, dtype=np.uint64
    )
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits = (bits ^ (bits >> np.uint64(31))) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**51 - 1).erfinv_().mul_(2**0.5)


@dataclass(frozen=True)
class _Generated(Examples):
    """Examples that are computed from their indices whenever they are read."""

    starts: Indices
    seed: int
    split: int
    alpha: float
    beta: float
    features: int
    classes: int
    iid: bool

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        size = max(_PIECE, _PIECE_NUMBERS // (self.classes * (self.features + 1)))
        if len(indices) <= size:
            return self._make(indices)
        inputs, targets = zip(*map(self._make, indices.split(size)), strict=True)
        return torch.cat(inputs), torch.cat(targets)

    def _make(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        owners = self.starts.searchsorted(indices.numpy(), "right") - 1
        clients, place = np.unique(owners * (not self.iid), return_inverse=True)
        shifts, centres, models = _normals(
            derive(self.seed, Purpose.DATA, 0),
            clients,
            2 + self.features + self.classes * (self.features + 1),
        ).tensor_split([2, 2 + self.features], dim=1)
        centres = (centres + self.beta * shifts[:, 1:]) * (not self.iid)
        models = (models + self.alpha * shifts[:, :1]).unflatten(1, (self.classes, -1))
        spread = torch.arange(1, self.features + 1, dtype=torch.float64) ** -0.6
        noise = _normals(
            derive(self.seed, Purpose.DATA, self.split), indices.numpy(), self.features
        )
        x, own = centres[place] + spread * noise, models[place]
        return x, ((own[..., :-1] @ x[..., None])[..., 0] + own[..., -1]).argmax(1)

    def all_targets(self) -> Tensor:
        advice = "This loss or helper needs every label. Lower data.args.clients or examples"
        check_listable("data.args", len(self), advice)
        return super().all_targets()

    def targets_of(self, indices: Tensor) -> Tensor:
        return torch.cat([targets for _, targets in self.pieces(indices.numpy())])

    def fingerprint(self) -> str:
        return digest(*vars(self).values())


def generate(
    default_seed: int,
    default_clients: int | None,
    /,
    alpha: float = 1.0,
    beta: float = 1.0,
    clients: int | None = None,
    examples: int | None = None,
    features: int = 60,
    classes: int = 10,
    iid: bool = False,
    seed: int | None = None,
) -> Data:
    """Builds the dataset, from these keys of `data.args`.

    Args:
        alpha: α, how much the clients' true models differ.
        beta: β, how much the clients' inputs differ.
        clients: Their number. By default it is `partition.clients`, or else 30.
        examples: The examples of each client. By default sizes are log-normal, as in the authors'
            code.
        features: The length of an input.
        classes: The number of classes.
        iid: Whether all clients share one model and one distribution of inputs.
        seed: Decides the data. By default it follows from `partition.seed`.
    """
    clients = default_clients or 30 if clients is None else clients
    seed = default_seed if seed is None else seed
    counts = {
        "clients": clients,
        "examples": 1 if examples is None else examples,
        "features": features,
        "classes": classes,
    }
    for name, count in counts.items():
        if type(count) is not int or not 0 < count <= MAX_CLIENTS:
            raise InputError(f"data.args.{name}: expected 1 to {MAX_CLIENTS:,}, not {count!r}")
    if not all(isinstance(value, int | float) and value >= 0 for value in (alpha, beta)):
        raise InputError("data.args: alpha and beta must be numbers, and not negative")
    if type(seed) is not int or seed < 0:
        raise InputError(f"data.args.seed: expected a whole number from 0, not {seed!r}")
    if not isinstance(iid, int):
        raise InputError(f"data.args.iid: expected true or false, not {iid!r}")
    what = f"data.args.clients (or partition.clients): the records of {clients:,} clients"
    check_size(_CLIENT_BYTES * clients, what, "Use fewer")
    _check_sizes(_sizes(seed, min(clients, _TESTED_CLIENTS), examples), features, classes)
    train = Partition.of_sizes(_sizes(seed, clients, examples))
    test = Partition.of_sizes(-(-train.sizes[:_TESTED_CLIENTS] // 9))
    settings = alpha, beta, features, classes, iid
    return Data(
        _Generated(train.starts, seed, 1, *settings),
        _Generated(test.starts, seed, 2, *settings),
        clients=train,
        test_owners=test.owners(),
        classes=list(range(classes)),
    )


def _sizes(seed: int, clients: int, examples: int | None) -> Indices:
    """Returns the first clients' numbers of training examples."""
    if examples:
        return np.full(clients, examples)
    drawn = generator(seed, Purpose.DATA).lognormal(4, 2, clients).astype(np.int64) + 50
    return drawn - drawn // 10


def _check_sizes(first: Indices, features: int, classes: int) -> None:
    """Refuses what can't fit, from the first clients' sizes alone."""
    # Hashing a model's numbers takes four arrays of that size, however few the examples are.
    copies = max(4, min(_PIECE, int(first.sum())))
    check_size(
        8 * copies * classes * (features + 1),
        f"data.args.features and data.args.classes: making {copies} examples at a time, with "
        f"{features:,} features and {classes:,} classes,",
        "Lower either of them",
    )
    # A run starts by listing the first clients' examples and labels, for its records.
    check_size(
        16 * int(first.sum()),
        f"data.args.examples: the indices and labels of {first.sum():,} examples, for the first "
        f"{len(first)} clients,",
        "Give each client fewer",
    )
