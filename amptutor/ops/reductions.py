"""Reductions. They accumulate in float32, but the result may still not fit a half dtype."""

import math
from collections.abc import Callable
from typing import Literal

from amptutor.formats.dtypes import DType, Shape, boolean, int64
from amptutor.ir.op import Call, Op, Trait, floating, only_floating, promoted
from amptutor.kernels.contractions import paste
from amptutor.kernels.lazy import Axes, Lazy, call, where
from amptutor.kernels.strides import normalize_axes, normalize_axis
from amptutor.ops.registry import define, register


def _spread(value: Lazy, shape: Shape, dim: Axes) -> Lazy:
    """Repeats a reduced value along the axes that were reduced."""
    axes = normalize_axes(dim, len(shape))
    return value.reshape(tuple(1 if i in axes else n for i, n in enumerate(shape))).expand(shape)


def _count(shape: Shape, dim: Axes) -> int:
    return math.prod(shape[axis] for axis in normalize_axes(dim, len(shape)))


def _unless_given(rule: Callable[[Call], DType]) -> Callable[[Call], DType]:
    return lambda call: dict(call.attributes)["dtype"] or rule(call)


def _sum_dtype(call: Call) -> DType:
    return dtype if (dtype := promoted(call)).is_floating_point else int64


@define(
    "sum",
    op_class="black",
    dtype=_unless_given(_sum_dtype),
    gradients={"x": lambda grad, input_shape, dim: _spread(grad, input_shape, dim)},
)
def sum(x: Lazy, dim: Axes, keepdim: bool, dtype: DType | None) -> Lazy:
    return (x.to(dtype) if dtype else x).sum(dim, keep=keepdim)


@define(
    "mean",
    op_class="black",
    dtype=_unless_given(only_floating),
    gradients={
        "x": lambda grad, input_shape, dim: (
            _spread(grad, input_shape, dim) / _count(input_shape, dim)
        )
    },
)
def mean(x: Lazy, dim: Axes, keepdim: bool, dtype: DType | None) -> Lazy:
    return (x.to(dtype) if dtype else x).mean(dim, keep=keepdim)


def _add_shifted(x: Lazy, axis: int, shift: int) -> Lazy:
    """Adds to each element the one that lies `shift` places before it."""
    length, start = x.shape[axis] - abs(shift), shift if shift > 0 else 0
    piece = x.narrow(axis, start - shift, length)
    shifted = paste(x.shape, x.dtype, [(lambda v: v.narrow(axis, start, length), piece)], fill=0)
    return (x + shifted).stored()


def _running_sum(x: Lazy, dim: int, direction: int) -> Lazy:
    """Each round doubles the number of elements that a sum covers."""
    axis = normalize_axis(dim, x.ndim)
    for power in range((x.shape[axis] - 1).bit_length() if x.size > 1 else 0):
        x = _add_shifted(x, axis, direction * 2**power)
    return x


@define(
    "cumsum",
    op_class="black",
    dtype=_sum_dtype,
    gradients={"x": lambda grad, dim: _running_sum(grad, dim, -1)},
)
def cumsum(x: Lazy, dim: int) -> Lazy:
    return _running_sum(x if x.dtype.is_floating_point else x.to(int64), dim, 1)


def _degrees_of_freedom(x: Lazy, dim: Axes, correction: float) -> float:
    degrees = _count(x.shape, dim) - correction
    return degrees if degrees > 0 else 0


def _variance(x: Lazy, dim: Axes, keepdim: bool, correction: float) -> Lazy:
    centered = x - x.mean(dim, keep=True)
    return (centered * centered).sum(dim, keep=keepdim) / _degrees_of_freedom(x, dim, correction)


def _variance_gradient(grad: Lazy, x: Lazy, dim: Axes, correction: float) -> Lazy:
    centered = x - x.mean(dim, keep=True)
    return _spread(grad, x.shape, dim) * 2 * centered / _degrees_of_freedom(x, dim, correction)


var = register(
    "var", _variance, op_class="black", dtype=only_floating, gradients={"x": _variance_gradient}
)
std = register(
    "std",
    lambda x, dim, keepdim, correction: _variance(x, dim, keepdim, correction).then("sqrt"),
    op_class="black",
    dtype=only_floating,
    gradients={
        "x": lambda grad, x, result, dim, correction: _variance_gradient(
            where(result.equals(0), 0, grad / (2 * result)), x, dim, correction
        )
    },
)


@define(
    "logsumexp",
    traits=Trait.SATURATES,
    op_class="black",
    dtype=floating,
    gradients={
        "x": lambda grad, x, result, dim: (
            _spread(grad, x.shape, dim) * (x - _spread(result, x.shape, dim)).then("exp")
        )
    },
)
def logsumexp(x: Lazy, dim: Axes, keepdim: bool) -> Lazy:
    peak = x.max(dim, keep=True) if x.size else x.sum(dim, keep=True)
    peak = where(peak.then("is_finite"), peak, 0)
    total = (x - peak).then("exp").sum(dim, keep=keepdim)
    return total.then("log") + peak.reshape(total.shape)


def _norm_gradient(grad: Lazy, x: Lazy, result: Lazy, p: float, dim: Axes) -> Lazy:
    sign = where(x > 0, 1.0, where(x < 0, -1.0, 0.0))
    if p == math.inf:
        return sign * _extremum_gradient(grad, abs(x), result, dim, False)
    grad, result = _spread(grad, x.shape, dim), _spread(result, x.shape, dim)
    slope = x / result if p == 2 else sign * call("power", abs(x) / result, p - 1)
    # The 2-norm is smooth where only some elements are 0, and a mask would hide its curvature.
    return where((result if p == 2 else x).equals(0), 0, grad * slope)


@define("norm", op_class="black", dtype=only_floating, gradients={"x": _norm_gradient})
def norm(x: Lazy, p: float, dim: Axes, keepdim: bool) -> Lazy:
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"p must be a positive number or inf, but got {p!r}.")
    if p == math.inf:
        return abs(x).max(dim, keep=keepdim)
    if p == 2:
        return (x * x).sum(dim, keep=keepdim).then("sqrt")
    return call("power", call("power", abs(x), p).sum(dim, keep=keepdim), 1 / p)


def attains(x: Lazy, extremum: Lazy) -> Lazy:
    """Where x is its maximum or minimum. If there is a NaN, that is the one."""
    return x.equals(extremum) | x.differs(x)


def first_position(x: Lazy, extremum: Lazy, axis: int) -> Lazy:
    """The first coordinate along `axis` at which x attains `extremum`. The axis is kept."""
    return where(attains(x, extremum), x.positions(axis), x.shape[axis]).min(axis, keep=True)


def _extremum_gradient(grad: Lazy, x: Lazy, result: Lazy, dim: Axes, first_only: bool) -> Lazy:
    """As in PyTorch, `max(dim)` picks one element, and `amax` and `max()` share among ties."""
    grad, result = _spread(grad, x.shape, dim), _spread(result, x.shape, dim)
    if first_only and isinstance(dim, int) and x.ndim:
        return where(x.positions(dim).equals(first_position(x, result, dim)), grad, 0)
    ties = attains(x, result)
    return where(ties, grad / ties.sum(dim, keep=True), 0)


def _extremum(name: Literal["max", "min"]) -> tuple[Op, Op]:
    def position(x: Lazy, dim: int | None, keepdim: bool) -> Lazy:
        dim = None if dim is None else normalize_axis(dim, x.ndim)
        shape = x.reduce(name, dim, keepdim).shape
        if dim is None or not x.ndim:
            x, dim = x.reshape((x.size,)), 0
        return first_position(x, x.reduce(name, dim, True), dim).reshape(shape)

    value = register(
        name,
        lambda x, dim, keepdim, first_only: x.reduce(name, dim, keepdim),
        op_class="clear",
        gradients={"x": _extremum_gradient},
    )
    return value, register(f"arg{name}", position, dtype=lambda call: int64)


max, argmax = _extremum("max")
min, argmin = _extremum("min")


@define("any", dtype=lambda call: boolean)
def any(x: Lazy, dim: Axes, keepdim: bool) -> Lazy:
    truth = x.to(boolean)
    return truth.max(dim, keep=keepdim) if x.size else truth.sum(dim, keep=keepdim) > 0


@define("all", dtype=lambda call: boolean)
def all(x: Lazy, dim: Axes, keepdim: bool) -> Lazy:
    return ~any.lower(~x.to(boolean), dim, keepdim)
