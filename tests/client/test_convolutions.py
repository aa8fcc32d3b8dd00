"""Convolutions on a CPU, in the layouts that the fast paths give them."""

import os
import subprocess
import sys

import pytest
from torch import nn

from paths import onednn_log, slow
from support import ROOT, clients, run

INSTRUCTION_SETS = ["SSE41", "AVX", "AVX2", "AVX512_CORE", "ALL"]
"""A processor that lacks one takes the best that it has."""


@pytest.mark.parametrize(
    ("instructions", "first", "stop", "kernels"),
    [
        ("AVX2", 0, 8, "pytorch"),
        *(slow(name, 0, 5, "pytorch") for name in INSTRUCTION_SETS if name != "AVX2"),
        *(
            slow(name, 30 * n + 8, 30 * n + 38, "pytorch")
            for n, name in enumerate(INSTRUCTION_SETS)
        ),
        slow("ALL", 0, 15, "256-bit"),
    ],
)
@pytest.mark.slow
def test_random_stacks_train_as_on_the_loop_engine(instructions, first, stop, kernels):
    command = [sys.executable, ROOT / "tests/random_stacks.py", str(first), str(stop), kernels]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stdout[-1500:] + ended.stderr[-3000:]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 6, 5),
        nn.Conv2d(16, 32, 1, stride=2),
        nn.Conv2d(16, 16, 3, stride=2, padding=1, groups=16),
    ],
)
def test_ordinary_layers_get_their_channels_last(layer, capfd):
    model = nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    words = "rounds=1 dtype=float32 local.steps=1 execution.kernels=pytorch"
    with onednn_log(capfd, r"exec,cpu,convolution,.*backward_weights,src\S*:acdb"):
        run(words, model=model, train=clients([8], (layer.in_channels, 8, 8)))
