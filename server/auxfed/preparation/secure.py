"""From `aggregation.secure` to its protocol, and to each channel's quantiser."""

import logging
import math

import torch

from aux_opt import Algorithm, Channel
from aux_opt.interface.algorithm import overrides
from aux_opt.pipeline.privacy import Gaussian
from aux_opt.pipeline.secure import Protocol, Quantiser
from auxfed.config.experiment import Experiment
from auxfed.network.population import Population, Roles
from auxfed_client.aggregators.secure import SecureMean, SecurePrivateMean
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_NUMBER_BITS, _NUMBER_RANGE = 48, 2.0**20
"""For counts and buffers, which are few, and may be far larger than an update's values."""


def secure_protocol(experiment: Experiment, roles: Roles) -> Protocol:
    """Returns the protocol, or refuses one that would lose every round, or leak by losing one."""
    settings, system, cohort = experiment.aggregation.secure, experiment.system, roles.cohort_size
    protocol = Protocol(settings.neighbours, settings.threshold)
    if cohort < 2:
        raise InputError("cohort.size: secure aggregation needs 2 or more, as one's sum is its row")
    needed, holders = protocol.needed(roles.asked), protocol.holders(roles.asked)
    if needed > min(cohort, holders):
        raise InputError(
            f"aggregation.secure.threshold: a secret needs {needed:,} shares, and no more than "
            f"{min(cohort, holders):,} of its holders answer in a round"
        )
    if holders < roles.asked and needed <= holders // 2 + 1:
        log.warning(
            "aggregation.secure.threshold: below %d shares, dropouts can cut the ring in pieces, "
            "and a real coordinator could unmask each piece's sum.",
            holders // 2 + 2,
        )
    if experiment.privacy.protects == "client":
        for key in (key for key in ("late_dropout", "deadline_seconds") if getattr(system, key)):
            raise InputError(
                f"system.{key}: under secure aggregation, one client could then decide whether a "
                "round is lost, which client-level privacy's noise doesn't cover"
            )
    return protocol


def secure_mean(
    experiment: Experiment,
    algorithm: Algorithm,
    roles: Roles,
    channel: Channel,
    mechanism: Gaussian | None,
    size: int,
    population: Population,
) -> SecureMean:
    """Returns a channel's aggregator, whose modulus holds all the clients that could be asked."""
    settings = experiment.aggregation.secure
    most = min(len(population), max(roles.cohort_size, roles.probe_size) + roles.extra)
    if population.poisson or overrides(algorithm, "round"):
        most = len(population)
    quantiser = Quantiser(settings.bits, settings.range, most)
    if channel.kind == "number":
        quantiser = Quantiser(min(_NUMBER_BITS, 62 - most.bit_length()), _NUMBER_RANGE, most)
    dtype = getattr(torch, experiment.dtype)
    if mechanism:
        if (least := math.ceil(math.log2(2 * math.sqrt(size) + 1)) + 1) > settings.bits:
            raise InputError(
                f"aggregation.secure.bits: rounding {size:,} values could fill over half of "
                f"privacy's clip. Use {least} or more"
            )
        adapts = channel.kind == "update" and experiment.privacy.clip_quantile is not None
        return SecurePrivateMean(quantiser, dtype, None, mechanism.clip, adapts)
    weighted = channel.weighted and not population.evenly
    side = "population" if population is roles.population else "target_clients"
    each = [population, *(getattr(phase, side) for phase in roles.phases.values())]
    heaviest = max(float(own.shares(own.ids).max()) for own in each) if weighted else None
    return SecureMean(quantiser, dtype, heaviest)
