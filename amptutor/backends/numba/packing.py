"""Copies a block of a matmul's operand into the layout and the format that its tiles read.

The unit of a packed block is a word: a float32, a float64, or a pair of bfloat16 values that are
neighbors in depth. Half values that are not paired are widened here, once for a whole block.
"""

import functools
from typing import NamedTuple

import numpy as np

from amptutor.backends.numba.jobs import ArgumentTable, Subroutine
from amptutor.backends.numba.native import KernelSource
from amptutor.formats.dtypes import DType, HostArray, int32

# The source's element (line, place) is at `source + lines[line] + places[place]`. Up to a register
# of places that are neighbors in memory is copied at once, for a few lines in turn.
_COPY = """\
least = load_int32(lowest, None)  # pairs
for group in range(first_line, end_line, 16):
    place, within, panel_start = first, 0, target + quotient(group - first_line, {lines}) * stride
    while place < end:
        count = min(min(integer(runs + 8 * place), end - place), min(panel - within, {places}))
        at, to = source + integer(places + 8 * place), panel_start + {place_bytes} * within
        for line in range(group, min(group + 16, end_line), {lines}):
            {copy}
            {prefetches}
            least = keep_least(least, words)  # pairs
            to += stride
        place += count
        within += count
        if within == panel:
            within, panel_start = 0, panel_start + panel_bytes
store(lowest, None, least)  # pairs
"""
_SINGLES = """\
words = load_{stored}(at + integer(lines + 8 * line), count)
            store(to, count, words)"""
# The store is whole, and what it writes past `count` is zeros, which the next one overwrites.
_PAIRS_OF_PLACES = """\
words = pairs_of_{stored}(at + integer(lines + 8 * line), count)
            store(to, None, words)"""
_PAIRS_OF_LINES = """\
second, is_there = min(line + 1, end_line - 1), line + 1 < end_line
            partner = load_{stored}(at + integer(lines + 8 * second), count if is_there else 0)
            words = interleave(load_{stored}(at + integer(lines + 8 * line), count), partner)
            store(to, count, words)"""
_PREFETCH = "prefetch(at + integer(lines + 8 * min(line + {}, end_line - 1)))"
_EVEN_UP = """\
if (end - first) % 2:
    for line in range(end_line - first_line):
        store(target + line * stride + 2 * (end - first), None, pairs_of_{stored}(source, 0))
"""
_TRANSPOSE = """\
def kernel(source, source_stride, target, stride, words):
    for word in range(0, words, {register}):
        block, to = source + {size} * word, target + stride * word
        transpose_{word}(block, source_stride, {register}, None, to, stride)
"""


class WordFormat(NamedTuple):
    dtype: DType  # int32 for pairs
    register: int  # words in one

    @property
    def is_paired(self) -> bool:
        return self.dtype is int32


def run_lengths(offsets: HostArray) -> HostArray:
    """For each offset, how many from it on are neighbors in memory."""
    positions = np.arange(len(offsets))
    ends = np.append(np.flatnonzero(np.diff(offsets) != 1) + 1, len(offsets))
    lengths: HostArray = np.repeat(ends, np.diff(ends, prepend=0)) - positions
    return lengths


def density(offsets: HostArray, register: int) -> float:
    """How many elements one load gets along this axis, on average."""
    return min(len(offsets) / (1 + np.count_nonzero(np.diff(offsets) != 1)), register)


def copier(
    stored: DType,
    word: WordFormat,
    lines: HostArray,
    places: HostArray,
    *,
    stride: int,
    panel: tuple[int, int] | None = None,
) -> Subroutine:
    """`copy(source, first_line, end_line, first, end, target, lowest)`.

    Lines land `stride` bytes apart. With a `panel`, the lines are the depth, and the places are cut
    into panels: so many in each, which start so many bytes apart. Else the places are the depth.
    `lowest` is the address of a register in which pairs' least magnitude is tracked.
    """
    table = ArgumentTable()
    table.add("lines", lines * stored.itemsize)
    table.add("places", places * stored.itemsize)
    table.add("runs", run_lengths(places))
    table.add("stride", stride)
    for name, number in zip(("panel", "panel_bytes"), panel or (len(places), 0), strict=True):
        table.add(name, number)
    pairs_places, pairs_lines = word.is_paired and not panel, word.is_paired and bool(panel)
    copy = _PAIRS_OF_PLACES if pairs_places else _PAIRS_OF_LINES if pairs_lines else _SINGLES
    text = (_COPY.replace("{copy}", copy) + _EVEN_UP * pairs_places).format(
        stored=stored,
        # A panel's lines are far apart, and only a short run of each is read.
        prefetches="; ".join(_PREFETCH.format(16 + i) for i in range(1 + pairs_lines) if panel),
        lines=1 + pairs_lines,
        places=word.register * (1 + pairs_places),
        place_bytes=word.dtype.itemsize // (1 + pairs_places),
    )
    body = [line for line in text.splitlines() if word.is_paired or not line.endswith("# pairs")]
    parameters = "source, first_line, end_line, first, end, target, lowest"
    return table.subroutine(parameters, body, word.register)


@functools.cache
def transposer(word: WordFormat) -> KernelSource:
    """Turns as many lines as a register has words into as many lanes of a panel."""
    text = _TRANSPOSE.format(register=word.register, word=word.dtype, size=word.dtype.itemsize)
    return KernelSource(text, word.register)
