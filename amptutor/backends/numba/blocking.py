"""How a matmul is cut: into blocks that fit the caches, and into tasks for threads."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from amptutor.backends.numba import processor
from amptutor.backends.numba.jobs import (
    Tasks,
    cut,
    tasks_for,
)
from amptutor.backends.numba.matrices import TiledMatmul
from amptutor.backends.numba.packing import WordFormat
from amptutor.backends.numba.tiles import (
    Tile,
    choose_tile,
)
from amptutor.formats.dtypes import bfloat16, int32
from amptutor.kernels.primitives import (
    Buffer,
)
from amptutor.kernels.strides import ceil_divide

LINE_BYTES = 1280  # the most depth in one block
RIGHT_BYTES = 384 * 1024  # of a packed block of the right operand
SUMS_BYTES = 1024 * 1024  # of a task's sums, if they must wait for the next block in depth
_SHORTEST_PART = 2048  # of a depth that is summed in parts


def multiplies_in_pairs() -> bool:
    """Tests say yes on every processor; without the instruction, its exact spelling runs."""
    return processor.has_bfloat16()


class Blocking(NamedTuple):
    word: WordFormat
    tile: Tile
    depth: int  # of a block, in elements
    panel_bytes: int  # of a block's words for the columns of one tile

    @property
    def columns(self) -> int:
        return self.tile.registers * self.word.register


def choose_blocking(product: TiledMatmul, longest_part: int) -> Blocking:
    rows, _, columns = product.sizes
    dtypes = {operand.start.buffer.dtype for operand in (product.left, product.right)}
    dtype = int32 if dtypes == {bfloat16} and multiplies_in_pairs() else dtypes.pop().compute
    word = WordFormat(dtype, (64 if processor.has_wide_registers() else 32) // dtype.itemsize)
    tile, per_word = choose_tile(rows, columns, word.register), 1 + word.is_paired
    words = max(ceil_divide(longest_part, per_word), 1)
    blocks = ceil_divide(words * dtype.itemsize, LINE_BYTES)
    words = ceil_divide(words, blocks * word.register) * word.register
    return Blocking(
        word, tile, words * per_word, words * tile.registers * word.register * dtype.itemsize
    )


def depth_parts(product: TiledMatmul, target: Buffer) -> list[tuple[int, int]]:
    """A small result of a long depth is summed in parts, so that threads can share it."""
    rows, depth, columns = product.sizes
    if product.batch * rows * columns != target.size or product.bias is not None:
        return [(0, depth)]
    return cut(depth, min(depth // _SHORTEST_PART, 2**20 // target.size, 32), unit=32)


def cutter(
    product: TiledMatmul, blocking: Blocking, parts: Tasks, work: int
) -> Callable[[int], Tasks]:
    """Each task packs its own blocks, so the fewer the better. These cuts change no sum."""
    batch, (rows, _, columns) = product.batch, product.sizes
    panels = ceil_divide(columns, blocking.columns)
    fewest_across = ceil_divide(panels, RIGHT_BYTES // blocking.panel_bytes)
    waits = parts[0][1] > blocking.depth

    def tasks(threads: int) -> Tasks:
        wanted = 1 if threads == 1 else min(2 * threads, tasks_for(work))
        matrices = cut(batch, ceil_divide(wanted, len(parts)))
        wanted = ceil_divide(wanted, len(matrices) * len(parts))
        across, down = fewest_across, 1
        while True:
            width, height = ceil_divide(panels, across) * blocking.columns, ceil_divide(rows, down)
            sums_bytes = (height + blocking.tile.rows) * width * blocking.word.dtype.itemsize
            is_too_tall = waits and sums_bytes > SUMS_BYTES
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
