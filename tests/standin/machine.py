"""Makes torch believe that it has one GPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.nn import functional

from auxfed_client import gpus
from auxfed_client.numerics import without_cudnn
from standin import driver, tensors

MEMORY = 16 * 10**9


def is_possible():
    return driver.devices is not None and torch.version.cuda is not None


@contextmanager
def gpu(memory=MEMORY):
    """Gives the counts, which start at zero."""
    cuda = {
        "_lazy_init": lambda: None,
        "is_available": lambda: False,  # so that libraries don't go to the driver
        "current_device": lambda: 0,
        "synchronize": lambda device=None: None,
        "default_generators": (tensors.GENERATOR,),
        "mem_get_info": lambda device=None: (memory, memory),
        "get_device_name": lambda device=None: "a stand-in",
        "is_bf16_supported": lambda *_, **__: True,
    }
    recurrent = {
        name: partial(recurrent_layer, getattr(torch._VF, name))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    }
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        for each in (
            devices(8),  # as many as the guard above reports
            patch.multiple(torch.cuda, **cuda),
            patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
            patch.object(gpus, "survey", lambda: gpus.Gpus([0])),
            patch.object(torch.Tensor, "pin_memory", pinned),
            patch.multiple(torch._VF, **recurrent, create=True),
            patch.object(torch.nn.RNNBase, "flatten_parameters", lambda _: None),
            patch.object(functional, "scaled_dot_product_attention", attention),
            patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
            patch.object(torch.nn.Module, "to", moved),
            torch.autograd.set_multithreading_enabled(False),
            tensors.Device(),
        ):
            stack.enter_context(each)
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        tensors.counts.__init__()
        yield tensors.counts


@contextmanager
def devices(number):
    driver.devices.value = number
    try:
        yield
    finally:
        driver.devices.value = 0


def moved(module, *arguments, to=torch.nn.Module.to, **options):
    """A real move keeps each parameter. This one replaces them, and so has to tie them again."""
    firsts, named = {}, [*module.named_parameters(remove_duplicate=False)]
    with patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True):
        to(module, *arguments, **options)
    for name, parameter in named:
        owner, _, attribute = name.rpartition(".")
        first = module.get_parameter(firsts.setdefault(id(parameter), name))
        module.get_submodule(owner)._parameters[attribute] = first
    return module


def pinned(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def recurrent_layer(layer, inputs, *arguments):
    """cuDNN's points a tensor at the weights' memory with `set_`, which can't be recorded."""
    if inputs.is_cuda and torch.backends.cudnn.enabled:
        inputs.new_empty(0).set_()
    with without_cudnn():
        return layer(inputs, *arguments)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Torch would ask the driver which kernel to take. This is the one that it falls back on."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]
