"""Lookups by integer tensors, and their reverses, which add.

Lookups only copy, so they are clear; their gradients add in float32. `scatter_add` and
`index_add` are black, as `sum` is: many terms may meet in one place.

A GPU cannot raise an error. So a kernel reports a bad index for the host to raise later, and
meanwhile reads at the nearest valid one.
"""

import math

from amptutor.formats.dtypes import DType, Scalar, Shape, int64
from amptutor.ir.op import Call, Trait, promoted
from amptutor.kernels import contractions
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import broadcast_shapes, normalize_axis
from amptutor.ops.numbers import rounded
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
    return contractions.scatter_add(
        values.reshape((*before, index.size, *after)), slots, axis, length
    )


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


def _in_corner(x: Lazy, shape: Shape, dtype: DType) -> Lazy:
    """The reverse of `_corner`. The rest is 0."""
    if x.shape == shape:
        return x
    return contractions.paste(shape, dtype, [(lambda whole: _corner(whole, x.shape), x)], fill=0)


def _scatter_along(values: Lazy, index: Lazy, shape: Shape, dim: int, dtype: DType) -> Lazy:
    """The reverse of `gather_along`, for an input of `shape`."""
    if not shape:
        return values.sum()
    axis = normalize_axis(dim, len(shape))
    total = contractions.scatter_add(values, _safe(index, shape[axis]), axis, shape[axis])
    return _in_corner(total, shape, dtype)


def gather_gradient(grad: Lazy, index: Lazy, input_shape: Shape, dim: int) -> Lazy:
    return _scatter_along(grad, index, input_shape, dim, grad.storage)


def gather_along(x: Lazy, index: Lazy, dim: int) -> Lazy:
    """`gather` without its checks."""
    axis = normalize_axis(dim, x.ndim)
    x = x.reshape(x.shape or (1,))
    first = _corner(x.positions(), (*index.shape[:axis], 1, *index.shape[axis + 1 :]))
    positions = first + _safe(index, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    return x.take(positions.reshape(index.shape))


def _check_index_for_each_element(x: Lazy, index: Lazy, dim: int) -> None:
    axis = normalize_axis(dim, x.ndim)
    others = [other for other in range(x.ndim) if other != axis]
    if index.ndim != x.ndim or any(index.shape[other] > x.shape[other] for other in others):
        raise ValueError(
            "the index needs as many dimensions as the input, and apart from dim may be no larger. "
            "For one column per row, pass index.unsqueeze(1)."
        )
    length = x.shape[axis] if x.ndim else 1
    _check_range(index, length, f"a dimension of size {length}")


@define("gather", op_class="clear", never_cast=("index",), gradients={"x": gather_gradient})
def gather(x: Lazy, index: Lazy, dim: int) -> Lazy:
    _check_index_for_each_element(x, index, dim)
    return gather_along(x, index, dim)


def _of_one_kind(call: Call) -> DType:
    if len({(kind.dtype.is_floating_point, kind.dtype.is_integer) for kind in call.operands}) > 1:
        raise TypeError(
            "the input and what is added to it must both be floating, or both integers. "
            "Convert one with .to(dtype)."
        )
    return promoted(call)


def _summable(x: Lazy) -> Lazy:
    return x if x.dtype.is_floating_point else x.to(int64)


@define(
    "scatter_add",
    op_class="black",
    dtype=_of_one_kind,
    never_cast=("index",),
    traits=Trait.SUMS,
    gradients={
        "x": lambda grad: grad,
        "src": lambda grad, index, input_shape, dim: _in_corner(
            gather_along(grad, index, dim), input_shape, grad.storage
        ),
    },
)
def scatter_add(x: Lazy, index: Lazy, src: Lazy, dim: int) -> Lazy:
    _check_index_for_each_element(x, index, dim)
    if index.ndim != src.ndim or any(i > n for i, n in zip(index.shape, src.shape, strict=True)):
        raise ValueError("src needs as many dimensions as the index, and may be no smaller.")
    terms = _summable(_corner(src, index.shape))
    return x + _scatter_along(terms, index, x.shape, dim, terms.dtype)


def _source_gradient(grad: Lazy, index: Lazy, dim: int, alpha: Scalar) -> Lazy:
    axis = normalize_axis(dim, grad.ndim)
    return pick(grad, axis, _safe(index, grad.shape[axis]).reshape((index.size,))) * alpha


@define(
    "index_add",
    op_class="black",
    dtype=_of_one_kind,
    never_cast=("index",),
    traits=Trait.SUMS,
    gradients={"x": lambda grad: grad, "source": _source_gradient},
)
def index_add(x: Lazy, index: Lazy, source: Lazy, dim: int, alpha: Scalar) -> Lazy:
    if not x.ndim:
        raise ValueError("a scalar has no dimension to index.")
    axis = normalize_axis(dim, x.ndim)
    length, wanted = x.shape[axis], (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    if index.ndim > 1 or source.shape != wanted:
        raise ValueError(
            f"expected a vector of indices, and a source of shape {wanted}: a slice for each."
        )
    _check_range(index, length, f"a dimension of size {length}")
    terms = _summable(source)
    terms = terms if alpha == 1 else terms * terms.constant(rounded(alpha, source.storage))
    return x + put_back(terms, axis, _safe(index, length).reshape((index.size,)), length)


@define("one_hot", dtype=lambda call: int64)
def one_hot(x: Lazy, num_classes: int) -> Lazy:
    _check_range(x, num_classes, f"num_classes={num_classes}")
    labels = x.unsqueeze(-1).expand((*x.shape, num_classes))
    return labels.positions(-1).equals(labels)
