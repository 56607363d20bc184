"""Collects kernels while a program is lowered, and closes them into a `LaunchPlan`.

A kernel that is asked for twice is emitted once. So a gradient may simply compute a mean again
that its forward op had, and the two share it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal

from amptutor.formats.dtypes import DType, Shape
from amptutor.kernels.formulas import prune
from amptutor.kernels.primitives import (
    Buffer,
    Formula,
    Instruction,
    Kernel,
    Map,
    Operand,
    Reduce,
    Store,
    read,
    written,
)
from amptutor.kernels.strides import Strides, merge_axes


def join_formulas(formulas: Sequence[Formula]) -> tuple[Formula, tuple[int, ...]]:
    """One formula with the steps of all, each once, and where each one's last step went."""
    positions: dict[Instruction, int] = {}
    results = []
    for formula in formulas:
        moved: list[int] = []
        for step in formula:
            if step.arguments:
                step = step._replace(arguments=tuple(moved[i] for i in step.arguments))
            moved.append(positions.setdefault(step, len(positions)))
        results.append(moved[-1])
    return tuple(positions), tuple(results)


def _simplify(
    shape: Shape, kept: int, formula: Formula, targets: Sequence[Operand]
) -> tuple[Shape, int, Formula, list[Operand]]:
    """The same loop over the fewest axes, with the first `kept` in the target's memory order."""
    operands = [step.operand for step in formula if step.operand is not None]
    order = sorted(range(kept), key=lambda axis: -targets[0].strides[axis])
    outer_shape, outer = merge_axes(
        tuple(shape[axis] for axis in order),
        [tuple(operand.strides[axis] for axis in order) for operand in (*operands, *targets)],
    )
    inner_shape, inner = merge_axes(shape[kept:], [operand.strides[kept:] for operand in operands])
    merged = {
        operand: operand._replace(strides=outer[i] + inner[i]) for i, operand in enumerate(operands)
    }
    return (
        outer_shape + inner_shape,
        len(outer_shape),
        tuple(s._replace(operand=merged[s.operand]) if s.operand else s for s in formula),
        [t._replace(strides=s) for t, s in zip(targets, outer[len(operands) :], strict=True)],
    )


class KernelList:
    def __init__(self) -> None:
        self._kernels: list[Kernel] = []
        self._known: dict[Hashable, Buffer] = {}
        self.checks: dict[Buffer, str] = {}
        self.subject = ""  # names the op being lowered, for the messages of its checks

    def emit(
        self, key: Hashable, size: int, dtype: DType, make: Callable[[Buffer], Kernel]
    ) -> Buffer:
        """The buffer that `make(buffer)` fills. Equal keys stand for equal contents."""
        buffer, is_new = self.reserve(key, size, dtype)
        if is_new and size:
            self._kernels.append(make(buffer))
        return buffer

    def reserve(self, key: Hashable, size: int, dtype: DType) -> tuple[Buffer, bool]:
        """The buffer for `key`, and whether it is new: the caller then has to fill it."""
        is_new = (key, dtype) not in self._known
        if is_new:
            self._known[key, dtype] = Buffer(size, dtype)
        return self._known[key, dtype], is_new

    def write(self, shape: Shape, formulas: Sequence[Formula], targets: Sequence[Operand]) -> None:
        """Emits one map that stores each formula to a part of an existing buffer."""
        if math.prod(shape):
            self._kernels.append(_make_map(shape, formulas, targets))

    def map(self, shape: Shape, formula: Formula, dtype: DType, strides: Strides) -> Operand:
        def make(buffer: Buffer) -> Map:
            return _make_map(shape, [formula], [Operand(buffer, strides)])

        return Operand(self.emit((shape, formula, strides), math.prod(shape), dtype, make), strides)

    def reduce(
        self,
        function: Literal["sum", "max", "min"],
        shape: Shape,
        formula: Formula,
        strides: Strides,
    ) -> Operand:
        """Reduces the trailing axes: those that the result's `strides` do not cover."""

        def make(buffer: Buffer) -> Reduce:
            target = Operand(buffer, strides)
            lengths, kept, steps, (target,) = _simplify(shape, len(strides), formula, [target])
            return Reduce(function, lengths, kept, steps, target)

        size = math.prod(shape[: len(strides)])
        key = (function, shape, formula, strides)
        return Operand(self.emit(key, size, formula[-1].dtype, make), strides)

    def add_check(self, worst: Buffer, message: str) -> None:
        self.checks.setdefault(worst, f"{self.subject}: {message}")

    def needed_for(self, results: Sequence[Buffer]) -> tuple[Kernel, ...]:
        return needed_kernels(self._kernels, results)


def needed_kernels(kernels: Sequence[Kernel], results: Sequence[Buffer]) -> tuple[Kernel, ...]:
    needed = set(results)
    kept = []
    for kernel in reversed(kernels):
        if not needed.isdisjoint(written(kernel)):
            needed.update(read(kernel))
            kept.append(kernel)
    return tuple(reversed(kept))


def _make_map(shape: Shape, formulas: Sequence[Formula], targets: Sequence[Operand]) -> Map:
    formula, results = join_formulas(formulas)
    return simplified_map(shape, formula, list(map(Store, results, targets)))


def simplified_map(shape: Shape, formula: Formula, stores: Sequence[Store]) -> Map:
    """The map with no dead steps and the fewest axes, in its first target's memory order."""
    formula, results = prune(formula, [store.step for store in stores])
    shape, _, formula, targets = _simplify(shape, len(shape), formula, [s.target for s in stores])
    return Map(shape, formula, tuple(map(Store, results, targets)))


def copy_map(shape: Shape, source: Operand, target: Operand) -> Map:
    load = Instruction("load", source.buffer.dtype.compute, (), source)
    return simplified_map(shape, (load,), [Store(0, target)])
