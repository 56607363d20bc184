"""Matmuls: the white ops, for which tensor cores exist."""

import math

from amptutor.ir.op import only_floating
from amptutor.kernels import contractions
from amptutor.kernels.lazy import Lazy
from amptutor.ops.registry import define


def as_rows(x: Lazy) -> Lazy:
    """All leading axes as the rows of one matrix: one large product beats many small ones."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _product(left: Lazy, right: Lazy, *, rounded: bool = True) -> Lazy:
    if right.ndim > 2:
        return contractions.matmul(left, right, rounded=rounded)
    product = contractions.matmul(as_rows(left), right, rounded=rounded)
    return product.reshape((*left.shape[:-1], right.shape[-1]))


def _as_matrices(grad: Lazy, left_rank: int, right_rank: int) -> Lazy:
    """Puts back the axes that vector operands left out of the result."""
    grad = grad.unsqueeze(-1) if right_rank == 1 else grad
    return grad.unsqueeze(-2) if left_rank == 1 else grad


def _left_gradient(grad: Lazy, other: Lazy, input_shape: tuple[int, ...]) -> Lazy:
    grad = _as_matrices(grad, len(input_shape), other.ndim)
    right = other.unsqueeze(0) if other.ndim == 1 else other.swap()
    return _product(grad, right, rounded=grad.shape[:-2] == input_shape[:-2])


def _right_gradient(grad: Lazy, x: Lazy, input_shape: tuple[int, ...]) -> Lazy:
    grad = _as_matrices(grad, x.ndim, len(input_shape))
    if len(input_shape) <= 2:
        return contractions.matmul(as_rows(x).swap(), as_rows(grad)).reshape(input_shape)
    left = x.unsqueeze(-1) if x.ndim == 1 else x.swap()
    return contractions.matmul(left, grad, rounded=grad.shape[:-2] == input_shape[:-2])


@define(
    "matmul",
    op_class="white",
    dtype=only_floating,
    same_dtype=True,
    gradients={"x": _left_gradient, "other": _right_gradient},
)
def matmul(x: Lazy, other: Lazy) -> Lazy:
    if not x.ndim or not other.ndim:
        raise ValueError("both inputs need at least one dimension. Use * for a scalar.")
    left = x.unsqueeze(0) if x.ndim == 1 else x
    right = other.unsqueeze(-1) if other.ndim == 1 else other
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"the inner sizes must match, but {x.shape} has {left.shape[-1]} columns and "
            f"{other.shape} has {right.shape[-2]} rows. Transpose or reshape one of them."
        )
    product = _product(left, right)
    *batch, rows, columns = product.shape
    return product.reshape((*batch, *[rows] * (x.ndim > 1), *[columns] * (other.ndim > 1)))


@define(
    "linear",
    op_class="white",
    dtype=only_floating,
    same_dtype=True,
    gradients={
        "x": lambda grad, weight: _product(grad, weight),
        "weight": lambda grad, x: contractions.matmul(as_rows(grad).swap(), as_rows(x)),
        "bias": lambda grad: grad,
    },
)
def linear(x: Lazy, weight: Lazy, bias: Lazy | None, recipe: object = None) -> Lazy:
    """`recipe` is a note from `use_recipe` to the compiler, which quantizes the operands."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(
            "the weight must be (out_features, in_features), the bias (out_features,)."
        )
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"expected {weight.shape[1]} features in the last dimension, but the input has shape "
            f"{x.shape}. Flatten the input, or change the layer's in_features."
        )
    product = contractions.matmul(as_rows(x), weight.swap(), bias=bias)
    return product.reshape((*x.shape[:-1], weight.shape[0]))
