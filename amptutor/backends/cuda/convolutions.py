"""The three convolutions as matmuls, with a group for each matrix of the batch.

computes   rows            columns          depth
result     result pixels   filters          taps x channels
weight     filters         taps x channels  result pixels
image      image pixels    channels         taps x filters
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from amptutor.backends.cuda.launches import Address, Launch, divisor
from amptutor.backends.cuda.maps import plan_map
from amptutor.backends.cuda.products import (
    Matrices,
    Product,
    UsesTensorCores,
    dense,
    grid,
    plan_product,
    require_indexable,
)
from amptutor.kernels.formulas import epilogue_map
from amptutor.kernels.kernel_list import KernelList, copy_map
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.primitives import (
    Buffer,
    Convolution,
    ConvolutionGeometry,
    FusedEpilogue,
    Map,
    Operand,
)


class _Window(NamedTuple):
    """See `Window` in kernels/layouts.cu."""

    places: int
    taps: int
    length: int
    stride: int
    padding: int
    dilation: int


def _window(geometry: ConvolutionGeometry, axis: int) -> _Window:
    sizes = (geometry.out_size, geometry.kernel, geometry.in_size)
    steps = (geometry.stride, geometry.padding, geometry.dilation)
    return _Window(*(pair[axis] for pair in (*sizes, *steps)))


def _is_pointwise(windows: Sequence[_Window]) -> bool:
    return all((w.places, w.taps, w.stride, w.padding) == (w.length, 1, 1, 0) for w in windows)


def _patches(
    images: Buffer, windows: Sequence[_Window], channels: int, groups: int, *, along_depth: bool
) -> Matrices:
    data, in_group = Address(images), channels // groups
    if _is_pointwise(windows):
        return dense(data, in_group, channels, in_group, along_depth=along_depth)
    vertical, horizontal = (
        w._asdict() | {"places": divisor(w.places), "taps": divisor(w.taps or 1)} for w in windows
    )
    fields = {
        "vertical": vertical,
        "horizontal": horizontal,
        "group_channels": divisor(in_group),
        "channels": channels,
    }
    return Matrices(data, "Patches", fields, along_depth, in_group)


def plan_convolution(
    kernel: Convolution, uses_tensor_cores: UsesTensorCores, finished: FusedEpilogue | None
) -> list[Launch]:
    geometry = kernel.geometry
    require_indexable(
        *(geometry.batch * math.prod(size) for size in (geometry.in_size, geometry.out_size)),
        kernel.weight.size // geometry.out_channels,
    )
    if (channels := _padded_channels(kernel)) != geometry.in_channels:
        return _plan_padded(kernel, channels, uses_tensor_cores, finished)
    products = _image_products(kernel) if kernel.computes == "image" else [_product(kernel)]
    kind = f"convolution_{kernel.computes}"
    return [
        launch
        for each in products
        for launch in plan_product(kind, each, uses_tensor_cores, finished)
    ]


def _padded_channels(kernel: Convolution) -> int:
    """How many channels a pixel needs for `Patches` to be read in packs."""
    geometry = kernel.geometry
    is_dense = _is_pointwise([_window(geometry, axis) for axis in range(2)])
    if kernel.computes == "image" or geometry.groups > 1 or is_dense:
        return geometry.in_channels
    pack = min(16 // kernel.image.dtype.itemsize, 4 if geometry.in_channels <= 4 else 8)
    return geometry.in_channels + -geometry.in_channels % pack


def _plan_padded(
    kernel: Convolution,
    channels: int,
    uses_tensor_cores: UsesTensorCores,
    finished: FusedEpilogue | None,
) -> list[Launch]:
    """Works on copies with added channels of zeros, as a stem's three colors need."""
    own = kernel.geometry.in_channels

    def padded(source: Buffer) -> tuple[Buffer, list[Launch]]:
        kernels = KernelList()
        pixels = Lazy.load(kernels, (source.size // own, own), source)
        zeros = pixels.constant(0, shape=(source.size // own, channels))
        channel = zeros.positions(1)
        values = pixels.take(zeros.positions(0) * own + channel.minimum(own - 1))
        copy = where(channel < own, values, 0).dense(source.dtype)
        (padding,) = kernels.needed_for([copy])
        assert isinstance(padding, Map)
        return copy, plan_map(padding)

    image, before = padded(kernel.image)
    wide = kernel._replace(geometry=kernel.geometry._replace(in_channels=channels), image=image)
    if kernel.computes == "result":
        weight, also = padded(kernel.weight)
        wide = wide._replace(weight=weight)
        return before + also + plan_convolution(wide, uses_tensor_cores, finished)
    taps = kernel.weight.size // own
    wide = wide._replace(weight=Buffer(taps * channels, kernel.weight.dtype))
    crop = copy_map(
        (taps, own), Operand(wide.weight, (channels, 1)), Operand(kernel.weight, (own, 1))
    )
    after = plan_map(crop) + ([] if finished is None else plan_map(epilogue_map(finished)))
    return before + plan_convolution(wide, uses_tensor_cores, None) + after


def _product(kernel: Convolution) -> Product:
    computes, geometry, image, weight, result, bias = kernel
    groups, out_channels = geometry.groups, geometry.out_channels
    filters, pixels = out_channels // groups, result.size // out_channels
    patch = weight.size // out_channels
    windows = [_window(geometry, axis) for axis in range(2)]
    patches = _patches(image, windows, geometry.in_channels, groups, along_depth=True)
    if computes == "result":
        return Product(
            *(groups, pixels, filters, patch),
            left=patches,
            right=dense(Address(weight), filters * patch, patch, patch, along_depth=True),
            target=Address(result),
            grid=grid(filters, out_channels),
            bias=None if bias is None else Address(bias),
            bias_batch_stride=filters,
        )
    return Product(
        *(groups, filters, patch, pixels),
        left=dense(Address(result), filters, out_channels, filters, along_depth=False),
        right=patches._replace(along_depth=False),
        target=Address(weight),
        grid=grid(filters * patch, patch),
    )


class _Phase(NamedTuple):
    """Every `stride`-th pixel of the image along one axis, and the taps that ever lie on those."""

    first_pixel: int
    first_tap: int
    tap_step: int
    window: _Window  # over the result's gradient; it runs backward as the taps advance


def _phases(forward: _Window) -> Iterator[_Phase]:
    places, taps, length, stride, padding, dilation = forward
    common = math.gcd(stride, dilation)
    for pixel in range(min(stride, length)):
        reaching = [tap for tap in range(taps) if (pixel + padding - tap * dilation) % stride == 0]
        first_tap = reaching[0] if reaching else 0
        first_place = (pixel + padding - first_tap * dilation) // stride
        pixels = len(range(pixel, length, stride))
        window = _Window(pixels, len(reaching), places, 1, -first_place, -dilation // common)
        yield _Phase(pixel, first_tap, stride // common if len(reaching) > 1 else 0, window)


def _image_products(kernel: Convolution) -> Iterator[Product]:
    """With a stride, most taps miss a given pixel. A product for each phase leaves those out."""
    _, geometry, image, weight, result, _ = kernel
    groups, in_channels, out_channels = geometry.groups, geometry.in_channels, geometry.out_channels
    channels, filters = in_channels // groups, out_channels // groups
    image_line, weight_line = geometry.in_size[1] * in_channels, geometry.kernel[1] * channels
    for down, across in itertools.product(*(_phases(_window(geometry, i)) for i in range(2))):
        windows = (down.window, across.window)
        size = [window.places for window in windows]
        fields = {
            "group_filters": divisor(filters),
            "taps_across": divisor(across.window.taps or 1),
            "filter_stride": weight.size // out_channels,
            "vertical_stride": down.tap_step * weight_line,
            "horizontal_stride": across.tap_step * channels,
        }
        first_tap = Address(weight, down.first_tap * weight_line + across.first_tap * channels)
        strides = (geometry.stride[0] * image_line, geometry.stride[1] * in_channels)
        yield Product(
            batch=groups,
            rows=geometry.batch * math.prod(size),
            columns=channels,
            depth=down.window.taps * across.window.taps * filters,  # 0 just writes zeros.
            left=_patches(result, windows, out_channels, groups, along_depth=True),
            right=Matrices(first_tap, "Filters", fields, along_depth=False, run=channels),
            target=Address(image, down.first_pixel * image_line + across.first_pixel * in_channels),
            grid=grid(channels, image.size // geometry.batch, size=size, strides=strides),
        )
