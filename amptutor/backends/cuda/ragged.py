"""Loops along long lines that packs do not divide, such as 50,257 logits; see kernels/ragged.cu.

Each line starts at another distance from an aligned address. A load takes the aligned pieces that
its pack lies in, and shifts. A store cannot do that, so a map cuts each line where its first
target is aligned, which leaves a partial pack at either end.
"""

from collections.abc import Sequence

from amptutor.backends.cuda.formulas import Loop, loads_of, pack_width
from amptutor.backends.cuda.launches import C_TYPES, Address
from amptutor.formats.dtypes import Shape
from amptutor.kernels.primitives import Formula, Operand
from amptutor.kernels.strides import ceil_divide

# On a shorter line, the partial packs would be too large a share.
_LONG_LINE = 1024
# A pack takes twice its registers until it has been shifted.
_MOST_PACK_BYTES = 192


def _can_shift(operand: Operand, axis: int) -> bool:
    return operand.strides[axis] == 1 and operand.buffer.dtype.itemsize > 1


def choose_width(shape: Shape, axis: int, formula: Formula, targets: Sequence[Operand] = ()) -> int:
    """How many neighbors along `axis` one thread should take. It need not divide the line."""
    operands = [*loads_of(formula), *targets]
    if shape[axis] < _LONG_LINE or shape[axis] % 4 == 0:
        return pack_width(shape, axis, operands)
    sizes = [o.buffer.dtype.itemsize for o in operands if _can_shift(o, axis)]
    width = 8 if 2 in sizes else 4
    # Lanes beyond the line compute on arbitrary values, which must not become addresses.
    takes = any(step.function == "take" for step in formula)
    scatters = any(target.strides[axis] != 1 for target in targets)
    return width if 0 < width * sum(sizes) <= _MOST_PACK_BYTES and not (takes or scatters) else 1


def make_loop(
    shape: Shape, axis: int, width: int, operands: Sequence[Operand], target: Operand | None = None
) -> Loop:
    """`target` is the operand whose packs should be aligned, if the loop stores packs."""
    if shape[axis] % width:
        return _RaggedLoop(shape, axis, width, operands, target)
    return Loop(shape, axis, width, operands)


class _RaggedLoop(Loop):
    """A pack starts at element `begin` of its line, and has `room` lanes within it."""

    files = ("layouts", "loading", "ragged")

    def __init__(
        self,
        shape: Shape,
        axis: int,
        width: int,
        operands: Sequence[Operand],
        target: Operand | None,
    ) -> None:
        super().__init__(shape, axis, width, operands)
        self._length, self._target = shape[axis], target
        most_skew = width - 1 if target else 0
        self.shape = (
            *shape[:axis],
            ceil_divide(shape[axis] + most_skew, width),
            *shape[axis + 1 :],
        )

    def coordinates(self, position: str, axes: range) -> list[str]:
        lines = super().coordinates(position, axes)
        if self.axis not in axes:
            return lines
        index, width, add = self.index, self.width, self.signature.add
        length, first = add(index, "line_length", self._length), f"c{self.axis} * {width}"
        if self._target is None:
            lines.append(f"const {index} begin = {first}, end = begin + {width};")
        else:
            terms = [add(index, "skew_offset", self._target.offset % width)] + [
                f"c{axis} * {add(index, f'skew_stride{axis}', stride % width)}"
                for axis, stride in enumerate(self._target.strides)
                if axis != self.axis
            ]
            lines += [
                f"const {index} skew = ({' + '.join(terms)}) % {width};",
                f"const {index} end = {first} + {width} - skew;",
                f"const {index} begin = c{self.axis} ? end - {width} : 0;",
                f"if (begin >= {length}) return;",
            ]
        return [*lines, f"const unsigned room = (end < {length} ? end : {length}) - begin;"]

    def offset(self, name: str, operand: Operand, *, unit: int = 1) -> str:
        return " + ".join(
            f"{'begin' if axis == self.axis else f'c{axis}'} * "
            + self.signature.add(self.index, f"{name}_stride{axis}", stride)
            for axis, stride in enumerate(operand.strides)
        )

    def lane_offset(self, name: str, operand: Operand) -> str:
        offset = self.offset(name, operand)
        if operand.strides[self.axis] == 0:
            return offset
        return f"{offset} + ({self.within_line('lane', '0')}) * {name}_stride{self.axis}"

    def within_line(self, value: str, otherwise: str) -> str:
        return f"lane < room ? {value} : {otherwise}"

    def if_within_line(self, statement: str) -> str:
        return f"if (lane < room) {statement}"

    def _element(self, name: str, operand: Operand, *, writes: bool, is_aliased: bool) -> str:
        c_type = C_TYPES[operand.buffer.dtype]
        pointer = f"{'' if writes else 'const '}{c_type}*{'' if is_aliased else ' __restrict__'}"
        self.signature.add(pointer, name, Address(operand.buffer, operand.offset))
        if not writes and not _can_shift(operand, self.axis):
            return f"{name}[{self.lane_offset(name, operand)}]"
        start = f"{name} + ({self.offset(name, operand)})"
        if writes:
            self.before.append(f"Pack<{c_type}, {self.width}> {name}_pack;")
            self.after.append(f"store_ragged({start}, {name}_pack, room);")
        else:
            self.before.append(
                f"const auto {name}_pack = load_ragged<{self.width}>({start}, room);"
            )
        return f"{name}_pack.lanes[lane]"
