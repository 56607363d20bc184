"""One kernel for matmuls and all three convolutions.

An operand is a buffer and two tables of offsets, and its element (i, j) lies at their sum. So the
patches of an image are a matrix like any other, and are never unfolded. BLAS cannot do that, nor
round and add in the same pass, nor share our threads.

A tile of the result stays in registers while a panel of the right operand, packed to fit the
first-level cache, streams past.
"""

import itertools
from typing import NamedTuple

import numpy as np

from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Job,
    Wave,
    ceil_divide,
    cut,
    tasks_for,
)
from amptutor.backends.numba.loops import plan_map, plan_reduce
from amptutor.backends.numba.native import has_wide_registers
from amptutor.formats.dtypes import DType, HostArray, bfloat16, float16, float32
from amptutor.kernels.formulas import epilogue_map
from amptutor.kernels.kernel_list import copy_map
from amptutor.kernels.primitives import (
    Buffer,
    Convolution,
    FusedEpilogue,
    Instruction,
    Matmul,
    Operand,
    Reduce,
)

_PANEL_BYTES = 32 * 1024
_MOST_ROWS = 768  # of one task, whose sums wait in the second-level cache between panels
SCRATCH_BYTES = _PANEL_BYTES + (_MOST_ROWS + 16) * 256
_ROUNDINGS = {float16: 1, bfloat16: 2}
_PRODUCTS_PER_ELEMENT = 24  # as many as take the time of one element of a map

_KERNEL = """\
zero = splat_{dtype}({zero})
sums = scratch + {panel_bytes}
for matrix in range(first_matrix, end_matrix):
    left = left_start + matrix * left_step
    right = right_start + matrix * right_step
    for column in range(first_column, end_column, {columns}):
        live = min(end_column - column, {columns})
        for start in range(first_depth, max(end_depth, first_depth + 1), {panel_depth}):
            depth = min(end_depth - start, {panel_depth})
            depths = right_depths + 8 * start
            for lane in range(0, live, {narrow}):
                panel = scratch + {size} * lane
                offsets = right_columns + 8 * (column + lane)
                count = min(live - lane, {narrow})
                done = 0
                if integer(offsets + 8 * (count - 1)) - integer(offsets) == {size} * (count - 1):
                    line = right + integer(offsets)
                    for d in range(depth):
                        values = narrow_load_{dtype}(line + integer(depths + 8 * d), count)
                        store(panel + {line} * d, None, values)
                    continue
                if is_dense_in_depth and count == {narrow}:
                    done = depth - depth % {narrow}
                    for d in range(0, done, {narrow}):
                        line = right + integer(depths + 8 * d)
                        narrow_transpose_{dtype}(line, offsets, panel + {line} * d, {line})
                spread = narrow_load_int64(offsets, count)
                for d in range(done, depth):
                    places = add_(spread, narrow_counting(right + integer(depths + 8 * d), 0))
                    store(panel + {line} * d, None, narrow_load_{dtype}(places, count))

            depths = left_depths + 8 * start
            for row in range(first_row, end_row, {rows}):
                tile = sums + {line} * (row - first_row)
                a# = left + integer(left_rows + 8 * min(row + #, end_row - 1))
                s# = zero
                if start > first_depth:
                    s# = load_{dtype}(tile + {line} * #, None)
                for d in range(depth):
                    b = load_{dtype}(scratch + {line} * d, None)
                    offset = integer(depths + 8 * d)
                    s# = multiply_add(splat_{dtype}(a# + offset), b, s#)
                store(tile + {line} * #, None, s#)

        added = zero
        if bias:
            added = load_{dtype}(bias + matrix * bias_step + {size} * column, live)
        for row in range(first_row, end_row):
            offset = matrix * target_step + integer(target_rows + 8 * row) + {size} * column
            value = add_(load_{dtype}(sums + {line} * (row - first_row), None), added)
            for turn in range(2 if addend else 1):
                if turn:
                    value = add_(value, load_{dtype}(addend + offset, live))
                {rounding}
            if relu:
                value = maximum_(value, zero)
            store(target + shift + offset, live, value)
"""
_ROUND = """\
if rounding == 1:
                    value = round_float16_(value)
                elif rounding == 2:
                    value = round_bfloat16_(value)"""


class IndexedMatrices(NamedTuple):
    """Element (i, j) of matrix m is at `m * step + first[i] + second[j]`, counted from `start`."""

    start: HostAddress
    step: int
    first: HostArray
    second: HostArray


class TiledMatmul(NamedTuple):
    batch: int
    left: IndexedMatrices  # rows by depth
    right: IndexedMatrices  # depth by columns
    target_rows: HostArray  # Its columns are neighbors.
    target_step: int
    bias: HostAddress | None = None
    bias_step: int = 0


def line(length: int, stride: int) -> HostArray:
    return np.arange(length, dtype=np.int64) * stride


def _tile(dtype: DType, columns: int) -> tuple[int, int, int]:
    """Rows and columns that fill the registers, and the lanes of one register."""
    register = (64 if has_wide_registers() else 32) // dtype.itemsize
    widths = (4, 2, 1) if has_wide_registers() else (2, 1)
    # A narrow tile loads more for each product, so it must save more than that in padding.
    registers = min(widths, key=lambda n: ceil_divide(columns, n * register) * (n + 0.3))
    return 6 if registers == widths[0] else 8, registers * register, register


def _tasks(
    product: TiledMatmul, tile: tuple[int, int, int], work: int, may_split: bool
) -> list[tuple[int, ...]]:
    """Each task packs its own panels, so rows are cut last, and depth only if it is long."""
    rows, depth, columns = len(product.left.first), *map(len, product.right[2:])
    matrices = cut(product.batch, pieces := tasks_for(work))
    pieces //= len(matrices)
    down = cut(rows, ceil_divide(rows, _MOST_ROWS), tile[0])
    across = cut(columns, ceil_divide(pieces, len(down)), tile[1])
    pieces //= len(across)
    deep = cut(depth, min(pieces // len(down), depth // 1024) * may_split)
    down = cut(rows, max(len(down), min(pieces // len(deep), rows // 96)), tile[0])
    return [
        (*m, *r, *c, *d, part)
        for (part, d), m, r, c in itertools.product(enumerate(deep), matrices, down, across)
    ]


def plan_product(product: TiledMatmul, kernel: FusedEpilogue) -> list[Wave]:
    left, right, target = product.left, product.right, kernel.contraction.target
    dtype = target.dtype.compute
    size, (rows, depth, columns) = dtype.itemsize, (len(left.first), *map(len, right[2:]))
    tile_rows, tile_columns, register = tile = _tile(dtype, columns)
    work = product.batch * (rows + 8) * depth * max(columns, register) // _PRODUCTS_PER_ELEMENT
    may_split = product.batch * rows * columns == target.size and product.bias is None
    tasks = _tasks(product, tile, work, may_split)
    parts = tasks[-1][-1] + 1
    written = target if parts == 1 else Buffer(parts * target.size, dtype)
    finish = kernel if parts == 1 else FusedEpilogue(kernel.contraction, dtype, None, relu=False)

    ranges = (
        f"{end}_{axis}" for axis in ("matrix", "row", "column", "depth") for end in ("first", "end")
    )
    signature = ArgumentTable(*ranges, "shift")
    for name, argument in {
        "left_start": left.start,
        "left_step": left.step * size,
        "left_rows": left.first * size,
        "left_depths": left.second * size,
        "right_start": right.start,
        "right_step": right.step * size,
        "right_depths": right.first * size,
        "right_columns": right.second * size,
        "is_dense_in_depth": int(np.all(np.diff(right.first) == 1)),
        "target": HostAddress(written),
        "target_step": product.target_step * size,
        "target_rows": product.target_rows * size,
        "bias": product.bias or 0,
        "bias_step": product.bias_step * size,
        "rounding": _ROUNDINGS.get(finish.dtype, 0),
        "addend": HostAddress(finish.addend) if finish.addend else 0,
        "relu": int(finish.relu),
    }.items():
        signature.add(name, argument)  # type: ignore[arg-type]
    text = _KERNEL.format(
        dtype=dtype,
        size=size,
        rows=tile_rows,
        columns=tile_columns,
        narrow=register,
        line=tile_columns * size,
        panel_bytes=_PANEL_BYTES,
        panel_depth=_PANEL_BYTES // (tile_columns * size),
        zero=signature.slot(bytes(8)),
        rounding=_ROUND if dtype is float32 else "",
    )
    # A line with a # stands once for each row of the tile.
    body = [
        s.replace("#", str(i))
        for s in text.splitlines()
        for i in range(tile_rows if "#" in s else 1)
    ]
    tasks = [(*task[:-1], task[-1] * target.size * size) for task in tasks]
    job = Job(
        signature.source(body, tile_columns, register), tuple(signature.arguments), tasks, work
    )
    if parts == 1:
        return [[job]]
    load = Instruction("load", dtype, (), Operand(written, (1, target.size)))
    total = Reduce("sum", (target.size, parts), 1, (load,), Operand(target, (1,)))
    is_plain = kernel == plain(kernel.contraction)
    return [
        [job],
        *plan_reduce(total, may_split=False),
        *([] if is_plain else [[plan_map(epilogue_map(kernel))]]),
    ]


def plain(contraction: Matmul | Convolution) -> FusedEpilogue:
    return FusedEpilogue(contraction, contraction.target.dtype, None, relu=False)


def plan_matmul(matmul: Matmul, kernel: FusedEpilogue) -> list[Wave]:
    batch, rows, columns, depth, left, right, bias, _ = matmul

    def matrices(operand: Operand, first: int, second: int) -> IndexedMatrices:
        step, down, across = operand.strides
        start = HostAddress(operand.buffer, operand.offset)
        return IndexedMatrices(start, step, line(first, down), line(second, across))

    before: list[Wave] = []
    if bias is not None and columns > 1 and bias.strides != (1,):
        strided, bias = bias, Operand(Buffer(columns, bias.buffer.dtype), (1,))
        before = [[plan_map(copy_map((columns,), strided, bias))]]
    product = TiledMatmul(
        batch,
        matrices(left, rows, depth),
        matrices(right, depth, columns),
        target_rows=line(rows, columns),
        target_step=rows * columns,
        bias=bias and HostAddress(bias.buffer, bias.offset),
    )
    return before + plan_product(product, kernel)
