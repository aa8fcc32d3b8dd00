"""What a private run uses in place of its training examples' statistics and classes.

No training example decides how the others are read, or the model's shape. The source's own test set
counts as public.

- Inputs are standardised by `data.normalize: {mean, std}`, or else not at all. Built-in sources
  have fixed constants.
- A missing number becomes that mean, or else 0. No row is dropped, so `missing: drop` and a missing
  label are refused.
- Categories, and codes that aren't whole numbers, come from `data.args.categories` or else the test
  set. Any other value falls into one more category, `(other)`.
- The classes come from `data.classes`, a `ClassLabel`, or your own model's outputs. Otherwise each
  must be in the test set or be held by two clients (at the example level, by two examples), so that
  no single one adds or removes a class.
- Under a loss of your own, a built-in model's outputs come from `model.args.outputs`, or else from
  the labels. Fractions must then be in the test set or be held twice, like the classes.
- LIBSVM's features come from `data.args.features` and `zero_based`, or else the test set.
- The columns of a CSV file without a header go by their places, and an empty one is refused.
- Only its name makes a column an id. A column whose values contradict its name needs `ignore` or
  `features`.
- `data.args.grey`, or else the test set, says whether images are grey.
- LEAF's text has Latin-1 as its alphabet and the test set's words, and needs `data.args.length` if
  the lengths differ.
- A lazy layer is sized from a made-up example.
"""

import numpy as np
import torch
from torch import Tensor

from auxfed.config.experiment import Experiment
from auxfed_client.data import public
from auxfed_client.data.examples import IGNORED, Data
from auxfed_client.data.partition import Indices, Partition
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import Moments


def moments(experiment: Experiment, built_in: bool) -> Moments:
    """Returns what standardises the inputs: the user's numbers, or a built-in source's."""
    if isinstance(given := experiment.data.normalize, dict):
        return given
    if not built_in:
        raise InputError(
            "data.normalize: under privacy, no mean or deviation may come from the training "
            "examples. Give public ones, as in {mean: 0.5, std: 0.25}, or set it to false"
        )
    return public.MOMENTS[experiment.data.source]


def check_classes(experiment: Experiment, source: Data, data: Data, partition: Partition) -> None:
    """Refuses classes that would be others without one client or, at that level, one example.

    Where the labels decide the classes, each must be in the `source`'s own test set or be held
    twice over. Two neighbouring datasets that both pass then have the same classes.
    """
    labels = data.train.all_targets().reshape(len(data.train), -1).numpy()
    owners = _owners(experiment, partition, len(labels))
    pairs = np.stack([labels.ravel(), owners.repeat(labels.shape[1])])
    held, holders = np.unique(np.unique(pairs, axis=1)[0], return_counts=True)
    known = held[holders > 1]
    if source.test and data.test:
        known = np.union1d(known, data.test.all_targets())
    present = torch.cat([split.all_targets() for split in data.splits().values()])
    for label in np.setdiff1d(present, known)[:1].tolist():
        raise InputError(
            "data.classes: under privacy, no single "
            f"{experiment.privacy.protects} may decide which classes there are, and fewer than two "
            f"train on {data.classes[label] if data.classes else label!r}. List all the classes"
        )


def check_quantities(
    experiment: Experiment, source: Data, data: Data, partition: Partition
) -> None:
    """Refuses labels that would be class numbers without one client or, at that level, one example.

    A built-in model has one output for quantities, and one for each class otherwise.
    """

    def are_no_classes(labels: Tensor) -> Tensor:
        return (labels % 1 != 0) | ((labels < 0) & (labels != IGNORED))

    if source.test and data.test and are_no_classes(data.test.all_targets()).any():
        return
    owners = _owners(experiment, partition, len(data.train))
    if len(np.unique(owners[are_no_classes(data.train.all_targets()).numpy()])) < 2:
        raise InputError(
            f"model.args.outputs: under privacy, no single {experiment.privacy.protects} may "
            "decide whether the labels are classes or quantities. Give the number of outputs that "
            "the loss takes"
        )


def _owners(experiment: Experiment, partition: Partition, examples: int) -> Indices:
    """Returns the unit of privacy that each training example belongs to."""
    by_client = experiment.privacy.protects == "client"
    return partition.owners(examples) if by_client else np.arange(examples)
