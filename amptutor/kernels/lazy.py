"""The array language that ops are lowered in.

A `Lazy` looks like a NumPy array but holds a formula: how to compute one element from strided
loads. Arithmetic lengthens the formula and views change its strides; neither costs a kernel.
Only reductions, contractions and `stored` emit one, into the `KernelList` that the value
belongs to. Half values are float32 here, so an op rounds exactly where it stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, Scalar, Shape, TensorType, boolean, float32, int64
from amptutor.kernels.kernel_list import KernelList, join_formulas
from amptutor.kernels.primitives import COUNTING, Buffer, Formula, Instruction, Operand
from amptutor.kernels.scalars import FUNCTIONS
from amptutor.kernels.strides import (
    Strides,
    broadcast_shapes,
    dense_strides,
    normalize_axes,
    reshaped_strides,
)

Axes = int | Sequence[int] | None


def _binary(function: str, *, swap: bool = False) -> Callable[[Lazy, Lazy | Scalar], Lazy]:
    def method(self: Lazy, other: Lazy | Scalar) -> Lazy:
        return call(function, other, self) if swap else call(function, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Lazy:
    kernels: KernelList
    shape: Shape
    formula: Formula

    @staticmethod
    def load(kernels: KernelList, shape: Shape, source: Buffer | Operand) -> Lazy:
        operand = Operand(source, dense_strides(shape)) if isinstance(source, Buffer) else source
        return Lazy(
            kernels, shape, (Instruction("load", operand.buffer.dtype.compute, (), operand),)
        )

    @property
    def dtype(self) -> DType:
        return self.formula[-1].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operand(self) -> Operand | None:
        """Where the elements lie, if this is a mere view of a buffer."""
        return self.formula[-1].operand if self.formula[-1].function == "load" else None

    @property
    def storage(self) -> DType:
        """The dtype of the buffer that this views. Unlike `dtype`, it may be half."""
        return self.operand.buffer.dtype if self.operand else self.dtype

    # New values

    def constant(self, value: Scalar, dtype: DType | None = None, shape: Shape = ()) -> Lazy:
        dtype = dtype or self.dtype
        with np.errstate(over="ignore"):
            bits = np.array(value, dtype.numpy).tobytes()
        return Lazy(self.kernels, shape, (Instruction("constant", dtype, bits=bits),))

    def positions(self, axis: int | None = None) -> Lazy:
        """Each element's coordinate along `axis`, or with none its row-major number."""
        strides = dense_strides(self.shape)
        if axis is not None:
            strides = tuple(int(i == axis % self.ndim and s != 0) for i, s in enumerate(strides))
        step = Instruction("index", int64, (), Operand(COUNTING, strides))
        return replace(self, formula=(step,))

    # Arithmetic

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("multiply")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __floordiv__ = _binary("floor_divide")
    __lt__, __gt__ = _binary("less"), _binary("less", swap=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swap=True)
    __and__, __or__ = _binary("and"), _binary("or")
    equals, differs = _binary("equal"), _binary("not_equal")
    maximum, minimum = _binary("maximum"), _binary("minimum")

    def __neg__(self) -> Lazy:
        return call("negative", self)

    def __invert__(self) -> Lazy:
        return call("not", self)

    def __abs__(self) -> Lazy:
        return call("absolute", self)

    def __bool__(self) -> bool:
        raise TypeError("A Lazy has no truth value; use lazy.where.")

    def then(self, function: str, dtype: DType | None = None) -> Lazy:
        """Appends a step that takes this value as its only argument."""
        returns = FUNCTIONS[function].returns if function in FUNCTIONS else None
        step = Instruction(function, dtype or returns or self.dtype, (len(self.formula) - 1,))
        return replace(self, formula=(*self.formula, step))

    def to(self, dtype: DType) -> Lazy:
        """Converts. For a half dtype that rounds, and the result is still held as float32."""
        wide = self if self.dtype is dtype.compute else self.then("convert", dtype.compute)
        return wide.then(f"round_{dtype}") if dtype.is_half and self.storage is not dtype else wide

    # Views

    def restride(self, shape: Shape, move: Callable[[Strides], tuple[Strides, int]]) -> Lazy:
        """The general view: `move` maps a load's strides to new strides and an added offset."""
        steps = []
        for step in self.formula:
            if step.operand is not None:
                strides, shift = move(step.operand.strides)
                strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
                operand = Operand(step.operand.buffer, strides, step.operand.offset + shift)
                step = step._replace(operand=operand)
            steps.append(step)
        return Lazy(self.kernels, shape, tuple(steps))

    def permute(self, *order: int) -> Lazy:
        shape = tuple(self.shape[axis] for axis in order)
        return self.restride(shape, lambda strides: (tuple(strides[axis] for axis in order), 0))

    def swap(self, first: int = -2, second: int = -1) -> Lazy:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def expand(self, shape: Shape) -> Lazy:
        if shape == self.shape:
            return self
        if broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"shape {self.shape} does not broadcast to {shape}.")
        # A formula over a few elements is not evaluated anew for each copy of them.
        is_cheap = self.operand or all(step.function != "load" for step in self.formula)
        source = self if is_cheap or self.size == math.prod(shape) else self.stored()
        added = (0,) * (len(shape) - self.ndim)
        return source.restride(shape, lambda strides: (added + strides, 0))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Lazy:
        axis %= self.ndim

        def move(strides: Strides) -> tuple[Strides, int]:
            stride = strides[axis]
            return (*strides[:axis], stride * step, *strides[axis + 1 :]), stride * start

        return self.restride((*self.shape[:axis], length, *self.shape[axis + 1 :]), move)

    def reshape(self, shape: Shape) -> Lazy:
        """A view if the strides allow one, else a view of a dense copy."""
        if shape == self.shape:
            return self
        layouts = {}
        for step in self.formula:
            if step.operand is not None:
                strides = reshaped_strides(self.shape, step.operand.strides, shape)
                if strides is None:
                    return Lazy.load(self.kernels, shape, self.dense())
                layouts[step.operand.strides] = strides
        return self.restride(shape, lambda strides: (layouts[strides], 0))

    def unsqueeze(self, axis: int) -> Lazy:
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def take(self, positions: Lazy) -> Lazy:
        """The elements at these row-major positions, which must be in range."""
        operand = Operand(self.dense(), (0,) * positions.ndim)
        positions = positions.to(int64)
        step = Instruction("take", self.dtype, (len(positions.formula) - 1,), operand)
        return replace(positions, formula=(*positions.formula, step))

    # Kernels

    def stored(self, dtype: DType | None = None) -> Lazy:
        """Computes this once, into a buffer of `dtype` laid out like its operands."""
        dtype = dtype or self.storage
        if self.operand and self.storage is dtype:
            return self
        strides = dense_strides(self.shape, self._memory_order())
        return Lazy.load(self.kernels, self.shape, self._store(dtype, strides))

    def dense(self, dtype: DType | None = None) -> Buffer:
        """A buffer of `dtype` that holds exactly these elements, in row-major order."""
        dtype = dtype or self.storage
        strides = dense_strides(self.shape)
        if (operand := self.operand) and operand[1:] == (strides, 0):
            buffer = operand.buffer
            if (buffer.size, buffer.dtype) == (self.size, dtype):
                return buffer
        return self._store(dtype, strides).buffer

    def _store(self, dtype: DType, strides: Strides) -> Operand:
        formula = self.to(dtype.compute).formula
        return self.kernels.map(self.shape, formula, dtype, strides)

    def layout(self) -> list[int]:
        """An order of axes for a larger array like this. Those of length 1 keep their places."""
        order = (axis for axis in self._memory_order() if self.shape[axis] != 1)
        return [axis if length == 1 else next(order) for axis, length in enumerate(self.shape)]

    def _memory_order(self) -> list[int]:
        """Axes from outermost to innermost in the first load that is not broadcast."""
        axes = list(range(self.ndim))
        for step in self.formula:
            if step.function == "load" and step.operand is not None:
                strides = step.operand.strides
                if all(s or n == 1 for s, n in zip(strides, self.shape, strict=True)):
                    return sorted(axes, key=lambda axis: -strides[axis])
        return axes

    def reduce(self, function: Literal["sum", "max", "min"], axes: Axes, keep: bool) -> Lazy:
        reduced = normalize_axes(axes, self.ndim)
        kept = [axis for axis in range(self.ndim) if axis not in reduced]
        shape = tuple(self.shape[axis] for axis in kept)
        count = math.prod(self.shape[axis] for axis in reduced)
        source = self.to(int64) if function == "sum" and not self.dtype.is_floating_point else self
        if count == 0 and function != "sum":
            raise ValueError(f"there is no {function} over an empty dimension of {self.shape}.")
        if count == 0:
            result = source.constant(0, shape=shape)
        elif count == 1:
            result = source.reshape(shape)
        else:
            order = self._memory_order()
            strides = dense_strides(shape, [kept.index(axis) for axis in order if axis in kept])
            source = source.permute(*kept, *(axis for axis in order if axis in reduced))
            target = self.kernels.reduce(function, source.shape, source.formula, strides)
            result = Lazy.load(self.kernels, shape, target)
        kept_shape = tuple(1 if axis in reduced else n for axis, n in enumerate(self.shape))
        return result.reshape(kept_shape) if keep else result

    def sum(self, axes: Axes = None, *, keep: bool = False) -> Lazy:
        return self.reduce("sum", axes, keep)

    def max(self, axes: Axes = None, *, keep: bool = False) -> Lazy:
        return self.reduce("max", axes, keep)

    def min(self, axes: Axes = None, *, keep: bool = False) -> Lazy:
        return self.reduce("min", axes, keep)

    def mean(self, axes: Axes = None, *, keep: bool = False) -> Lazy:
        count = math.prod(self.shape[axis] for axis in normalize_axes(axes, self.ndim))
        return self.sum(axes, keep=keep) / count

    def sum_to(self, shape: Shape) -> Lazy:
        """Undoes broadcasting, as a gradient must."""
        if shape == self.shape:
            return self
        padded = (1,) * (self.ndim - len(shape)) + shape
        axes = [axis for axis, length in enumerate(padded) if length != self.shape[axis]]
        return (self.sum(axes) if axes else self).reshape(shape)

    def require(self, holds: Lazy, message: str) -> None:
        """Fails the call unless `holds` everywhere. "{value}" becomes a bad element of this."""
        if self.size:
            worst = where(holds, -math.inf, self.to(dtypes.float64)).max()
            self.kernels.add_check(worst.dense(), message)


def _combine(function: str, values: Sequence[Lazy | Scalar], condition: Lazy | None = None) -> Lazy:
    anchor = next(value for value in (*values, condition) if isinstance(value, Lazy))
    dtype = dtypes.promote(TensorType((), v.dtype) if isinstance(v, Lazy) else v for v in values)
    if function == "divide" and not dtype.is_floating_point:
        dtype = float32
    operands = [v.to(dtype) if isinstance(v, Lazy) else anchor.constant(v, dtype) for v in values]
    if condition is not None:
        operands.insert(0, condition.to(boolean))
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    formula, arguments = join_formulas([operand.expand(shape).formula for operand in operands])
    step = Instruction(function, FUNCTIONS[function].returns or dtype, arguments)
    return Lazy(anchor.kernels, shape, (*formula, step))


def call(function: str, *values: Lazy | Scalar) -> Lazy:
    """Applies a scalar function, with broadcasting and promotion."""
    return _combine(function, values)


def where(condition: Lazy, if_true: Lazy | Scalar, if_false: Lazy | Scalar) -> Lazy:
    return _combine("where", (if_true, if_false), condition)
