"""FedRolex (Alam et al., 2022, "Model-Heterogeneous FL with Rolling Sub-Model Extraction")."""

from aux_opt.algorithms.heterofl import HeteroFL


class FedRolex(HeteroFL):
    """Runs HeteroFL with a window of units that moves one place in each round.

    In round t, the window in a layer of n units starts at unit (t − 1) mod n, and wraps around.

    Args:
        widths: Shares of the full width, which are dealt to the clients in turn.
    """

    def first_unit(self) -> int:
        return self.context.round - 1
