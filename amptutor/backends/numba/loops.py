"""A formula as the source of a loop's body. Lanes run along one axis of the loop."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    cut,
)
from amptutor.backends.numba.storage import itemsize, storage
from amptutor.formats.dtypes import DType, Shape
from amptutor.kernels.primitives import (
    Buffer,
    Formula,
    Instruction,
    Operand,
)
from amptutor.kernels.strides import ceil_divide


def lanes_for(length: int) -> int:
    return 16 if length > 8 else 8 if length > 4 else 4 if length > 1 else 1


def varying_axes(formula: Formula) -> list[frozenset[int]]:
    """For each step, the axes along which its value can change."""
    result: list[frozenset[int]] = []
    for step in formula:
        strides = step.operand.strides if step.operand else ()
        own = frozenset(axis for axis, stride in enumerate(strides) if stride)
        result.append(own.union(*(result[i] for i in step.arguments)))
    return result


class Body(NamedTuple):
    """A formula's lines, by how often they must run."""

    once: list[str]
    outer: list[str]
    inner: list[str]


class Loop:
    """The source of a formula at coordinates c0, c1 and so on, with lanes along `axis`."""

    def __init__(self, signature: ArgumentTable, shape: Shape, axis: int, width: int) -> None:
        self.signature, self.shape, self.axis, self.width = signature, shape, axis, width
        self.is_whole = shape[axis] % width == 0
        self.live = "None" if self.is_whole else "live"
        self.staged: dict[Operand, str] = {}  # loads whose lanes lie side by side at this address
        self._places: dict[Operand, str] = {}

    def coordinates(self, position: str, axes: Sequence[int], last_unit: int = 1) -> list[str]:
        """Lines that take `position` apart. Along the last of `axes` it counts in `last_unit`s."""
        lines = [f"rest = {position}"]
        for axis in reversed(axes):
            unit = last_unit if axis == axes[-1] else 1
            value = "rest"
            if axis != axes[0]:
                length = self.signature.add(f"length{axis}", ceil_divide(self.shape[axis], unit))
                lines.append(f"before, rest = rest, quotient(rest, {length})")
                value = f"(before - rest * {length})"
            lines.append(f"c{axis} = {value}" + f" * {unit}" * (unit > 1))
        return lines

    def count_live(self) -> list[str]:
        if self.is_whole:
            return []
        return [f"live = {self.signature.add('lanes', self.shape[self.axis])} - c{self.axis}"]

    def place(self, operand: Operand, *, counts: bool = False) -> str:
        """The first lane's address or, if the lanes are not neighbors, every lane's."""
        if operand in self._places:
            return self._places[operand]
        name, add = f"p{len(self._places)}", self.signature.add
        size = 1 if counts else itemsize(operand.buffer)
        terms = [
            add(name, operand.offset if counts else HostAddress(operand.buffer, operand.offset))
        ]
        step = "0"
        for axis, stride in enumerate(operand.strides):
            if stride:
                is_unit = axis == self.axis and stride == 1
                factor = str(size) if is_unit else add(f"{name}_stride{axis}", stride * size)
                terms.append(f"c{axis} * {factor}")
                step = factor if axis == self.axis else step
        place = " + ".join(terms)
        if counts or step not in ("0", str(size)):
            place = f"counting({place}, {step})"
        self._places[operand] = place
        return place

    def evaluate(self, formula: Formula, inner_axes: Collection[int]) -> Body:
        """LLVM cannot hoist a load past a store, for it knows nothing of our addresses."""
        body = Body([], [], [])
        for position, axes in enumerate(varying_axes(formula)):
            is_inner = not axes.isdisjoint(inner_axes)
            lines = body.inner if is_inner else body.outer if axes else body.once
            lines.append(f"v{position} = {self._spell(formula[position], formula)}")
        return body

    def prefetches(self, formula: Formula, axis: int, rows: int) -> list[str]:
        """For a loop that walks down `axis` in blocks, which the processor's own guess misses."""
        lines: list[str] = []
        for operand in dict.fromkeys(s.operand for s in formula if s.function == "load"):
            if operand and operand.strides[axis] and operand.strides[self.axis] == 1:
                size = itemsize(operand.buffer)
                ahead = self.signature.add(
                    f"ahead{len(lines)}", rows * operand.strides[axis] * size
                )
                starts = range(0, self.width * size, 64)
                lines += [f"prefetch({self.place(operand)} + {ahead} + {at})" for at in starts]
        return lines

    def _constant(self, value: int, dtype: DType) -> str:
        return f"splat_{dtype}({self.signature.slot(np.array(value, dtype.numpy).tobytes())})"

    def _truncated(self, value: str, real: DType, whole: DType) -> str:
        """NaN and what is out of range become the lowest integer, as on CUDA and NumPy on x86."""
        lowest = np.iinfo(whole.numpy).min
        fits = f"less_(absolute_({value}), {self._constant(-lowest, real)})"
        return f"where_({fits}, to_{whole}({value}), {self._constant(lowest, whole)})"

    def _spell(self, step: Instruction, formula: Formula) -> str:
        arguments = ", ".join(f"v{i}" for i in step.arguments)
        if step.function == "constant":
            return f"splat_{step.dtype}({self.signature.slot(step.bits)})"
        if step.function == "convert" and step.dtype.is_integer:
            given = formula[step.arguments[0]].dtype
            if given.is_floating_point:
                return self._truncated(arguments, given, step.dtype)
        if step.operand is None:
            function = f"to_{step.dtype}" if step.function == "convert" else f"{step.function}_"
            return f"{function}({arguments})"
        if step.function == "index":
            return self.place(step.operand, counts=True)
        if step.function == "load" and step.operand in self.staged:
            return f"load_{step.dtype}({self.staged[step.operand]}, None)"
        place, stored = self.place(step.operand), storage(step.operand.buffer)
        if step.function == "take":
            offsets = f"multiply_({arguments}, counting({stored.itemsize}, 0))"
            place = f"add_(counting({place}, 0), {offsets})"
        elif not step.operand.strides[self.axis]:
            return f"splat_{stored}({place})"
        return f"load_{stored}({place}, {self.live})"


def rounded(value: str, buffer: Buffer) -> str:
    return f"round_{buffer.dtype}_({value})" if buffer.dtype.is_half else value


def spans(rows: int, length: int, pieces: int, width: int) -> list[tuple[int, ...]]:
    """Ranges of rows, or where there are too few of those, of the lanes' axis too."""
    pairs = itertools.product(cut(rows, pieces), cut(length, pieces // rows, width))
    return [(*down, *across) for down, across in pairs]


def work_of(shape: Shape, formula: Formula) -> int:
    return math.prod(shape) * (1 + len(formula) // 12)
