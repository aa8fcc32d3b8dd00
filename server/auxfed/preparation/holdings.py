"""How many examples of each label the clients hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from auxfed_client.data import labels
from auxfed_client.data.examples import Data
from auxfed_client.data.partition import Indices, Partition


@dataclass(frozen=True)
class Holdings:
    labels: list[Any]
    counts: Indices
    """[clients, labels], for the first clients. An example with several labels counts for each."""
    sizes: Indices
    """Of every client."""
    names: list[str] | None

    @classmethod
    def of(cls, data: Data, partition: Partition, most: int) -> "Holdings":
        indices = [partition.indices(client) for client in range(min(most, len(partition)))]
        names, counts = _counts(data, indices)
        return cls(names, np.array(counts, np.int64), partition.sizes, data.names)


def _counts(data: Data, indices: list[Indices]) -> tuple[list[Any], list[Any]]:
    if data.classes is not None:
        held = (data.train.targets_of(torch.from_numpy(own)).numpy() for own in indices)
        return data.classes, [np.bincount(own, minlength=len(data.classes)) for own in held]
    if data.train.form.labelled:
        if (rows := labels.label_columns(data)) is not None:
            has = ((rows == rows.amax(1, keepdim=True)) & (rows > 0)).numpy()
            return [*range(has.shape[1])], [has[own].sum(0) for own in indices]
        targets = data.train.all_targets()
        if targets.is_floating_point() or targets[0].numel() == 1:  # and so aren't tokens
            groups, names = labels.strata(data)
            return names, [np.bincount(groups[own], minlength=len(names)) for own in indices]
    return ["all"], [[len(own)] for own in indices]
