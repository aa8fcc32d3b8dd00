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
    names: list[Any]
    counts: Indices
    """[clients, labels], for the first clients."""
    sizes: Indices
    """Of every client."""

    @classmethod
    def of(cls, data: Data, partition: Partition, most: int) -> "Holdings":
        indices = [partition.indices(client) for client in range(min(most, len(partition)))]
        if not data.train.form.labelled:
            names: list[Any] = ["all"]
            held = [np.zeros_like(own) for own in indices]
        elif data.classes is None:
            groups, names = labels.strata(data)
            held = [groups[own] for own in indices]
        else:
            names = data.classes
            held = [data.train.targets_of(torch.from_numpy(own)).numpy() for own in indices]
        counts = np.stack([np.bincount(own, minlength=len(names)) for own in held])
        return cls(names, counts, partition.sizes)
