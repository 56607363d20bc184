"""Windows over an image's last two axes. Pooling is a reduction over each window's *taps*.

The taps of an image (..., H, W) have shape (..., windows down, windows across, kernel height,
kernel width). Where windows are evenly spaced that is a mere view, so nothing is copied.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from amptutor.formats.dtypes import Shape
from amptutor.kernels.contractions import Piece, paste
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import Strides
from amptutor.ops.assembly import pad_with_constant
from amptutor.ops.indexing import pick, put_back

Pair = tuple[int, int]  # height and width
TAP_AXES = (-2, -1)
_MOST_PIECES = 9  # as a 3 x 3 window needs


def check_images(shape: Shape) -> None:
    if len(shape) not in (3, 4) or 0 in shape[-3:]:
        raise ValueError(
            "expected images of shape (batch, channels, height, width) or (channels, height, "
            f"width), but got {shape}. Reshape the input; amptutor.data.digits takes images=True."
        )


class Slide(NamedTuple):
    """How a window moves along one axis."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image."""
        end = (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(end - self.padding - self.length, 0)

    @property
    def padded(self) -> int:
        return self.padding + self.length + self.overhang

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The kernel in runs (start, length), within which no two windows share an element."""
        apart = self.stride // math.gcd(self.stride, self.dilation)
        run = self.kernel if self.windows == 1 else apart
        return [(start, min(run, self.kernel - start)) for start in range(0, self.kernel, run)]

    @property
    def runs(self) -> list[tuple[int, int, tuple[int, ...]]]:
        """The image in runs (start, length, taps) of every `stride`-th element under those taps."""

        def taps_on(element: int) -> tuple[int, ...]:
            places = range(0, self.windows * self.stride, self.stride)
            reach = element + self.padding
            return tuple(t for t in range(self.kernel) if reach - t * self.dilation in places)

        return [
            (elements[0], len(elements), taps)
            for phase in range(self.stride)
            for taps, run in itertools.groupby(range(phase, self.length, self.stride), taps_on)
            for elements in [list(run)]
        ]

    def under(self, taps: Lazy, axis: int, start: int, length: int, tap: int) -> Lazy:
        """This tap of the windows in which it lies on a run. `axis` counts the windows."""
        first = (start + self.padding - tap * self.dilation) // self.stride
        return taps.narrow(axis, first, length).narrow(axis + 2, tap, 1)


def slides(
    shape: Shape, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool = False
) -> tuple[Slide, Slide]:
    def slide(length: int, taps: int, step: int, margin: int, gap: int) -> Slide:
        room = length + 2 * margin - (taps - 1) * gap - 1
        windows = (room + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (windows - 1) * step >= length + margin:
            windows -= 1  # It would hold nothing but padding.
        if windows < 1:
            raise ValueError(
                f"a kernel of {kernel} with dilation {dilation} does not fit into an image of "
                f"{shape[-2:]} with padding {padding}. Use larger images or more padding."
            )
        return Slide(length, taps, step, margin, gap, windows)

    rows, columns = map(slide, shape[-2:], kernel, stride, padding, dilation)
    return rows, columns


@dataclass(frozen=True)
class EvenWindows:
    shape: Shape  # of the image
    rows: Slide
    columns: Slide
    padding_counts: bool = True  # toward the size of a window

    @property
    def tap_shape(self) -> Shape:
        rows, columns = self.rows, self.columns
        return (*self.shape[:-2], rows.windows, columns.windows, rows.kernel, columns.kernel)

    def _view(self, padded: Lazy) -> Lazy:
        def move(strides: Strides) -> tuple[Strides, int]:
            *leading, down, across = strides
            between = (down * self.rows.stride, across * self.columns.stride)
            within = (down * self.rows.dilation, across * self.columns.dilation)
            return (*leading, *between, *within), 0

        return padded.restride(self.tap_shape, move)

    def taps(self, x: Lazy, fill: float) -> Lazy:
        rows, columns = self.rows, self.columns
        margins = (columns.padding, columns.overhang, rows.padding, rows.overhang)
        return self._view(pad_with_constant(x, margins, fill))

    def only_inside(self, chosen: Lazy) -> Lazy:
        """Takes the padding out of a mask of taps."""
        for axis, slide in ((-4, self.rows), (-3, self.columns)):
            if slide.padded != slide.length:
                start = chosen.positions(axis) * slide.stride - slide.padding
                position = start + chosen.positions(axis + 2) * slide.dilation
                chosen = chosen & ((position >= 0) & (position < slide.length))
        return chosen

    def sizes(self, pooled: Lazy) -> Lazy:
        """What an average divides by, for each element of a result."""
        size = pooled.constant(1)
        for axis, slide in ((-2, self.rows), (-1, self.columns)):
            margin = slide.padding * self.padding_counts
            if margin == slide.padding and slide.overhang <= margin:
                size = size * slide.kernel
            else:
                start = pooled.positions(axis) * slide.stride - slide.padding
                end = (start + slide.kernel).minimum(slide.length + margin)
                size = size * (end - start.maximum(-margin))
        return size

    def fold(self, values: Lazy, like: Lazy) -> Lazy:
        """The reverse of `taps`: each element of the image gets the sum of its taps' values."""
        rows, columns = self.rows, self.columns
        order = (0, 2, 3, 1) if len(self.shape) == 4 else (1, 2, 0)
        overlaps = len(rows.blocks) * len(columns.blocks) > 1
        is_small = overlaps and rows.kernel * columns.kernel <= _MOST_PIECES
        if is_small and len(rows.runs) * len(columns.runs) <= _MOST_PIECES:
            return paste(self.shape, like.storage, self._sums(values), order=order)

        def block(taps: Lazy, down: tuple[int, int], across: tuple[int, int]) -> Lazy:
            return taps.narrow(-2, *down).narrow(-1, *across)

        def place(whole: Lazy, down: tuple[int, int], across: tuple[int, int]) -> Lazy:
            return block(self._view(whole), down, across)

        pieces: list[Piece] = [
            (partial(place, down=down, across=across), block(values, down, across))
            for down, across in itertools.product(rows.blocks, columns.blocks)
        ]
        shape = (*self.shape[:-2], rows.padded, columns.padded)
        whole = paste(
            shape,
            like.dtype if overlaps else like.storage,  # Sums are made in float32.
            pieces,
            fill=0 if overlaps or values.size != math.prod(shape) else None,
            add=overlaps,
            order=order,
        )
        whole = whole.narrow(-2, rows.padding, rows.length)
        return whole.narrow(-1, columns.padding, columns.length)

    def _sums(self, values: Lazy) -> list[Piece]:
        """Pieces that write each element once, where adding block after block takes many passes."""
        rows, columns = self.rows, self.columns

        def place(whole: Lazy, top: int, height: int, left: int, width: int) -> Lazy:
            return whole.narrow(-2, top, height, rows.stride).narrow(
                -1, left, width, columns.stride
            )

        pieces: list[Piece] = []
        for (top, height, down), (left, width, across) in itertools.product(
            rows.runs, columns.runs
        ):
            total = values.constant(0)
            for row, column in itertools.product(down, across):
                band = rows.under(values, -4, top, height, row)
                term = columns.under(band, -3, left, width, column)
                total = total + term.reshape(term.shape[:-2])
            pieces.append((partial(place, top=top, height=height, left=left, width=width), total))
        return pieces


@dataclass(frozen=True)
class UnevenWindows:
    """Window i of n covers floor(i L / n) up to ceil((i + 1) L / n). Taps are looked up.

    The kernel is as large as the largest window; spare taps count as padding.
    """

    shape: Shape
    windows: Pair

    def _bounds(self, number: Lazy, axis: int) -> tuple[Lazy, Lazy]:
        length, windows = self.shape[axis], self.windows[axis]
        return number * length // windows, ((number + 1) * length + (windows - 1)) // windows

    def _kernel(self, axis: int) -> int:
        length, windows = self.shape[axis], self.windows[axis]
        return max(
            math.ceil((i + 1) * length / windows) - i * length // windows for i in range(windows)
        )

    @property
    def tap_shape(self) -> Shape:
        return (*self.shape[:-2], *self.windows, self._kernel(-2), self._kernel(-1))

    def _coordinates(self, anchor: Lazy, axis: int) -> Lazy:
        grid = anchor.constant(0, shape=(self.windows[axis], self._kernel(axis)))
        start, end = self._bounds(grid.positions(0), axis)
        return (start + grid.positions(1)).minimum(end - 1)

    def taps(self, x: Lazy, fill: float) -> Lazy:
        rows = pick(x, x.ndim - 2, self._coordinates(x, -2))
        taps = pick(rows, rows.ndim - 1, self._coordinates(x, -1)).swap(-3, -2)
        return where(self.only_inside(taps.constant(1, shape=taps.shape) > 0), taps, fill)

    def only_inside(self, chosen: Lazy) -> Lazy:
        for axis in TAP_AXES:
            start, end = self._bounds(chosen.positions(axis - 2), axis)
            chosen = chosen & (start + chosen.positions(axis) < end)
        return chosen

    def sizes(self, pooled: Lazy) -> Lazy:
        (top, bottom), (left, right) = (self._bounds(pooled.positions(i), i) for i in TAP_AXES)
        return (bottom - top) * (right - left)

    def fold(self, values: Lazy, like: Lazy) -> Lazy:
        inside = self.only_inside(values.constant(1, shape=values.shape) > 0)
        values = where(inside, values, 0).swap(-3, -2)
        rows = put_back(values, values.ndim - 2, self._coordinates(values, -1), self.shape[-1])
        return put_back(rows, rows.ndim - 3, self._coordinates(values, -2), self.shape[-2])


Windows = EvenWindows | UnevenWindows
