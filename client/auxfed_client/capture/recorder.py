"""Records the operations that reach PyTorch's dispatcher, below autograd.

So the graph has the backward pass as PyTorch takes it, with any hooks and custom functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tag, Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from auxfed_client.capture.branches import READS_VALUES, Branches
from auxfed_client.capture.builder import Builder, Layout
from auxfed_client.capture.graph import Node, Value, aten
from auxfed_client.capture.schemas import Schema, schema
from auxfed_client.capture.traced import Memory, Traced, kept_constant
from auxfed_client.model.purity import Uncapturable
from auxfed_client.randomness import torch_state
from auxfed_client.trees import leaves, map_tensors, with_leaves

_SMALL_CONSTANT = 2**16
"""Larger ones are computed again in each pass, so that graphs take little memory."""
_COPIES = {"alias", "clone", "detach", "lift_fresh", "lift_fresh_copy"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_BLANKS = {"zeros", "ones", "full", "empty", "empty_strided"}
_BLANKS |= {f"{name}_like" for name in _BLANKS} | {f"new_{name}" for name in _BLANKS}

_READERS = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "item", "tolist"}
_EXPOSERS = {"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"}
_EXPOSERS |= {"__deepcopy__", "__reduce_ex__", "__repr__", "__format__", "apply_", "map_"}
_DATA = torch._C.TensorBase.data
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class Recorder(TorchDispatchMode):
    """A dispatch mode that runs each operation on the real tensors, and returns `Traced` ones.

    A `dry` recording computes shapes alone, for a batch that might not fit in memory.
    """

    def __init__(
        self, device: torch.device, dry: bool = False, branches: Branches | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder, self.branches = Builder(), branches or Branches(())
        self.in_backward = self.custom_backward = False
        """Whether any of the user's code has taken part in the backward pass."""
        self.obstacle: Exception | None = None
        """Kept here as well as raised, since the user's code may catch it."""
        self._device, self._dry = device, dry
        self._known: dict[int, tuple[Tensor, Traced]] = {}
        self._lasting: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes over a second

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._generators = torch_state(self._device)
        with _PythonGuard(self), self:
            yield
        if self.obstacle:
            raise self.obstacle
        self._check_generators()

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            seed = torch.ones_like(loss)
            self.in_backward = True
            # Any public way in would switch the guard off, or import sympy.
            _engine_run_backward((loss,), (seed,), False, False, (), True, True)
            self.in_backward = False

    def input(self, tensor: Tensor, varies: bool = True, owner: str | None = None) -> Traced:
        """Wraps a tensor that the graph is a function of, or a constant."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Uncapturable("it uses a sparse, nested or quantized tensor")
        value = Value.like(tensor) if varies else Value.of(tensor if owner else tensor.clone())
        real = tensor.to("meta") if self._dry and varies else tensor
        return Traced(real, value, Memory.under(self.builder, real, value, owner))

    def stand_in(self, tensor: Tensor, traced: Traced) -> None:
        """Makes operations on `tensor`, which the user's code can reach, read `traced` instead."""
        self._known[id(tensor)] = tensor, traced
        self._lasting.add(tensor.untyped_storage()._cdata)

    def traced(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced) and tensor.memory.builder is self.builder:
            return tensor
        tensor = kept_constant(tensor)
        if id(tensor) not in self._known:
            shared = tensor.layout == torch.strided and tensor.untyped_storage()._cdata
            if shared in self._lasting or tensor.requires_grad:
                raise Uncapturable("it uses weights or buffers that it holds under no name")
            owner = "a frozen weight, or a tensor that isn't a buffer"
            self._known[id(tensor)] = tensor, self.input(tensor, False, owner)
        return self._known[id(tensor)][1]

    def value(self, tensor: Tensor) -> Value:
        return self.traced(tensor).current()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._record(schema(op), args, kwargs or {})
        except Exception as error:
            self.obstacle = self.obstacle or error
            raise

    def _record(self, about: Schema, given: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if about.name == "lift_fresh":  # torch.tensor(...), which is the pass's own
            return self.input(given[0].clone(), varies=False)
        if about.unsupported:
            raise Uncapturable(f"it calls {about.op}")
        args, kwargs = map_tensors(self.traced, (about.filled(given), kwargs))
        if any(isinstance(leaf, torch.Generator) for leaf in leaves((args, kwargs))):
            raise Uncapturable("it draws from a generator of its own")
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Traced)]
        node = Node(about.op, *map_tensors(self.value, (args, kwargs)))
        node.random = about.draws(args)
        varies = node.random or any(value.varies for value in node.inputs)
        if varies and about.reads_values(args):
            raise Uncapturable(READS_VALUES)
        if Tag.inplace_view in about.op.tags or about.op is aten.as_strided.default:
            if args[0] is not given[0] and about.name.endswith("_"):
                raise Uncapturable("it changes the shape of a weight or a constant")
            return self._restride(about, node, args)
        node.strides = [tensor.real_tensor.stride() for tensor in tensors]
        node.writes = about.writes(args)
        for place in node.writes:
            if owner := args[place].memory.owner:
                raise Uncapturable(f"it overwrites {owner}")
        result = self._run(node, *map_tensors(attrgetter("real_tensor"), (args, kwargs)))
        reals = [] if result is None else leaves(result)
        if any(real is not None and not isinstance(real, Tensor) for real in reals):
            if varies and about.op is not aten.is_same_size.default:
                raise Uncapturable(READS_VALUES)
            return result
        if node.writes and about.name.endswith("_"):
            self._overwrite(about, node, args)
            return given[0]
        values = self._outputs(about, node, reals, [args[place] for place in node.writes])
        wrapped = (self._wrap(r, value, tensors) for r, value in zip(reals, values, strict=True))
        return None if result is None else with_leaves(result, wrapped)

    def _run(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._dry and any(isinstance(a, Tensor) and a.is_meta for a in leaves((args, kwargs))):
            args, kwargs = map_tensors(lambda real: real.to("meta"), (args, kwargs))
            kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        if node.random:
            self._check_generators()
        result = node.op(*args, **kwargs)
        if node.random:
            self._generators = torch_state(self._device)
        return result

    def _check_generators(self) -> None:
        if torch_state(self._device) != self._generators:
            raise Uncapturable("it sets the state of torch's random generator")

    def _like(self, real: Tensor) -> Value:
        if real.layout != torch.strided or real.is_quantized or real.is_conj() or real.is_neg():
            raise Uncapturable("it makes a sparse, quantized or conjugated tensor")
        value = Value.like(real)
        value.device = self._device if self._dry and real.is_meta else real.device
        return value

    def _outputs(
        self, about: Schema, node: Node, reals: list[Tensor | None], written: list[Traced]
    ) -> list[Value | None]:
        """Adds the node, or something simpler that has the same outputs."""
        values = [None if real is None else self._like(real) for real in reals]
        if len(values) == 1 and values[0] and (simpler := self._simpler(about, node, values[0])):
            return [simpler]
        constant = not (node.random or written or any(value.varies for value in node.inputs))
        if constant and all(r is not None and r.numel() <= _SMALL_CONSTANT for r in reals):
            return [Value.of(real.clone()) for real in reals if real is not None]
        new = [self._like(traced.real_tensor) for traced in written]
        self.builder.add(node, [*values, *new])
        for traced, value in zip(written, new, strict=True):
            traced.overwrite(value)
        return values

    def _simpler(self, about: Schema, node: Node, output: Value) -> Value | None:
        builder, name, source = self.builder, about.name.rstrip("_"), node.args[0]
        if name in _BLANKS:
            fill = node.args[-1] if "full" in name else "ones" in name
            filled = torch.full((), fill, dtype=output.dtype, device=output.device)
            return Value.of(filled.expand(output.shape))
        if name == "cat" and len(parts := [v for v in source if 0 not in v.shape]) == 1:
            alike = (parts[0].shape, parts[0].dtype) == (output.shape, output.dtype)
            return parts[0] if alike else None  # as in a cache of keys that starts empty
        if not isinstance(source, Value) or source.dtype != output.dtype:
            return None
        if name in _COPIES or (name == "_to_copy" and source.device == output.device):
            return source
        if name in _RESHAPES:
            return builder.reshape(source, output.shape)
        repeated = source.made_by(aten.expand.default)
        if repeated and node.op is aten.div.Scalar:  # as in the gradient of a mean
            once = builder.derived(node.op, repeated.args[0].shape, repeated.args[0], node.args[1])
            return builder.expand(once, output.shape)
        if name == "expand":
            return builder.expand(source, output.shape)
        if name == "permute":
            return builder.permute(source, [axis % source.ndim for axis in node.args[1]])
        if name in ("t", "transpose"):
            order, (a, b) = list(range(source.ndim)), node.args[1:] or (0, -1)
            if order:
                order[a], order[b] = order[b], order[a]
            return builder.permute(source, order)
        return source if name == "slice" and source.shape == output.shape else None

    def _wrap(self, real: Tensor | None, value: Value | None, sources: list[Traced]) -> Any:
        """Wraps an output.

        One that lies in an input's memory is a view, whatever its schema says.
        """
        if real is None or value is None:
            return None
        storage = real.untyped_storage()._cdata
        for source in sources:
            if source.real_tensor.untyped_storage()._cdata == storage:
                if source.dtype != real.dtype:
                    raise Uncapturable("it reads a tensor's memory as another type")
                return Traced(real, value, source.memory)
        return Traced(real, value, Memory.under(self.builder, real, value))

    def _overwrite(self, about: Schema, node: Node, args: tuple[Any, ...]) -> None:
        """Records a call such as `add_`, whose result is its first argument."""
        destination, written = node.args[0], [args[place] for place in node.writes]
        same_type = all(value.dtype == destination.dtype for value in node.inputs)
        if (
            about.op is aten.copy_.default
            and same_type
            and node.args[1].device == destination.device
        ):
            args[0].overwrite(self.builder.expand(node.args[1], destination.shape))
        elif about.out_of_place and same_type and self._twin_agrees(about, node, args):
            node.op, node.writes = about.out_of_place, ()
            (new,) = self._outputs(schema(node.op), node, [args[0].real_tensor], [])
            args[0].overwrite(new)
        else:
            self._outputs(about, node, [], written)

    def _twin_agrees(self, about: Schema, node: Node, args: tuple[Any, ...]) -> bool:
        """Returns whether the out-of-place twin gives the same type.

        `gt_` keeps its tensor's type, for one, and `gt` doesn't.
        """
        reals = map_tensors(attrgetter("real_tensor"), args)
        result = self._run(Node(about.out_of_place, ()), reals, dict(node.kwargs))
        return bool(result.dtype == args[0].dtype)

    def _restride(self, about: Schema, node: Node, args: tuple[Any, ...]) -> Traced:
        """Records `as_strided`, and calls such as `transpose_` that change a tensor's layout."""
        if about.name.rstrip("_") not in {*_RESHAPES, "t", "transpose", "as_strided", "detach"}:
            raise Uncapturable(f"it calls {about.op}")
        source: Traced = args[0]
        real = about.op(aten.alias.default(source.real_tensor), *args[1:])
        layout = Layout.of(real)
        value = self._simpler(about, node, self._like(real))
        value = value or source.memory.read(layout)
        if about.op is aten.as_strided.default:
            return Traced(real, value, source.memory)
        with torch._C._DisableTorchDispatch():
            aten.as_strided_.default(source, *layout)
        source.real_tensor, source.graph_value = real, value
        return source


class _PythonGuard(TorchFunctionMode):
    """A mode that stops the few functions that reach a tensor's data without the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        recorder.custom_backward |= recorder.in_backward
        try:
            return self._call(func, args, kwargs)
        except Exception as error:
            recorder.obstacle = recorder.obstacle or error
            raise

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        if recorder.in_backward and torch.is_grad_enabled():
            raise Uncapturable("it saves memory by gradient checkpointing")
        if name in _EXPOSERS:
            raise Uncapturable(f"it takes a tensor's values out of torch, with {name}")
        if name == "__set__" and func.__self__ is _DATA:
            raise Uncapturable("it assigns to a tensor's data")
        if name in _READERS:
            with _disable_current_modes():
                value, real = recorder.value(args[0]), recorder.traced(args[0]).real_tensor
                if value.varies and (name != "__bool__" or real.is_meta):
                    raise Uncapturable(READS_VALUES)
                return recorder.branches.take(value, func(real)) if value.varies else func(real)
        listed = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
        if name in _CONSTRUCTORS and any(isinstance(leaf, Tensor) for leaf in leaves(listed)):
            raise Uncapturable("it makes a tensor from a list of tensors' values")
        return func(*args, **kwargs)
