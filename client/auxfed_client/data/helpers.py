"""The helpers h_i that are made from a client's examples, rather than being them."""

import math
import warnings
from collections.abc import Sized
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auxfed_client.data.examples import Examples, Form, Stored, digest
from auxfed_client.data.limits import check_listable
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.scaling import Scaling
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import HelperSettings


def make_helper(
    settings: HelperSettings, own: Objective, labels: Sized | None, scaling: Scaling, seed: int
) -> Objective:
    """Builds the helper that the settings describe, from the clients' own examples.

    All but a core-set keep the indices, so f and h_i are probed on the same examples.
    """
    classes = None if labels is None else len(labels)
    examples, rng = own.examples, generator(seed, Purpose.HELPER)
    if settings.kind not in ("own", "rotated"):
        check_listable("helper.kind", len(examples), "Use fewer examples")
    match settings.kind:
        case "own":
            return own
        case "coreset":
            return _coreset(settings, own, classes is not None, scaling, rng)
        case "rotated":
            return replace(own, examples=_rotated(examples, settings.angle))
    if examples.form.collated:
        raise InputError(
            f"helper.kind: {settings.kind} can't relabel what a collate function makes"
        )
    if classes is None or classes < 2:
        raise InputError(f"helper.kind: {settings.kind} needs a class label for each example")
    if settings.kind == "unlabeled":
        guesses = torch.from_numpy(rng.integers(classes, size=len(examples)))
        predicted = settings.labels == "predicted"
        return replace(own, examples=examples.with_targets(guesses), predicted=predicted)
    shifts = rng.integers(1, classes, len(examples)) * (rng.random(len(examples)) < settings.noise)
    wrong = (examples.all_targets() + torch.from_numpy(shifts)) % classes
    return replace(own, examples=examples.with_targets(wrong))


@dataclass(frozen=True)
class _Rotated(Examples):
    """Images that are rotated as they are read."""

    source: Examples
    angle: float

    @property
    def form(self) -> Form:
        return self.source.form

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        from torchvision.transforms.v2.functional import InterpolationMode, rotate

        inputs, targets = self.source.take(indices)
        return rotate(inputs, self.angle, InterpolationMode.BILINEAR), targets

    def fingerprint(self) -> str:
        return digest(self.source.fingerprint(), self.angle)


def _rotated(examples: Examples, angle: float) -> Examples:
    if not examples.form.plain_inputs or examples.take(torch.tensor([0]))[0].ndim != 4:
        raise InputError("helper.kind: rotated needs images of channels × height × width")
    rotated = _Rotated(examples, angle)
    if not isinstance(examples, Stored):
        return rotated
    inputs = torch.cat([inputs for inputs, _ in rotated.pieces(np.arange(len(examples)))])
    return replace(examples, inputs=inputs)


def _coreset(
    settings: HelperSettings,
    own: Objective,
    by_class: bool,
    scaling: Scaling,
    rng: np.random.Generator,
) -> Objective:
    """Keeps a fraction of each client's examples, or of each of its classes under k-means."""
    kept, weights = [], np.ones(len(own.examples))
    form = own.examples.form
    if settings.method == "kmeans" and not (form.plain_inputs and form.labelled):
        raise InputError("helper.method: kmeans needs inputs and targets of one shape each")
    if settings.method == "kmeans" and own.partition.starts[-1] > len(own.examples):
        raise InputError(
            "helper.method: kmeans gives each example one weight, and the clients in "
            "partition.path share examples. Use random"
        )
    targets = own.examples.all_targets().numpy() if settings.method == "kmeans" else None
    for client in range(len(own.partition)):
        indices = own.partition.indices(client)
        if targets is None or not len(indices):
            kept.append(
                rng.choice(indices, math.ceil(settings.fraction * len(indices)), replace=False)
            )
            continue
        labels = targets[indices] if by_class else np.zeros(len(indices))
        chosen = []
        for group in (indices[labels == label] for label in np.unique(labels)):
            inputs = torch.cat([scaling(part) for part, _ in own.examples.pieces(group)])
            places, sizes = _cluster(inputs, math.ceil(settings.fraction * len(group)), rng)
            weights[group[places]] = sizes
            chosen.append(group[places])
        kept.append(np.concatenate(chosen))
        weights[kept[-1]] /= weights[kept[-1]].mean()
    partition = Partition.of_sizes([len(indices) for indices in kept], np.concatenate(kept))
    return Objective(own.examples, partition, None if targets is None else weights)


def _cluster(
    inputs: Tensor, clusters: int, rng: np.random.Generator
) -> tuple[Indices, NDArray[np.float64]]:
    """Returns the member nearest to each cluster's centre, and the cluster's size."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    points = inputs.reshape(len(inputs), -1).float().numpy()
    kmeans = KMeans(clusters, init="random", n_init=1, random_state=int(rng.integers(2**32)))
    with threadpool_limits(1), warnings.catch_warnings():  # its sums depend on the threads
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        homes = kmeans.fit_predict(points)
    nearest_first = np.square(points - kmeans.cluster_centers_[homes]).sum(1).argsort(kind="stable")
    _, first, sizes = np.unique(homes[nearest_first], return_index=True, return_counts=True)
    return nearest_first[first], sizes.astype(np.float64)
