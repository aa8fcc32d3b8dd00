"""FedRolex (Alam et al., 2022, "Model-Heterogeneous FL with Rolling Sub-Model Extraction")."""

from aux_opt.algorithms.heterofl import HeteroFL


class FedRolex(HeteroFL):
    """HeteroFL with a window of units that moves one place a round, and wraps around."""

    def first_unit(self) -> int:
        return self.context.round - 1
