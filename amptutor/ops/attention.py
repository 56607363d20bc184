"""Attention as one white op: softmax(query @ key^T * scale + mask) @ value.

It rounds where flash attention does. Scores and softmax stay in float32, so query @ key^T cannot
overflow as a half matmul can. The weights, and in the backward pass the scores' gradient, are
rounded to the inputs' dtype, so that every product runs on tensor cores. A CPU holds all the
scores in memory. For a GPU, `kernels/fusion/attention.py` keeps them out of it.
"""

import math

from amptutor.formats.dtypes import Shape, boolean
from amptutor.ir.op import Lowering, Trait, only_floating
from amptutor.kernels.contractions import matmul
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops import random
from amptutor.ops.registry import define


def _scale(query: Lazy, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale


def _probabilities(
    query: Lazy, key: Lazy, mask: Lazy | None, is_causal: bool, scale: float | None
) -> Lazy:
    scores = matmul(query, key.swap(), rounded=False) * _scale(query, scale)
    if mask is not None:
        mask = mask.expand(scores.shape)
        if mask.dtype is boolean:
            scores = where(mask, scores, -math.inf)
        else:
            scores = scores + mask.to(scores.dtype)
    if is_causal:
        scores = where(scores.positions(-1) <= scores.positions(-2), scores, -math.inf)
    # As in PyTorch, a query that may see no key gets weights of 0, and not 0 / 0.
    peak = scores.max(-1, keep=True).expand(scores.shape)
    weights = (scores - where(peak.equals(-math.inf), 0, peak)).then("exp").stored()
    total = weights.sum(-1, keep=True).expand(scores.shape)
    return weights / where(total.equals(0), 1, total)


def _drop(x: Lazy, seed: Lazy | None, step: Lazy | None, stream: int, p: float) -> Lazy:
    return x if seed is None or step is None else random.drop(x, seed, step, stream, p)


def _gradient(role: str) -> Lowering:
    def rule(
        grad: Lazy,
        query: Lazy,
        key: Lazy,
        value: Lazy,
        mask: Lazy | None,
        is_causal: bool,
        scale: float | None,
        dropout_p: float,
        seed: Lazy | None,
        step: Lazy | None,
        stream: int,
        input_shape: Shape,
    ) -> Lazy:
        def product(left: Lazy, right: Lazy) -> Lazy:
            # An input that was broadcast gets a sum of products, which is rounded afterwards.
            return matmul(left, right, rounded=grad.shape[:-2] == input_shape[:-2])

        dtype = query.storage
        probabilities = _probabilities(query, key, mask, is_causal, scale)
        if role == "value":
            weights = _drop(probabilities, seed, step, stream, dropout_p)
            return product(weights.stored(dtype).swap(), grad)
        of_weights = matmul(grad, value.swap(), rounded=False).sum_to(probabilities.shape)
        of_probabilities = _drop(of_weights, seed, step, stream, dropout_p)
        common = (of_probabilities * probabilities).sum(-1, keep=True)
        of_scores = probabilities * (of_probabilities - common)
        if role == "mask":
            return of_scores
        of_products = (of_scores * _scale(query, scale)).stored(dtype)
        return product(of_products, key) if role == "query" else product(of_products.swap(), query)

    return rule


@define(
    "scaled_dot_product_attention",
    traits=Trait.READS_MASKS,
    op_class="white",
    dtype=only_floating,
    same_dtype=True,
    # Rounded to float16, a mask of -1e9 would become -inf.
    never_cast=("mask", *random.KEY),
    gradients={role: _gradient(role) for role in ("query", "key", "value", "mask")},
)
def scaled_dot_product_attention(
    query: Lazy,
    key: Lazy,
    value: Lazy,
    mask: Lazy | None,
    is_causal: bool,
    scale: float | None,
    dropout_p: float,
    seed: Lazy | None,
    step: Lazy | None,
    stream: int,
) -> Lazy:
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ValueError(
            "expected query (..., targets, width), key (..., sources, width) and "
            "value (..., sources, value width). Put the heads before the sequence."
        )
    if mask is not None and mask.dtype.is_integer:
        raise TypeError(
            "attn_mask must be boolean, with True where attention is allowed, or floating point, "
            "to be added to the scores. Convert it with .bool()."
        )
    probabilities = _probabilities(query, key, mask, is_causal, scale)
    weights = _drop(probabilities, seed, step, stream, dropout_p)
    return matmul(weights.stored(query.storage), value)
