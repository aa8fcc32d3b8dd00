"""From rows to batches of tensors on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auxfed_client.data.augment import Augment
from auxfed_client.data.examples import Examples
from auxfed_client.data.scaling import Scaling
from auxfed_client.randomness import derive, seed_globals
from auxfed_client.sampling import Plan


@dataclass(frozen=True)
class Batch:
    """One step's examples for several clients, client after client, each padded to one width."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    """[clients, width]: an example's weight in its client's loss, and 0 for padding."""
    real: Tensor | None = None
    """The rows that aren't padding, if some are."""
    seed: int = 0
    """For the model's own random numbers, when there is one client."""


class Feed:
    """Reads one split of the data."""

    def __init__(
        self, examples: Examples, scaling: Scaling, augment: Augment | None, device: torch.device
    ) -> None:
        self.examples, self.device = examples.to(device), device
        self._scaling, self._augment = scaling.to(device), augment

    def plain(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets without the configured augmentation."""
        return self._read(rows.to(self.examples.device), None)

    def batches(self, plan: Plan, by_row: NDArray[np.float64] | None = None) -> Iterator[Batch]:
        """The plan goes to the device here, once, so that no step waits for the host."""
        real = np.arange(plan.rows.shape[2]) < plan.sizes[..., None]
        shares = real / plan.sizes.clip(min=1)[..., None]
        weights = torch.from_numpy(shares if by_row is None else shares * by_row[plan.rows])
        weights = weights.to(self.device, self._scaling.dtype)
        rows = torch.from_numpy(plan.rows).to(self.examples.device)
        actives, widths = np.count_nonzero(plan.sizes, axis=1), plan.sizes.max(axis=1)
        unpadded = {
            step: torch.from_numpy(np.flatnonzero(real[step, :, : widths[step]])).to(self.device)
            for step in np.flatnonzero(plan.sizes.sum(axis=1) < actives * widths).tolist()
        }
        for step, (active, width) in enumerate(zip(actives.tolist(), widths.tolist(), strict=True)):
            if self._augment or self.examples.random:
                inputs, targets = self._read_each(rows[step, :active], plan, step, width)
            else:
                inputs, targets = self._read(rows[step, :active, :width].reshape(-1), None)
            seed = derive(plan.seeds[0], step, 1)
            yield Batch(inputs, targets, weights[step, :active, :width], unpadded.get(step), seed)

    def _read_each(self, rows: Tensor, plan: Plan, step: int, width: int) -> tuple[Tensor, Tensor]:
        """Every client draws from its own seed, whichever others share its batch."""
        inputs, targets = [], []
        for own_rows, size, seed in zip(rows, plan.sizes[step].tolist(), plan.seeds, strict=False):
            seed_globals(derive(seed, step, 0), self.device)
            x, y = self._read(own_rows[:size], self._augment)
            inputs += [x, x[:1].expand(width - size, *x.shape[1:])]
            targets += [y, y[:1].expand(width - size, *y.shape[1:])]
        return torch.cat(inputs), torch.cat(targets)

    def _read(self, rows: Tensor, augment: Augment | None) -> tuple[Tensor, Tensor]:
        inputs, targets = self.examples.take(rows)
        inputs = self._scaling.cast_(inputs.to(self.device, non_blocking=True))
        inputs = self._scaling.standardise_(augment(inputs) if augment else inputs)
        dtype = self._scaling.dtype if targets.is_floating_point() else targets.dtype
        return inputs, targets.to(self.device, dtype, non_blocking=True)
