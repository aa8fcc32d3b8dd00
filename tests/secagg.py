"""SecAgg+ with real keys, secret shares and masks. It shares no code with the packages.

The group is far too small for secrecy, which isn't what is tested.
"""

import hashlib
import random

import numpy as np

PRIME, BASE = 2**255 - 19, 2


class Aborted(Exception):
    pass


def shared(secret, holders, threshold, rng):
    """Shamir's scheme: each holder gets a point of a polynomial whose value at 0 is the secret."""
    terms = [secret, *(rng.randrange(PRIME) for _ in range(threshold - 1))]
    return {h: sum(c * (h + 1) ** k for k, c in enumerate(terms)) % PRIME for h in holders}


def rebuilt(shares, threshold):
    if len(shares) < threshold:
        raise Aborted
    points, secret = [*shares.items()][:threshold], 0
    for holder, value in points:
        for other, _ in points:
            if other != holder:
                value = value * (other + 1) * pow(other - holder, -1, PRIME) % PRIME
        secret += value
    return secret % PRIME


def mask(seed, size, modulus):
    stream = hashlib.shake_256(seed.to_bytes(32)).digest(8 * size)
    return np.frombuffer(stream, np.uint64).astype(object) % modulus


def secure_sum(ring, vectors, neighbours, threshold, modulus):
    """All of `ring` share their secrets, and those with `vectors` then stay.

    Returns their sum, and the masked vectors that the coordinator received.
    """
    rng, size, half = random.Random(0), len(next(iter(vectors.values()))), neighbours // 2
    hops = range(-half, half + 1)
    around = {i: {ring[(at + hop) % len(ring)] for hop in hops} for at, i in enumerate(ring)}
    keys, seeds = ({i: rng.randrange(PRIME) for i in ring} for _ in range(2))
    public = {i: pow(BASE, key, PRIME) for i, key in keys.items()}
    key_shares = {i: shared(keys[i], around[i], threshold, rng) for i in ring}
    seed_shares = {i: shared(seeds[i], around[i], threshold, rng) for i in ring}

    def pairwise(i, key, others):
        signed = ((1 if i < j else -1, pow(public[j], key, PRIME)) for j in others if j != i)
        return sum(sign * mask(agreed, size, modulus) for sign, agreed in signed)

    masked = {
        i: (v.astype(object) + mask(seeds[i], size, modulus) + pairwise(i, keys[i], around[i]))
        % modulus
        for i, v in vectors.items()
    }
    total = sum(masked.values())
    for i in ring:  # of one client, the coordinator learns either the seed or the key
        shares = (seed_shares if i in vectors else key_shares)[i]
        secret = rebuilt({h: share for h, share in shares.items() if h in vectors}, threshold)
        if i in vectors:
            total = total - mask(secret, size, modulus)
        else:
            total = total + pairwise(i, secret, around[i] & vectors.keys())
    return total % modulus, masked
