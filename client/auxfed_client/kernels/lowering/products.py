"""Matrix products, and attention that draws no random numbers."""

import math

import torch

from auxfed_client.capture.graph import Node
from auxfed_client.capture.rules import ATTENTION
from auxfed_client.kernels.arrays import Array, equal, formula, where
from auxfed_client.kernels.contractions import multiply
from auxfed_client.kernels.lowering.elementwise import exp
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script


@lowers("mm bmm")
def _product(script: Script, node: Node, a: Array, b: Array) -> Array:
    return multiply(script, a, b)


@lowers("addmm baddbmm", lambda node: all(factor == 1 for factor in node.kwargs.values()))
def _affine(script: Script, node: Node, bias: Array, a: Array, b: Array, **factors: int) -> Array:
    return multiply(script, a, b) + script.stored(bias)


def transposed(x: Array) -> Array:
    return x.permute([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _plain_attention(node: Node) -> bool:
    """Returns whether each head has keys of its own, and no mask is of truth values."""
    first = int(node.op is ATTENTION[1])
    heads = {value.shape[:2] for value in node.args[first : first + 3]}
    return len(heads) == 1 and all(value.dtype != torch.bool for value in node.inputs)


def _scores(
    script: Script, q: Array, k: Array, causal: bool, mask: Array | None, scale: float
) -> Array:
    scores: Array = multiply(script, q, transposed(k)) * scale
    if causal:
        rows, columns = scores.shape[-2:]
        later = script.positions((1, columns)) > script.positions((rows, 1))
        scores = where(later, -math.inf, scores)
    return script.stored(scores if mask is None else scores + mask)


@lowers(ATTENTION[:1], _plain_attention)
def _attention(
    script: Script,
    node: Node,
    q: Array,
    k: Array,
    v: Array,
    dropout: float,
    causal: bool,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """Lowers scaled dot-product attention. A row that is wholly masked gives zeros."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(script, q, k, causal, attn_mask, scale)
    (top,) = script.reduce("max", [-1], scores)
    top = script.stored(where(equal(top, -math.inf), 0, top))
    weights = script.stored(exp(scores - top))
    total = script.sum(weights, [-1])
    total = script.stored(where(equal(total, 0), 1, total))
    return multiply(script, weights, v) / total, (top + formula("log", total)).select(3, 0)


@lowers(ATTENTION[1:], _plain_attention)
def _attention_backward(
    script: Script,
    node: Node,
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    log_total: Array,
    dropout: float,
    causal: bool,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array, Array]:
    g, q, k = (script.stored(each) for each in (g, q, k))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    log_total = script.stored(log_total).reshape((*log_total.shape, 1))
    weights = script.stored(exp(_scores(script, q, k, causal, attn_mask, scale) - log_total))
    of_weights = multiply(script, g, transposed(v)) - script.sum(g * output, [-1])
    of_scores = script.stored(weights * of_weights * scale)
    of_q, of_k = multiply(script, of_scores, k), multiply(script, transposed(of_scores), q)
    return of_q, of_k, multiply(script, transposed(weights), g)
