"""An app's global weights, as of the last round that was recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from flwr.app import Array

from auxfed.storage import model_files
from auxfed.storage.files import Content


@dataclass(frozen=True)
class Weights:
    round: int
    arrays: Mapping[str, Array]
    is_current: bool
    """False once clients have trained and these stayed, as when an app goes on in its own loop."""

    def after(self, round: int, found: Mapping[str, Array], has_trained: bool) -> "Weights":
        """Returns them after a further round, at whose end the app held `found`."""
        copies = {
            name: Array(a.dtype, tuple(a.shape), a.stype, a.data) for name, a in found.items()
        }
        is_same = copies.keys() == self.arrays.keys() and all(
            array.data is self.arrays[name].data for name, array in copies.items()
        )
        if is_same and (has_trained or not self.is_current):
            return Weights(self.round, self.arrays, is_current=False)
        return Weights(round, copies, is_current=True)

    @property
    def has_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in self._tensors().values())

    def file(self) -> Content:
        """Returns their safetensors file, or nothing if there are no tensors."""
        return model_files.of_model(tensors, {}) if (tensors := self._tensors()) else []

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Returns none unless all the arrays are real numbers in NumPy's format."""
        try:
            tensors = {name: torch.from_numpy(array.numpy()) for name, array in self.arrays.items()}
        except (TypeError, ValueError):
            return {}
        return {} if any(tensor.is_complex() for tensor in tensors.values()) else tensors
