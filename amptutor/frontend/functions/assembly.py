"""Joining, splitting, repeating and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from amptutor.frontend import dispatch
from amptutor.frontend.functions import views
from amptutor.kernels.strides import normalize_axis
from amptutor.ops import assembly
from amptutor.support.checks import check_integer
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def _listed(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, Sequence) or not all(hasattr(part, "shape") for part in tensors):
        raise TypeError(f"{name} takes a list of tensors, as in {name}([a, b], dim=0).{locate()}")
    if not tensors:
        raise ValueError(f"{name} needs at least one tensor, but the list is empty.{locate()}")
    return list(tensors)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an existing dimension. One of shape (0,) goes with any shape."""
    given = _listed("cat", tensors)
    parts = [part for part in given if part.shape != (0,)] or given
    shapes = tuple(part.shape for part in parts)
    return dispatch.apply(assembly.cat, tensors=parts, dim=dim, shapes=shapes)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dimension."""
    return dispatch.apply(assembly.stack, tensors=_listed("stack", tensors), dim=dim)


def _axis(input: Tensor, dim: int) -> int:
    if not input.ndim:
        raise ValueError(f"A scalar has no dimension to cut along.{locate()}")
    return normalize_axis(dim, input.ndim)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """The `length` elements from `start` on, along `dim`."""
    axis = _axis(input, dim)
    size = input.shape[axis]
    first = start + size if check_integer("start", start) < 0 else start
    if not 0 <= first <= size - check_integer("length", length, at_least=0):
        raise ValueError(
            f"{length} elements from {start} on do not fit a dimension of size {size}.{locate()}"
        )
    return input[(*[slice(None)] * axis, slice(first, first + length))]


def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cuts along `dim` into pieces of one size (the last may be smaller), or of the given sizes."""
    size = tensor.shape[_axis(tensor, dim)]
    if isinstance(split_size_or_sections, Sequence):
        lengths = list(split_size_or_sections)
    else:
        each = check_integer("The size of a piece", split_size_or_sections, at_least=1)
        lengths = [min(each, size - start) for start in range(0, max(size, 1), each)]
    if sum(lengths) != size:
        raise ValueError(f"The sizes {lengths} must add up to the dimension's, {size}.{locate()}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(tensor, dim, *piece) for piece in zip(starts, lengths, strict=False))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts along `dim` into at most `chunks` pieces of one size; the last may be smaller."""
    size = input.shape[_axis(input, dim)]
    each = -(-size // check_integer("chunks", chunks, at_least=1))
    return split(input, each or [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The reverse of `stack`."""
    axis = _axis(input, dim)
    return tuple(input[(*[slice(None)] * axis, i)] for i in range(input.shape[axis]))


def repeat(input: Tensor, *repeats: int | Sequence[int]) -> Tensor:
    """Tiles the whole tensor, so many times along each dimension."""
    counts = views.integers(repeats, None)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ValueError(
            f"repeat needs a count of 0 or more for each dimension of {input.shape}, "
            f"but got {counts}.{locate()}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spaced = input.reshape([n for _, size in pairs for n in (1, size)])
    tiled = spaced.expand([n for pair in pairs for n in pair])
    return tiled.reshape([count * size for count, size in pairs])


def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Repeats each element along `dim` in its place. With no `dim` the result is flat."""
    check_integer("repeats", repeats, at_least=0)
    if dim is None:
        input, dim = input.flatten(), 0
    axis = _axis(input, dim)
    before, size, after = input.shape[:axis], input.shape[axis], input.shape[axis + 1 :]
    copies = input.unsqueeze(axis + 1).expand(*before, size, repeats, *after)
    return copies.reshape(*before, size * repeats, *after)


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Adds margins: `pad` is (left, right, top, bottom, ...), starting with the last dimension.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative margin crops.
    """
    margins = views.integers((pad,), None)
    return dispatch.apply(assembly.pad, x=input, pad=margins, mode=mode, value=value)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zeroes what lies above a diagonal of the last two dimensions."""
    return dispatch.apply(assembly.tril, x=input, diagonal=diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zeroes what lies below a diagonal of the last two dimensions."""
    return dispatch.apply(assembly.triu, x=input, diagonal=diagonal)
