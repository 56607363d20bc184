"""Writes the kernels of maps, reductions and scatters. Lanes run along one axis of the loop."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Job,
    Wave,
    ceil_divide,
    cut,
    indent,
    tasks_for,
)
from amptutor.backends.numba.storage import itemsize, storage
from amptutor.formats.dtypes import DType, Shape
from amptutor.kernels.formulas import COMBINERS, identity, is_exact, move_operands
from amptutor.kernels.primitives import (
    Buffer,
    Formula,
    Instruction,
    Map,
    Operand,
    Reduce,
    ScatterAdd,
)
from amptutor.kernels.strides import dense_strides

_SHORTEST_PART = 64  # rows of a reduction along columns


def _width(length: int) -> int:
    return 16 if length > 8 else 8 if length > 4 else 4 if length > 1 else 1


class _Loop:
    """The source of a formula at coordinates c0, c1 and so on, with lanes along `axis`."""

    def __init__(self, signature: ArgumentTable, shape: Shape, axis: int, width: int) -> None:
        self.signature, self.shape, self.axis, self.width = signature, shape, axis, width
        self.is_whole = shape[axis] % width == 0
        self.live = "None" if self.is_whole else "live"
        self.once: list[str] = []  # the steps that are the same everywhere
        self.lines: list[str] = []
        self._places: dict[Operand, str] = {}

    def coordinates(self, position: str, axes: Sequence[int]) -> list[str]:
        """Lines that take `position` apart. It counts whole registers along the lanes' axis."""
        lines = [f"rest = {position}"]
        for axis in reversed(axes):
            unit = self.width if axis == self.axis else 1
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

    def evaluate(self, formula: Formula) -> None:
        is_uniform: list[bool] = []
        for position, step in enumerate(formula):
            varies = step.function == "take" or (step.operand and any(step.operand.strides))
            is_uniform.append(not varies and all(is_uniform[i] for i in step.arguments))
            lines = self.once if is_uniform[-1] else self.lines
            lines.append(f"v{position} = {self._spell(step, formula)}")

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
        place, stored = self.place(step.operand), storage(step.operand.buffer)
        if step.function == "take":
            offsets = f"multiply_({arguments}, counting({stored.itemsize}, 0))"
            place = f"add_(counting({place}, 0), {offsets})"
        elif not step.operand.strides[self.axis]:
            return f"splat_{stored}({place})"
        return f"load_{stored}({place}, {self.live})"


def _rounded(value: str, buffer: Buffer) -> str:
    return f"round_{buffer.dtype}_({value})" if buffer.dtype.is_half else value


def _spans(rows: int, length: int, pieces: int, width: int) -> list[tuple[int, ...]]:
    """Ranges of rows, or where there are too few of those, of the lanes' axis too."""
    pairs = itertools.product(cut(rows, pieces), cut(length, pieces // rows, width))
    return [(*down, *across) for down, across in pairs]


def _work(shape: Shape, formula: Formula) -> int:
    return math.prod(shape) * (1 + len(formula) // 12)


def plan_map(kernel: Map) -> Job:
    shape, formula, stores = kernel
    if not shape:
        shape, formula = (1,), move_operands(formula, lambda o: o._replace(strides=(0,)))
        stores = tuple(s._replace(target=s.target._replace(strides=(0,))) for s in stores)
    axis = len(shape) - 1
    signature = ArgumentTable("first_row", "end_row", "first", "end")
    loop = _Loop(signature, shape, axis, _width(shape[axis]))
    loop.evaluate(formula)
    for step, target in stores:
        is_on_grid = is_exact(formula, step, target.buffer.dtype)
        value = f"v{step}" if is_on_grid else _rounded(f"v{step}", target.buffer)
        stored = storage(target.buffer)
        loop.lines.append(f"store_{stored}({loop.place(target)}, {loop.live}, {value})")
    body = [
        *loop.once,
        "for row in range(first_row, end_row):",
        *indent(loop.coordinates("row", range(axis))),
        f"    for c{axis} in range(first, end, {loop.width}):",
        *indent([*loop.count_live(), *loop.lines], 2),
    ]
    work = _work(shape, formula)
    tasks = _spans(math.prod(shape[:-1]), shape[-1], tasks_for(work), loop.width)
    return Job(signature.source(body, loop.width), tuple(signature.arguments), tasks, work)


def _runs_along_outputs(kernel: Reduce) -> bool:
    """Whether neighbors in the largest operand belong to neighboring outputs."""
    shape, kept = kernel.shape, kernel.kept
    loads = [s.operand.strides for s in kernel.formula if s.function == "load" and s.operand]
    if not loads or not kept:
        return False
    strides = max(loads, key=lambda s: math.prod(itertools.compress(shape, s)))
    return strides[kept - 1] == 1 and strides[-1] != 1


def plan_reduce(kernel: Reduce, *, may_split: bool = True) -> list[Wave]:
    """A long reduction is made in parts, which a second one combines: faster, and more exact."""
    function, shape, kept, formula, target = kernel
    by_column = _runs_along_outputs(kernel)
    axis = kept - 1 if by_column else len(shape) - 1
    width = 32 if by_column and shape[axis] % 32 == 0 else _width(shape[axis])
    outputs, work = math.prod(shape[:kept]), _work(shape, formula)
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
        parts = _spans(rows, shape[-1], pieces // items * may_split, width)
    partial = Operand(Buffer(len(parts) * outputs, formula[-1].dtype), dense_strides(shape[:kept]))
    written = partial if len(parts) > 1 else target

    signature = ArgumentTable(
        "first_item", "end_item", "first_row", "end_row", "first", "end", "shift"
    )
    loop = _Loop(signature, shape, axis, width)
    loop.evaluate(formula)
    dtype, combine, value = formula[-1].dtype, COMBINERS[function], f"v{len(formula) - 1}"
    neutral = np.array(identity(function, dtype), dtype.numpy).tobytes()
    place = loop.place(written._replace(strides=written.strides + (0,) * (len(shape) - kept)))
    store = f"store_{storage(written.buffer)}"
    if by_column:
        before, inner = loop.count_live(), [*loop.lines, f"total = {combine}_(total, {value})"]
        place = place.replace("(", "(shift + ") if "counting" in place else f"shift + {place}"
        after = f"{store}({place}, {loop.live}, {_rounded('total', written.buffer)})"
    else:
        value = value if loop.is_whole else f"keep_live(live, {value}, neutral)"
        lanes = [*loop.count_live(), *loop.lines, f"total = {combine}_(total, {value})"]
        before, inner = [], [f"for c{axis} in range(first, end, {width}):", *indent(lanes)]
        after = f"{store}(shift + {place}, 1, {_rounded(f'fold_{combine}(total)', written.buffer)})"
    body = [
        f"neutral = splat_{dtype}({signature.slot(neutral)})",
        *loop.once,
        "for item in range(first_item, end_item):",
        *indent([*loop.coordinates("item", range(kept)), *before, "total = neutral"]),
        "    for row in range(first_row, end_row):",
        *indent([*loop.coordinates("row", range(kept, len(shape) - (not by_column))), *inner], 2),
        f"    {after}",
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
