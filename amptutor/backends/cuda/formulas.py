"""Writes a formula as CUDA C++: the part that maps and reductions share.

Sizes, strides, offsets and constants are parameters, so the source depends only on the formula's
structure and on how each operand is walked. A thread handles a pack of `width` neighbors along
one axis: it loads what is contiguous there in 128-bit pieces, and computes lane by lane.
"""

import math
from collections.abc import Iterable, Sequence

from amptutor.backends.cuda import launches
from amptutor.backends.cuda.launches import (
    C_TYPES,
    THREADS,
    Address,
    Bounds,
    KernelInterface,
    divisor,
)
from amptutor.formats.dtypes import DType, Shape
from amptutor.kernels.primitives import Formula, Instruction, Operand
from amptutor.kernels.scalars import FUNCTIONS

# A loop with fewer elements takes no longer than its launch, and far less than its compilation.
# So it takes no packs, and is given spare axes of length 1: one kernel then serves any layout.
SMALL_LOOP = 1024
# The packs of more operands than this would not fit in a thread's registers.
_MOST_PACKED_OPERANDS = 16
_WRAPPING = {"add", "subtract", "multiply", "negative"}


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def loads_of(formula: Formula) -> list[Operand]:
    return [step.operand for step in formula if step.operand and step.function == "load"]


def spell(function: str, dtype: DType, arguments: Sequence[str]) -> str:
    """A scalar function of variables that have this dtype."""
    spelling = FUNCTIONS[function].cuda
    if dtype.is_floating_point:
        return spelling.format(*arguments, f="f" if dtype is DType.float32 else "")
    if function == "is_finite":
        return "true"
    if function == "floor":
        return arguments[0]
    if function == "power":  # CUDA's pow may miss a whole number by its last bit.
        power = spelling.format(*(f"double({argument})" for argument in arguments), f="")
        return f"to_integer<{C_TYPES[dtype]}>(rint({power}))"
    if function in _WRAPPING:
        arguments = [f"wrapping({argument})" for argument in arguments]
    return spelling.format(*arguments, f="")


def _is_packed(operand: Operand, axis: int, width: int) -> bool:
    others = (stride for i, stride in enumerate(operand.strides) if i != axis)
    is_aligned = math.gcd(operand.offset, *others) % width == 0
    return width > 1 and operand.strides[axis] == 1 and is_aligned


def pack_width(shape: Shape, axis: int, operands: Sequence[Operand]) -> int:
    """The width of aligned packs that divide the lines along `axis`, or else 1."""
    if math.prod(shape) < SMALL_LOOP or len(operands) > _MOST_PACKED_OPERANDS:
        return 1
    for width in (8, 4):
        sizes = [o.buffer.dtype.itemsize for o in operands if _is_packed(o, axis, width)]
        if sizes and shape[axis] % width == 0 and (width == 4 or min(sizes) <= 2):
            return width
    return 1


class Loop:
    """The source of a loop over `shape`, whose coordinates are c0, c1 and so on."""

    files: tuple[str, ...] = ()  # what its source needs from kernels/

    def __init__(self, shape: Shape, axis: int, width: int, operands: Iterable[Operand]) -> None:
        self.signature = KernelInterface()
        self.axis, self.width = axis, width
        self.shape = (*shape[:axis], shape[axis] // width, *shape[axis + 1 :])
        extents = (sum(map(math.prod, zip(shape, o.strides, strict=False))) for o in operands)
        is_small = max(math.prod(shape), *extents) < launches.INDEX_LIMIT
        self.index = "unsigned" if is_small else "unsigned long long"
        # Unless told that one block will do, the compiler may spill a pack to fit in more.
        self.bounds: Bounds = (THREADS, "1") if width > 1 else (THREADS,)
        self.before: list[str] = []  # once for each pack,
        self.lanes: list[str] = []  # for each of its lanes,
        self.after: list[str] = []  # and once more for the pack

    def coordinates(self, position: str, axes: range) -> list[str]:
        """Lines that take the variable `position` apart."""
        lines = []
        for axis in reversed(axes[1:]):
            length = self.shape[axis]
            if self.index == "unsigned":
                name = self.signature.add("Divisor", f"length{axis}", divisor(length))
            else:
                name = self.signature.add(self.index, f"length{axis}", length)
            lines.append(f"const {self.index} c{axis} = peel({position}, {name});")
        return [*lines, f"const {self.index} c{axes[0]} = {position};"]

    def offset(self, name: str, operand: Operand, *, unit: int = 1) -> str:
        """Where the pack's first lane lies, counted in runs of `unit` elements."""
        terms = []
        for axis, stride in enumerate(operand.strides):
            step = stride * (self.width if axis == self.axis else 1) // unit
            terms.append(
                f"c{axis} * {self.signature.add(self.index, f'{name}_stride{axis}', step)}"
            )
        return " + ".join(terms)

    def lane_offset(self, name: str, operand: Operand) -> str:
        offset = self.offset(name, operand)
        if self.width == 1 or operand.strides[self.axis] == 0:
            return offset
        step = self.signature.add(self.index, f"{name}_step", operand.strides[self.axis])
        return f"{offset} + lane * {step}"

    def within_line(self, value: str, otherwise: str) -> str:
        """An expression for the current lane. Here, no lane lies beyond the end of its line."""
        return value

    def if_within_line(self, statement: str) -> str:
        return statement

    def _element(self, name: str, operand: Operand, *, writes: bool, is_aliased: bool) -> str:
        """The current lane's element of a buffer, as something to read or to assign to."""
        c_type = C_TYPES[operand.buffer.dtype]
        is_packed = _is_packed(operand, self.axis, self.width)
        if is_packed:
            c_type = f"Pack<{c_type}, {self.width}>"
        pointer = f"{'' if writes else 'const '}{c_type}*{'' if is_aliased else ' __restrict__'}"
        self.signature.add(pointer, name, Address(operand.buffer, operand.offset))
        if not is_packed:
            return f"{name}[{self.lane_offset(name, operand)}]"
        pack = f"{name}[{self.offset(name, operand, unit=self.width)}]"
        if writes:
            self.before.append(f"{c_type} {name}_pack;")
            self.after.append(f"{pack} = {name}_pack;")
        else:
            self.before.append(f"const {c_type} {name}_pack = {pack};")
        return f"{name}_pack.lanes[lane]"

    def evaluate(self, formula: Formula, targets: Sequence[Operand] = ()) -> None:
        """Step i becomes the variable v{i}."""
        written = {target.buffer for target in targets}
        for i, step in enumerate(formula):
            is_aliased = step.operand is not None and step.operand.buffer in written
            value = self._expression(i, step, formula, is_aliased=is_aliased)
            self.lanes.append(f"const {C_TYPES[step.dtype]} v{i} = {value};")

    def _expression(self, i: int, step: Instruction, formula: Formula, *, is_aliased: bool) -> str:
        c_type, arguments = C_TYPES[step.dtype], [f"v{argument}" for argument in step.arguments]
        match step.function, step.operand:
            case "constant", _:
                return self.signature.add(c_type, f"constant{i}", step.value)
            case "load", Operand() as operand:
                element = self._element(f"in{i}", operand, writes=False, is_aliased=is_aliased)
                return f"widen({element})"
            case "index", Operand() as operand:
                start = self.signature.add(c_type, f"index{i}", operand.offset)
                return f"{start} + ({self.lane_offset(start, operand)})"
            case "take", Operand(buffer, _, offset):
                pointer = f"const {C_TYPES[buffer.dtype]}* __restrict__"
                table = self.signature.add(pointer, f"in{i}", Address(buffer, offset))
                return f"widen({table}[{arguments[0]}])"
        given = formula[step.arguments[-1]].dtype
        if step.function != "convert":
            return spell(step.function, given, arguments)
        if (given, step.dtype) == (DType.float32, DType.float64):
            return f"to_double({arguments[0]})"
        truncates = given.is_floating_point and step.dtype.is_integer
        return f"{'to_integer' if truncates else 'static_cast'}<{c_type}>({arguments[0]})"

    def store(self, number: int, step: int, target: Operand) -> None:
        element = self._element(f"out{number}", target, writes=True, is_aliased=True)
        self.lanes.append(f"{element} = narrow<{C_TYPES[target.buffer.dtype]}>(v{step});")

    def for_each_lane(self, lines: Sequence[str]) -> list[str]:
        if self.width == 1:
            return list(lines)
        opening = f"for (int lane = 0; lane < {self.width}; ++lane) {{"
        return ["#pragma unroll", opening, *indent(lines), "}"]

    def body(self) -> list[str]:
        return [*self.before, *self.for_each_lane(self.lanes), *self.after]
