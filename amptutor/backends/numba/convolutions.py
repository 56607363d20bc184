"""The three convolutions as products of tables, with a matrix for each group."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amptutor.backends.numba.jobs import HostAddress, Wave, side_by_side
from amptutor.backends.numba.maps import map_job
from amptutor.backends.numba.matrices import IndexedMatrices, TiledMatmul, line
from amptutor.backends.numba.products import plan_product
from amptutor.formats.dtypes import HostArray
from amptutor.kernels.kernel_list import copy_map, simplified_map
from amptutor.kernels.primitives import (
    Buffer,
    Convolution,
    FusedEpilogue,
    Instruction,
    Operand,
    Store,
)


def _grid(*axes: HostArray) -> HostArray:
    """The sum of one offset from each axis, for all combinations in row-major order."""
    return np.asarray(sum(np.ix_(*axes))).reshape(-1)


class _Images(NamedTuple):
    """Dense, channels last, and with enough zeros around them that no tap falls outside."""

    buffer: Buffer
    origin: int
    strides: tuple[int, int, int, int]
    padding: list[Wave]  # what makes them


def _padded(buffer: Buffer, shape: Sequence[int], reach: Sequence[tuple[int, int]]) -> _Images:
    """`reach` has the lowest and the highest coordinate that is read, down and across."""
    batch, height, width, channels = shape
    (top, bottom), (left, right) = (
        (max(-low, 0), max(high + 1 - n, 0))
        for n, (low, high) in zip(shape[1:3], reach, strict=True)
    )
    full_height, full_width = top + height + bottom, left + width + right
    own = (height * width * channels, width * channels, channels, 1)
    if (full_height, full_width) == (height, width):
        return _Images(buffer, 0, own, [])
    strides = (full_height * full_width * channels, full_width * channels, channels, 1)
    padded = Buffer(batch * strides[0], buffer.dtype)

    def at(row: int, column: int) -> Operand:
        return Operand(padded, strides, row * strides[1] + column * channels)

    zero = (
        Instruction("constant", buffer.dtype.compute, bits=bytes(buffer.dtype.compute.itemsize)),
    )
    borders = [
        (0, 0, top, full_width),
        (top + height, 0, bottom, full_width),
        (top, 0, height, left),
        (top, left + width, height, right),
    ]
    maps = [copy_map(tuple(shape), Operand(buffer, own), at(top, left))] + [
        simplified_map((batch, rows, columns, channels), zero, [Store(0, at(row, column))])
        for row, column, rows, columns in borders
        if rows and columns
    ]
    return _Images(padded, at(top, left).offset, strides, [[map_job(each) for each in maps]])


def _patches(
    images: _Images, batch: int, places: Sequence[HostArray], taps: Sequence[HostArray], group: int
) -> IndexedMatrices:
    """A row for each place of the window, and a column for each tap and channel of a group."""
    image, down, across, _ = images.strides
    rows = _grid(line(batch, image), places[0] * down, places[1] * across)
    columns = _grid(taps[0] * down, taps[1] * across, line(group, 1))
    return IndexedMatrices(HostAddress(images.buffer, images.origin), group, rows, columns)


def _transposed(matrices: IndexedMatrices) -> IndexedMatrices:
    return matrices._replace(first=matrices.second, second=matrices.first)


def plan_convolution(convolution: Convolution, kernel: FusedEpilogue) -> list[Wave]:
    computes, geometry, image, weight, result, bias = convolution
    if computes == "image":
        return _plan_image_gradient(convolution, kernel)
    batch, in_channels, out_channels, groups = geometry[:4]
    filters, patch = out_channels // groups, weight.size // out_channels
    places = [line(geometry.out_size[i], geometry.stride[i]) - geometry.padding[i] for i in (0, 1)]
    taps = [line(geometry.kernel[i], geometry.dilation[i]) for i in (0, 1)]
    reach = [(int(places[i][0]), int(places[i][-1] + taps[i][-1])) for i in (0, 1)]
    images = _padded(image, (batch, *geometry.in_size, in_channels), reach)
    patches = _patches(images, batch, places, taps, in_channels // groups)
    pixels = line(result.size // out_channels, out_channels)
    if computes == "result":
        weights = IndexedMatrices(
            HostAddress(weight), filters * patch, line(patch, 1), line(filters, patch)
        )
        product = TiledMatmul(
            groups, patches, weights, pixels, filters, HostAddress(bias) if bias else None, filters
        )
    else:
        gradients = _transposed(
            IndexedMatrices(HostAddress(result), filters, pixels, line(filters, 1))
        )
        product = TiledMatmul(groups, gradients, patches, line(filters, patch), filters * patch)
    return images.padding + plan_product(product, kernel)


class _Phase(NamedTuple):
    """Every `stride`-th pixel along one axis, and the taps that ever lie on those."""

    pixels: HostArray
    taps: HostArray
    shifts: HostArray  # Tap i of pixel j was in window j + shifts[i].


def _phases(convolution: Convolution, axis: int) -> list[_Phase]:
    geometry = convolution.geometry
    length, stride = geometry.in_size[axis], geometry.stride[axis]
    phases = []
    for first in range(min(stride, length)):
        distance = (
            first + geometry.padding[axis] - line(geometry.kernel[axis], geometry.dilation[axis])
        )
        taps = np.flatnonzero(distance % stride == 0)
        phases.append(_Phase(np.arange(first, length, stride), taps, distance[taps] // stride))
    return phases


def _plan_image_gradient(convolution: Convolution, kernel: FusedEpilogue) -> list[Wave]:
    """With a stride, most taps miss a given pixel. A product for each phase leaves those out."""
    _, geometry, image, weight, result, _ = convolution
    batch, in_channels, out_channels, groups = geometry[:4]
    channels, filters = in_channels // groups, out_channels // groups
    patch = weight.size // out_channels
    phases = [_phases(convolution, axis) for axis in (0, 1)]
    reach = [
        (
            min(int(phase.shifts.min(initial=0)) for phase in along),
            max(int(phase.shifts.max(initial=0)) + len(phase.pixels) - 1 for phase in along),
        )
        for along in phases
    ]
    gradients = _padded(result, (batch, *geometry.out_size, out_channels), reach)
    plans = []
    for down, across in itertools.product(*phases):
        places = [line(len(phase.pixels), 1) for phase in (down, across)]
        taps = (down.taps * geometry.kernel[1] * channels, across.taps * channels)
        pixels = (down.pixels * geometry.in_size[1] * in_channels, across.pixels * in_channels)
        product = TiledMatmul(
            groups,
            _patches(gradients, batch, places, (down.shifts, across.shifts), filters),
            IndexedMatrices(
                HostAddress(weight),
                filters * patch,
                _grid(*taps, line(filters, patch)),
                line(channels, 1),
            ),
            target_rows=_grid(line(batch, image.size // batch), *pixels),
            target_step=channels,
        )
        plans.append(plan_product(product, kernel))
    return gradients.padding + side_by_side(plans)
