"""Checks client-level privacy against pfl's: the clipped weights, and the noise's deviation.

Every client takes part, since pfl draws cohorts of a fixed size.
"""

import sys
import tempfile

import torch
from measuring import measure, peer_python

CLIP, CLIENTS = 0.1, 20


def weights(peer, rounds, clip, noise):
    command = [peer_python("pfl"), "pfl_fedavg.py", f"--clip={clip}", f"--noise={noise}"]
    settings = []
    if peer == "auxfed":
        command = [sys.executable, "auxfed_run.py"]
        settings = [f"privacy.clip={clip}", f"privacy.noise_multiplier={noise}"]
    with tempfile.NamedTemporaryFile() as file:
        measure(*command, f"--save={file.name}", "everyone", str(rounds), *settings)
        return torch.load(file.name)


def main():
    ours, theirs = (weights(peer, 5, CLIP, 0) for peer in ("auxfed", "pfl"))
    gap, effect = (ours - theirs).norm(), (ours - weights("auxfed", 5, 100, 0)).norm()
    print(f"After five rounds the weights are {gap:.2g} apart. Clipping moved them {effect:.2g}")
    agree = gap < 1e-3 * effect
    for peer in ("auxfed", "pfl"):
        noise = weights(peer, 1, CLIP, 2) - weights(peer, 1, CLIP, 0)
        ratio = noise.std() / (2 * CLIP / CLIENTS)
        print(f"{peer}'s noise has {ratio:.4f} times the deviation z·C/n")
        agree &= abs(ratio - 1) < 0.01
    sys.exit(not agree)


if __name__ == "__main__":
    main()
