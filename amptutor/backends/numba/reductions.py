"""Writes the kernels of reductions and scatters."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Job,
    Wave,
    cut,
    indent,
    tasks_for,
)
from amptutor.backends.numba.loops import Loop, lanes_for, rounded, spans, work_of
from amptutor.backends.numba.storage import itemsize, storage
from amptutor.formats.dtypes import float32
from amptutor.kernels.formulas import COMBINERS, identity
from amptutor.kernels.primitives import Buffer, Instruction, Operand, Reduce, ScatterAdd
from amptutor.kernels.strides import ceil_divide, dense_strides

_SHORTEST_PART = 64  # rows of a reduction along columns
_LANES = 16
_BLOCK = 32  # rows of those that are read across, before the next ones


def _runs_along_outputs(kernel: Reduce) -> bool:
    """Whether neighbors in the largest operand belong to neighboring outputs."""
    shape, kept = kernel.shape, kernel.kept
    loads = [s.operand.strides for s in kernel.formula if s.function == "load" and s.operand]
    if not loads or not kept:
        return False
    strides = max(loads, key=lambda s: math.prod(itertools.compress(shape, s)))
    return strides[kept - 1] == 1 and strides[-1] != 1


def _has_short_rows(kernel: Reduce) -> bool:
    """Whether most of the time would go to combining a register's lanes, once for each output."""
    _, shape, kept, formula, target = kernel
    if not kept or len(shape) != kept + 1 or formula[-1].dtype is not float32:
        return False
    return 8 < shape[-1] <= 128 and shape[kept - 1] >= _LANES and target.strides[-1] == 1


def _short_rows(kernel: Reduce) -> Job:
    """The lanes of 16 rows are combined together, in the same order as those of one would be."""
    function, shape, kept, formula, target = kernel
    signature = ArgumentTable("first_item", "end_item")
    loop, down, combine = Loop(signature, shape, kept, _LANES), kept - 1, COMBINERS[function]
    once, outer, lines = loop.evaluate(formula, [kept])
    signature.add("height", shape[down])
    value = f"v{len(formula) - 1}"
    value = value if loop.is_whole else f"keep_live(live, {value}, neutral)"
    totals = rounded(f"fold_each_{combine}(scratch, neutral)", target.buffer)
    body = [
        f"neutral = splat_float32({signature.slot(identity(function, float32).tobytes())})",
        *once,
        "for item in range(first_item, end_item):",
        *indent(loop.coordinates("item", range(kept), _LANES)),
        f"    top, count = c{down}, min(height - c{down}, {_LANES})",
        f"    result = {loop.place(target._replace(strides=(*target.strides, 0)))}",
        f"    for c{down} in range(top, top + count):",
        *indent([*outer, "total = neutral"], 2),
        f"        for c{kept} in range(0, {signature.add('end', shape[-1])}, {_LANES}):",
        *indent([*loop.count_live(), *lines, f"total = {combine}_(total, {value})"], 3),
        f"        store(scratch + {4 * _LANES} * (c{down} - top), None, total)",
        f"    store_{storage(target.buffer)}(result, count, {totals})",
    ]
    items = math.prod(shape[:down]) * ceil_divide(shape[down], _LANES)
    tasks = cut(items, tasks_for(work := work_of(shape, formula)))
    return Job(signature.source(body, _LANES), tuple(signature.arguments), tasks, work)


def plan_reduce(kernel: Reduce, *, may_split: bool = True) -> list[Wave]:
    """A long reduction is made in parts, which a second one combines: faster, and more exact."""
    function, shape, kept, formula, target = kernel
    by_column = _runs_along_outputs(kernel)
    if not by_column and _has_short_rows(kernel):
        return [[_short_rows(kernel)]]
    axis = kept - 1 if by_column else len(shape) - 1
    width = 32 if by_column and shape[axis] % 32 == 0 else lanes_for(shape[axis])
    outputs, work = math.prod(shape[:kept]), work_of(shape, formula)
    pieces = tasks_for(work)
    parts: Sequence[tuple[int, ...]]
    if by_column:
        items, rows = (
            outputs // shape[axis] * ceil_divide(shape[axis], width),
            math.prod(shape[kept:]),
        )
        parts = [
            (*span, 0, 0) for span in cut(rows, min(pieces, rows // _SHORTEST_PART) * may_split)
        ]
    else:
        items, rows = outputs, math.prod(shape[kept:-1])
        parts = spans(rows, shape[-1], pieces // items * may_split, width)
    partial = Operand(Buffer(len(parts) * outputs, formula[-1].dtype), dense_strides(shape[:kept]))
    written = partial if len(parts) > 1 else target

    signature = ArgumentTable(
        "first_item", "end_item", "first_row", "end_row", "first", "end", "shift"
    )
    loop = Loop(signature, shape, axis, width)
    once, outer, lines = loop.evaluate(formula, range(kept, len(shape)))
    dtype, combine, value = formula[-1].dtype, COMBINERS[function], f"v{len(formula) - 1}"
    neutral = np.array(identity(function, dtype), dtype.numpy).tobytes()
    place = loop.place(written._replace(strides=written.strides + (0,) * (len(shape) - kept)))
    stored, reduced = storage(written.buffer), range(kept, len(shape) - (not by_column))
    if by_column:
        # Between blocks the totals wait in the partial result, which is never rounded.
        signature.add("block", _BLOCK if len(parts) > 1 else rows)
        place = place.replace("(", "(shift + ") if "counting" in place else f"shift + {place}"
        resume = ["if top > first_row:", f"    total = load_{stored}({place}, {loop.live})"]
        before = [*loop.count_live(), *resume]
        inner = [*loop.prefetches(formula, len(shape) - 1, _BLOCK), *lines]
        inner.append(f"total = {combine}_(total, {value})")
        after = f"store_{stored}({place}, {loop.live}, {rounded('total', written.buffer)})"
    else:
        signature.add("block", rows)
        value = value if loop.is_whole else f"keep_live(live, {value}, neutral)"
        lanes = [*loop.count_live(), *lines, f"total = {combine}_(total, {value})"]
        before, inner = [], [f"for c{axis} in range(first, end, {width}):", *indent(lanes)]
        folded = rounded(f"fold_{combine}(total)", written.buffer)
        after = f"store_{stored}(shift + {place}, 1, {folded})"
    item = [
        *loop.coordinates("item", range(kept), width if by_column else 1),
        "total = neutral",
        *before,
        *outer,
        "for row in range(top, min(top + block, end_row)):",
        *indent([*loop.coordinates("row", reduced), *inner]),
        after,
    ]
    body = [
        f"neutral = splat_{dtype}({signature.slot(neutral)})",
        *once,
        "for top in range(first_row, end_row, block):",
        "    for item in range(first_item, end_item):",
        *indent(item, 2),
    ]
    tasks = [
        (*span, *part, number * outputs * dtype.itemsize)
        for number, part in enumerate(parts)
        for span in cut(items, pieces // len(parts))
    ]
    first = [Job(signature.source(body, width), tuple(signature.arguments), tasks, work)]
    if len(parts) == 1:
        return [first]
    load = Instruction("load", dtype, (), Operand(partial.buffer, (*partial.strides, outputs)))
    second = Reduce(function, (*shape[:kept], len(parts)), kept, (load,), target)
    return [first, *plan_reduce(second, may_split=False)]


def plan_scatter_add(kernel: ScatterAdd) -> Job:
    (outer, count, inner), length, index, source, target = kernel
    dtype, size = target.dtype, itemsize(target)
    signature = ArgumentTable("first", "end")
    for name, number in {"count": count, "inner": inner, "length": length}.items():
        signature.add(name, number)
    signature.add("target", HostAddress(target))
    places = []
    for name, operand in (("index", index), ("source", source)):
        terms = [signature.add(name, HostAddress(operand.buffer, operand.offset))]
        for c, stride in zip("oni", operand.strides, strict=True):
            terms.append(f"{c} * {signature.add(f'{name}_{c}', stride * itemsize(operand.buffer))}")
        places.append(" + ".join(terms))
    body = [
        f"zero = splat_{dtype}({signature.slot(bytes(8))})",
        "for o in range(first, end):",
        f"    slots = target + o * length * inner * {size}",
        "    for i in range(length * inner):",
        f"        store(slots + i * {size}, None, zero)",
        "    for n in range(count):",
        "        for i in range(inner):",
        f"            slot = slots + (integer({places[0]}) * inner + i) * {size}",
        f"            value = splat_{storage(source.buffer)}({places[1]})",
        f"            store(slot, None, add_(splat_{dtype}(slot), value))",
    ]
    work = 4 * outer * count * inner
    tasks = cut(outer, tasks_for(work))
    return Job(signature.source(body, 1), tuple(signature.arguments), tasks, work)
