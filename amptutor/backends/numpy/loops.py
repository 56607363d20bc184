"""Maps and reductions in NumPy: a formula is evaluated step by step, on whole arrays.

A large loop goes in blocks along its outermost axis, so that the steps' results stay in the cache.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from amptutor.formats.dtypes import HostArray, Shape
from amptutor.formats.rounding import ROUNDERS
from amptutor.kernels.formulas import is_exact, move_operands
from amptutor.kernels.primitives import Buffer, Formula, Instruction, Map, Operand, Reduce
from amptutor.kernels.scalars import FUNCTIONS

Arrays = Mapping[Buffer, HostArray]
Launch = Callable[[], None]
# Where the result goes, the function, where its arguments are, and which of those are then dead.
_Call = tuple[int, Callable[..., Any], tuple[int, ...], list[int]]

BLOCK = 16_384  # elements
_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def view(operand: Operand, shape: Shape, arrays: Arrays) -> HostArray:
    array = arrays[operand.buffer]
    size = array.itemsize
    strides = [stride * size for stride in operand.strides]
    return np.ndarray(shape, array.dtype, array, operand.offset * size, strides)


def _run(calls: list[_Call], values: list[Any]) -> None:
    for position, function, arguments, dead in calls:
        if len(arguments) == 2:  # The usual case, spelled out because it is twice as fast.
            values[position] = function(values[arguments[0]], values[arguments[1]])
        else:
            values[position] = function(*[values[i] for i in arguments])
        for i in dead:
            values[i] = None


class _Evaluator:
    """A formula over `shape`. In its values, an axis that nothing varies along has length 1."""

    def __init__(
        self, formula: Formula, shape: Shape, wanted: Sequence[int], arrays: Arrays
    ) -> None:
        self.shape = shape
        self.rows = max(BLOCK // math.prod(shape[1:]), 1)  # of one block
        self.is_blocked = math.prod(shape) > 2 * BLOCK and shape[0] > 1
        self._leaves: list[Any] = [None] * len(formula)
        self._scalars: list[tuple[int, HostArray, int]] = []
        self._sliced: list[int] = []
        self._once: list[_Call] = []
        self._each_block: list[_Call] = []
        last_use = {i: position for position, step in enumerate(formula) for i in step.arguments}
        varies: list[bool] = []  # from block to block
        for position, step in enumerate(formula):
            if step.arguments:
                varies.append(any(varies[i] for i in step.arguments))
                own = (i for i in step.arguments if varies[i] == varies[-1] and i not in wanted)
                dead = [i for i in own if last_use[i] == position and varies[i] == self.is_blocked]
                calls = self._each_block if varies[-1] else self._once
                calls.append((position, _function(step, arrays), step.arguments, dead))
                continue
            operand = step.operand
            varies.append(bool(self.is_blocked and operand and operand.strides[0]))
            self._sliced += [position] * varies[-1]
            if operand is None:
                self._leaves[position] = step.value
            elif step.function == "load" and not any(operand.strides):
                self._scalars.append((position, arrays[operand.buffer], operand.offset))
            else:
                self._leaves[position] = _leaf(step.function, operand, shape, arrays)
        self._repeated = {i for call in self._each_block for i in call[2] if not varies[i]}

    def whole(self) -> list[Any]:
        """The values of the steps; of a blocked loop, only those that all blocks share."""
        values = self._leaves.copy()
        for position, array, offset in self._scalars:
            values[position] = array[offset]
        _run(self._once, values)
        return values

    def blocks(self) -> Iterator[tuple[slice, list[Any]]]:
        shared = self.whole()
        # NumPy is slow to broadcast along short rows, so a row that recurs is laid out in full.
        repeated = [i for i in self._repeated if np.ndim(shared[i])]
        for i in repeated:
            shared[i] = np.broadcast_to(shared[i], (self.rows, *self.shape[1:])).copy()
        for start in range(0, self.shape[0], self.rows):
            part, values = slice(start, start + self.rows), shared.copy()
            for i in self._sliced:
                values[i] = shared[i][part]
            for i in repeated:
                values[i] = shared[i][: self.shape[0] - start]
            _run(self._each_block, values)
            yield part, values


def _leaf(function: str, operand: Operand, shape: Shape, arrays: Arrays) -> Any:
    strides = operand.strides
    lengths = tuple(length if stride else 1 for length, stride in zip(shape, strides, strict=True))
    if function == "load":
        return view(operand, lengths, arrays)
    grid = np.indices(lengths, np.int64, sparse=True)
    terms = (coordinates * stride for coordinates, stride in zip(grid, strides, strict=True))
    return sum(terms, np.int64(operand.offset))


def _function(step: Instruction, arrays: Arrays) -> Callable[..., Any]:
    if step.function == "convert":
        dtype = step.dtype.numpy
        return dtype.type if step.dtype.is_floating_point else lambda x: x.astype(dtype)
    if step.operand is not None:
        return arrays[step.operand.buffer][step.operand.offset :].take
    return FUNCTIONS[step.function].numpy


def bind_map(kernel: Map, arrays: Arrays) -> Launch:
    shape, formula, _ = kernel
    evaluator = _Evaluator(formula, shape, [store.step for store in kernel.stores], arrays)
    stores = []
    for step, target in kernel.stores:
        dtype = target.buffer.dtype
        rounder = ROUNDERS[dtype] if dtype.is_half and not is_exact(formula, step, dtype) else None
        stores.append((step, rounder, view(target, shape, arrays)))

    def launch() -> None:
        values = evaluator.whole()
        for step, rounder, target in stores:
            target[...] = rounder(values[step]) if rounder else values[step]

    def launch_in_blocks() -> None:
        for part, values in evaluator.blocks():
            for step, rounder, target in stores:
                target[part] = rounder(values[step]) if rounder else values[step]

    return launch_in_blocks if evaluator.is_blocked else launch


def _memory_order(kernel: Reduce) -> list[int]:
    """The axes from outermost to innermost in the first load that covers the whole loop."""
    loads = (s.operand.strides for s in kernel.formula if s.function == "load" and s.operand)
    strides = next((s for s in loads if all(s)), (0,) * len(kernel.shape))
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def bind_reduce(kernel: Reduce, arrays: Arrays) -> Launch:
    order = _memory_order(kernel)

    def reordered(operand: Operand) -> Operand:
        strides = operand.strides + (0,) * (len(order) - len(operand.strides))
        return operand._replace(strides=tuple(strides[axis] for axis in order))

    shape = tuple(kernel.shape[axis] for axis in order)
    axes = tuple(i for i, axis in enumerate(order) if axis >= kernel.kept)
    evaluator = _Evaluator(move_operands(kernel.formula, reordered), shape, [], arrays)
    lengths = tuple(1 if i in axes else length for i, length in enumerate(shape))
    target = view(reordered(kernel.target), lengths, arrays)
    combine, rounder = _REDUCERS[kernel.function], ROUNDERS.get(kernel.target.buffer.dtype)
    # Across rows NumPy adds one by one, and a long float32 sum would drift.
    is_long = math.prod(shape[i] for i in axes if i != len(shape) - 1) > 1024
    exact = np.float64 if is_long and target.dtype == np.float32 else None

    def reduce(values: Any, shape: Shape, target: HostArray) -> None:
        values = values if values.shape == shape else np.broadcast_to(values, shape)
        if exact or rounder:
            total = combine.reduce(values, axes, exact, keepdims=True).astype(
                target.dtype, copy=False
            )
            target[...] = rounder(total) if rounder else total
        else:
            combine.reduce(values, axes, out=target, keepdims=True)

    def launch() -> None:
        reduce(evaluator.whole()[-1], shape, target)

    def launch_in_blocks() -> None:
        totals = None
        for part, values in evaluator.blocks():
            block_shape = (len(range(shape[0])[part]), *shape[1:])
            if 0 not in axes:
                reduce(values[-1], block_shape, target[part])
            elif totals is None:
                totals = np.broadcast_to(values[-1], block_shape).copy()
            else:
                combine(totals[: block_shape[0]], values[-1], out=totals[: block_shape[0]])
        if totals is not None:
            reduce(totals, totals.shape, target)

    return launch_in_blocks if evaluator.is_blocked else launch
