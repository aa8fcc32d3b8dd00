"""A metric of one's own, for the dashboard to show."""

from torch import Tensor


def confidence(output: Tensor, target: Tensor) -> Tensor:
    """Returns the probability that the model gives each example's true class."""
    return output.softmax(1).gather(1, target[:, None])[:, 0]
