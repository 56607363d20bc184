"""Reduction kernels: a team of threads for each output; see kernels/reduce.cu.

If the outputs are too few to occupy a GPU, each is split over several blocks, and a second
kernel combines their totals. The plan depends on shapes alone, so every GPU adds in one order.
Reductions that read the same array, such as batch norm's two sums, share a loop and its loads.
"""

import math
from collections.abc import Sequence

from amptutor.backends.cuda.formulas import SMALL_LOOP, indent, loads_of, spell
from amptutor.backends.cuda.launches import (
    C_TYPES,
    THREADS,
    Address,
    Launch,
    TooManyParametersError,
    block_for,
    next_power_of_two,
)
from amptutor.backends.cuda.maps import load, plan_map
from amptutor.backends.cuda.ragged import choose_width, make_loop
from amptutor.kernels.formulas import COMBINERS, identity, move_operands
from amptutor.kernels.kernel_list import join_formulas
from amptutor.kernels.primitives import Buffer, Map, Operand, Reduce, Store
from amptutor.kernels.strides import ceil_divide, dense_strides

_WANTED_BLOCKS = 512  # about four for each multiprocessor of an H100
_TURNS = 4  # Each member of a team should have this many packs to load,
_TURNS_WHEN_SPLIT = 16  # and this many before a second launch pays.
# What shares a loop must fit a thread's registers and a launch's parameters,
_MOST_SHARING, _LONGEST_SHARED = 3, 16
_MOST_TOTAL_BYTES = 96  # and its totals must fit the shared memory of `combine_team`.


def plan_reduce(kernel: Reduce) -> list[Launch]:
    try:
        return _plan([_with_spare_axes(kernel)], may_split=True)
    except TooManyParametersError:
        shape, formula = kernel.shape, kernel.formula
        values = Operand(Buffer(math.prod(shape), formula[-1].dtype), dense_strides(shape))
        first = plan_map(Map(shape, formula, (Store(len(formula) - 1, values),)))
        return first + plan_reduce(kernel._replace(formula=(load(values),)))


def sharing_groups(kernels: Sequence[Reduce]) -> list[list[Reduce]]:
    """Independent reductions, grouped where they loop alike over the same array."""
    groups: list[list[Reduce]] = []
    latest: dict[tuple[object, ...], list[Reduce]] = {}
    for kernel in kernels:
        pays = math.prod(kernel.shape) >= SMALL_LOOP and len(kernel.formula) <= _LONGEST_SHARED
        loads = [o for o in loads_of(kernel.formula) if pays and all(o.strides)]
        padded, dtype = _with_spare_axes(kernel), kernel.formula[-1].dtype
        axis, width = _walk(padded)
        keys = [(*kernel[:3], dtype, axis, width, operand) for operand in loads]
        room = _MOST_TOTAL_BYTES // (dtype.itemsize * (width if axis < padded.kept else 1))
        group = next((latest[key] for key in keys if key in latest), [])
        if not 0 < len(group) < min(room, _MOST_SHARING):
            groups.append(group := [])
        group.append(kernel)
        latest |= dict.fromkeys(keys, group)
    return groups


def plan_together(group: Sequence[Reduce]) -> list[Launch]:
    """One loop for one of the `sharing_groups`. Each result has the bits that it would alone."""
    if len(group) == 1:
        return plan_reduce(group[0])
    return _plan([_with_spare_axes(kernel) for kernel in group], may_split=True)


def add_parts(parts: Buffer, target: Buffer) -> list[Launch]:
    """Sums `parts`, which is several arrays like `target` in a row, and rounds once."""
    shape = (target.size, parts.size // target.size)
    formula = (load(Operand(parts, (1, target.size))),)
    return _plan([Reduce("sum", shape, 1, formula, Operand(target, (1,)))], may_split=False)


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


def _walk(kernel: Reduce) -> tuple[int, int]:
    """The axis along which a thread takes a pack, and the pack's width."""
    axis = kernel.kept - 1 if _runs_along_outputs(kernel) else len(kernel.shape) - 1
    return axis, choose_width(kernel.shape, axis, kernel.formula)


def _plan(kernels: Sequence[Reduce], *, may_split: bool) -> list[Launch]:
    """The kernels differ only in their formulas and targets."""
    function, shape, kept, *_ = kernels[0]
    axis, width = _walk(kernels[0])
    by_column = axis < kept
    packs = (*shape[:axis], ceil_divide(shape[axis], width), *shape[axis + 1 :])
    count, length = math.prod(packs[:kept]), math.prod(packs[kept:])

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
        return [_launch(kernels, axis, width, team_fields, (blocks, 1), block)]

    outputs, strides = math.prod(shape[:kept]), dense_strides(shape[:kept])
    first, second = [], []
    for kernel in kernels:
        parts = Buffer(splits * outputs, kernel.formula[-1].dtype)
        first.append(kernel._replace(target=Operand(parts, strides)))
        read_parts = (load(Operand(parts, (*strides, outputs))),)
        second.append(Reduce(function, (*shape[:kept], splits), kept, read_parts, kernel.target))
    return [
        _launch(first, axis, width, team_fields, (blocks, splits), block),
        *_plan(second, may_split=False),
    ]


def _launch(
    kernels: Sequence[Reduce],
    axis: int,
    width: int,
    team: dict[str, int],
    grid: tuple[int, int],
    block: int,
) -> Launch:
    function, shape, kept, *_ = kernels[0]
    formula, results = join_formulas([kernel.formula for kernel in kernels])
    targets = [kernel.target for kernel in kernels]
    operands = [*targets, *(step.operand for step in formula if step.operand)]
    loop = make_loop(shape, axis, width, operands)
    add, index, dtype = loop.signature.add, loop.index, formula[results[0]].dtype
    c_type = C_TYPES[dtype]
    # Along a kept axis each lane is an output of its own.
    has_lanes = axis < kept and width > 1
    lanes = width if has_lanes else 1

    def for_each_total(lines: list[str]) -> list[str]:
        return loop.for_each_lane(lines) if has_lanes else lines

    add("Team", "team", team)
    add(index, "count", math.prod(loop.shape[:kept]))
    add(index, "length", math.prod(loop.shape[kept:]))
    add(c_type, "identity", identity(function, dtype))
    add(index, "split_stride", math.prod(shape[:kept]))
    loop.evaluate(formula)
    starts, stores = [], []
    for number, (result, target) in enumerate(zip(results, targets, strict=True)):
        total, stored = (
            f"totals[{number * lanes}{' + lane' * has_lanes}]",
            C_TYPES[target.buffer.dtype],
        )
        out = add(f"{stored}*", f"out{number}", Address(target.buffer, target.offset))
        offset = (loop.lane_offset if has_lanes else loop.offset)(out, target)
        starts.append(f"{total} = identity;")
        value = loop.within_line(f"v{result}", "identity")
        loop.lanes.append(f"{total} = combine({total}, {value});")
        store = f"{out}[blockIdx.y * split_stride + {offset}] = narrow<{stored}>({total});"
        stores.append(loop.if_within_line(store) if has_lanes else store)
    combination = spell(COMBINERS[function], dtype, ["a", "b"])
    body = [
        f"const auto combine = []({c_type} a, {c_type} b) -> {c_type} {{ return {combination}; }};",
        f"{index} item = blockIdx.x * static_cast<{index}>(team.per_block()) + team.number();",
        "const bool exists = item < count;",
        *loop.coordinates("item", range(kept)),
        f"{c_type} totals[{len(kernels) * lanes}];",
        *for_each_total(starts),
        f"const {index} first = exists ? blockIdx.y * team.size() + team.member() : length;",
        f"for ({index} turn = first; turn < length; turn += gridDim.y * team.size()) {{",
        f"  {index} position = turn;",
        *indent([*loop.coordinates("position", range(kept, len(shape))), *loop.body()]),
        "}",
        "combine_team(totals, team, combine);",
        "if (!exists || team.member() != 0) return;",
        *for_each_total(stores),
    ]
    return loop.signature.launch(
        "reduce", body, grid=grid, block=block, files=("reduce", *loop.files), bounds=loop.bounds
    )
