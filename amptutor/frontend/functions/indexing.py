"""Square brackets, and the other lookups by position."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from amptutor.frontend import dispatch
from amptutor.kernels.strides import normalize_axes
from amptutor.ops import indexing, views
from amptutor.support.checks import check_integer, check_number
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def _index_array(entry: Any) -> Any:
    """`entry` as a tensor or an array, or None if it is a plain integer or slice."""
    if isinstance(entry, list | tuple | range):
        entry = np.asarray(entry, dtype=None if len(entry) else np.int64)
    if isinstance(entry, bool) or str(getattr(entry, "dtype", "")) == "bool":
        raise TypeError(
            "A boolean mask cannot be an index: the result's shape would depend on values, and a "
            "graph fixes all shapes ahead. Use amptutor.where or masked_fill; for a masked mean, "
            f"(x * mask).sum() / mask.sum().{locate()}"
        )
    return entry if hasattr(entry, "shape") and not isinstance(entry, np.generic) else None


def _slice(input: Tensor, entries: list[Any]) -> Tensor:
    ranges: list[tuple[int, int, int]] = []
    shape = []
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        length = input.shape[len(ranges)]
        if isinstance(entry, slice):
            picked = range(length)[entry]
            if picked.step < 0:
                raise ValueError(
                    f"A slice's step must be positive, but got {entry}. Use flip.{locate()}"
                )
            ranges.append((picked.start if picked else 0, len(picked), picked.step))
            shape.append(len(picked))
        elif not hasattr(entry, "__index__"):
            raise TypeError(
                "An index must be an integer, a slice, None, the ellipsis, or a tensor or list of "
                f"integers, but got {entry!r}.{locate()}"
            )
        elif -length <= (index := operator.index(entry)) < length:
            ranges.append((index % length, 1, 1))
        else:
            raise IndexError(f"Index {index} is out of range for a size of {length}.{locate()}")
    return dispatch.apply(views.slice, x=input, ranges=tuple(ranges), shape=tuple(shape))


def getitem(input: Tensor, key: Any) -> Tensor:
    """Takes integers, slices, None, the ellipsis, and tensors, arrays or lists of integers."""
    entries = list(key) if isinstance(key, tuple) else [key]
    used = sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if used > input.ndim or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {input.shape}.{locate()}")
    gap = ellipses[0] if ellipses else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (input.ndim - used)

    arrays = {}  # by their axis, once the plain entries have been applied
    axis = 0
    for position, entry in enumerate(entries):
        if (array := _index_array(entry)) is not None:
            arrays[axis], entries[position] = array, slice(None)
        axis += entry is None or isinstance(entries[position], slice)
    if not arrays or any(entry != slice(None) for entry in entries):
        input = _slice(input, entries)
    if not arrays:
        return input
    dim = min(arrays)
    if max(arrays) - dim >= len(arrays):
        # As in NumPy, indices that are not neighbors put their dimensions first.
        input, dim = input.permute(*arrays, *(i for i in range(input.ndim) if i not in arrays)), 0
    # As in PyTorch, indices on the CPU may pick from a tensor on a GPU.
    indices = [i if isinstance(i, np.ndarray) else i.to(input.device) for i in arrays.values()]
    return dispatch.apply(indexing.index_select, x=input, tensors=indices, dim=dim, wraps=True)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of integers names."""
    if np.ndim(index) > 1:
        raise ValueError(
            f"index_select needs a vector of indices, but got shape {np.shape(index)}. "
            f"Square brackets take any shape.{locate()}"
        )
    vector = index if np.ndim(index) else index.reshape(1)
    return dispatch.apply(indexing.index_select, x=input, tensors=[vector], dim=dim, wraps=False)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """One element for each index. For dim=1, result[i, j] = input[i, index[i, j]]."""
    return dispatch.apply(indexing.gather, x=input, index=index, dim=dim)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input` plus one term for each index. For dim=1, result[i, index[i, j]] += src[i, j].

    Sums are made in float32 and rounded once.
    """
    return dispatch.apply(indexing.scatter_add, x=input, index=index, src=src, dim=dim)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """`input` plus one slice for each index. For dim=0, result[index[i]] += alpha * source[i].

    Sums are made in float32 and rounded once.
    """
    check_number("alpha", alpha)
    return dispatch.apply(
        indexing.index_add, x=input, index=index, source=source, dim=dim, alpha=alpha
    )


def flip(input: Tensor, dims: int | Sequence[int]) -> Tensor:
    """Reverses the order along each of `dims`."""
    for axis in normalize_axes(dims, input.ndim) if dims not in ((), []) else ():
        input = input[(*[slice(None)] * axis, range(input.shape[axis])[::-1])]
    return input


def one_hot(tensor: Tensor, num_classes: int) -> Tensor:
    """Adds a last dimension that is 1 at each label and 0 elsewhere, as int64.

    `num_classes` must be given, because no shape may depend on values.
    """
    classes = check_integer("num_classes", num_classes, at_least=1)
    return dispatch.apply(indexing.one_hot, x=tensor, num_classes=classes)
