"""One kernel for matmuls and all three convolutions.

An operand is a buffer and two tables of offsets, and its element (i, j) lies at their sum. So the
patches of an image are a matrix like any other, and are never unfolded whole. BLAS cannot do that,
nor round and add in the same pass, nor share our threads.

A task packs a block of the right operand into the second-level cache. Then it packs one strip of
the left operand after another, and multiplies the two tile by tile.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from amptutor.backends.numba import processor
from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Job,
    Tasks,
    Wave,
    ceil_divide,
    cut,
    tasks_for,
)
from amptutor.backends.numba.maps import map_job
from amptutor.backends.numba.packing import WordFormat, copier, density, transposer
from amptutor.backends.numba.reductions import plan_reduce
from amptutor.backends.numba.storage import itemsize, storage
from amptutor.backends.numba.tiles import (
    Destination,
    Tile,
    choose_tile,
    exact_multiplier,
    finisher,
    multiplier,
)
from amptutor.formats.dtypes import HostArray, bfloat16, int32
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

_LINE_BYTES = 1280  # the most depth in one block
_LINE_STRIDE = _LINE_BYTES + 64  # with room for a whole register after the last word
_STRIP = 48  # rows; every tile's rows divide it
_TALL_STRIP = 192  # if rows are neighbors in memory, so that long runs are read
_RIGHT_BYTES = 384 * 1024
_SUMS_BYTES = 1024 * 1024  # which wait for the next block in depth
_LEFT_BYTES = _TALL_STRIP * _LINE_STRIDE
SCRATCH_BYTES = 4096 + _RIGHT_BYTES + _LEFT_BYTES + _SUMS_BYTES
_SHORTEST_PART = 2048  # of a depth that is summed in parts
_PRODUCTS_PER_ELEMENT = 24  # as many as take the time of one element of a map
# The dot-product instruction flushes subnormals to zero. None can arise from two normal bfloat16
# values whose biased exponents add up to this: their product is a multiple of 2^-126.
_SAFE_EXPONENTS = 2 * (127 + 7) - 126

_KERNEL = f"""\
packed_right = scratch + 4096
packed_left = packed_right + {_RIGHT_BYTES}
sums = packed_left + {_LEFT_BYTES}
for matrix in range(first_matrix, end_matrix):
    left, right = left_start + matrix * left_step, right_start + matrix * right_step
    store(scratch, None, splat_int32(ones))
    store(scratch + 64, None, splat_int32(ones))
    for start in range(first_depth, max(end_depth, first_depth + 1), block_depth):
        end = min(start + block_depth, end_depth)
        words = quotient(end - start + per_word - 1, per_word)
        if transpose:
            panel, lane = packed_right, 0
            for column in range(first_column, end_column, register):
                last = min(column + register, end_column)
                call(pack_right, right, column, last, start, end, packed_left, scratch)
                call_address(transpose, packed_left, {_LINE_STRIDE}, panel + lane, line, words)
                lane += register * size
                if lane == line:
                    panel, lane = panel + panel_bytes, 0
        else:
            call(pack_right, right, start, end, first_column, end_column, packed_right, scratch)
        right_exponent = least_exponent(load_int32(scratch, None))

        tile = sums
        for top in range(first_row, end_row, strip):
            bottom = min(top + strip, end_row)
            if strip_bytes:
                call(pack_left, left, start, end, top, bottom, packed_left, scratch + 64)
            else:
                call(pack_left, left, top, bottom, start, end, packed_left, scratch + 64)
            exponent = least_exponent(load_int32(scratch + 64, None))
            is_normal = exponent > 0 and right_exponent > 0
            is_safe = is_normal and exponent + right_exponent >= {_SAFE_EXPONENTS}
            multiply = fast_multiply if is_safe else exact_multiply
            for row in range(top, bottom, tile_rows):
                strips = quotient(row - top, {_STRIP})
                within = row - top - strips * {_STRIP}
                rows = packed_left + strips * strip_bytes + within * row_bytes
                panel = packed_right
                for column in range(first_column, end_column, tile_columns):
                    initial = tile if start > first_depth else zeros
                    result = tile if end < end_depth else scratch + 128
                    call(multiply, rows, panel, words, initial, result)
                    if end == end_depth:
                        last = min(row + tile_rows, bottom)
                        live = min(tile_columns, end_column - column)
                        call(finish, result, matrix, row, last, column, live, shift)
                    panel += panel_bytes
                    tile += line * tile_rows
"""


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

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, depth and columns."""
        return len(self.left.first), len(self.right.first), len(self.right.second)


def line(length: int, stride: int) -> HostArray:
    return np.arange(length, dtype=np.int64) * stride


def multiplies_in_pairs() -> bool:
    """Tests say yes on every processor; without the instruction, its exact spelling runs."""
    return processor.has_bfloat16()


class _Blocking(NamedTuple):
    word: WordFormat
    tile: Tile
    depth: int  # of a block, in elements
    panel_bytes: int  # of a block's words for the columns of one tile

    @property
    def columns(self) -> int:
        return self.tile.registers * self.word.register


def _blocking(product: TiledMatmul, longest_part: int) -> _Blocking:
    rows, _, columns = product.sizes
    dtypes = {operand.start.buffer.dtype for operand in (product.left, product.right)}
    dtype = int32 if dtypes == {bfloat16} and multiplies_in_pairs() else dtypes.pop().compute
    word = WordFormat(dtype, (64 if processor.has_wide_registers() else 32) // dtype.itemsize)
    tile, per_word = choose_tile(rows, columns, word.register), 1 + word.is_paired
    words = max(ceil_divide(longest_part, per_word), 1)
    blocks = ceil_divide(words * dtype.itemsize, _LINE_BYTES)
    words = ceil_divide(words, blocks * word.register) * word.register
    return _Blocking(
        word, tile, words * per_word, words * tile.registers * word.register * dtype.itemsize
    )


def _parts(product: TiledMatmul, target: Buffer) -> list[tuple[int, int]]:
    """A small result of a long depth is summed in parts, so that threads can share it."""
    rows, depth, columns = product.sizes
    if product.batch * rows * columns != target.size or product.bias is not None:
        return [(0, depth)]
    return cut(depth, min(depth // _SHORTEST_PART, 2**20 // target.size, 32), unit=32)


def _cutter(
    product: TiledMatmul, blocking: _Blocking, parts: Tasks, work: int
) -> Callable[[int], Tasks]:
    """Each task packs its own blocks, so the fewer the better. These cuts change no sum."""
    batch, (rows, _, columns) = product.batch, product.sizes
    panels = ceil_divide(columns, blocking.columns)
    fewest_across = ceil_divide(panels, _RIGHT_BYTES // blocking.panel_bytes)
    waits = parts[0][1] > blocking.depth

    def tasks(threads: int) -> Tasks:
        wanted = 1 if threads == 1 else min(2 * threads, tasks_for(work))
        matrices = cut(batch, ceil_divide(wanted, len(parts)))
        wanted = ceil_divide(wanted, len(matrices) * len(parts))
        across, down = fewest_across, 1
        while True:
            width, height = ceil_divide(panels, across) * blocking.columns, ceil_divide(rows, down)
            sums_bytes = (height + blocking.tile.rows) * width * blocking.word.dtype.itemsize
            is_too_tall = waits and sums_bytes > _SUMS_BYTES
            is_uneven = wanted > 1 and across * down < 4 * threads and across * down % wanted
            if not is_too_tall and across * down >= wanted and not is_uneven:
                break
            if is_too_tall or height > width or across >= panels:
                down += 1
            else:
                across += 1
        spans = (cut(rows, down, blocking.tile.rows), cut(columns, across, blocking.columns))
        return [(*m, *r, *c, *d) for d, m, r, c in itertools.product(parts, matrices, *spans)]

    return tasks


def _job(product: TiledMatmul, destination: Destination, parts: Tasks) -> Job:
    left, right, (rows, depth, columns) = product.left, product.right, product.sizes
    word, tile, block_depth, panel_bytes = blocking = _blocking(product, parts[0][1])
    size, per_word, register = word.dtype.itemsize, 1 + word.is_paired, word.register
    stored_left, stored_right = storage(left.start.buffer), storage(right.start.buffer)
    line_bytes = blocking.columns * size

    # Each operand is read along the axis on which its elements are neighbors.
    is_tall = density(left.first, register) > density(left.second, register)
    if is_tall:
        left_strides, strip_bytes = (size, _STRIP * size), _STRIP * size * block_depth // per_word
        panel = (_STRIP, strip_bytes)
        pack_left = copier(
            stored_left, word, left.second, left.first, stride=_STRIP * size, panel=panel
        )
    else:
        left_strides, strip_bytes = (_LINE_STRIDE, size), 0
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
        "finish": finisher(destination, tile, register),
        "block_depth": block_depth,
        "per_word": per_word,
        "register": register,
        "size": size,
        "line": line_bytes,
        "panel_bytes": panel_bytes,
        "strip": _TALL_STRIP if is_tall else 2 * tile.rows,
        "strip_bytes": strip_bytes,
        "row_bytes": left_strides[0],
        "tile_rows": tile.rows,
        "tile_columns": blocking.columns,
        "zeros": np.zeros(tile.rows * line_bytes, np.uint8),
        "ones": np.full(1, -1),
    }.items():
        table.add(name, argument)  # type: ignore[arg-type]
    work = product.batch * (rows + 8) * depth * max(columns, register) // _PRODUCTS_PER_ELEMENT
    source = table.source(_KERNEL.splitlines(), width=16)
    return Job(source, tuple(table.arguments), _cutter(product, blocking, parts, work), work)


def plan_product(product: TiledMatmul, kernel: FusedEpilogue) -> list[Wave]:
    target = kernel.contraction.target
    parts = [(*part, i * target.size) for i, part in enumerate(_parts(product, target))]
    rows, step = product.target_rows, product.target_step
    if len(parts) == 1:
        extras = (product.bias, product.bias_step, kernel.addend, kernel.relu)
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
