"""Writes the kernels of maps. Lanes run along the last axis.

The plain loop goes row by row. The other goes down a block of rows, one register wide, and then
moves across. That one computes what belongs to a column, such as a channel's scale, once for a
block, and turns an operand that lies the other way in registers, where the first would gather it.
"""

import math

from amptutor.backends.numba.jobs import ArgumentTable, Job, Wave, indent, tasks_for
from amptutor.backends.numba.loops import Loop, lanes_for, rounded, spans, varying_axes, work_of
from amptutor.backends.numba.storage import storage
from amptutor.formats.dtypes import float32
from amptutor.kernels.formulas import is_exact, move_operands
from amptutor.kernels.kernel_list import copy_map, simplified_map
from amptutor.kernels.primitives import Buffer, Map, Operand
from amptutor.kernels.strides import ceil_divide, dense_strides

_BLOCK = 16  # rows; and lanes, so that a block can be transposed
_WORTH_A_COPY = 16_384  # elements


def _turned(kernel: Map) -> tuple[int, list[Operand]]:
    """An axis, and the loads whose neighbors lie along it and not along the last one."""
    found: dict[int, list[Operand]] = {}
    for step in kernel.formula:
        if step.function == "load" and step.dtype is float32 and step.operand:
            strides = step.operand.strides
            if strides[-1] > 1 and 1 in strides and kernel.shape[strides.index(1)] > 4:
                found.setdefault(strides.index(1), []).append(step.operand)
    if not found or lanes_for(kernel.shape[-1]) != _BLOCK:
        return len(kernel.shape) - 2, []
    return max(found.items(), key=lambda item: len(item[1]))


def _goes_in_blocks(kernel: Map) -> bool:
    """Whether rows are short, or more steps can leave the inner loop that way."""
    last = len(kernel.shape) - 1
    steps = [axes for axes in varying_axes(kernel.formula) if axes]
    by_row, by_column = (sum(axis not in axes for axes in steps) for axis in (last, last - 1))
    return last > 0 and (kernel.shape[last] <= 2 * _BLOCK or by_column > by_row + 1)


def _stores(loop: Loop, kernel: Map) -> list[str]:
    lines = []
    for step, target in kernel.stores:
        is_on_grid = is_exact(kernel.formula, step, target.buffer.dtype)
        value = f"v{step}" if is_on_grid else rounded(f"v{step}", target.buffer)
        lines.append(f"store_{storage(target.buffer)}({loop.place(target)}, {loop.live}, {value})")
    return lines


def _by_rows(loop: Loop, kernel: Map) -> tuple[list[str], int]:
    axis = loop.axis
    once, outer, inner = loop.evaluate(kernel.formula, [axis])
    return [
        *once,
        "for row in range(first_row, end_row):",
        *indent([*loop.coordinates("row", range(axis)), *outer]),
        f"    for c{axis} in range(first, end, {loop.width}):",
        *indent([*loop.count_live(), *inner, *_stores(loop, kernel)], 2),
    ], math.prod(kernel.shape[:-1])


def _by_blocks(loop: Loop, kernel: Map, down: int, turned: list[Operand]) -> tuple[list[str], int]:
    axis, add, shape = loop.axis, loop.signature.add, kernel.shape
    others = [each for each in range(axis) if each != down]
    staging = []
    for number, operand in enumerate(turned):
        block, stored = f"scratch + {number * _BLOCK * 64}", storage(operand.buffer)
        corner = loop.place(operand._replace(strides=(*operand.strides[:-1], 0)))
        step = add(f"step{number}", operand.strides[-1] * stored.itemsize)
        lanes = _BLOCK if loop.is_whole else "live"
        source = f"{corner} + c{axis} * {step}, {step}, {lanes}, bottom - top"
        staging.append(f"transpose_{stored}({source}, {block}, 64)")
        loop.staged[operand] = f"{block} + 64 * (c{down} - top)"
    once, outer, inner = loop.evaluate(kernel.formula, [down])
    ahead = loop.prefetches(kernel.formula, down, _BLOCK) if shape[axis] > loop.width else []
    return [
        *once,
        "for row in range(first_row, end_row):",
        *indent(loop.coordinates("row", [*others, down], _BLOCK)),
        f"    top, bottom = c{down}, min(c{down} + {_BLOCK}, {add('height', shape[down])})",
        f"    for c{axis} in range(first, end, {loop.width}):",
        *indent([f"c{down} = top", *loop.count_live(), *staging, *outer], 2),
        f"        for c{down} in range(top, bottom):",
        *indent([*ahead, *inner, *_stores(loop, kernel)], 3),
    ], math.prod(shape[each] for each in others) * ceil_divide(shape[down], _BLOCK)


def map_job(kernel: Map) -> Job:
    shape, formula, stores = kernel
    if not shape:
        shape, formula = (1,), move_operands(formula, lambda o: o._replace(strides=(0,)))
        stores = tuple(s._replace(target=s.target._replace(strides=(0,))) for s in stores)
        kernel = Map(shape, formula, stores)
    signature = ArgumentTable("first_row", "end_row", "first", "end")
    (down, turned), width = _turned(kernel), lanes_for(shape[-1])
    if shape[-1] % 32 == 0 and not turned:
        width = 32  # a cache line of half values, and two chains of steps that wait for nothing
    if turned or _goes_in_blocks(kernel):
        body, rows = _by_blocks(Loop(signature, shape, len(shape) - 1, width), kernel, down, turned)
    else:
        body, rows = _by_rows(Loop(signature, shape, len(shape) - 1, width), kernel)
    work = work_of(shape, formula)
    tasks = spans(rows, shape[-1], tasks_for(work), width)
    return Job(signature.source(body, width), tuple(signature.arguments), tasks, work)


def plan_map(kernel: Map) -> list[Wave]:
    """A 3 x 3 filter's update has rows of 9, unless its gradient is first copied to its layout."""
    shape, formula, stores = kernel
    is_short = math.prod(shape) >= _WORTH_A_COPY and shape[-1] < _BLOCK
    turned = _turned(kernel)[1] if is_short else []
    if len(turned) != 1 or len(formula) < 8 or not all(turned[0].strides):
        return [[map_job(kernel)]]
    copy = Operand(Buffer(math.prod(shape), turned[0].buffer.dtype), dense_strides(shape))
    formula = tuple(
        step._replace(operand=copy) if step.function == "load" and step.operand in turned else step
        for step in formula
    )
    return [
        [map_job(copy_map(shape, turned[0], copy))],
        [map_job(simplified_map(shape, formula, stores))],
    ]
