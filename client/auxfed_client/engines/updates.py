"""What a compiled pass does with its gradient: an affine update, or an optimizer's whole step.

Each has two forms that must agree: statements for the compiler, and `apply` for batches that have
no kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aux_opt import transforms
from aux_opt.transforms import WHOLE, Adam, Clip, Decay, Momentum, RMSprop
from auxfed_client.capture.graph import Value
from auxfed_client.engines.base import LocalTraining, Subset
from auxfed_client.kernels.arrays import Array, View, fma, formula, full, where
from auxfed_client.kernels.contractions import Term, accumulate
from auxfed_client.kernels.translation import Translation
from auxfed_client.kernels.vectors import sum_of_squares


class Terms(NamedTuple):
    """One parameter's gradient: a dense part, and pairs of matrices whose products add to it."""

    dense: Array | None
    products: list[tuple[View, View]]

    def write(self, code: Translation, out: View, base: Array, scale: Array) -> None:
        """Writes base + scale·gradient. The products go straight into it."""
        base = base if self.dense is None else fma(scale, self.dense, base)
        for p, q in self.products:
            accumulate(code.script, Term(p, "ik"), Term(q, "kj"), Term(out, "ij"), base, scale)
            base = out
        if not self.products:
            code.script.assign((out, base))


class Lowered(NamedTuple):
    inputs: list[Value]
    """In the order of the update's `vectors`."""
    written: list[Value]


@dataclass(frozen=True)
class AffineForm:
    """All that the code of an `Affine` update depends on. `shared` counts parameters."""

    shifted: bool
    shared: int
    moved: frozenset[int] | None = None
    """The only parameters that need a gradient."""

    def lower(self, code: Translation, gradients: dict[int, Terms]) -> Lowered:
        (out, outs), (start, starts), (shift, shifts) = (code.flat_input() for _ in range(3))
        factors, view = code.input(3 if self.shared == len(outs) else 6)
        for place, terms in gradients.items():
            alpha, beta, gamma = (view.select(0, n + 3 * (place >= self.shared)) for n in range(3))
            base: Array = starts[place]
            if self.shifted:
                base = fma(gamma, shifts[place], beta * base)
            terms.write(code, outs[place], base, alpha)
        return Lowered([out, start, factors, shift][: 3 + self.shifted], [out])


@dataclass(frozen=True)
class Affine:
    """out ← start + α·gradient or, with a shift, out ← β·start + γ·shift + α·gradient.

    Each tensor has a row for each client. `out` may be `start`, or the weights of the pass, and its
    rows may all be the same memory, since the clients are taken one after another.
    """

    out: Tensor
    start: Tensor
    factors: Tensor
    """α, β and γ, and then three more if there are personal weights."""
    shift: Tensor | None = None
    only: Subset | None = None
    """The others' part of `out` is left as it is."""

    def form(self, shared_parameters: int) -> AffineForm:
        moved = self.only.places if self.only else None
        return AffineForm(self.shift is not None, shared_parameters, moved)

    def vectors(self) -> list[Tensor]:
        return [self.out, self.start, self.factors, *([] if self.shift is None else [self.shift])]

    def apply(self, clients: slice, gradients: Tensor, shared: int, number: int) -> None:
        """Applies the update with PyTorch, from gradients that were formed elsewhere."""
        for client, gradient in enumerate(gradients, clients.start):
            roles = slice(shared), slice(shared, None)
            for part, factors in zip(roles, self.factors[client].split(3), strict=False):
                (alpha, beta, gamma), start = factors, self.start[client, part]
                if self.shift is not None:
                    start = beta * start + gamma * self.shift[client, part]
                out, new = self.out[client, part], torch.addcmul(start, alpha, gradient[part])
                out.copy_(out.where(self.only.still[part], new) if self.only else new)


@dataclass(frozen=True)
class OptimizerForm:
    """All that the code of an `OptimizerStep` depends on. Its numbers are inputs."""

    chain: tuple[type, ...]
    numbers: tuple[str, ...]
    vectors: tuple[str, ...]
    shared: int
    moved = None

    def lower(self, code: Translation, gradients: dict[int, Terms]) -> Lowered:
        script, inputs = code.script, {"numbers": code.input(len(self.numbers))}
        sizes = dict.fromkeys(("offset", "x"), code.size(self.shared)) | {"unbias": 2, "step": 1}
        inputs |= {name: code.input(sizes.get(name, code.size())) for name in self.vectors}
        flat = {name: view for name, (_, view) in inputs.items()}
        n = {name: flat["numbers"].select(0, at) for at, name in enumerate(self.numbers)}
        if "step" in flat:
            n["step"] = flat.pop("step").select(0, 0)
        if Adam in self.chain:  # 1 − βᵗ, from 1 − βᵗ⁻¹
            for at, name in enumerate(("rate1", "rate2")):
                part = flat["unbias"].narrow(0, at, 1)
                script.assign((part, fma(n[name], 1 - part, part)))
                n[f"unbias{at + 1}"] = script.stored(1 / part)
        directions = View.fresh([code.size()])
        parts = {
            name: code.by_parameter(flat[name]) for name in flat.keys() - {"numbers", "unbias"}
        }
        for place, terms in gradients.items():
            own = {name: views[place] for name, views in parts.items() if place < len(views)}
            out = code.by_parameter(directions)[place]
            # Momentum alone takes each parameter in one sweep, with the product of its gradient.
            out = View.fresh(out.shape) if self.chain == (Momentum,) else out
            scale = n["scale"] if place < self.shared and "scale" in n else full(1)
            terms.write(code, out, self._besides_gradient(own, n, scale), scale)
            if self.chain == (Momentum,):
                self._step(code, out, own, n)
        if self.chain != (Momentum,):
            self._step(code, directions, flat, n)
        written = [value for name, (value, _) in inputs.items() if name in _WRITTEN]
        return Lowered([value for value, _ in inputs.values()], written)

    @staticmethod
    def _besides_gradient(own: dict[str, View], n: dict[str, View], scale: Array) -> Array:
        """Returns what weight decay and the correction add to a parameter's scaled gradient."""
        terms: list[Array] = [own["y"] * n["coupled"] * scale] if "coupled" in n else []
        terms += [n["proximal"] * (own["y"] - own["x"])] if "x" in own else []
        terms += [own["offset"]] if "offset" in own else []
        return sum(terms[1:], terms[0]) if terms else full(0, own["y"].shape)

    def _step(
        self, code: Translation, direction: Array, own: dict[str, View], n: dict[str, View]
    ) -> None:
        script, writes = code.script, list[tuple[View, Array]]()
        if Clip in self.chain:
            norm = formula("sqrt", sum_of_squares(script, direction))
            direction *= script.stored(n["bound"] / where(norm < n["bound"], n["bound"], norm))
        if RMSprop in self.chain:
            square = fma(n["rate2"], direction * direction - own["square"], own["square"])
            writes.append((own["square"], square))
            direction = direction / (formula("sqrt", square) + n["eps"])
        if Momentum in self.chain:
            writes.append((own["v"], v := fma(n["beta"], own["v"], direction)))
            direction = fma(n["nesterov"], v, direction) if "nesterov" in n else v
        if Adam in self.chain:
            mean = fma(n["rate1"], direction - own["mean"], own["mean"])
            square = fma(n["rate2"], direction * direction - own["square"], own["square"])
            writes += [(own["mean"], mean), (own["square"], square)]
            direction = mean * n["unbias1"] / (formula("sqrt", square * n["unbias2"]) + n["eps"])
        if Decay in self.chain:
            direction = fma(own["rates"] if "rates" in own else n["rate"], own["y"], direction)
        if "shift" in own:
            direction = direction + own["shift"]
        script.assign(*writes, (own["y"], fma(n["step"], direction, own["y"])))


_WRITTEN = "y", "v", "mean", "square", "unbias"
_NUMBERS: dict[type, Callable[..., dict[str, float]]] = {
    Clip: lambda clip: {"bound": clip.bound},
    RMSprop: lambda rms: {"rate2": 1 - rms.alpha, "eps": rms.eps},
    Momentum: lambda m: {"beta": m.beta} | ({"nesterov": m.beta} if m.nesterov else {}),
    Adam: lambda adam: {"rate1": 1 - adam.beta1, "rate2": 1 - adam.beta2, "eps": adam.eps},
    Decay: lambda decay: {"rate": decay.rate},
}
"""The transforms that have kernels, in the order in which those take them."""


class OptimizerStep:
    """A step of the task's optimizer from the weights `out`, which have a row for each client."""

    def __init__(self, task: LocalTraining, y: Tensor, coupled_decay: float, shared: int) -> None:
        self.out = self.start = y
        self._task, self._coupled_decay = task, coupled_decay
        correction, optimizer, clients = task.correction, task.optimizer, len(y)
        lr = optimizer.lr
        numbers = {"step": 0.0 if isinstance(lr, Tensor) else -lr}
        numbers |= {"coupled": coupled_decay} if coupled_decay else {}
        numbers |= {"scale": correction.scale} if correction.scale != 1 else {}
        vectors = {"y": y} | {n: rows for n, rows in optimizer.state.items() if n != "steps"}
        if correction.proximal and shared:
            numbers["proximal"], vectors["x"] = correction.proximal, task.x[..., :shared]
        if correction.offset is not None and shared:
            vectors["offset"] = correction.offset.to(y.dtype).contiguous()
        if correction.shift is not None:
            vectors["shift"] = pad(correction.shift.to(y.dtype), (0, y.shape[1] - shared))
        self._betas = None
        for transform in optimizer.transforms:
            numbers |= _NUMBERS[type(transform)](transform)
            if isinstance(transform, Decay) and transform.spans != WHOLE:
                vectors["rates"] = transform.gradient(torch.ones_like(y[0]))
            if isinstance(transform, Adam):
                self._betas = torch.tensor([transform.beta1, transform.beta2], dtype=torch.float64)
                vectors["unbias"] = (1 - self._betas ** optimizer.state["steps"].double()).to(y)
        self._numbers = numbers
        self._vectors = {"numbers": y.new_tensor([*numbers.values()])} | vectors
        self._vectors = {name: each.expand(clients, -1) for name, each in self._vectors.items()}
        if isinstance(lr, Tensor):  # [C, K, 1], since it differs from step to step
            self._vectors["step"] = lr.neg().contiguous()[..., None]

    @staticmethod
    def fits(task: LocalTraining) -> bool:
        """Returns whether the task's steps are nothing but a correction and known transforms."""
        optimizer, correction = task.optimizer, task.correction
        chain = [type(transform) for transform in optimizer.transforms]
        known = chain == [kind for kind in _NUMBERS if kind in chain]
        hooked = task.redirect or task.source or task.only or task.needs_mean_gradient
        plain = correction.first is None and not correction.anchor and not hooked
        return known and plain and not (task.is_split or optimizer.own) and task.affine_lr is None

    def form(self, shared_parameters: int) -> OptimizerForm:
        chain = tuple(map(type, self._task.optimizer.transforms))
        return OptimizerForm(chain, (*self._numbers,), (*self._vectors,)[1:], shared_parameters)

    def vectors(self) -> list[Tensor]:
        return [*self._vectors.values()]

    def apply(self, clients: slice, gradients: Tensor, shared: int, number: int) -> None:
        """Takes this step as the plain loop does, from gradients that were formed elsewhere."""
        task, rows = self._task, {name: each[clients] for name, each in self._vectors.items()}
        state = {name: rows[name] for name in task.optimizer.state.keys() - {"steps"}}
        if self._betas is not None:
            state["steps"] = task.optimizer.state["steps"][clients] + number
        correction = replace(task.correction, offset=rows.get("offset"))
        if "shift" in rows:
            correction = replace(correction, shift=rows["shift"][:, :shared])
        step = transforms.Step(number, rows["y"], rows.get("x", rows["y"]), {})
        gradients.add_(rows["y"], alpha=self._coupled_decay)
        optimizer = replace(task.optimizer, state=state)
        if isinstance(optimizer.lr, Tensor):
            optimizer = replace(optimizer, lr=optimizer.lr[clients])
        optimizer.step(gradients, step, transforms.Corrected(correction, shared))
        if self._betas is not None:
            rows["unbias"].copy_(1 - self._betas ** state["steps"].double())

    def finish(self) -> None:
        """Adds the steps to the count in the optimizer's state."""
        if self._betas is not None:
            self._task.optimizer.state["steps"] += self._task.count[:, None]


Update = Affine | OptimizerStep
Form = AffineForm | OptimizerForm
