"""Two kernels can be one only if they loop alike. This restates one's loop in the other's."""

from collections.abc import Callable
from typing import NamedTuple

from amptutor.formats.dtypes import Shape
from amptutor.kernels.formulas import is_exact
from amptutor.kernels.primitives import Buffer, Formula, Instruction, Kernel, Operand, read, written
from amptutor.kernels.strides import Strides, ceil_divide

# Longer formulas save little more, and cost registers and compile time.
LONGEST_FORMULA = 96


class CommonLoop(NamedTuple):
    """The reader's loop, with axes split where the writer's are."""

    shape: Shape
    of_reader: Callable[[Operand], Operand]
    of_writer: Callable[[Operand], Operand]


def common_loop(
    reader_shape: Shape, load: Operand, writer_shape: Shape, target: Operand
) -> CommonLoop | None:
    """A loop in which the writer computes just the element that the reader loads, if there is one.

    `target` covers its whole buffer, so each position in it has coordinates in the writer's loop.
    """
    # For each new axis: its length, the reader's axis and step, and the writer's axis and step.
    axes: list[tuple[int, int, int, int, int]] = []
    for own, (length, stride) in enumerate(zip(reader_shape, load.strides, strict=True)):
        pieces, scale = [], 1
        while stride and scale < length:
            place = _locate(stride * scale, writer_shape, target.strides)
            if place is None:
                return None
            axis, step = place
            piece = min(length // scale, ceil_divide(writer_shape[axis], step))
            if piece < length // scale and (writer_shape[axis] % step or length // scale % piece):
                return None
            pieces.append((piece, own, scale, axis, step))
            scale *= piece
        axes += reversed(pieces) if stride else [(length, own, 1, 0, 0)]

    start = [load.offset // s % n for n, s in zip(writer_shape, target.strides, strict=True)]
    reach = list(start)
    for length, _, _, axis, step in axes:
        if step:
            reach[axis] += step * (length - 1)
    if any(last >= length for last, length in zip(reach, writer_shape, strict=True)):
        return None  # Counting along the reader's axes would carry from one of these to the next.

    def of_reader(operand: Operand) -> Operand:
        return operand._replace(strides=tuple(operand.strides[a[1]] * a[2] for a in axes))

    def of_writer(operand: Operand) -> Operand:
        strides = tuple(a[4] and operand.strides[a[3]] * a[4] for a in axes)
        shift = sum(first * stride for first, stride in zip(start, operand.strides, strict=True))
        return Operand(operand.buffer, strides, operand.offset + shift)

    return CommonLoop(tuple(axis[0] for axis in axes), of_reader, of_writer)


def _locate(distance: int, shape: Shape, strides: Strides) -> tuple[int, int] | None:
    """The axis along which so many steps cover this distance in memory."""
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if stride <= distance < stride * length and distance % stride == 0:
            return axis, distance // stride
    return None


def as_loaded(formula: Formula, position: int, buffer: Buffer) -> Formula:
    """The formula of what a later kernel would find, had this step been stored in `buffer`."""
    rounding = Instruction(f"round_{buffer.dtype}", buffer.dtype.compute, (position,))
    if buffer.dtype.is_half and not is_exact(formula, position, buffer.dtype):
        return (*formula[: position + 1], rounding)
    return formula[: position + 1]


def substitute(formula: Formula, values: dict[Operand, Formula]) -> tuple[Formula, list[int]]:
    """Replaces loads by formulas. Also returns where each of the old steps has gone."""
    positions: dict[Instruction, int] = {}

    def append(steps: Formula, replace: bool) -> list[int]:
        moved: list[int] = []
        for step in steps:
            if replace and step.function == "load" and step.operand in values:
                moved.append(append(values[step.operand], replace=False)[-1])
                continue
            if (arguments := tuple([moved[i] for i in step.arguments])) != step.arguments:
                step = step._replace(arguments=arguments)
            moved.append(positions.setdefault(step, len(positions)))
        return moved

    moved = append(formula, replace=True)
    return tuple(positions), moved


class Uses(NamedTuple):
    """The positions of the kernels that read and that write each buffer."""

    readers: dict[Buffer, set[int]]
    writers: dict[Buffer, set[int]]


def find_uses(kernels: list[Kernel] | tuple[Kernel, ...]) -> Uses:
    uses = Uses({}, {})
    for position, kernel in enumerate(kernels):
        for buffer in read(kernel):
            uses.readers.setdefault(buffer, set()).add(position)
        for buffer in written(kernel):
            uses.writers.setdefault(buffer, set()).add(position)
    return uses
