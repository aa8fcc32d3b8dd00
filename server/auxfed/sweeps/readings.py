"""A sweep's datasets, each read once."""

from auxfed.config.experiment import Experiment
from auxfed.preparation.data import Datasets, Objects
from auxfed_client.data.examples import Data
from auxfed_common.kept_warnings import collecting


class Readings(Datasets):
    """Also keeps the warnings that each reading gave, for the runs that use it."""

    def __init__(self, objects: Objects | None) -> None:
        super().__init__(objects)
        self.warnings: dict[str, list[str]] = {}

    def read(self, experiment: Experiment) -> Data:
        with collecting() as given:
            data = super().read(experiment)
        self.warnings.setdefault(self.key(experiment), given)
        return data
