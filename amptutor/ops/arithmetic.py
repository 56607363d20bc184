"""Elementwise arithmetic. Either operand of a binary op may be a Python number."""

import math
from collections.abc import Callable
from typing import Any

from amptutor.formats.dtypes import DType, Scalar, boolean, float64
from amptutor.ir.op import Call, Lowering, Op, OpClass, Trait, floating, promoted
from amptutor.kernels.lazy import Lazy, call, where
from amptutor.ops.numbers import common_dtype, rounded, rounded_together
from amptutor.ops.registry import register

_OPERANDS = ("x", "other")


def _binary(
    name: str, op_class: OpClass, lower: Lowering, of_x: Lowering, of_other: Lowering, **fields: Any
) -> Op:
    gradients = {"x": of_x, "other": of_other}
    return register(
        name, lower, op_class=op_class, gradients=gradients, scalar_operands=_OPERANDS, **fields
    )


def unary(name: str, op_class: OpClass, lower: Lowering, gradient: Lowering, **fields: Any) -> Op:
    """An elementwise op of `x` whose result is floating."""
    return register(
        name, lower, op_class=op_class, gradients={"x": gradient}, dtype=floating, **fields
    )


def _signed(call: Call) -> DType:
    if (dtype := promoted(call)) is boolean:
        raise TypeError("booleans have no sign. Use ~ to invert a mask, or convert with .long().")
    return dtype


def _integer_power(x: Lazy, exponent: int) -> Lazy:
    """By repeated squaring, which is exact where float64 is not."""
    if exponent < 0:
        raise ValueError("an integer has no negative integer power. Convert with .float().")
    power = x.constant(1, shape=x.shape)
    for bit in f"{exponent:b}":
        power = power * power * x if bit == "1" else power * power
    return power


def _power(x: Lazy | Scalar, other: Lazy | Scalar) -> Lazy:
    if isinstance(x, Lazy) and not isinstance(other, Lazy):
        if other in (1, 2, 3):
            return x if other == 1 else x * x if other == 2 else x * x * x
        if other in (0.5, -0.5):
            return x.then("sqrt") if other > 0 else 1 / x.then("sqrt")
        if not x.dtype.is_floating_point:
            return _integer_power(x, int(other))
    operands = [v for v in (x, other) if isinstance(v, Lazy)]
    if all(operand.dtype.is_floating_point for operand in operands):
        return call("power", x, other)
    wide = [v.to(float64) if isinstance(v, Lazy) else v for v in (x, other)]
    power = call("power", *wide)
    return where(power.then("absolute") < 0.75, 0, (power + 0.5).then("floor"))


def _power_base_gradient(grad: Lazy, x: Lazy, other: Lazy | Scalar) -> Lazy:
    exponent = other if isinstance(other, Lazy) else x.constant(other)
    lowered = other - 1 if isinstance(other, Lazy) else rounded(other - 1, grad.storage)
    return where(exponent.equals(0), 0, grad * (exponent * _power(x, lowered)))


def _power_exponent_gradient(grad: Lazy, x: Lazy | Scalar, other: Lazy, result: Lazy) -> Lazy:
    base = x if isinstance(x, Lazy) else other.constant(x)
    return grad * where(base.equals(0) & (other >= 0), 0, result * base.then("log"))


def _check_divisor(divisor: Lazy | Scalar) -> None:
    message = "integer division by zero. Clamp the divisor, or convert with .float()."
    if isinstance(divisor, Lazy):
        divisor.require(divisor.differs(0), message)
    elif not divisor:
        raise ValueError(message)


def _divmod(x: Lazy | Scalar, other: Lazy | Scalar) -> tuple[Lazy, Lazy]:
    if all(not v.dtype.is_floating_point for v in (x, other) if isinstance(v, Lazy)):
        _check_divisor(other)
        quotient = call("floor_divide", x, other)
        return quotient, x - quotient * other
    # In float64, so that a quotient just under an integer does not round up to it.
    anchor = next(v for v in (x, other) if isinstance(v, Lazy))
    top, bottom = (v if isinstance(v, Lazy) else anchor.constant(v) for v in (x, other))
    top, bottom = top.to(float64), bottom.to(float64)
    quotient = (top / bottom).then("floor")
    # As in Python, -1 // inf is -1, and inf // 1 is NaN.
    quotient = where(quotient.equals(0) & (top * bottom < 0), -1, quotient)
    quotient = where(top.then("is_finite") | bottom.equals(0), quotient, math.nan)
    return quotient, where(quotient.equals(0), top, top - quotient * bottom)


def _floor_divide(x: Lazy | Scalar, other: Lazy | Scalar) -> Lazy:
    return _divmod(rounded(x, common_dtype(x, other)), other)[0]


def _round(x: Lazy, decimals: int) -> Lazy:
    if not x.dtype.is_floating_point:
        if decimals:
            raise TypeError("integers cannot be rounded to decimals. Convert with .float().")
        return x
    scale = 10.0 ** max(decimals, -decimals)
    scaled = x * scale if decimals > 0 else x / scale if decimals else x
    size = scaled.then("absolute")
    below = size.then("floor")
    is_odd = (below / 2).then("floor") * 2 < below
    nearest = where((size - below > 0.5) | ((size - below).equals(0.5) & is_odd), below + 1, below)
    nearest = where(scaled < 0, -nearest, where(scaled > 0, nearest, scaled))
    return nearest / scale if decimals > 0 else nearest * scale if decimals else nearest


def _flat(grad: Lazy) -> Lazy:
    return grad.constant(0, shape=grad.shape)


def _share(grad: Lazy, mine: Lazy, theirs: Lazy | Scalar, *, wins_above: bool) -> Lazy:
    """The gradient of one operand of `maximum` or `minimum`. Ties split it."""
    mine, theirs = rounded(mine, grad.storage), rounded(theirs, grad.storage)
    loses = mine < theirs if wins_above else mine > theirs
    return where(loses, 0, where(mine.equals(theirs), grad / 2, grad))


def _clamp(x: Lazy, min: Lazy | Scalar | None, max: Lazy | Scalar | None) -> Lazy:
    if min is None and max is None:
        raise ValueError("give min, max or both.")
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _clamp_gradient(receives: Callable[[Lazy, Any, Any], Lazy]) -> Lowering:
    """`receives` takes x and the two bounds, and says where the gradient goes to this input."""

    def gradient(grad: Lazy, x: Lazy, min: Lazy | Scalar | None, max: Lazy | Scalar | None) -> Lazy:
        low = -math.inf if min is None else rounded(min, grad.storage)
        high = math.inf if max is None else rounded(max, grad.storage)
        return where(receives(rounded(x, grad.storage), low, high), grad, 0)

    return gradient


add = _binary(
    "add",
    "gray",
    lambda x, other: x + other,
    lambda grad: grad,
    lambda grad: grad,
    traits=Trait.SUMS,
    fills=_OPERANDS,
)
sub = _binary(
    "sub",
    "gray",
    lambda x, other: x - other,
    lambda grad: grad,
    lambda grad: -grad,
    dtype=_signed,
    traits=Trait.SUMS,
    fills=_OPERANDS,
)
mul = _binary(
    "mul",
    "gray",
    lambda x, other: x * other,
    lambda grad, other: grad * other,
    lambda grad, x: grad * x,
    traits=Trait.SCALES,
)
div = _binary(
    "div",
    "gray",
    lambda x, other: x / other,
    lambda grad, other: grad / other,
    # Dividing twice, because the divisor's square may overflow.
    lambda grad, x, other: -grad * (x / other / other),
    dtype=floating,
)
pow = _binary(
    "pow",
    "black",
    lambda x, other: _power(*rounded_together(x, other)),
    _power_base_gradient,
    _power_exponent_gradient,
)
floor_divide = register(
    "floor_divide", _floor_divide, scalar_operands=("x", "other"), dtype=_signed
)
remainder = _binary(
    "remainder",
    "unlisted",
    lambda x, other: _divmod(*rounded_together(x, other))[1],
    lambda grad: grad,
    lambda grad, x, other: -grad * _floor_divide(x, other),
    dtype=_signed,
)
maximum = _binary(
    "maximum",
    "clear",
    lambda x, other: call("maximum", x, other),
    lambda grad, x, other: _share(grad, x, other, wins_above=True),
    lambda grad, x, other: _share(grad, other, x, wins_above=True),
    fills=_OPERANDS,
)
minimum = _binary(
    "minimum",
    "clear",
    lambda x, other: call("minimum", x, other),
    lambda grad, x, other: _share(grad, x, other, wins_above=False),
    lambda grad, x, other: _share(grad, other, x, wins_above=False),
    fills=_OPERANDS,
)
clamp = register(
    "clamp",
    _clamp,
    scalar_operands=("min", "max"),
    gradients={
        "x": _clamp_gradient(lambda x, low, high: (x >= low) & (x <= high)),
        "min": _clamp_gradient(lambda x, low, high: (x < low) & (low < high)),
        "max": _clamp_gradient(lambda x, low, high: (x > high) | (high < low)),
    },
    fills=("min", "max"),
)

neg = register("neg", lambda x: -x, gradients={"x": lambda grad: -grad}, dtype=_signed)
abs = register(
    "abs",
    lambda x: x.then("absolute"),
    gradients={"x": lambda grad, x: grad * where(x > 0, 1.0, where(x < 0, -1.0, 0.0))},
    dtype=_signed,
)
floor = register(
    "floor",
    lambda x: x.then("floor") if x.dtype.is_floating_point else x,
    gradients={"x": _flat},
)
round = register("round", _round, gradients={"x": _flat})
square = register(
    "square", lambda x: x * x, op_class="black", gradients={"x": lambda grad, x: grad * (2 * x)}
)
reciprocal = unary(
    "reciprocal", "black", lambda x: 1 / x, lambda grad, result: -grad * (result * result)
)
sqrt = unary("sqrt", "gray", lambda x: x.then("sqrt"), lambda grad, result: grad / (2 * result))
rsqrt = unary(
    "rsqrt",
    "black",
    lambda x: 1 / x.then("sqrt"),
    lambda grad, result: -0.5 * grad * (result * result * result),
)
exp = unary(
    "exp",
    "black",
    lambda x: x.then("exp"),
    lambda grad, result: grad * result,
    traits=Trait.SATURATES | Trait.EXPONENTIAL,
)
log = unary("log", "black", lambda x: x.then("log"), lambda grad, x: grad / x)
log1p = unary("log1p", "black", lambda x: x.then("log1p"), lambda grad, x: grad / (1 + x))
sin = unary("sin", "unlisted", lambda x: x.then("sin"), lambda grad, x: grad * x.then("cos"))
cos = unary("cos", "unlisted", lambda x: x.then("cos"), lambda grad, x: -grad * x.then("sin"))
