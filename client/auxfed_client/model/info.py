"""What engines need to know about a model, as found by the preflight."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from auxfed_client.data.examples import IGNORED
from auxfed_client.model.purity import Scratch

_WHOLE_BATCH = 512


@dataclass(frozen=True)
class Meaning:
    """How the metrics are to read the model's outputs and its loss."""

    outputs: str | None = None
    """A value of `evaluation.outputs`, if it is given or known."""
    softmax_axis: int | None = None
    """The axis along which the outputs are the scores of classes that exclude each other."""
    normalises_twice: bool = False
    """Whether the model ends in a sigmoid or a softmax, and the loss takes that for logits."""
    soft_labels: bool = False
    """Whether the loss calls a binary cross-entropy, whose targets may lie between 0 and 1."""
    weighs_examples: bool = False
    """Whether a loss of the whole batch is a mean over its examples, and not over their targets."""


@dataclass(frozen=True)
class ModelInfo:
    """What the engines need to know about a model, from the checks before the run."""

    work: int = 0
    """Roughly the multiplications in one example's forward pass."""
    activations: int = 1
    """Roughly the numbers that one example's forward pass produces."""
    tokens: int = 0
    """How many each example has, if all are sequences of tokens with one length."""
    per_example: bool = True
    """Whether the loss gives one value for each example, rather than one for the batch."""
    ignored: int = IGNORED
    """The label that the loss tells torch to skip."""
    meaning: Meaning = field(default_factory=Meaning)
    class_axis: int | None = None
    """Where the scores for sequences have their classes, since a length may equal their number."""
    scores_in_training_mode: bool = False
    """Whether the model returns its loss only in training mode."""
    takes_probabilities: bool = False
    """Whether a pass calls `binary_cross_entropy`, which rejects values outside [0, 1]."""
    unchecked: bool = False
    """Whether such values, and those that a distribution rejects, give NaN and not an error."""
    first_loss: float = 0.0
    """The loss on the preflight's batch, before any training."""
    scratch: Scratch = field(default_factory=Scratch)
    moving_buffers: tuple[str, ...] = ()
    """The buffers that training changes."""
    obstacle: str | None = None
    """Why the batched engine can't run the model, if it can't."""
    shapes: frozenset[Hashable] = frozenset()
    """The shapes of batch that get a graph."""
    branches: tuple[bool, ...] = ()
    """How the graphs answer the model's questions about a batch, such as whether it is padded."""
    main_shape: Hashable | None = None
    """One of the shapes, which every worker must be able to record for the run to be batched."""
    must_be_batched: bool = False
    """Whether the engine was asked for by name. A worker that can't batch then refuses to go on."""
    compiled_shapes: frozenset[Hashable] = frozenset()
    """Those of the shapes that are common enough to get kernels, in a run that has any."""
    kernel_obstacle: str | None = None
    """Why the run has PyTorch's kernels, if it could have had others."""
    scores_with_kernels: bool = False
    """Whether evaluations may use them too."""
    paddable: bool = False
    """Whether it is worth trying to prove that other sizes of batch can share those graphs."""

    def examples_at_once(self) -> int:
        """Returns how many examples go through the model together when there is a choice."""
        return max(32, min(4096, 2**24 // self.activations))

    def largest_batch(self) -> int:
        """Returns the largest batch that is always taken whole.

        Larger batches are taken in pieces where that is exact, and never side by side.
        """
        return max(_WHOLE_BATCH, self.examples_at_once())
