"""Map kernels: one thread for each pack of elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amptutor.backends.cuda.formulas import SMALL_LOOP
from amptutor.backends.cuda.launches import (
    C_TYPES,
    MAX_PARAMETER_BYTES,
    Address,
    KernelInterface,
    Launch,
    TooManyParametersError,
    block_for,
)
from amptutor.backends.cuda.ragged import choose_width, make_loop
from amptutor.formats.dtypes import Shape
from amptutor.kernels.formulas import move_operands
from amptutor.kernels.primitives import Buffer, Instruction, Map, Operand, Store
from amptutor.kernels.strides import ceil_divide, dense_strides

# From this length on, a vector is worth a second launch for the elements beyond its last pack.
_LONG_VECTOR = 1 << 16
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def load(operand: Operand) -> Instruction:
    return Instruction("load", operand.buffer.dtype.compute, (), operand)


def _moved(kernel: Map, shape: Shape, move: Callable[[Operand], Operand]) -> Map:
    stores = tuple(Store(step, move(target)) for step, target in kernel.stores)
    return Map(shape, move_operands(kernel.formula, move), stores)


def plan_map(kernel: Map) -> list[Launch]:
    spare = (4 if 1 < math.prod(kernel.shape) < SMALL_LOOP else 1) - len(kernel.shape)
    if spare > 0:
        shape = (1,) * spare + kernel.shape
        kernel = _moved(kernel, shape, lambda o: o._replace(strides=(0,) * spare + o.strides))
    length, tail = kernel.shape[0], kernel.shape[0] % 8
    if len(kernel.shape) == 1 and length > _LONG_VECTOR and tail:
        start = length - tail
        rest = _moved(kernel, (tail,), lambda o: o._replace(offset=o.offset + start * o.strides[0]))
        return plan_map(kernel._replace(shape=(start,))) + plan_map(rest)
    try:
        return [_launch(kernel)]
    except TooManyParametersError:
        return [_launch(piece) for piece in _cut(kernel)]


def _launch(kernel: Map) -> Launch:
    shape, formula, stores = kernel
    targets = [store.target for store in stores]
    axis = len(shape) - 1
    width = choose_width(shape, axis, formula, targets)
    operands = [step.operand for step in formula if step.operand] + targets
    loop = make_loop(shape, axis, width, operands, targets[0] if targets else None)
    count = math.prod(loop.shape)
    loop.signature.add(loop.index, "count", count)
    opening = [
        f"{loop.index} item = blockIdx.x * static_cast<{loop.index}>(blockDim.x) + threadIdx.x;",
        "if (item >= count) return;",
        *loop.coordinates("item", range(len(shape))),
    ]
    loop.evaluate(formula, targets)
    for number, (step, target) in enumerate(stores):
        loop.store(number, step, target)
    block = block_for(count)
    grid = (ceil_divide(count, block), 1)
    return loop.signature.launch(
        "map", opening + loop.body(), grid=grid, block=block, files=loop.files, bounds=loop.bounds
    )


def _cut(kernel: Map) -> list[Map]:
    """Short maps that do the work of a long one, and pass values on in temporary buffers.

    The stores come last, because the map may load from its own targets.
    """
    shape, formula, stores = kernel
    # A step brings at most four operands, each with a pointer, a lane step and strides.
    length = max(1, MAX_PARAMETER_BYTES // (5 * 8 * (len(shape) + 3)))
    passed_on = {store.step for store in stores} | {
        argument
        for i, step in enumerate(formula)
        for argument in step.arguments
        if argument // length != i // length
    }
    saved = {
        i: Operand(Buffer(math.prod(shape), formula[i].dtype), dense_strides(shape))
        for i in passed_on
    }
    pieces = []
    for start in range(0, len(formula), length):
        own = range(start, min(start + length, len(formula)))
        earlier = sorted({i for j in own for i in formula[j].arguments if i < start})
        moved = {old: new for new, old in enumerate([*earlier, *own])}
        steps = [load(saved[i]) for i in earlier] + [
            formula[i]._replace(arguments=tuple(moved[j] for j in formula[i].arguments))
            for i in own
        ]
        results = tuple(Store(moved[i], saved[i]) for i in own if i in saved)
        pieces.append(Map(shape, tuple(steps), results))
    for start in range(0, len(stores), length):
        batch = stores[start : start + length]
        copies = tuple(Store(i, store.target) for i, store in enumerate(batch))
        pieces.append(Map(shape, tuple(load(saved[store.step]) for store in batch), copies))
    return pieces


def plan_gather(
    shape: Shape,
    byte_strides: tuple[int, ...],
    element: np.dtype[Any],
    source: Buffer,
    target: Buffer,
) -> Launch:
    """A dense copy of a foreign array, which may have negative strides and narrow integers."""
    c_type = stored = C_TYPES[target.dtype]
    if element.kind in "iu":
        c_type = f"{'un' * (element.kind == 'u')}signed {_INTEGERS[element.itemsize]}"
    signature = KernelInterface()
    signature.add("const void*", "source", Address(source))
    signature.add(f"{stored}*", "target", Address(target))
    signature.add("unsigned long long", "count", target.size)
    body = [
        "const unsigned long long item = 1ull * blockIdx.x * blockDim.x + threadIdx.x;",
        "if (item >= count) return;",
        "unsigned long long position = item;",
        "const char* element = static_cast<const char*>(source);",
    ]
    for axis in reversed(range(len(shape))):
        length = signature.add("unsigned long long", f"length{axis}", shape[axis])
        stride = signature.add("long long", f"stride{axis}", byte_strides[axis])
        body.append(f"element += static_cast<long long>(peel(position, {length})) * {stride};")
    body.append(f"target[item] = *reinterpret_cast<const {c_type}*>(element);")
    block = block_for(target.size)
    return signature.launch("gather", body, grid=(ceil_divide(target.size, block), 1), block=block)
