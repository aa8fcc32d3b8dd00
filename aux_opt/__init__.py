"""The mathematics of auxfed: federated algorithms and outer steps, on flat tensors."""

from aux_opt.algorithms.base import Algorithm, Clients, Correction, Costs, Probe, Steps, Vectors

__all__ = ["Algorithm", "Clients", "Correction", "Costs", "Probe", "Steps", "Vectors"]
