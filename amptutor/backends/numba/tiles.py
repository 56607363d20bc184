"""The innermost part of a matmul: a tile of sums that stays in registers, and its way out."""

import functools
import itertools
from typing import NamedTuple

from amptutor.backends.numba import processor
from amptutor.backends.numba.jobs import (
    ArgumentTable,
    HostAddress,
    Subroutine,
    indent,
)
from amptutor.backends.numba.packing import WordFormat
from amptutor.backends.numba.storage import storage
from amptutor.formats.dtypes import DType, HostArray, float32
from amptutor.kernels.primitives import Buffer
from amptutor.kernels.strides import ceil_divide

_MULTIPLY_PARAMETERS = "left, right, words, initial, sums, streams"
_MULTIPLY_EXACTLY = """\
for row in range(0, rows, 2):
    for lane in range(0, line, {size}):
        at = row * line + lane
        upper, lower = load_float32(initial + at, None), load_float32(initial + at + line, None)
        for word in range(words):
            a = left + row * row_stride + word * word_stride
            b = load_int32(right + word * line + lane, None)
            upper = multiply_add_pairs(splat_int32(a), b, upper)
            lower = multiply_add_pairs(splat_int32(a + row_stride), b, lower)
        store(sums + at, None, upper)
        store(sums + at + line, None, lower)
"""
_FINISH = """\
zero = splat_{dtype}({zero})
for lane in range(0, columns, {register}):
    live, added = columns - lane, zero
    if bias:
        added = load_{bias}(bias + (matrix * bias_step + column + lane) * {bias.itemsize}, live)
    sums, start = tile + {dtype.itemsize} * lane, matrix * target_step + column + lane
    for row in range(first_row, end_row):
        offset = start + integer(target_rows + 8 * row)
        value = {rounded}(add_(load_{dtype}(sums, None), added))
        if addend:
            prefetch(addend + (offset + ahead) * {addend.itemsize})
            value = {rounded}(add_(value, load_{addend}(addend + offset * {addend.itemsize}, live)))
        if relu:
            value = maximum_(value, zero)
        if gate:
            prefetch(gate + (offset + ahead) * {gate.itemsize})
            is_closed = less_equal_(load_{gate}(gate + offset * {gate.itemsize}, live), zero)
            value = where_(is_closed, zero, value)
        store_{target}(target + (shift + offset) * {target.itemsize}, live, value)
        sums += line
"""


class Tile(NamedTuple):
    rows: int
    registers: int  # across


def choose_tile(rows: int, columns: int, register: int) -> Tile:
    """Of those that fill the registers, the one that wastes least on the result's edges."""
    shapes = [(6, 4), (8, 3), (12, 2), (16, 1)]
    if not processor.has_wide_registers():
        shapes = [(6, 2), (8, 1)]

    def cost(tile: Tile) -> float:
        count = ceil_divide(rows, tile.rows) * ceil_divide(columns, tile.registers * register)
        # A narrow tile loads more for each product, so it must save more than that in padding.
        return count * tile.rows * (tile.registers + 0.2)

    return min(itertools.starmap(Tile, shapes), key=cost)


@functools.cache
def multiplier(word: WordFormat, tile: Tile, left_strides: tuple[int, int]) -> Subroutine:
    """`multiply(left, right, words, initial, sums, streams)` adds words' products to a tile.

    `left_strides` are the bytes from row to row, and from word to word, of the packed left block.
    `streams` has two addresses, each followed by the step at which it is prefetched meanwhile.
    """
    function, sums = ("dot_pairs", float32) if word.is_paired else ("multiply_add", word.dtype)
    size = word.register * word.dtype.itemsize
    rows, across = range(tile.rows), range(tile.registers)
    totals = {f"s{r}_{c}": (r * tile.registers + c) * size for r in rows for c in across}
    loop = [f"b{c} = load_{word.dtype}(right + {c * size}, None)" for c in across]
    for r in rows:
        loop.append(f"a{r} = splat_{word.dtype}(left + {r * left_strides[0]})")
        loop += [f"s{r}_{c} = {function}(a{r}, b{c}, s{r}_{c})" for c in across]
    loop += [f"left += {left_strides[1]}", f"right += {tile.registers * size}"]
    streams = (0, 16) if tile.registers > 1 else ()  # The narrowest tile has no load to spare.
    loop += [line for i in streams for line in (f"prefetch(ahead{i})", f"ahead{i} += step{i}")]
    body = [
        *(
            f"ahead{i}, step{i} = integer(streams + {i}), integer(streams + {i + 8})"
            for i in streams
        ),
        *(f"{name} = load_{sums}(initial + {at}, None)" for name, at in totals.items()),
        "for _ in range(words):",
        *indent(loop),
        *(f"set_integer(streams + {i}, ahead{i})" for i in streams),
        *(f"store(sums + {at}, None, {name})" for name, at in totals.items()),
    ]
    return ArgumentTable().subroutine(_MULTIPLY_PARAMETERS, body, word.register)


def exact_multiplier(word: WordFormat, tile: Tile, left_strides: tuple[int, int]) -> Subroutine:
    """The same for pairs, without the instruction. It is seldom needed, so one serves all tiles."""
    table = ArgumentTable()
    table.add("rows", tile.rows)
    table.add("line", 4 * tile.registers * word.register)
    table.add("row_stride", left_strides[0])
    table.add("word_stride", left_strides[1])
    body = _MULTIPLY_EXACTLY.format(size=4 * word.register).splitlines()
    return table.subroutine(_MULTIPLY_PARAMETERS, body, word.register)


class Destination(NamedTuple):
    """Sum (m, i, j) gets `bias[m * bias_step + j]`, and goes to `m * step + rows[i] + j`."""

    target: Buffer
    rows: HostArray
    step: int
    dtype: DType  # what it is rounded to, before and after the addend
    bias: HostAddress | None = None
    bias_step: int = 0
    addend: Buffer | None = None
    relu: bool = False
    gate: Buffer | None = None


def finisher(destination: Destination, tile: Tile, register: int) -> Subroutine:
    """`finish(tile, matrix, first_row, end_row, column, columns, shift)`."""
    target, rows, step, dtype, bias, bias_step, addend, relu, gate = destination
    table = ArgumentTable()
    table.add("target", HostAddress(target))
    table.add("target_rows", rows)
    table.add("target_step", step)
    table.add("bias", bias or 0)
    table.add("bias_step", bias_step)
    table.add("addend", HostAddress(addend) if addend else 0)
    table.add("relu", int(relu))
    table.add("gate", HostAddress(gate) if gate else 0)
    table.add("ahead", int(rows[min(tile.rows, len(rows) - 1)] - rows[0]))  # to the tile below
    table.add("line", tile.registers * register * dtype.compute.itemsize)
    text = _FINISH.format(
        dtype=dtype.compute,
        zero=table.slot(bytes(8)),
        register=register,
        rounded=f"round_{dtype}_" if dtype.is_half else "",
        target=storage(target),
        bias=storage(bias.buffer) if bias else dtype,
        addend=storage(addend) if addend else dtype,
        gate=storage(gate) if gate else dtype,
    )
    parameters = "tile, matrix, first_row, end_row, column, columns, shift"
    return table.subroutine(parameters, text.splitlines(), register)
