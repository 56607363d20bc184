"""Index arithmetic: how a shape's coordinates map to positions in a flat buffer."""

import math
from collections.abc import Sequence

from amptutor.formats.dtypes import Shape

Strides = tuple[int, ...]


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """Strides that leave no gaps. `order` lists the axes from outermost to innermost.

    An axis of length 1 always has stride 0, so that equal layouts compare equal.
    """
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return tuple(strides)


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """Strides that read the same elements as `new_shape`, or None if only a copy can."""
    if math.prod(shape) == 0:
        return dense_strides(new_shape)
    run_lengths, (run_strides,) = merge_axes(shape, [strides])
    runs = list(zip(run_lengths, run_strides, strict=True))
    result = []
    remaining, step = 1, 0
    for length in reversed(new_shape):
        if length == 1:
            result.append(0)
            continue
        if remaining == 1:
            remaining, step = runs.pop()
        if remaining % length:
            return None
        result.append(step)
        remaining //= length
        step *= length
    return tuple(reversed(result))


def merge_axes(shape: Shape, layouts: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """Drops axes of length 1, and joins neighbors that every layout walks as one axis."""
    lengths: list[int] = []
    columns: list[Strides] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        column = tuple(layout[axis] for layout in layouts)
        if columns and columns[-1] == tuple(stride * length for stride in column):
            lengths[-1] *= length
            columns[-1] = column
        else:
            lengths.append(length)
            columns.append(column)
    return tuple(lengths), [tuple(column[i] for column in columns) for i in range(len(layouts))]


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(lengths) - {1}
        if len(distinct) > 1:
            raise ValueError(
                f"shapes {' and '.join(str(shape) for shape in shapes if shape)} do not "
                "broadcast. Counting from the right, sizes must be equal or 1; reshape or "
                "unsqueeze one of them."
            )
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    """Counts a negative axis from the end. As in PyTorch, a scalar accepts 0 and -1."""
    limit = max(rank, 1)
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"dim must be an integer, but got {axis!r}.")
    if not -limit <= axis < limit:
        raise ValueError(
            f"dim must be from {-limit} to {limit - 1} for {rank} dimensions, but got {axis}."
        )
    return axis % limit


def normalize_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted, non-negative axes. None stands for all of them."""
    if axes is None or axes == ():
        return tuple(range(rank))
    listed = axes if isinstance(axes, Sequence) else [axes]
    result = sorted(normalize_axis(axis, rank) for axis in listed)
    if len(set(result)) != len(result):
        raise ValueError(f"dim must name each dimension once, but got {axes}.")
    return tuple(result) if rank else ()
