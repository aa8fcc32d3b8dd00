"""What a run has released about its clients or their examples, and so its ε.

At the client level, all the messages from one cohort are one sampled Gaussian, with z = (Σ
z_k⁻²)^−½. At q = 0.01 and z = 1, a thousand rounds therefore cost FedAvg ε = 2.10, and a method
whose probe has the same z 5.26. Special cases are charged as follows:

- If `algorithm.probe_clients` exceeds the cohort, both messages are charged at the probe's q, since
  that sample contains the cohort.
- A `client` target's probe is charged at q = 1, and ε is the larger of the target's and the
  others'.
- A `server` target's probe costs nothing, and is neither clipped nor noised.
- `auxmvr` is charged for two probes in every round, though its first round has one.
- `target_only` is charged for its step too, as for an update.
- A client that is absent or late is charged as if it had come.

At the example level, `epsilon` is the largest of any client, from the rounds in which it answered.
A probe is one more sampled Gaussian, at its own batch's rate.

The tests compare ε with values from Opacus, TensorFlow Privacy and dp-accounting, and the
sensitivity and the ε of correlated noise with values from jax-privacy and dp-accounting.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from aux_opt import Vectors
from auxfed.network.population import Roles
from auxfed.privacy.accountant import Accountant, Exposure, Release
from auxfed.privacy.schedule import Schedule
from auxfed.state.run_state import Record
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler

_COUNTS, _EPSILON = "releases", "epsilon"


@dataclass(frozen=True)
class Accounting(ABC):
    """The accounts of one level of privacy."""

    accountant: Accountant

    @abstractmethod
    def planned(self, rounds: int) -> list[Exposure]:
        """Returns the exposures that may be the largest after these rounds, if nobody is absent."""

    @abstractmethod
    def charge(
        self, kept: Vectors, round: int, trained: Indices, probed: Indices
    ) -> tuple[Vectors, Record]:
        """Returns what to keep after a round in which these clients sent, and what to record."""

    def _record(self, epsilon: float) -> Record:
        return {"epsilon": epsilon, "noise_multiplier": self.accountant.multipliers["update"]}


@dataclass(frozen=True)
class ClientAccounting(Accounting):
    """Charges each round alike, since amplification assumes that its sample is secret."""

    each_round: Sequence[Release]
    """For each kind of client, what a round releases if it is that client's turn."""
    schedule: Schedule = field(default_factory=Schedule)

    def planned(self, rounds: int) -> list[Exposure]:
        return [[self.schedule.repeated(release, rounds)] for release in self.each_round]

    def charge(
        self, kept: Vectors, round: int, trained: Indices, probed: Indices
    ) -> tuple[Vectors, Record]:
        record = self._record(self.accountant.epsilon(self.planned(round)))
        if matrix := self.schedule.correlation:
            noise = record["noise_multiplier"] * self.schedule.sensitivity
            record["weights_noise"] = noise * matrix.summed_deviation(round)
        return kept, record


@dataclass(frozen=True)
class ExampleAccounting(Accounting):
    """Each client is charged for the steps and the probes that it has taken."""

    roles: Roles
    steps: Sampler
    probe: Sampler
    probe_messages: tuple[str, ...]
    """The gradients that a client takes on its probe's batch."""
    steps_need_probe: bool
    """Whether a client that trains takes its g_i, whether or not it sends it."""

    def planned(self, rounds: int) -> list[Exposure]:
        roles, counts = self.roles, self._no_counts()
        for round in range(1, rounds + 1):
            cohort = roles.cohort(round)
            sends = self.probe_messages and roles.target != "server"
            self._count(counts, cohort, roles.probing(round, cohort) if sends else cohort[:0])
        return self._exposures(counts, np.flatnonzero(counts.any(0)))

    def charge(
        self, kept: Vectors, round: int, trained: Indices, probed: Indices
    ) -> tuple[Vectors, Record]:
        counts = kept[_COUNTS].numpy().copy() if _COUNTS in kept else self._no_counts()
        self._count(counts, trained, probed)
        exposures = self._exposures(counts, np.union1d(trained, probed))
        epsilon = self.accountant.epsilon(exposures, float(kept.get(_EPSILON, 0)))
        spent = torch.tensor(epsilon, dtype=torch.float64)
        return kept | {_COUNTS: torch.from_numpy(counts), _EPSILON: spent}, self._record(epsilon)

    def _no_counts(self) -> Indices:
        """Returns a row for the rounds in which each client has trained, and one for its probes."""
        return np.zeros((2, len(self.roles.population.partition)), np.int64)

    def _count(self, counts: Indices, trained: Indices, probed: Indices) -> None:
        others = trained[~np.isin(trained, probed) & self.steps_need_probe]
        np.add.at(counts[0], trained, 1)  # a client may come twice in an asynchronous round
        np.add.at(counts[1], np.concatenate([probed, others]), 1)

    def _exposures(self, counts: Indices, clients: Indices) -> list[Exposure]:
        """Leaves out each client who holds no fewer examples than another, and took no more."""
        sizes = self.roles.population.partition.sizes[clients]
        front: list[tuple[int, int]] = []
        found: list[Exposure] = []
        turns = clients % max(1, len(self.steps.dealt))  # which of the counts each was dealt
        distinct = np.unique(np.stack([sizes, *-counts[:, clients], turns], 1), axis=0)
        for held, visits, probes, turn in np.abs(distinct).tolist():
            steps = visits * len(self.steps.of(turn).sizes(held))
            if not any(steps <= most and probes <= most_probes for most, most_probes in front):
                front.append((steps, probes))
                found.append([
                    Release(("update",), self.steps.width(held) / held, steps),
                    Release(self.probe_messages, self.probe.width(held) / held, probes),
                ])  # fmt: skip
        return found
