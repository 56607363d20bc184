"""Arithmetic, comparisons and selection. Operands broadcast, and may be Python numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

from amptutor.core.op import Op
from amptutor.frontend import dispatch
from amptutor.ops import activations, arithmetic, logic

if TYPE_CHECKING:
    from collections.abc import Callable

    from amptutor.frontend.tensor import Tensor

Operand: TypeAlias = "Tensor | float"


class _Named(Protocol):
    __name__: str
    __qualname__: str


def _describe(function: _Named, op: Op, text: str) -> None:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = text


def _unary(op: Op, text: str) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        return dispatch.apply(op, x=input)

    _describe(function, op, text)
    return function


def _binary(op: Op, text: str) -> Callable[[Operand, Operand], Tensor]:
    def function(input: Operand, other: Operand) -> Tensor:
        return dispatch.apply(op, x=input, other=other)

    _describe(function, op, text)
    return function


add = _binary(arithmetic.add, "input + other.")
sub = _binary(arithmetic.sub, "input - other.")
mul = _binary(arithmetic.mul, "input * other.")
div = _binary(arithmetic.div, "input / other. Integers give float32.")
floor_divide = _binary(arithmetic.floor_divide, "input / other, rounded down.")
remainder = _binary(arithmetic.remainder, "input % other, with the sign of other.")
maximum = _binary(arithmetic.maximum, "The larger operand, or NaN if either is NaN.")
minimum = _binary(arithmetic.minimum, "The smaller operand, or NaN if either is NaN.")
eq = _binary(logic.eq, "input == other.")
ne = _binary(logic.ne, "input != other.")
lt = _binary(logic.lt, "input < other.")
le = _binary(logic.le, "input <= other.")
gt = _binary(logic.gt, "input > other.")
ge = _binary(logic.ge, "input >= other.")
logical_and = _binary(logic.logical_and, "Where both operands are not zero.")
logical_or = _binary(logic.logical_or, "Where either operand is not zero.")
logical_not = _unary(logic.logical_not, "Where input is zero.")
isfinite = _unary(logic.isfinite, "Where input is neither infinite nor NaN.")
isnan = _unary(logic.isnan, "Where input is NaN.")
isinf = _unary(logic.isinf, "Where input is inf or -inf.")
neg = _unary(arithmetic.neg, "-input.")
abs = _unary(arithmetic.abs, "|input|.")
floor = _unary(arithmetic.floor, "The largest whole number that is not above input.")
square = _unary(arithmetic.square, "input * input. In float16 it overflows from 256 on.")
reciprocal = _unary(arithmetic.reciprocal, "1 / input.")
sqrt = _unary(arithmetic.sqrt, "The square root.")
rsqrt = _unary(arithmetic.rsqrt, "1 / sqrt(input).")
exp = _unary(arithmetic.exp, "e ** input. In float16 it overflows just above 11.")
log = _unary(arithmetic.log, "The natural logarithm.")
log1p = _unary(arithmetic.log1p, "log(1 + input), accurate near 0.")
sin = _unary(arithmetic.sin, "The sine.")
cos = _unary(arithmetic.cos, "The cosine.")
tanh = _unary(activations.tanh, "The hyperbolic tangent.")
sigmoid = _unary(activations.sigmoid, "1 / (1 + exp(-input)).")
relu = _unary(activations.relu, "max(input, 0). A NaN stays NaN.")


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
