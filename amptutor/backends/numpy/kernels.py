"""The primitives in NumPy. `bind` does all that it can ahead, and returns the launch."""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from amptutor.backends.numpy.convolution import convolve
from amptutor.core.dtypes import DType, HostArray, Shape
from amptutor.core.formulas import is_exact
from amptutor.core.primitives import (
    Buffer,
    Convolution,
    Formula,
    Map,
    Matmul,
    Operand,
    Primitive,
    Reduce,
    ScatterAdd,
    Step,
)
from amptutor.core.rounding import ROUNDERS
from amptutor.core.scalars import FUNCTIONS

Arrays = Mapping[Buffer, HostArray]
Launch = Callable[[], None]

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def bind(kernel: Primitive, arrays: Arrays) -> Launch:
    match kernel:
        case Map():
            return _bind_map(kernel, arrays)
        case Reduce():
            return _bind_reduce(kernel, arrays)
        case Matmul():
            return _bind_matmul(kernel, arrays)
        case Convolution():
            return _bind_convolution(kernel, arrays)
        case ScatterAdd():
            return _bind_scatter_add(kernel, arrays)


def _view(operand: Operand, shape: Shape, arrays: Arrays) -> HostArray:
    array = arrays[operand.buffer]
    size = array.itemsize
    strides = [stride * size for stride in operand.strides]
    return np.ndarray(shape, array.dtype, array, operand.offset * size, strides)


def _round_in_place(array: HostArray, dtype: DType) -> None:
    if dtype.is_half:
        array[...] = ROUNDERS[dtype](array)


def _bind_formula(
    formula: Formula, shape: Shape, wanted: Sequence[int], arrays: Arrays
) -> Callable[[], list[Any]]:
    """Evaluates whole arrays, step by step. Broadcast axes keep a length of 1."""
    last_use = {i: position for position, step in enumerate(formula) for i in step.arguments}
    leaves: list[Any] = [None] * len(formula)
    calls = []
    for position, step in enumerate(formula):
        if step.arguments:
            dead = {i for i in step.arguments if last_use[i] == position and i not in wanted}
            calls.append((position, _function(step, arrays), step.arguments, dead))
        else:
            leaves[position] = _leaf(step, shape, arrays)

    def evaluate() -> list[Any]:
        values = leaves.copy()
        for position, function, arguments, dead in calls:
            values[position] = function(*[values[i] for i in arguments])
            for i in dead:
                values[i] = None
        return values

    return evaluate


def _leaf(step: Step, shape: Shape, arrays: Arrays) -> Any:
    if step.operand is None:
        return np.asarray(step.value)
    strides = step.operand.strides
    lengths = tuple(length if stride else 1 for length, stride in zip(shape, strides, strict=True))
    if step.function == "load":
        return _view(step.operand, lengths, arrays)
    grid = np.indices(lengths, np.int64, sparse=True)
    terms = (coordinates * stride for coordinates, stride in zip(grid, strides, strict=True))
    return sum(terms, np.asarray(step.operand.offset, np.int64))


def _function(step: Step, arrays: Arrays) -> Callable[..., Any]:
    if step.function == "convert":
        return methodcaller("astype", step.dtype.numpy)
    if step.operand is not None:
        return arrays[step.operand.buffer][step.operand.offset :].take
    return FUNCTIONS[step.function].numpy


def _bind_map(kernel: Map, arrays: Arrays) -> Launch:
    evaluate = _bind_formula(kernel.formula, kernel.shape, [s.step for s in kernel.stores], arrays)
    stores = []
    for step, target in kernel.stores:
        dtype = target.buffer.dtype
        rounds = dtype.is_half and not is_exact(kernel.formula, step, dtype)
        stores.append(
            (step, ROUNDERS[dtype] if rounds else None, _view(target, kernel.shape, arrays))
        )

    def launch() -> None:
        values = evaluate()
        for step, rounder, target in stores:
            target[...] = rounder(values[step]) if rounder else values[step]

    return launch


def _bind_reduce(kernel: Reduce, arrays: Arrays) -> Launch:
    shape, kept = kernel.shape, kernel.kept
    evaluate = _bind_formula(kernel.formula, shape, [], arrays)
    target = _view(kernel.target, shape[:kept], arrays)
    reduce = _REDUCERS[kernel.function].reduce
    axes = tuple(range(kept, len(shape)))

    def launch() -> None:
        values = evaluate()[-1]
        if values.shape != shape:
            values = np.broadcast_to(values, shape)
        if values.size > 1024 * target.size and kept and values.dtype == np.float32:
            # Across rows NumPy adds one by one, and a long float32 sum would drift.
            target[...] = reduce(values, axes, np.float64)
        else:
            reduce(values, axes, out=target)
        _round_in_place(target, kernel.target.buffer.dtype)

    return launch


def _bind_matmul(kernel: Matmul, arrays: Arrays) -> Launch:
    batch, rows, columns, depth = kernel[:4]
    left = _view(kernel.left, (batch, rows, depth), arrays)
    right = _view(kernel.right, (batch, depth, columns), arrays)
    bias = _view(kernel.bias, (columns,), arrays) if kernel.bias else None
    target = arrays[kernel.target].reshape(batch, rows, columns)

    def launch() -> None:
        np.matmul(left, right, out=target)
        if bias is not None:
            np.add(target, bias, out=target)
        _round_in_place(target, kernel.target.dtype)

    return launch


def _bind_convolution(kernel: Convolution, arrays: Arrays) -> Launch:
    tensors = [arrays[buffer] for buffer in (kernel.image, kernel.weight, kernel.result)]
    bias = arrays[kernel.bias] if kernel.bias else None
    target = arrays[kernel.target]

    def launch() -> None:
        convolve(kernel.computes, kernel.geometry, *tensors)
        if bias is not None:
            target.reshape(-1, bias.size)[...] += bias
        _round_in_place(target, kernel.target.dtype)

    return launch


def _bind_scatter_add(kernel: ScatterAdd, arrays: Arrays) -> Launch:
    outer, _, inner = kernel.shape
    index = _view(kernel.index, kernel.shape, arrays)
    source = _view(kernel.source, kernel.shape, arrays)
    target = arrays[kernel.target]
    first_slots = np.arange(outer).reshape(-1, 1, 1) * kernel.length * inner + np.arange(inner)

    def launch() -> None:
        target.fill(0)
        np.add.at(target, (first_slots + index * inner).reshape(-1), source.reshape(-1))

    return launch
