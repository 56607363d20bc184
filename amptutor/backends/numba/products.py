"""One kernel for matmuls and all three convolutions.

An operand is a buffer and two tables of offsets, and its element (i, j) lies at their sum. So the
patches of an image are a matrix like any other, and are never unfolded whole. BLAS cannot do that,
nor round and add in the same pass, nor share our threads.

A task packs a block of the right operand into the second-level cache. Then it packs one strip of
the left operand after another, and multiplies the two tile by tile.
"""

import numpy as np

from amptutor.backends.numba import processor
from amptutor.backends.numba.blocking import (
    LINE_BYTES,
    RIGHT_BYTES,
    SUMS_BYTES,
    choose_blocking,
    cutter,
    depth_parts,
)
from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Job,
    Tasks,
    Wave,
)
from amptutor.backends.numba.maps import map_job
from amptutor.backends.numba.matrices import IndexedMatrices, TiledMatmul, line
from amptutor.backends.numba.packing import copier, density, transposer
from amptutor.backends.numba.prefetching import aimer
from amptutor.backends.numba.reductions import plan_reduce
from amptutor.backends.numba.storage import itemsize, storage
from amptutor.backends.numba.tiles import (
    Destination,
    exact_multiplier,
    finisher,
    multiplier,
)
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

_LINE_STRIDE = LINE_BYTES + 64  # with room for a whole register after the last word
# Where the left operand's rows are neighbors in memory, a tall strip of them is packed, so that
# long runs are read. It lies in panels, each a whole number of tiles.
_TALL_STRIP, _PANEL_ROWS = 192, 48
_LEFT_BYTES = _TALL_STRIP * _LINE_STRIDE
SCRATCH_BYTES = 4096 + RIGHT_BYTES + _LEFT_BYTES + SUMS_BYTES
_PRODUCTS_PER_ELEMENT = 24  # as many as take the time of one element of a map
# The dot-product instruction flushes subnormals to zero. None can arise from two normal bfloat16
# values whose biased exponents add up to this: their product is a multiple of 2^-126.
_SAFE_EXPONENTS = 2 * (127 + 7) - 126

_KERNEL = f"""\
right_least, left_least, last_tile, streams = scratch, scratch + 64, scratch + 128, scratch + 2048
packed_right = scratch + 4096
packed_left = packed_right + {RIGHT_BYTES}
sums = packed_left + {_LEFT_BYTES}
panels = quotient(end_column - first_column + tile_columns - 1, tile_columns)
for matrix in range(first_matrix, end_matrix):
    left, right = left_start + matrix * left_step, right_start + matrix * right_step
    store(right_least, None, splat_int32(ones))
    store(left_least, None, splat_int32(ones))
    for start in range(first_depth, max(end_depth, first_depth + 1), block_depth):
        end = min(start + block_depth, end_depth)
        words = quotient(end - start + per_word - 1, per_word)
        if transpose:
            panel, lane = packed_right, 0
            for column in range(first_column, end_column, register):
                last = min(column + register, end_column)
                call(pack_right, right, column, last, start, end, packed_left, right_least)
                call_address(transpose, packed_left, {_LINE_STRIDE}, panel + lane, line, words)
                lane += register * size
                if lane == line:
                    panel, lane = panel + panel_bytes, 0
        else:
            call(pack_right, right, start, end, first_column, end_column, packed_right, right_least)
        right_exponent = least_exponent(load_int32(right_least, None))

        tile = sums
        for top in range(first_row, end_row, strip):
            bottom = min(top + strip, end_row)
            if top == first_row or not is_tall:
                position, count, height = bottom, strip, strip
                if is_tall:
                    position, count, height = end, end - start, end_row - first_row
                turns = quotient(height + tile_rows - 1, tile_rows) * panels * max(words, 1)
                call(aim_first, matrix, position, count, turns, streams)
                call(aim_second, matrix, position, count, turns, streams + 16)
            if is_tall:
                call(pack_left, left, start, end, top, bottom, packed_left, left_least)
            else:
                call(pack_left, left, top, bottom, start, end, packed_left, left_least)
            exponent = least_exponent(load_int32(left_least, None))
            is_normal = exponent > 0 and right_exponent > 0
            is_safe = is_normal and exponent + right_exponent >= {_SAFE_EXPONENTS}
            multiply = fast_multiply if is_safe else exact_multiply
            for row in range(top, bottom, tile_rows):
                number = quotient(row - top, {_PANEL_ROWS})
                within = row - top - number * {_PANEL_ROWS}
                rows = packed_left + number * left_panel_bytes + within * row_bytes
                panel = packed_right
                for column in range(first_column, end_column, tile_columns):
                    initial = tile if start > first_depth else zeros
                    result = tile if end < end_depth else last_tile
                    call(multiply, rows, panel, words, initial, result, streams)
                    if end == end_depth:
                        last = min(row + tile_rows, bottom)
                        live = min(tile_columns, end_column - column)
                        call(finish, result, matrix, row, last, column, live, shift)
                    panel += panel_bytes
                    tile += line * tile_rows
"""


def _job(product: TiledMatmul, destination: Destination, parts: Tasks) -> Job:
    left, right, (rows, depth, columns) = product.left, product.right, product.sizes
    word, tile, block_depth, panel_bytes = blocking = choose_blocking(product, parts[0][1])
    size, per_word, register = word.dtype.itemsize, 1 + word.is_paired, word.register
    stored_left, stored_right = storage(left.start.buffer), storage(right.start.buffer)
    line_bytes = blocking.columns * size

    # Each operand is read along the axis on which its elements are neighbors.
    is_tall = density(left.first, register) > density(left.second, register)
    if is_tall:
        left_strides, left_panel_bytes = (
            (size, _PANEL_ROWS * size),
            _PANEL_ROWS * size * block_depth // per_word,
        )
        panel = (_PANEL_ROWS, left_panel_bytes)
        pack_left = copier(
            stored_left, word, left.second, left.first, stride=_PANEL_ROWS * size, panel=panel
        )
    else:
        left_strides, left_panel_bytes = (_LINE_STRIDE, size), 0
        pack_left = copier(stored_left, word, left.first, left.second, stride=_LINE_STRIDE)
    transposes = density(right.first, register) > density(right.second, register)
    if transposes:
        pack_right = copier(stored_right, word, right.second, right.first, stride=_LINE_STRIDE)
    else:
        panel = (blocking.columns, panel_bytes)
        pack_right = copier(
            stored_right, word, right.first, right.second, stride=line_bytes, panel=panel
        )
    exact = (exact_multiplier if word.is_paired else multiplier)(word, tile, left_strides)
    fast = multiplier(word, tile, left_strides) if processor.has_bfloat16() else exact

    # What comes next from memory: a later strip's operand and result, or a later block's operands.
    if is_tall:
        streams = [left._replace(first=left.second, second=left.first), right]
    else:
        result = HostAddress(destination.target)
        streams = [
            left,
            IndexedMatrices(result, destination.step, destination.rows, line(columns, 1)),
        ]

    axes = ("matrix", "row", "column", "depth")
    table = ArgumentTable(*(f"{end}_{axis}" for axis in axes for end in ("first", "end")), "shift")
    for name, argument in {
        "left_start": left.start,
        "left_step": left.step * itemsize(left.start.buffer),
        "right_start": right.start,
        "right_step": right.step * itemsize(right.start.buffer),
        "pack_left": pack_left,
        "pack_right": pack_right,
        "transpose": transposer(word) if transposes else 0,
        "exact_multiply": exact,
        "fast_multiply": fast,
        "aim_first": aimer(streams[0]),
        "aim_second": aimer(streams[1]),
        "finish": finisher(destination, tile, register),
        "block_depth": block_depth,
        "per_word": per_word,
        "register": register,
        "size": size,
        "line": line_bytes,
        "panel_bytes": panel_bytes,
        "strip": _TALL_STRIP if is_tall else 2 * tile.rows,
        "is_tall": int(is_tall),
        "left_panel_bytes": left_panel_bytes,
        "row_bytes": left_strides[0],
        "tile_rows": tile.rows,
        "tile_columns": blocking.columns,
        "zeros": np.zeros(tile.rows * line_bytes, np.uint8),
        "ones": np.full(1, -1),
    }.items():
        table.add(name, argument)  # type: ignore[arg-type]
    work = product.batch * (rows + 8) * depth * max(columns, register) // _PRODUCTS_PER_ELEMENT
    source = table.source(_KERNEL.splitlines(), width=16)
    return Job(source, tuple(table.arguments), cutter(product, blocking, parts, work), work)


def plan_product(product: TiledMatmul, kernel: FusedEpilogue) -> list[Wave]:
    target = kernel.contraction.target
    parts = [(*part, i * target.size) for i, part in enumerate(depth_parts(product, target))]
    rows, step = product.target_rows, product.target_step
    if len(parts) == 1:
        extras = (product.bias, product.bias_step, kernel.addend, kernel.relu, kernel.gate)
        return [[_job(product, Destination(target, rows, step, kernel.dtype, *extras), parts)]]
    dtype = target.dtype.compute
    partial = Buffer(len(parts) * target.size, dtype)
    load = Instruction("load", dtype, (), Operand(partial, (1, target.size)))
    total = Reduce("sum", (target.size, len(parts)), 1, (load,), Operand(target, (1,)))
    is_plain = kernel == plain(kernel.contraction)
    return [
        [_job(product, Destination(partial, rows, step, dtype), parts)],
        *plan_reduce(total, may_split=False),
        *([] if is_plain else [[map_job(epilogue_map(kernel))]]),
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
        before = [[map_job(copy_map((columns,), strided, bias))]]
    product = TiledMatmul(
        batch,
        matrices(left, rows, depth),
        matrices(right, depth, columns),
        target_rows=line(rows, columns),
        target_step=rows * columns,
        bias=bias and HostAddress(bias.buffer, bias.offset),
    )
    return before + plan_product(product, kernel)
