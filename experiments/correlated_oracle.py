"""Prints what jax-privacy and dp-accounting give, as tests/fixtures/correlated.json holds it.

Run it in an environment of its own, with jax-privacy 2.0.0 and dp-accounting 0.7.0.
"""

import json

import dp_accounting
import jax
import numpy as np
from jax_privacy.experimental import accounting
from jax_privacy.matrix_factorization import buffered_toeplitz, toeplitz

jax.config.update("jax_enable_x64", True)

DECAYS, SCALES = [0.999, 0.95, 0.7, 0.2], [0.02, 0.08, 0.15, 0.25]
BLT = buffered_toeplitz.BufferedToeplitz.build(DECAYS, SCALES)
NORMALS = np.random.default_rng(0).standard_normal((12, 2))


def column(bands, rounds):
    if bands is None:
        return BLT.toeplitz_coefs(rounds)
    return toeplitz.optimal_max_error_strategy_coefs(min(bands, rounds))


def noise(bands):
    if bands is None:
        return (BLT.inverse_as_streaming_matrix() @ jax.numpy.array(NORMALS)).tolist()
    matrix = toeplitz.inverse_as_streaming_matrix(column(bands, len(NORMALS)))
    return (matrix @ jax.numpy.array(NORMALS)).tolist()


def squared_sensitivity(bands, rounds, separation):
    return float(toeplitz.minsep_sensitivity_squared(column(bands, rounds), separation, n=rounds))


def epsilons(event):
    kinds = {"rdp": dp_accounting.rdp.RdpAccountant, "tight": dp_accounting.pld.PLDAccountant}
    return {name: kind().compose(event).get_epsilon(1e-5) for name, kind in kinds.items()}


def least_error(rounds, separation):
    """The squared deviation of the noise in the last weights, under jax-privacy's own best BLT."""
    settings = {"n": rounds, "min_sep": separation, "max_participations": None, "error": "max"}
    loss = buffered_toeplitz.LossFn.build_min_sep(**settings)
    return float(loss.loss(buffered_toeplitz.optimize(**settings, max_buffers=4)))


def amplified(z, rounds, bands, q):
    event = accounting.amplified_bandmf_event(z, rounds, num_bands=bands, sampling_prob=q * bands)
    return epsilons(event)


SHAPES = [(50, 50, 10), (4, 50, 10), (16, 47, 5), (None, 50, 10), (None, 333, 7), (None, 20, 1)]
RUNS = [(1.5, 14, 4, 0.1), (1.0, 500, 16, 0.01), (2.0, 500, 100, 0.01)]
values = {
    "blt": {"decays": DECAYS, "scales": SCALES},
    "normals": NORMALS.tolist(),
    "noise": [[bands, noise(bands)] for bands in (1, 4, 12, None)],
    "squared_sensitivity": [[*shape, squared_sensitivity(*shape)] for shape in SHAPES],
    "least_error": [[*run, least_error(*run)] for run in [(50, 10), (500, 100), (2000, 40)]],
    "amplified": [[*run, amplified(*run)] for run in RUNS],
    "gaussian": [[z, epsilons(dp_accounting.GaussianDpEvent(z))] for z in (0.7, 2.0)],
}
print(json.dumps(values))
