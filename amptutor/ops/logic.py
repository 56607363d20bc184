"""Comparisons, boolean logic and selection by a mask."""

import math

from amptutor.formats.dtypes import Scalar, boolean
from amptutor.ir.op import Lowering, Op, Trait
from amptutor.kernels import lazy
from amptutor.kernels.lazy import Lazy
from amptutor.ops.numbers import rounded_together
from amptutor.ops.registry import define, register


def _predicate(name: str, lower: Lowering) -> Op:
    return register(name, lower, dtype=lambda call: boolean, scalar_operands=("x", "other"))


def _comparison(name: str, function: str, *, swap: bool = False) -> Op:
    def lower(x: Lazy | Scalar, other: Lazy | Scalar) -> Lazy:
        x, other = rounded_together(x, other)
        return lazy.call(function, other, x) if swap else lazy.call(function, x, other)

    return _predicate(name, lower)


def _truth(value: Lazy | Scalar) -> Lazy | Scalar:
    return value.to(boolean) if isinstance(value, Lazy) else bool(value)


def _real(x: Lazy) -> Lazy:
    return x if x.dtype.is_floating_point else x * 1.0


def _check_mask(mask: Lazy) -> Lazy:
    if mask.dtype is not boolean:
        raise TypeError("the mask must be boolean. Make one with a comparison or with .bool().")
    return mask


eq = _comparison("eq", "equal")
ne = _comparison("ne", "not_equal")
lt = _comparison("lt", "less")
le = _comparison("le", "less_equal")
gt = _comparison("gt", "less", swap=True)
ge = _comparison("ge", "less_equal", swap=True)
logical_and = _predicate("logical_and", lambda x, other: lazy.call("and", _truth(x), _truth(other)))
logical_or = _predicate("logical_or", lambda x, other: lazy.call("or", _truth(x), _truth(other)))
logical_not = _predicate("logical_not", lambda x: ~x.to(boolean))
isfinite = _predicate("isfinite", lambda x: _real(x).then("is_finite"))
isnan = _predicate("isnan", lambda x: x.differs(x))
isinf = _predicate("isinf", lambda x: abs(_real(x)).equals(math.inf))


@define(
    "where",
    traits=Trait.MASKS,
    fills=("x", "other"),
    op_class="clear",
    never_cast=("condition",),
    scalar_operands=("x", "other"),
    gradients={
        "x": lambda grad, condition: lazy.where(condition, grad, 0),
        "other": lambda grad, condition: lazy.where(condition, 0, grad),
    },
)
def where(condition: Lazy, x: Lazy | Scalar, other: Lazy | Scalar) -> Lazy:
    return lazy.where(_check_mask(condition), x, other)


@define(
    "masked_fill",
    traits=Trait.MASKS,
    fills=("value",),
    never_cast=("mask", "value"),
    gradients={
        "x": lambda grad, mask: lazy.where(mask, 0, grad),
        "value": lambda grad, mask: lazy.where(mask, grad, 0),
    },
)
def masked_fill(x: Lazy, mask: Lazy, value: Lazy | Scalar) -> Lazy:
    """The value is rounded to the dtype of x: in float16, -1e9 fills with -inf."""
    fill = value.to(x.dtype) if isinstance(value, Lazy) else x.constant(value)
    return lazy.where(_check_mask(mask), fill, x)
