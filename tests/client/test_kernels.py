"""The compiler's kernels against plain PyTorch.

KERNEL_SEEDS=500 pytest tests/client/test_kernels.py -k random   # goes on past CI's seeds
"""

import math
import os
import random
import re
import resource

import numpy as np
import pytest
import torch
from llvmlite import binding
from torch import nn
from torch.nn import functional

import random_operations
from auxfed_client.capture.recorder import Recorder
from auxfed_client.kernels import codegen, contractions, library
from auxfed_client.kernels.arrays import View
from auxfed_client.kernels.masks import Masks
from auxfed_client.kernels.nests import Nest, VectorUnit
from auxfed_client.kernels.routine import Workspace
from auxfed_client.kernels.script import Script
from auxfed_client.kernels.translation import Translation
from paths import slow

TARGETS = [
    VectorUnit(8, 16, False),
    VectorUnit(16, 32, False),
    VectorUnit(4, 16, True),
    VectorUnit(8, 32, True),
]
SINGLE = TARGETS[0]


def weighted(output):
    return (output * torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)).sum()


def plain(function, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(weighted(output), leaves)]


def compiled(function, clients, target):
    """Returns each client's output and gradients, and whether PyTorch computed any of them."""
    recorder, leaves = Recorder(torch.device("cpu")), [nn.Parameter(t.clone()) for t in clients[0]]
    for leaf in leaves:
        recorder.stand_in(leaf, recorder.input(leaf.detach(), owner="its weights"))
    with recorder.recording():
        recorder.backward(weighted(output := function(*leaves)))
    values = [recorder.value(tensor) for tensor in (output, *(leaf.grad for leaf in leaves))]
    code = Translation(target, [recorder.value(leaf) for leaf in leaves])
    code.add(recorder.builder.nodes, values)
    program = code.program([code.result(value) for value in values], [], Workspace())
    weights = torch.stack([torch.cat([t.flatten() for t in tensors]) for tensors in clients])
    found = program({code.weights: weights}, len(clients), lambda client: 0)
    return [[rows[client] for rows in found] for client in range(len(clients))], code.exports


SEEDS = [0, 1, *map(slow, range(2, int(os.environ.get("KERNEL_SEEDS", 6))))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", random_operations.KINDS)
def test_an_operation_and_its_gradients_on_random_shapes(kind, seed, monkeypatch):
    rng = random.Random(f"{kind.__name__} {seed}")
    (function, shapes), target = kind(rng), rng.choice(TARGETS)
    if rng.random() < 0.3:  # so that small sums are taken in parts, as large ones are
        monkeypatch.setattr(contractions, "_CACHED", 300)
    torch.manual_seed(seed)
    dtype = torch.float64 if target.double else torch.float32
    clients = [[torch.randn(shape, dtype=dtype) for shape in shapes] for _ in range(2)]
    found, with_pytorch = compiled(function, clients, target)
    assert not with_pytorch
    for own, tensors in zip(found, clients, strict=True):
        expected = plain(function, [tensor.double() for tensor in tensors])
        for actual, wanted in zip(own, expected, strict=True):
            scale = max(1, wanted.abs().max().item(), math.sqrt(expected[0].numel()) / 10)
            tolerance = scale * (1e-11 if target.double else 2e-5)
            torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masks_come_from_the_mersenne_twister(dtype):
    sizes, chances, seeds = [3, 5001, 40, 9], [0.5, 0.9, 0.0, 1.0], [0, 7, 2**62 + 2**31 + 5]
    found = Masks(list(zip(sizes, chances, strict=True)), dtype)(seeds)
    for row, seed in zip(found, seeds, strict=True):
        words = np.random.RandomState(seed % 2**32).randint(2**32, size=2 * sum(sizes), dtype="u4")
        uniform = (words[::2] % 2**21 * 2.0**32 + words[1::2]) / 2**53
        assert row.dtype == dtype and row.tolist() == (uniform < np.repeat(chances, sizes)).tolist()


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_the_polynomials_are_within_a_few_units_in_the_last_place(function):
    positive = torch.cat([torch.logspace(-30, 0, 2000), torch.linspace(1, 87, 20000)])
    x = torch.cat([positive, -positive])
    ((found, _),), with_pytorch = compiled(function, [[x]], SINGLE)
    assert not with_pytorch
    torch.testing.assert_close(found.double(), function(x.double()), rtol=4 * 2**-23, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.exp, torch.tanh, torch.sigmoid, torch.relu, functional.relu6),
        lambda x: x.view(-1, 2).softmax(1),
        lambda x: x.view(-1, 2).log_softmax(1),
        lambda x: functional.max_pool2d(x.view(1, 1, -1), (1, 2)),
        lambda x: functional.max_pool2d(x.view(1, 1, -1), (1, 3), 2, (0, 1)),
    ],
)
def test_infinities_and_nan_go_where_they_do_in_pytorch(function):
    inf, nan = math.inf, math.nan
    x = torch.tensor([-inf, -inf, 1, nan, nan, 1, -inf, 0, 200, -200, inf, 3, -95, 88.5, 0, 0])
    (found,), with_pytorch = compiled(function, [[x]], SINGLE)
    assert not with_pytorch
    torch.testing.assert_close(found, plain(function, [x]), equal_nan=True)


def test_an_operation_without_a_kernel_is_left_to_pytorch():
    def function(x, w):
        return (torch.sort(x @ w, 1).values.cumsum(0) @ w.diagonal()[:, None]).tanh()

    clients = [[torch.randn(5, 4).double(), torch.randn(4, 4).double()] for _ in range(3)]
    found, with_pytorch = compiled(function, clients, TARGETS[2])
    assert with_pytorch
    torch.testing.assert_close(found, [plain(function, each) for each in clients])


def a_product(target):
    script = Script(target)
    contractions.multiply(script, View.fresh((13, 40)), View.fresh((40, 70)))
    return Nest.of(script.statements[-1], target)


@pytest.mark.parametrize(
    ("triple", "cpu", "target", "instruction"),
    [
        ("x86_64-linux-gnu", "haswell", TARGETS[0], r"vfmadd\w+ps.*ymm"),
        ("x86_64-linux-gnu", "skylake-avx512", TARGETS[1], r"vfmadd\w+ps.*zmm"),
        ("aarch64-linux-gnu", "neoverse-n1", TARGETS[0], r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_processor_gets_its_own_vector_instructions(triple, cpu, target, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    listing = machine.emit_assembly(binding.parse_assembly(codegen.assembly(a_product(target))))
    assert len(re.findall(instruction, listing)) >= 12


def test_a_kernel_is_compiled_once_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    def compilations():
        before = len(texts)
        library.Library().address(a_product(SINGLE))
        return len(texts) - before

    texts, original = [], library.Library._compile
    monkeypatch.setattr(library.Library, "_compile", lambda *a: texts.append(a) or original(*a))
    monkeypatch.setenv("AUXFED_KERNEL_CACHE", str(tmp_path))
    assert [compilations(), compilations()] == [3, 0]  # the kernel, and the two that call kernels
    file = next(tmp_path.iterdir())
    file.write_bytes(file.read_bytes()[:-9])
    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setenv("AUXFED_KERNEL_CACHE", str(file / "not a folder"))
    assert [compilations(), compilations()] == [3, 3]


def test_a_full_disk_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUXFED_KERNEL_CACHE", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        address = library.Library().address(a_product(SINGLE))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert address and not list(tmp_path.iterdir())
