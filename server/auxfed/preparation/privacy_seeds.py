"""The seeds of a private run's noise and samples.

If two runs shared their noise, the difference of their weights would have none. So the noise
depends on all that decides a run: its first model, its settings, its tables and its data. The
samples leave out the data, since no example may decide who takes part.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.config.resuming import settings_affecting
from auxfed.preparation import fingerprint
from auxfed.preparation.data import Objects
from auxfed.preparation.fitting import Fitted
from auxfed_client.data.examples import Examples, digest, digest_each
from auxfed_client.randomness import PrivacySeeds, derive, seed_globals
from auxfed_client.trees import leaves
from auxfed_common.settings.base import Affects

_PIECE = 256


def privacy_seeds(
    experiment: Experiment, objects: Objects, fitted: Fitted, shifted: Sequence[Examples]
) -> PrivacySeeds:
    """Returns the seeds of a new run. One without noise has the samples of any other run.

    `shifted` are the training examples as the user's functions leave them.
    """
    privacy, network, partition = experiment.privacy, fitted.network, fitted.partition
    if not (privacy.epsilon or privacy.noise_multiplier or privacy.probe_noise_multiplier):
        return PrivacySeeds.plain(experiment.seed)
    samples = derive(
        digest(_settings(experiment)),
        digest_each([network.weights(), *network.frozen().values(), *network.buffers().values()]),
        fingerprint.of_attributes(network.module),
        f"{fingerprint.of_loss(objects.loss)}",
        fingerprint.of_object(objects.algorithm),
        *filter(None, fingerprint.of_tables(experiment).values()),
    )
    generated = objects.train is None and experiment.data.source == "synthetic"
    contents: Iterable[Iterable[object]] = map(_content, (fitted.data.train, *shifted))
    if generated:  # it follows from the settings, and may be vast
        contents = [[fingerprint.of_samples(shifted)]] if shifted else []
    data = digest_each(chain([partition.starts, partition.order], *contents))
    return PrivacySeeds(noise=derive(samples, data), samples=samples)


def _content(examples: Examples) -> Iterator[object]:
    """Yields the examples' tensors. Their own fingerprint depends on whether they fit in memory."""
    if examples.form.random:
        yield examples.fingerprint()
        return
    seed_globals(0)
    for indices in torch.arange(len(examples)).split(_PIECE):
        yield from (leaf for leaf in leaves(examples.take(indices)) if isinstance(leaf, Tensor))


def _settings(experiment: Experiment) -> dict[str, object]:
    """Returns those that decide the weights. A default is left out, as a release may add some."""
    decisive = dict(flatten(settings_affecting(experiment, Affects.RESULT, Affects.DRAWS)))
    for section in ("local", "outer"):
        if not getattr(experiment, section).schedule.ends:  # so an extended run is a straight one
            del decisive[f"{section}.schedule.rounds"]
    if not experiment.local.split_probe:
        del decisive["local.split_probe"]
    changed = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    return {k: v for k, v in sorted(changed) if k in decisive and not k.startswith("evaluation.")}
