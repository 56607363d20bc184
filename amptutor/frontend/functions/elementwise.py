"""Arithmetic, comparisons and selection. Operands broadcast, and may be Python numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from amptutor.frontend import conversion, dispatch
from amptutor.kernels.strides import broadcast_shapes
from amptutor.ops import activations, arithmetic, logic
from amptutor.support.checks import check_integer, check_number

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

Operand: TypeAlias = "Tensor | float"


def add(input: Operand, other: Operand) -> Tensor:
    """input + other."""
    return dispatch.apply(arithmetic.add, x=input, other=other)


def sub(input: Operand, other: Operand) -> Tensor:
    """input - other."""
    return dispatch.apply(arithmetic.sub, x=input, other=other)


def mul(input: Operand, other: Operand) -> Tensor:
    """input * other."""
    return dispatch.apply(arithmetic.mul, x=input, other=other)


def div(input: Operand, other: Operand) -> Tensor:
    """input / other. Integers give float32."""
    return dispatch.apply(arithmetic.div, x=input, other=other)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """input / other, rounded down."""
    return dispatch.apply(arithmetic.floor_divide, x=input, other=other)


def remainder(input: Operand, other: Operand) -> Tensor:
    """input % other, with the sign of other."""
    return dispatch.apply(arithmetic.remainder, x=input, other=other)


def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger operand, or NaN if either is NaN."""
    return dispatch.apply(arithmetic.maximum, x=input, other=other)


def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller operand, or NaN if either is NaN."""
    return dispatch.apply(arithmetic.minimum, x=input, other=other)


def eq(input: Operand, other: Operand) -> Tensor:
    """input == other."""
    return dispatch.apply(logic.eq, x=input, other=other)


def ne(input: Operand, other: Operand) -> Tensor:
    """input != other."""
    return dispatch.apply(logic.ne, x=input, other=other)


def lt(input: Operand, other: Operand) -> Tensor:
    """input < other."""
    return dispatch.apply(logic.lt, x=input, other=other)


def le(input: Operand, other: Operand) -> Tensor:
    """input <= other."""
    return dispatch.apply(logic.le, x=input, other=other)


def gt(input: Operand, other: Operand) -> Tensor:
    """input > other."""
    return dispatch.apply(logic.gt, x=input, other=other)


def ge(input: Operand, other: Operand) -> Tensor:
    """input >= other."""
    return dispatch.apply(logic.ge, x=input, other=other)


def logical_and(input: Operand, other: Operand) -> Tensor:
    """Where both operands are not zero."""
    return dispatch.apply(logic.logical_and, x=input, other=other)


def logical_or(input: Operand, other: Operand) -> Tensor:
    """Where either operand is not zero."""
    return dispatch.apply(logic.logical_or, x=input, other=other)


def logical_not(input: Tensor) -> Tensor:
    """Where input is zero."""
    return dispatch.apply(logic.logical_not, x=input)


def isfinite(input: Tensor) -> Tensor:
    """Where input is neither infinite nor NaN."""
    return dispatch.apply(logic.isfinite, x=input)


def isnan(input: Tensor) -> Tensor:
    """Where input is NaN."""
    return dispatch.apply(logic.isnan, x=input)


def isinf(input: Tensor) -> Tensor:
    """Where input is inf or -inf."""
    return dispatch.apply(logic.isinf, x=input)


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether |input - other| <= atol + rtol |other| everywhere. The dtypes may differ.

    An infinity is close only to itself. The answer is a Python bool, so `build` cannot ask for it.
    """
    rtol, atol = check_number("rtol", rtol, at_least=0), check_number("atol", atol, at_least=0)
    first, second = (
        np.asarray(conversion.as_tensor(value) if conversion.is_foreign(value) else value)
        for value in (input, other)
    )
    broadcast_shapes(first.shape, second.shape)
    first, second = first.astype(np.float64), second.astype(np.float64)
    return bool(np.allclose(first, second, rtol, atol, equal_nan))


def neg(input: Tensor) -> Tensor:
    """-input."""
    return dispatch.apply(arithmetic.neg, x=input)


def abs(input: Tensor) -> Tensor:
    """|input|."""
    return dispatch.apply(arithmetic.abs, x=input)


def floor(input: Tensor) -> Tensor:
    """The largest whole number that is not above input."""
    return dispatch.apply(arithmetic.floor, x=input)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest multiple of 10^-decimals. A tie goes to the even one. The gradient is 0."""
    return dispatch.apply(arithmetic.round, x=input, decimals=check_integer("decimals", decimals))


def square(input: Tensor) -> Tensor:
    """input * input. In float16 it overflows from 256 on."""
    return dispatch.apply(arithmetic.square, x=input)


def reciprocal(input: Tensor) -> Tensor:
    """1 / input."""
    return dispatch.apply(arithmetic.reciprocal, x=input)


def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return dispatch.apply(arithmetic.sqrt, x=input)


def rsqrt(input: Tensor) -> Tensor:
    """1 / sqrt(input)."""
    return dispatch.apply(arithmetic.rsqrt, x=input)


def exp(input: Tensor) -> Tensor:
    """e ** input. In float16 it overflows just above 11."""
    return dispatch.apply(arithmetic.exp, x=input)


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return dispatch.apply(arithmetic.log, x=input)


def log1p(input: Tensor) -> Tensor:
    """log(1 + input), accurate near 0."""
    return dispatch.apply(arithmetic.log1p, x=input)


def sin(input: Tensor) -> Tensor:
    """The sine."""
    return dispatch.apply(arithmetic.sin, x=input)


def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return dispatch.apply(arithmetic.cos, x=input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return dispatch.apply(activations.tanh, x=input)


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return dispatch.apply(activations.erf, x=input)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-input))."""
    return dispatch.apply(activations.sigmoid, x=input)


def relu(input: Tensor) -> Tensor:
    """max(input, 0). A NaN stays NaN."""
    return dispatch.apply(activations.relu, x=input)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """input ** exponent."""
    return dispatch.apply(arithmetic.pow, x=input, other=exponent)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits input to the range from `min` to `max`."""
    return dispatch.apply(arithmetic.clamp, x=input, min=min, max=max)


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where the boolean `condition` holds, and `other` elsewhere."""
    return dispatch.apply(logic.where, condition=condition, x=input, other=other)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`value`, rounded to the dtype of `input`, where `mask` holds; `input` elsewhere."""
    return dispatch.apply(logic.masked_fill, x=input, mask=mask, value=value)
