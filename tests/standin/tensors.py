"""The stand-in's tensors, the rules on mixing devices, and the counts."""

from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from auxfed_client.trees import leaves, map_tensors
from standin.operations import ON_CPU

CUDA = torch.device("cuda", 0)
GENERATOR = torch.Generator()

_PLAIN = Tensor, torch.nn.Parameter
_COPIES = {"copy_", "_foreach_copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE |= {"_unsafe_view", "unsafe_split", "lift_fresh", "is_same_size"}


class Counts:
    """The kernels that were launched, the waits for the device, and each transfer's elements."""

    def __init__(self):
        self.operations, self.waits, self.to_device, self.to_host = Counter(), Counter(), [], []


counts = Counts()


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset(), None, held.dtype, held.layout
        tensor = Tensor._make_wrapper_subclass(cls, *layout, CUDA)
        tensor.held = held
        return tensor

    def __init__(self, held):
        pass

    def __repr__(self):
        return f"OnGpu({list(self.shape)})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, types, args, kwargs or {})


class Device(TorchDispatchMode):
    """Sees the operations that make a tensor on the device, which have none from there."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, types, args, kwargs or {})


def dispatch(op, types, args, kwargs):
    asked, types = kwargs.get("device"), [kind for kind in types if kind not in _PLAIN]
    goes = asked and torch.device(asked).type
    if not (types or goes == "cuda"):
        return op(*args, **kwargs)
    if any(kind is not OnGpu for kind in types):
        return NotImplemented
    name, stays = op.overloadpacket.__name__, goes in (None, "cuda")
    if name == "to":  # within another mode, it hasn't yet become a copy or nothing
        with Device():
            return op.decompose(*args, **kwargs)
    if op is torch.ops.aten.set_.default:
        return args[0]
    on_host = []
    held = [unwrapped(each, on_host) for each in args]
    options = {key: unwrapped(each, on_host) for key, each in kwargs.items()}
    if goes == "cuda":
        options["device"] = torch.device("cpu")
    if name in _COPIES:
        count_copies(name, args, kwargs, stays)
    else:
        check_devices(op, name, args, on_host)
        count(op, name, args)
    draws = Tag.nondeterministic_seeded in op.tags
    if draws and any(type(each) is torch.Generator for each in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu': {op}")
    with own_stream() if draws else nullcontext():
        found = ON_CPU.get(op, op)(*held, **options)
    if name == "copy_":
        return args[0]
    if found is None or not stays:
        return found
    found = OnGpu(found) if type(found) is Tensor else map_tensors(OnGpu, found)
    return return_and_correct_aliasing(op, args, kwargs, found) if types else found


def unwrapped(value, on_host):
    """Returns an argument as a CPU takes it, and notes the tensors that were the host's."""
    if type(value) is OnGpu:
        return value.held
    if type(value) is list:
        return [unwrapped(each, on_host) for each in value]
    if type(value) in _PLAIN:
        on_host.append(value)
    return value


@contextmanager
def own_stream():
    """The device's draws leave the CPU's generator as it is."""
    before = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    yield
    GENERATOR.set_state(torch.get_rng_state())
    torch.set_rng_state(before)


def check_devices(op, name, args, on_host):
    """A number on the host may be read, and so may the indices into a tensor on the device."""
    if name.endswith("_like") or name.startswith("new_"):
        return
    if name in _INDEXING and isinstance(args[0], OnGpu):
        indices = [index for index in args[1] if index is not None]
        if any(not isinstance(each, OnGpu) or each.dtype == torch.bool for each in indices):
            counts.waits[name] += 1
        on_host = [tensor for tensor in on_host if not any(tensor is each for each in indices)]
    written = name.endswith("_") and on_host and on_host[0] is args[0]
    joined = on_host and name in ("cat", "stack")
    if written or joined or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device: {op}")


def count(op, name, args):
    if name in _WAITING:
        counts.waits[name] += 1
    elif not (op.is_view or name in _FREE):
        counts.operations[name] += launches(name, args)


def launches(name, args):
    """An operation on lists takes a kernel for each tensor, unless they all lie without gaps."""
    if name.startswith("_foreach") or name == "split_with_sizes_copy":
        lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], Tensor)]
        tensors = leaves(lists) if lists else args[:1]
        together = all(t.is_contiguous() for t in tensors) and len({t.dtype for t in tensors}) == 1
        return 1 if together else len(lists[0] if lists else args[1])
    if name in ("cat", "stack") and not all(t.is_contiguous() or t.ndim <= 4 for t in args[0]):
        return len(args[0])
    return 1


def count_copies(name, args, kwargs, stays):
    if name == "_to_copy":
        pairs, waits = [(stays, args[0])], not kwargs.get("non_blocking")
    else:
        each = zip(leaves(args[0]), leaves(args[1]), strict=True)
        pairs, waits = [(isinstance(to, OnGpu), source) for to, source in each], not any(args[2:])
    crossing = [(arrives, t) for arrives, t in pairs if arrives != isinstance(t, OnGpu)]
    if kwargs.get("device") == torch.device("meta"):
        return
    if not crossing:
        counts.operations[name] += launches(name, args)
    for arrives, source in crossing:
        (counts.to_device if arrives else counts.to_host).append(source.numel())
        if waits or not (arrives and getattr(source, "pinned", False)):
            counts.waits["copy to the device" if arrives else "copy to the host"] += 1
