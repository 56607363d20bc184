"""Lookups by integer tensors. They only copy, so they are clear; their gradients add in float32.

A GPU cannot raise an error. So a kernel reports a bad index for the host to raise later, and
meanwhile reads at the nearest valid one.
"""

import math

from amptutor.formats.dtypes import Shape, int64
from amptutor.kernels.contractions import paste, scatter_add
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import broadcast_shapes, normalize_axis
from amptutor.ops.registry import define


def _check_integers(index: Lazy) -> Lazy:
    if not index.dtype.is_integer:
        raise TypeError("indices must be integers. Convert them with .long() or .astype(int).")
    return index.to(int64)


def _check_range(index: Lazy, length: int, what: str, *, wraps: bool = False) -> None:
    index, lowest = _check_integers(index), -length if wraps else 0
    if index.size and not length:
        raise ValueError("an empty dimension has nothing to pick.")
    index.require(
        (index >= lowest) & (index < length),
        f"indices must be from {lowest} to {length - 1} for {what}, but got {{value}}.",
    )


def _safe(index: Lazy, length: int, *, wraps: bool = False) -> Lazy:
    index = index.to(int64)
    index = where(index < 0, index + length, index) if wraps else index
    return index.maximum(0).minimum(length - 1)


def pick(x: Lazy, axis: int, index: Lazy) -> Lazy:
    """Replaces `axis` by the axes of `index`, which must be in range."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    first = x.positions().narrow(axis, 0, 1).reshape((*before, *(1,) * index.ndim, *after))
    index = index if all(s.function != "load" for s in index.formula) else index.stored()
    index = index.reshape((*index.shape, *(1,) * len(after)))
    shape = broadcast_shapes(first.shape, index.shape)
    return x.take(first + index.expand(shape) * math.prod(after))


def put_back(values: Lazy, axis: int, index: Lazy, length: int) -> Lazy:
    """The reverse of `pick`: sums the values that came from each place."""
    before, after = values.shape[:axis], values.shape[axis + index.ndim :]
    slots = index.stored().reshape((index.size, *(1,) * len(after)))
    return scatter_add(values.reshape((*before, index.size, *after)), slots, axis, length)


def _joint_index(tensors: list[Lazy], lengths: Shape, wraps: bool) -> Lazy:
    """One index into neighboring axes taken together, from one index for each."""
    joint = _safe(tensors[0], lengths[0], wraps=wraps)
    for index, length in zip(tensors[1:], lengths[1:], strict=True):
        joint = joint * length + _safe(index, length, wraps=wraps)
    return joint


def _index_select_gradient(
    grad: Lazy, tensors: list[Lazy], input_shape: Shape, dim: int, wraps: bool
) -> Lazy:
    axis = normalize_axis(dim, len(input_shape))
    lengths = input_shape[axis : axis + len(tensors)]
    index = _joint_index(tensors, lengths, wraps)
    return put_back(grad, axis, index, math.prod(lengths)).reshape(input_shape)


@define(
    "index_select",
    op_class="clear",
    never_cast=("tensors",),
    gradients={"x": _index_select_gradient},
)
def index_select(x: Lazy, tensors: list[Lazy], dim: int, wraps: bool) -> Lazy:
    """`tensors` index the axes from `dim` on. With `wraps`, negative ones count from the end."""
    if not x.ndim:
        raise ValueError("a scalar has no dimension to index.")
    start = normalize_axis(dim, x.ndim)
    end = start + len(tensors)
    lengths = x.shape[start:end]
    for index, length in zip(tensors, lengths, strict=True):
        _check_range(index, length, f"a dimension of size {length}", wraps=wraps)
    joined = x.reshape((*x.shape[:start], math.prod(lengths), *x.shape[end:]))
    return pick(joined, start, _joint_index(tensors, lengths, wraps))


def _embedding_gradient(
    grad: Lazy, index: Lazy, input_shape: Shape, padding_idx: int | None
) -> Lazy:
    rows = input_shape[0]
    total = put_back(grad, 0, _safe(index, rows), rows)
    if padding_idx is None:
        return total
    return where(total.positions(0).equals(padding_idx % rows), 0, total)


@define(
    "embedding", op_class="clear", never_cast=("index",), gradients={"weight": _embedding_gradient}
)
def embedding(index: Lazy, weight: Lazy, padding_idx: int | None) -> Lazy:
    if weight.ndim != 2:
        raise ValueError("the weight must be a table of shape (num_embeddings, embedding_dim).")
    rows = weight.shape[0]
    check_padding_index(padding_idx, rows)
    _check_range(index, rows, f"num_embeddings={rows}")
    return pick(weight, 0, _safe(index, rows))


def check_padding_index(padding_idx: int | None, rows: int) -> None:
    if padding_idx is not None and padding_idx not in range(-rows, rows):
        raise ValueError(f"padding_idx must be from {-rows} to {rows - 1}, but got {padding_idx}.")


def _corner(x: Lazy, shape: Shape) -> Lazy:
    return x.restride(shape, lambda strides: (strides, 0))


def _gather_gradient(grad: Lazy, index: Lazy, input_shape: Shape, dim: int) -> Lazy:
    if not input_shape:
        return grad.sum()
    axis = normalize_axis(dim, len(input_shape))
    total = scatter_add(grad, _safe(index, input_shape[axis]), axis, input_shape[axis])
    if total.shape == input_shape:
        return total
    corner = (lambda whole: _corner(whole, total.shape), total)
    return paste(input_shape, grad.storage, [corner], fill=0)


@define("gather", op_class="clear", never_cast=("index",), gradients={"x": _gather_gradient})
def gather(x: Lazy, index: Lazy, dim: int) -> Lazy:
    axis = normalize_axis(dim, x.ndim)
    others = [other for other in range(x.ndim) if other != axis]
    if index.ndim != x.ndim or any(index.shape[other] > x.shape[other] for other in others):
        raise ValueError(
            "the index needs as many dimensions as the input, and apart from dim may be no larger. "
            "For one column per row, pass index.unsqueeze(1)."
        )
    x = x.reshape(x.shape or (1,))
    length = x.shape[axis]
    _check_range(index, length, f"a dimension of size {length}")
    first = _corner(x.positions(), (*index.shape[:axis], 1, *index.shape[axis + 1 :]))
    positions = first + _safe(index, length) * math.prod(x.shape[axis + 1 :])
    return x.take(positions.reshape(index.shape))


@define("one_hot", dtype=lambda call: int64)
def one_hot(x: Lazy, num_classes: int) -> Lazy:
    _check_range(x, num_classes, f"num_classes={num_classes}")
    labels = x.unsqueeze(-1).expand((*x.shape, num_classes))
    return labels.positions(-1).equals(labels)
