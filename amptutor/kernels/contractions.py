"""The kernels of the array language that take several arrays: products, scatters and pastes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from amptutor.formats.dtypes import DType, Scalar, Shape, int64, widest
from amptutor.kernels.lazy import Lazy
from amptutor.kernels.primitives import (
    COUNTING,
    Convolution,
    ConvolutionGeometry,
    Matmul,
    Operand,
    ScatterAdd,
)
from amptutor.kernels.strides import broadcast_shapes, dense_strides


def _operand(value: Lazy, dtype: DType) -> Operand:
    operand = value.stored(dtype).operand
    assert operand is not None
    return operand


def _matrices(value: Lazy, batch: Shape, dtype: DType) -> Operand:
    """`value` as one row of matrices, each dense along an axis as BLAS and tiled loads need."""
    matrix = value.shape[-2:]
    value = value.stored(dtype).expand(batch + matrix).reshape((math.prod(batch), *matrix))
    operand = _operand(value, dtype)
    walks = sorted((s, n) for s, n in zip(operand.strides[1:], matrix, strict=True) if n != 1)
    if not walks or (walks[0][0] == 1 and (len(walks) == 1 or walks[1][0] >= walks[0][1])):
        return operand
    return Operand(value.dense(dtype), dense_strides(value.shape))


def matmul(left: Lazy, right: Lazy, *, bias: Lazy | None = None, rounded: bool = True) -> Lazy:
    """The product over the last two axes; the axes before them broadcast.

    Half operands go to tensor cores, and the result is rounded to their dtype. Pass
    `rounded=False` to keep the float32 sums when the op has more to compute.
    """
    dtype = widest(value.storage for value in (left, right, bias) if value is not None)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    shape = (*batch, rows, columns)
    if depth == 0:
        return left.constant(0, shape=shape) if bias is None else bias.expand(shape)
    sizes = (math.prod(batch), rows, columns, depth)
    operands = (_matrices(left, batch, dtype), _matrices(right, batch, dtype))
    added = None if bias is None else _operand(bias, dtype)
    target = left.kernels.emit(
        ("matmul", sizes, operands, added),
        math.prod(shape),
        dtype if rounded else dtype.compute,
        lambda buffer: Matmul(*sizes, *operands, added, buffer),
    )
    return Lazy.load(left.kernels, shape, target)


def convolution(
    computes: Literal["result", "image", "weight"],
    geometry: ConvolutionGeometry,
    **given: Lazy | None,
) -> Lazy:
    """See `Convolution`. The arguments and the result have PyTorch's axis order, NCHW."""
    values = {name: value for name, value in given.items() if value is not None}
    dtype = widest(value.storage for value in values.values())
    buffers = {
        name: (value if name == "bias" else value.permute(0, 2, 3, 1)).dense(dtype)
        for name, value in values.items()
    }
    shape = {
        "image": (geometry.batch, *geometry.in_size, geometry.in_channels),
        "weight": (
            geometry.out_channels,
            *geometry.kernel,
            geometry.in_channels // geometry.groups,
        ),
        "result": (geometry.batch, *geometry.out_size, geometry.out_channels),
    }[computes]
    anchor = next(iter(values.values()))
    if any(value.size == 0 for value in values.values()):
        return anchor.constant(0, shape=shape).permute(0, 3, 1, 2)
    target = anchor.kernels.emit(
        (computes, geometry, tuple(buffers.items())),
        math.prod(shape),
        dtype,
        lambda buffer: Convolution(computes, geometry, **buffers, **{computes: buffer}),
    )
    return Lazy.load(anchor.kernels, shape, target).permute(0, 3, 1, 2)


def scatter_add(source: Lazy, index: Lazy, axis: int, length: int) -> Lazy:
    """Sums `source` into `length` slots along `axis`. `index` broadcasts and is in range."""
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    result_shape = (*before, length, *after)
    if source.size == 0:
        return source.constant(0, shape=result_shape)
    shape = (math.prod(before), source.shape[axis], math.prod(after))
    slots = _operand(index.stored(int64).expand(source.shape).reshape(shape), int64)
    values = _operand(source.reshape(shape), source.storage)
    target = source.kernels.emit(
        ("scatter", shape, length, slots, values),
        math.prod(result_shape),
        source.dtype,
        lambda buffer: ScatterAdd(shape, length, slots, values, buffer),
    )
    return Lazy.load(source.kernels, result_shape, target)


Piece = tuple[Callable[[Lazy], Lazy], Lazy]


def paste(
    shape: Shape,
    dtype: DType,
    pieces: Sequence[Piece],
    *,
    fill: Scalar | None = None,
    add: bool = False,
    order: Sequence[int] | None = None,
) -> Lazy:
    """A new array put together from pieces, each a view of the whole and the value for it.

    Without `fill` the pieces must cover the whole. With `add` they are added to what is there,
    so pieces may overlap each other (but no view may overlap itself). `order` lists the axes
    from outermost to innermost in memory.
    """
    kernels = pieces[0][1].kernels
    strides = dense_strides(shape, order)
    probe = Lazy.load(kernels, shape, Operand(COUNTING, strides))
    contents = tuple(
        (select(probe).shape, select(probe).operand, v.formula) for select, v in pieces
    )
    key = ("paste", shape, strides, repr(fill), add, contents)
    buffer, is_new = kernels.reserve(key, math.prod(shape), dtype)
    whole = Lazy.load(kernels, shape, Operand(buffer, strides))
    if not is_new:
        return whole
    if fill is not None:
        pieces = [(lambda view: view, whole.constant(fill, shape=shape)), *pieces]
    for position, (select, value) in enumerate(pieces):
        view = select(whole)
        if add and (position or fill is None):
            value = view + value
        formula = value.to(dtype.compute).expand(view.shape).formula
        kernels.write(view.shape, [formula], [_operand(view, dtype)])
    return whole
