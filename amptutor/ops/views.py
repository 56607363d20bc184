"""Ops that only rearrange elements. They are clear: any dtype serves them equally well."""

import math

from amptutor.formats.dtypes import Shape
from amptutor.ir.op import Lowering, Op, Trait
from amptutor.kernels.contractions import paste
from amptutor.kernels.lazy import Axes, Lazy
from amptutor.kernels.strides import normalize_axes, normalize_axis
from amptutor.ops.registry import register

# For each axis: start, length and step.
Ranges = tuple[tuple[int, int, int], ...]


def _view(name: str, lower: Lowering, gradient: Lowering, *, keeps_all: bool = True) -> Op:
    traits = Trait.VIEW | Trait.REARRANGES if keeps_all else Trait.VIEW
    return register(name, lower, op_class="clear", gradients={"x": gradient}, traits=traits)


def _reshape_back(grad: Lazy, input_shape: Shape) -> Lazy:
    return grad.reshape(input_shape)


def _reshape(x: Lazy, shape: Shape) -> Lazy:
    known = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and known:
        resolved = tuple(x.size // known if length == -1 else length for length in shape)
    else:
        resolved = shape
    if min(resolved, default=0) < 0 or math.prod(resolved) != x.size:
        raise ValueError(
            f"{x.size} elements do not fill shape {shape}. "
            "The sizes must multiply to that number, and one of them may be -1."
        )
    return x.reshape(resolved)


def _flatten(x: Lazy, start_dim: int, end_dim: int) -> Lazy:
    start, end = normalize_axis(start_dim, x.ndim), normalize_axis(end_dim, x.ndim) + 1
    if start >= end:
        raise ValueError(f"start_dim ({start_dim}) must not come after end_dim ({end_dim}).")
    return x.reshape((*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _squeeze(x: Lazy, dim: Axes) -> Lazy:
    axes = normalize_axes(dim, x.ndim)
    return x.reshape(tuple(n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes))


def _transpose(x: Lazy, dim0: int, dim1: int) -> Lazy:
    first, second = normalize_axis(dim0, x.ndim), normalize_axis(dim1, x.ndim)
    return x.swap(first, second) if x.ndim else x


def _order(dims: Shape, rank: int) -> list[int]:
    order = [normalize_axis(axis, rank) for axis in dims]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"dims must name each of the {rank} dimensions once, but got {dims}.")
    return order


def _permute_back(grad: Lazy, dims: Shape) -> Lazy:
    order = _order(dims, grad.ndim)
    return grad.permute(*(order.index(axis) for axis in range(grad.ndim)))


def _expand(x: Lazy, shape: Shape) -> Lazy:
    own = (-1,) * (len(shape) - x.ndim) + x.shape
    resolved = tuple(old if new == -1 else new for old, new in zip(own, shape, strict=False))
    if min(resolved, default=0) < 0:
        raise ValueError(f"only an existing dimension can have size -1, but got {shape}.")
    return x.expand(resolved)


def _select(x: Lazy, ranges: Ranges) -> Lazy:
    for axis, (start, length, step) in enumerate(ranges):
        x = x.narrow(axis, start, length, step)
    return x


def _slice_gradient(grad: Lazy, input_shape: Shape, ranges: Ranges) -> Lazy:
    piece = grad.reshape(tuple(length for _, length, _ in ranges))
    pieces = [(lambda x: _select(x, ranges), piece)]
    return paste(input_shape, grad.storage, pieces, fill=0, order=piece.layout())


reshape = _view("reshape", _reshape, _reshape_back)
flatten = _view("flatten", _flatten, _reshape_back)
squeeze = _view("squeeze", _squeeze, _reshape_back)
unsqueeze = _view(
    "unsqueeze", lambda x, dim: x.unsqueeze(normalize_axis(dim, x.ndim + 1)), _reshape_back
)
transpose = _view("transpose", _transpose, lambda grad, dim0, dim1: _transpose(grad, dim0, dim1))
permute = _view("permute", lambda x, dims: x.permute(*_order(dims, x.ndim)), _permute_back)
expand = _view("expand", _expand, lambda grad: grad, keeps_all=False)
# `shape` drops the axes that an integer picked from, and adds those of None.
slice = _view(
    "slice",
    lambda x, ranges, shape: _select(x, ranges).reshape(shape),
    _slice_gradient,
    keeps_all=False,
)
detach = register("detach", lambda x: x, op_class="clear", traits=Trait.ALIAS)
