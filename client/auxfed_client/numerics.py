"""Pins the process-wide settings that decide how sums round, whatever a user's code has set."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACKENDS: Any = torch.backends
_CPU_PRODUCTS = _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn
_GPU_PRODUCTS = _BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn


@contextmanager
def numerics(device: str, threads: int, deterministic: bool) -> Iterator[None]:
    """Pins them, and puts them back on leaving."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(torch.enable_grad())
        if device == "cuda":
            _pin_gpu(stack, deterministic)
        for product in _CPU_PRODUCTS:
            if product.fp32_precision not in ("none", "ieee"):
                _pin_precision(stack, product, "ieee")
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switches cuDNN off. `cudnn.flags` would raise wherever `fp32_precision` has been set."""
    with ExitStack() as stack:
        _pin(stack, torch.backends.cudnn, "enabled", False)
        yield


@contextmanager
def unfused(device: torch.device) -> Iterator[None]:
    """Has a GPU's layers call the operations that can be recorded, and taken for many clients.

    cuDNN's norms and recurrent layers, and fused attention, are chosen as a layer is called. A
    convolution's kernel is chosen below that, and so is still cuDNN's when a graph is replayed.
    """
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(without_cudnn())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keeps a GPU's products in float32, whose rounding is what a clip allows for."""
    with ExitStack() as stack:
        _pin_products(stack, exact=True)
        yield


def _pin_gpu(stack: ExitStack, deterministic: bool) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to repeat
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    before = torch.are_deterministic_algorithms_enabled()
    stack.callback(torch.use_deterministic_algorithms, before, warn_only=warned)
    torch.use_deterministic_algorithms(deterministic)
    flags = {"enabled": True, "benchmark": not deterministic, "deterministic": deterministic}
    for name, value in flags.items():
        _pin(stack, torch.backends.cudnn, name, value)
    _pin(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)  # a kernel each
    _pin_products(stack, exact=deterministic)


def _pin_products(stack: ExitStack, exact: bool) -> None:
    # torch has older switches too, which raise when they are read unless they agree with the new.
    matmul = allowed = None
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        allowed = torch.backends.cudnn.allow_tf32
    for product in (*_GPU_PRODUCTS, _BACKENDS.mkldnn.matmul):
        _pin_precision(stack, product, "none")
    if matmul is not None:
        stack.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest" if exact else "high")
    if allowed is not None:
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", allowed)
        torch.backends.cudnn.allow_tf32 = not exact
    for product in _GPU_PRODUCTS:
        product.fp32_precision = "ieee" if exact else "tf32"


def _pin_precision(stack: ExitStack, product: Any, precision: str) -> None:
    """Pins one kind of product. If its precision is inherited, it will be so again."""
    before, product.fp32_precision = product.fp32_precision, "none"
    stack.callback(
        setattr, product, "fp32_precision", "none" if product.fp32_precision == before else before
    )
    product.fp32_precision = precision


def _pin(stack: ExitStack, owner: Any, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
