"""Matrix products and convolutions, all as instances of the template in kernels/gemm.cu."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from amptutor.backends.cuda.launches import (
    C_TYPES,
    Address,
    Launch,
    Signature,
    ceil_divide,
    divisor,
)
from amptutor.backends.cuda.maps import load, plan_map
from amptutor.backends.cuda.reductions import add_parts
from amptutor.core.dtypes import DType, bfloat16, float16, float64
from amptutor.core.errors import DeviceError
from amptutor.core.primitives import (
    Buffer,
    Convolution,
    ConvolutionGeometry,
    Map,
    Matmul,
    Operand,
    Store,
)

UsesTensorCores = Callable[[DType], bool]

_WANTED_BLOCKS = 256  # about two for each multiprocessor of an H100
_SHORTEST_SPLIT = 256
_SLICE_DEPTH = 32  # a multiple of both engines'
_LONGEST_AXIS = 2**31 - 256  # Positions in a tile that overhangs it still fit a `Divisor`.


def has_tensor_cores(capability: tuple[int, int], dtype: DType) -> bool:
    return (dtype is float16 and capability >= (7, 5)) or (
        dtype is bfloat16 and capability >= (8, 0)
    )


class _Matrices(NamedTuple):
    """An operand, seen through a struct of kernels/layouts.cu."""

    data: Address
    layout: str
    fields: dict[str, Any]
    along_depth: bool
    run: int  # Every contiguous run starts at a multiple of this, and is a multiple as long.

    @property
    def width(self) -> int:
        widest = 16 // self.data.buffer.dtype.itemsize
        return widest if math.gcd(self.run, self.data.offset) % widest == 0 else 1


def _dense(
    data: Address, batch_stride: int, line_stride: int, line_length: int, *, along_depth: bool
) -> _Matrices:
    fields = {"batch_stride": batch_stride, "line_stride": line_stride}
    run = math.gcd(batch_stride, line_stride, line_length)
    return _Matrices(data, "Dense", fields, along_depth, run)


class _Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    left: _Matrices
    right: _Matrices
    target: Buffer
    batch_stride: int
    row_stride: int
    bias: Address | None = None
    bias_batch_stride: int = 0


def plan_matmul(kernel: Matmul, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
    batch, rows, columns, depth, left, right, bias, target = kernel

    def matrices(operand: Operand, length: int, stride: int, depth_stride: int) -> _Matrices:
        data, batch_stride = Address(operand.buffer, operand.offset), operand.strides[0]
        if depth_stride == 1 or (depth == 1 and stride != 1):
            return _dense(data, batch_stride, stride, depth, along_depth=True)
        assert stride == 1 or length == 1, "A matrix must be dense along one of its axes."
        return _dense(data, batch_stride, depth_stride, length, along_depth=False)

    gathering = []
    if bias is not None and columns > 1 and bias.strides != (1,):
        strided, bias = bias, Operand(Buffer(columns, bias.buffer.dtype), (1,))
        gathering = plan_map(Map((columns,), (load(strided),), (Store(0, bias),)))
    product = _Product(
        *(batch, rows, columns, depth),
        left=matrices(left, rows, left.strides[1], left.strides[2]),
        right=matrices(right, columns, right.strides[2], right.strides[1]),
        target=target,
        batch_stride=rows * columns,
        row_stride=columns,
        bias=None if bias is None else Address(bias.buffer, bias.offset),
    )
    return gathering + _plan("matmul", product, uses_tensor_cores)


def _windows(
    layout: str, buffer: Buffer, geometry: ConvolutionGeometry, channels: int, *, along_depth: bool
) -> _Matrices:
    """A tensor as `Patches` or `Readers`. For a pointwise filter both are the tensor itself."""
    in_group = channels // geometry.groups
    if (geometry.kernel, geometry.stride, geometry.padding) == ((1, 1), (1, 1), (0, 0)):
        return _dense(Address(buffer), in_group, channels, in_group, along_depth=along_depth)
    vertical, horizontal = (
        {
            "in_length": divisor(geometry.in_size[axis]),
            "out_length": divisor(geometry.out_size[axis]),
            "taps": divisor(geometry.kernel[axis]),
            "stride": divisor(geometry.stride[axis]),
            "padding": geometry.padding[axis],
            "dilation": geometry.dilation[axis],
        }
        for axis in range(2)
    )
    fields = {
        "vertical": vertical,
        "horizontal": horizontal,
        "group_channels": divisor(in_group),
        "channels": channels,
    }
    return _Matrices(Address(buffer), layout, fields, along_depth, in_group)


def plan_convolution(kernel: Convolution, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
    """Each group is one product of the batch."""
    computes, geometry, image, weight, result, bias = kernel
    groups, in_channels, out_channels = geometry.groups, geometry.in_channels, geometry.out_channels
    channels, filters = in_channels // groups, out_channels // groups
    in_pixels = geometry.batch * math.prod(geometry.in_size)
    out_pixels = geometry.batch * math.prod(geometry.out_size)
    taps = math.prod(geometry.kernel)
    patch = taps * channels
    _require_indexable(in_pixels, out_pixels)
    if computes == "result":
        product = _Product(
            *(groups, out_pixels, filters, patch),
            left=_windows("Patches", image, geometry, in_channels, along_depth=True),
            right=_dense(Address(weight), filters * patch, patch, patch, along_depth=True),
            target=result,
            batch_stride=filters,
            row_stride=out_channels,
            bias=None if bias is None else Address(bias),
            bias_batch_stride=filters,
        )
    elif computes == "weight":
        product = _Product(
            *(groups, filters, patch, out_pixels),
            left=_dense(Address(result), filters, out_channels, filters, along_depth=False),
            right=_windows("Patches", image, geometry, in_channels, along_depth=False),
            target=weight,
            batch_stride=filters * patch,
            row_stride=patch,
        )
    else:
        fields = {"group_filters": divisor(filters), "taps": taps, "group_channels": channels}
        product = _Product(
            *(groups, in_pixels, channels, taps * filters),
            left=_windows("Readers", result, geometry, out_channels, along_depth=True),
            right=_Matrices(Address(weight), "Filters", fields, along_depth=False, run=channels),
            target=image,
            batch_stride=channels,
            row_stride=in_channels,
        )
    return _plan(f"convolution_{computes}", product, uses_tensor_cores)


def _require_indexable(*lengths: int) -> None:
    if max(lengths) > _LONGEST_AXIS:
        raise DeviceError(
            f"On a GPU, a matrix has at most {_LONGEST_AXIS:,} rows, columns or pixels, but this "
            f"one has {max(lengths):,}. Use a smaller batch."
        )


def _tiling(product: _Product, tile: int) -> tuple[int, int]:
    """The number of tiles, and the depth of the parts that they must be split into."""
    tiles = product.batch * ceil_divide(product.rows, tile) * ceil_divide(product.columns, tile)
    splits = max(1, min(_WANTED_BLOCKS // tiles, product.depth // _SHORTEST_SPLIT))
    return tiles, ceil_divide(product.depth, splits * _SLICE_DEPTH) * _SLICE_DEPTH


def _tile_size(product: _Product) -> int:
    """A large tile loads half as much for each sum, but needs more work and more registers."""
    tiles, split_depth = _tiling(product, 128)
    fills_gpu = tiles * ceil_divide(product.depth, split_depth) >= _WANTED_BLOCKS // 2
    is_lean = min(product.left.width, product.right.width) > 1
    fits = product.left.data.buffer.dtype is not float64
    return 128 if fills_gpu and is_lean and fits and min(product.rows, product.columns) > 64 else 64


def _plan(kind: str, product: _Product, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
    _require_indexable(product.rows, product.columns, product.depth)
    dtype, target = product.left.data.buffer.dtype, product.target
    c_type = C_TYPES[dtype]
    tile = _tile_size(product)
    tiles, split_depth = _tiling(product, tile)
    splits = ceil_divide(product.depth, split_depth)
    written = target if splits == 1 else Buffer(splits * target.size, dtype.compute)

    signature = Signature()
    for name, side in (("left", product.left), ("right", product.right)):
        signature.add(f"const Pack<{c_type}, {side.width}>* __restrict__", name, side.data)
        signature.add(side.layout, f"{name}_layout", side.fields)
    signature.add(f"const {c_type}* __restrict__", "bias", product.bias)
    rounded = Address(written) if written.dtype.is_half else None
    unrounded = None if written.dtype.is_half else Address(written)
    signature.add(f"{c_type}* __restrict__", "rounded", rounded)
    signature.add(f"{C_TYPES[dtype.compute]}* __restrict__", "unrounded", unrounded)
    sizes = {
        "batch_stride": product.batch_stride,
        "row_stride": product.row_stride,
        "split_stride": target.size,
        "bias_batch_stride": product.bias_batch_stride,
        "row_tiles": divisor(ceil_divide(product.rows, tile)),
        "column_tiles": divisor(ceil_divide(product.columns, tile)),
        "rows": product.rows,
        "columns": product.columns,
        "depth": product.depth,
        "split_depth": split_depth,
    }
    signature.add("Product", "product", sizes)

    engine, file = (
        ("TensorCoreEngine", "tensor_cores") if uses_tensor_cores(dtype) else ("FmaEngine", "fma")
    )
    directions = f"{product.left.along_depth}, {product.right.along_depth}".lower()
    body = [
        f"gemm<{engine}<{c_type}, {tile}>, {directions}>(",
        "    left, left_layout, right, right_layout, bias, rounded, unrounded, product);",
    ]
    launch = signature.launch(
        kind,
        body,
        grid=(tiles, splits),
        block=2 * tile,
        files=("layouts", "gemm", file),
        max_threads=2 * tile,
    )
    return [launch] if splits == 1 else [launch, *add_parts(written, target)]
