"""The clients that can train, their weights, and each round's draw of them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from auxfed.network.selectors import Selector
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.sampling import poisson_sample
from auxfed_client.randomness import Purpose, generator


@dataclass(frozen=True)
class Population:
    """Some of a partition's clients, weighted by their examples or equally."""

    partition: Partition
    ids: Indices
    """Sorted. A client with too few examples to train on isn't among them."""
    weighting: Literal["examples", "uniform"]
    seed: int
    poisson: bool = False
    """Whether each client joins a round by chance, so that a size is only a mean."""
    evenly: bool = False
    """Whether a cohort's clients weigh the same, since the draw has favoured the large ones."""
    separation: int = 1
    """Under `poisson`, each client's visits are multiples of this many rounds apart."""
    members: int | None = None
    """In a phase, how many clients the whole run has. Equal shares are shares of those."""
    is_reweighed: bool = False
    """Whether the clients' shares change from phase to phase."""

    def __len__(self) -> int:
        return len(self.ids)

    def cohort(self, round: int, size: int | Literal["all"]) -> Indices:
        """Draws a round's clients without replacement, and sorts them."""
        if size == "all":
            return self.ids
        rng = generator(self.seed, Purpose.COHORT, round)
        if self.poisson:
            due = self._due(round)
            return due[poisson_sample(rng, len(due), size * self.separation / len(self))]
        return self.ids[np.sort(rng.choice(len(self), size, replace=False))]

    def probed(self, round: int, cohort: Indices, cohort_size: int, size: int) -> Indices:
        """Returns the cohort, and as many other clients as make `size`."""
        if size == cohort_size:
            return cohort
        if size == len(self):
            return self.ids
        rng = generator(self.seed, Purpose.PROBED_CLIENTS, round)
        if self.poisson:
            rate = (size - cohort_size) / (len(self) - cohort_size)
            return np.union1d(cohort, self.ids[poisson_sample(rng, len(self), rate)])
        drawn = rng.choice(len(self), size, False)
        others = self.ids[drawn][~np.isin(self.ids[drawn], cohort)]
        return np.union1d(cohort, others[: size - len(cohort)])

    def weights(self, clients: Indices, cohort: Indices) -> NDArray[np.float64]:
        """Returns p_i, which sums to one over the `cohort` that they are part of."""
        if self.evenly:
            return np.full(len(clients), 1 / len(cohort))
        return self._mass(clients) / float(self._mass(cohort).sum())

    def shares(self, clients: Indices) -> NDArray[np.float64]:
        """Returns q_i, which sums to one over the population."""
        return self._mass(clients) / self._total_mass

    def sample(self, size: int | Literal["all"]) -> tuple[Indices, NDArray[np.float64]]:
        """Returns a fixed sample of the clients' examples, weighted as their average is."""
        return self.sample_with_owners(size)[:2]

    def sample_with_owners(
        self, size: int | Literal["all"]
    ) -> tuple[Indices, NDArray[np.float64], Indices]:
        """Returns that, with each example's client."""
        partition, sizes = self.partition, self.partition.sizes[self.ids]
        ends = np.cumsum(sizes)
        if isinstance(size, int) and size < ends[-1]:
            rng = generator(self.seed, Purpose.EVALUATION)
            places: Indices = np.sort(rng.choice(ends[-1], size, replace=False))
        else:
            places = np.arange(ends[-1])
        owner = ends.searchsorted(places, "right")
        clients = self.ids[owner]
        indices = partition.at(partition.starts[clients] + places - (ends - sizes)[owner])
        weights = self.shares(clients) / sizes[owner]
        return indices, weights / weights.sum(), clients

    def _due(self, round: int) -> Indices:
        """Returns the clients whose turn it is to join by chance."""
        if self.separation == 1:
            return self.ids
        return self.ids[self._turns.indices((round - 1) % self.separation)]

    @cached_property
    def _turns(self) -> Partition:
        """Each client draws its turn alone. In equal groups, one's presence would move another."""
        turns = generator(self.seed, Purpose.TURNS).integers(self.separation, size=len(self))
        return Partition.of_owners(turns, self.separation)

    def _mass(self, clients: Indices) -> NDArray[np.float64]:
        if self.weighting == "uniform":
            return np.ones(len(clients))
        return self.partition.sizes[clients].astype(np.float64)

    @cached_property
    def _total_mass(self) -> float:
        if self.weighting == "uniform":
            return float(self.members or len(self))
        return float(self._mass(self.ids).sum())


@dataclass(frozen=True)
class Roles:
    """Who takes local steps and whose losses make f, and how many of each a round draws."""

    population: Population
    """The clients that take steps."""
    target_clients: Population
    """Those whose losses f averages, in the target's partition."""
    target: Literal["average", "client", "server"]
    cohort_setting: int | Literal["all"]
    probe_setting: int | Literal["cohort", "all"]
    extra: int = 0
    """How many more than a cohort are asked."""
    selector: Selector | None = None
    """What chooses them, if not a plain draw."""
    phases: "dict[int, Roles]" = field(default_factory=dict)
    """The roles in each of the problem's phases."""

    @property
    def cohort_size(self) -> int:
        return len(self.population) if self.cohort_setting == "all" else self.cohort_setting

    @property
    def probe_size(self) -> int:
        """How many clients' gradients are to make g_f."""
        if self.target != "average" or self.probe_setting == "all":
            return len(self.target_clients)
        return self.cohort_size if self.probe_setting == "cohort" else self.probe_setting

    @property
    def asked(self) -> int:
        return self.cohort_size + self.extra

    def cohort(self, round: int, online: Indices | None = None) -> Indices:
        """Draws the clients that are asked to take a round's local steps, with no selector."""
        population = self.population
        if online is not None and population.poisson:  # each keeps its chance
            return np.intersect1d(self.cohort(round), online)
        if online is not None:
            population = replace(population, ids=online)
        everyone = self.cohort_setting == "all"
        return population.cohort(round, "all" if everyone else min(self.asked, len(population)))

    def probing(self, round: int, cohort: Indices) -> Indices:
        """Returns the clients whose gradients are to make g_f."""
        if self.target != "average":
            return self.target_clients.ids
        size = min(self.probe_size + self.extra, len(self.population))
        return self.population.probed(round, cohort, self.asked, size)
