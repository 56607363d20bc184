"""Reduction kernels: a team of threads for each output; see kernels/reduce.cu.

If the outputs are too few to occupy a GPU, each is split over several blocks, and a second
kernel combines their totals. The plan depends on shapes alone, so every GPU adds in one order.
"""

import math

from amptutor.backends.cuda.formulas import SMALL_LOOP, Loop, indent, loads_of, pack_width, spell
from amptutor.backends.cuda.launches import (
    C_TYPES,
    THREADS,
    Address,
    Launch,
    TooManyParametersError,
    block_for,
    ceil_divide,
    next_power_of_two,
)
from amptutor.backends.cuda.maps import load, plan_map
from amptutor.kernels.formulas import COMBINERS, identity, move_operands
from amptutor.kernels.primitives import Buffer, Map, Operand, Reduce, Store
from amptutor.kernels.strides import dense_strides

_WANTED_BLOCKS = 512  # about four for each multiprocessor of an H100
_TURNS = 4  # Each member of a team should have this many packs to load,
_TURNS_WHEN_SPLIT = 16  # and this many before a second launch pays.


def plan_reduce(kernel: Reduce) -> list[Launch]:
    try:
        return _plan(_with_spare_axes(kernel), may_split=True)
    except TooManyParametersError:
        shape, formula = kernel.shape, kernel.formula
        values = Operand(Buffer(math.prod(shape), formula[-1].dtype), dense_strides(shape))
        first = plan_map(Map(shape, formula, (Store(len(formula) - 1, values),)))
        return first + plan_reduce(kernel._replace(formula=(load(values),)))


def add_parts(parts: Buffer, target: Buffer) -> list[Launch]:
    """Sums `parts`, which is several arrays like `target` in a row, and rounds once."""
    shape = (target.size, parts.size // target.size)
    formula = (load(Operand(parts, (1, target.size))),)
    return _plan(Reduce("sum", shape, 1, formula, Operand(target, (1,))), may_split=False)


def _with_spare_axes(kernel: Reduce) -> Reduce:
    """Adds axes of length 1, so that there is at least a kept one and a reduced one."""
    function, shape, kept, formula, target = kernel
    least_kept, least_reduced = (3, 2) if math.prod(shape) < SMALL_LOOP else (1, 1)
    front, middle = max(0, least_kept - kept), max(0, least_reduced - len(shape) + kept)

    def padded(values: tuple[int, ...], fill: int) -> tuple[int, ...]:
        return (fill,) * front + values[:kept] + (fill,) * middle + values[kept:]

    formula = move_operands(formula, lambda o: o._replace(strides=padded(o.strides, 0)))
    target = target._replace(strides=(0,) * front + target.strides)
    return Reduce(function, padded(shape, 1), front + kept, formula, target)


def _runs_along_outputs(kernel: Reduce) -> bool:
    """Whether the largest operand lies closer together along the last kept axis."""

    def size(operand: Operand) -> int:
        return math.prod(n for n, s in zip(kernel.shape, operand.strides, strict=True) if s)

    if (largest := max(loads_of(kernel.formula), key=size, default=None)) is None:
        return False
    return 0 < largest.strides[kernel.kept - 1] < (largest.strides[-1] or math.inf)


def _plan(kernel: Reduce, *, may_split: bool) -> list[Launch]:
    function, shape, kept, formula, target = kernel
    by_column = _runs_along_outputs(kernel)
    axis = kept - 1 if by_column else len(shape) - 1
    width = pack_width(shape, axis, loads_of(formula))
    count = math.prod(shape[:kept]) // (width if by_column else 1)
    length = math.prod(shape[kept:]) // (1 if by_column else width)

    # Neighboring threads must read neighboring memory.
    side_by_side = min(32, next_power_of_two(count)) if by_column else 1
    team = min(THREADS // side_by_side, next_power_of_two(ceil_divide(length, _TURNS)))
    block = block_for(team * count)
    blocks = ceil_divide(count, block // team)
    splits = min(_WANTED_BLOCKS // blocks, length // (team * _TURNS_WHEN_SPLIT))
    team_fields = {
        "size_bits": team.bit_length() - 1,
        "stride_bits": (block // team).bit_length() - 1 if by_column else 0,
    }
    if splits < 2 or not may_split:
        return [_launch(kernel, axis, width, team_fields, (blocks, 1), block)]

    outputs = math.prod(shape[:kept])
    parts = Buffer(splits * outputs, formula[-1].dtype)
    strides = dense_strides(shape[:kept])
    first = kernel._replace(target=Operand(parts, strides))
    read_parts = (load(Operand(parts, (*strides, outputs))),)
    second = Reduce(function, (*shape[:kept], splits), kept, read_parts, target)
    return [
        _launch(first, axis, width, team_fields, (blocks, splits), block),
        *_plan(second, may_split=False),
    ]


def _launch(
    kernel: Reduce, axis: int, width: int, team: dict[str, int], grid: tuple[int, int], block: int
) -> Launch:
    function, shape, kept, formula, target = kernel
    loop = Loop(shape, axis, width, [target, *(step.operand for step in formula if step.operand)])
    add, index, dtype = loop.signature.add, loop.index, formula[-1].dtype
    c_type, stored = C_TYPES[dtype], C_TYPES[target.buffer.dtype]
    # Along a kept axis each lane is an output of its own.
    has_lanes = axis < kept and width > 1
    total = "totals[lane]" if has_lanes else "totals[0]"

    def for_each_total(line: str) -> list[str]:
        return loop.for_each_lane([line]) if has_lanes else [line]

    add("Team", "team", team)
    add(index, "count", math.prod(loop.shape[:kept]))
    add(index, "length", math.prod(loop.shape[kept:]))
    add(c_type, "identity", identity(function, dtype))
    loop.evaluate(formula)
    loop.lanes.append(f"{total} = combine({total}, v{len(formula) - 1});")
    add(f"{stored}*", "out", Address(target.buffer, target.offset))
    add(index, "split_stride", math.prod(shape[:kept]))
    offset = (loop.lane_offset if has_lanes else loop.offset)("out", target)
    combination = spell(COMBINERS[function], dtype, ["a", "b"])
    body = [
        f"const auto combine = []({c_type} a, {c_type} b) -> {c_type} {{ return {combination}; }};",
        f"{index} item = blockIdx.x * static_cast<{index}>(team.per_block()) + team.number();",
        "const bool exists = item < count;",
        *loop.coordinates("item", range(kept)),
        f"{c_type} totals[{width if has_lanes else 1}];",
        *for_each_total(f"{total} = identity;"),
        f"const {index} first = exists ? blockIdx.y * team.size() + team.member() : length;",
        f"for ({index} turn = first; turn < length; turn += gridDim.y * team.size()) {{",
        f"  {index} position = turn;",
        *indent([*loop.coordinates("position", range(kept, len(shape))), *loop.body()]),
        "}",
        "combine_team(totals, team, combine);",
        "if (!exists || team.member() != 0) return;",
        *for_each_total(f"out[blockIdx.y * split_stride + {offset}] = narrow<{stored}>({total});"),
    ]
    return loop.signature.launch(
        "reduce", body, grid=grid, block=block, files=("reduce",), bounds=loop.bounds
    )
