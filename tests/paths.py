"""Helpers for tests of fast paths: seeing that a path ran, and thinning a product of cases."""

import itertools
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from torch.backends import mkldnn

from auxfed_client.engines import fused, loop, native
from auxfed_client.engines.compiled import Compiled
from auxfed_client.engines.outputs import CompiledOutputs
from auxfed_client.engines.updates import OptimizerStep
from auxfed_client.engines.weights import LowRank
from auxfed_client.kernels.masks import Masks
from support import run

PATHS = {
    "loop": (loop.LoopEngine, "client_gradient"),
    "graph": (Compiled, "__call__"),
    "low rank": (LowRank, "times"),
    "kernels": (fused.FusedPass, "__call__"),
    "joined steps": (fused.FusedPass, "take_steps"),
    "optimizer": (OptimizerStep, "vectors"),
    "in turn": (native, "train_in_turn"),
    "masks": (Masks, "__call__"),
    "outputs": (CompiledOutputs, "__call__"),
}


def traced_run(*words, **objects):
    """Returns a run's result, and how often each path gave a result after round 1.

    So neither the preflight nor a path that gave up is counted.
    """
    taken = Counter()

    def counted(path, original):
        def call(*args, **kwargs):
            found = original(*args, **kwargs)
            if found is not None:
                taken[path] += 1
            return found

        return call

    def forget_round_1(record):
        if record["round"] == 1:
            taken.clear()

    with ExitStack() as stack:
        for path, (owner, name) in PATHS.items():
            stack.enter_context(mock.patch.object(owner, name, counted(path, getattr(owner, name))))
        return run(*words, callbacks=[forget_round_1], **objects), taken


@contextmanager
def onednn_log(capfd, pattern):
    """Fails unless oneDNN's own log matches the pattern, where this build of torch has oneDNN."""
    if not mkldnn.is_available():
        yield
        return
    capfd.readouterr()
    with mkldnn.verbose(mkldnn.VERBOSE_ON):
        yield
    assert re.search(pattern, capfd.readouterr().out)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def thinned(cases, every):
    """Returns the cases of one parameter, with all but every so many marked slow."""
    return [(slow if place % every else pytest.param)(case) for place, case in enumerate(cases)]


def covering(*axes):
    """Returns the product of the axes, in which all but a few cases are marked slow.

    Those few have every value of every axis.
    """
    places = itertools.product(*(range(len(axis)) for axis in axes))
    count = max(map(len, axes))
    quick = {
        tuple((n + rank * (n // len(axis))) % len(axis) for rank, axis in enumerate(axes))
        for n in range(count)
    }
    return [
        (pytest.param if place in quick else slow)(*map(lambda axis, n: axis[n], axes, place))
        for place in places
    ]
