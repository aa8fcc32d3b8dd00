"""The data, the model and the loss, which a worker loads once."""

from dataclasses import dataclass, field
from typing import Literal

from aux_opt import Layout, Vectors
from auxfed_client.caching import cached_property
from auxfed_client.data.examples import Data
from auxfed_client.data.mixing import Mixing
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.data.scaling import Scaling
from auxfed_client.model.criterion import LossRecipe
from auxfed_client.model.personal import Packing
from auxfed_client.model.recipe import ModelRecipe
from auxfed_common.settings.problem import DataSettings


@dataclass(frozen=True)
class Problem:
    """What is to be learnt, and from what. Any number of trials can share it."""

    data: Data
    partition: Partition
    """Of `data.train`."""
    target: Objective
    helper: Objective
    scaling: Scaling
    reading: DataSettings
    model: ModelRecipe
    frozen: Vectors
    first_buffers: Vectors
    layout: Layout
    personal: Packing
    """The personal weights and buffers."""
    precision: Literal["full", "bfloat16"]
    loss: LossRecipe
    metrics: tuple[str, ...]
    """Of held-out examples, besides the loss, as `evaluation.metrics` names them."""
    mixing: Mixing | None = None
    is_shifted: bool = False
    """Whether some clients' examples differ from the source's."""
    phases: "dict[int, Problem]" = field(default_factory=dict)
    """If what the clients hold changes with the round, the problem from each first round on."""

    @property
    def size(self) -> int:
        """P, the number of shared weights."""
        return self.layout.shared_size

    @property
    def shared_buffers(self) -> Vectors:
        """The first values of the buffers that aren't personal."""
        return {n: b for n, b in self.first_buffers.items() if n not in self.personal.buffers}

    @property
    def whole_model(self) -> Packing:
        """How a client stores a whole second model."""
        return Packing(self.layout.size, self.first_buffers, self.model.dtype)

    @cached_property
    def validation_partition(self) -> Partition | None:
        """Which of the validation examples are each client's, if they are anyone's."""
        owners = self.data.validation_owners
        return None if owners is None else Partition.of_owners(owners, len(self.partition))
