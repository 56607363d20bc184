"""Launches of the template in kernels/gemm.cu, and the matmul as the simplest of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.cuda.launches import (
    C_TYPES,
    Address,
    KernelInterface,
    Launch,
    divisor,
)
from amptutor.backends.cuda.maps import load, plan_map
from amptutor.backends.cuda.reductions import add_parts
from amptutor.formats.dtypes import DType, bfloat16, float16, float64
from amptutor.kernels.formulas import epilogue_map
from amptutor.kernels.fusion.spaces import as_loaded, substitute
from amptutor.kernels.primitives import (
    Buffer,
    FusedEpilogue,
    Instruction,
    Map,
    Matmul,
    Operand,
    Store,
)
from amptutor.kernels.strides import ceil_divide
from amptutor.support.errors import DeviceError

UsesTensorCores = Callable[[DType], bool]

_WANTED_BLOCKS = 256  # about two for each multiprocessor of an H100
_SHORTEST_SPLIT = 256
_FEW_SPLITS = 4  # `add_parts` sums this many one after another, so a map gives the same bits.
_SLICE_DEPTH = 32  # a multiple of both engines'
_LONGEST_AXIS = 2**31 - 256  # Positions in a tile that overhangs it still fit a `Divisor`.


def has_tensor_cores(capability: tuple[int, int], dtype: DType) -> bool:
    return (dtype is float16 and capability >= (7, 5)) or (
        dtype is bfloat16 and capability >= (8, 0)
    )


class Matrices(NamedTuple):
    """An operand, seen through a struct of kernels/layouts.cu."""

    data: Address
    layout: str
    fields: dict[str, Any]
    along_depth: bool
    run: int  # Every contiguous run starts at a multiple of this, and is a multiple as long.

    @property
    def width(self) -> int:
        """How many elements one aligned load can take, or 0 if loads have to be shifted."""
        itemsize, run = self.data.buffer.dtype.itemsize, math.gcd(self.run, self.data.offset)
        if run * itemsize % 16 == 0:
            return 16 // itemsize
        if itemsize == 2 and run % 4 == 0:
            return 4
        return 1 if self.layout == "Patches" else 0  # Only there is a line not contiguous.

    def loader(self, signature: KernelInterface, name: str, rows: str) -> str:
        """Adds the operand's parameters. Returns its `Loader`; see kernels/loading.cu."""
        c_type, along_depth = C_TYPES[self.data.buffer.dtype], str(self.along_depth).lower()
        element, reader = c_type, f"ShiftingReader<{c_type}, {along_depth}>"
        if self.width:
            element = f"Pack<{c_type}, {self.width}>"
            reader = f"AlignedReader<{c_type}, {self.width}>"
        signature.add(f"const {element}*", name, self.data)
        signature.add(self.layout, f"{name}_layout", self.fields)
        kind = f"Loader<Engine, {along_depth}, {reader}, {self.layout}>"
        return f"{kind}{{{{{name}}}, {name}_layout, {rows}}}"


def dense(
    data: Address, batch_stride: int, line_stride: int, line_length: int, *, along_depth: bool
) -> Matrices:
    fields = {"batch_stride": batch_stride, "line_stride": line_stride}
    run = math.gcd(batch_stride, line_stride, line_length)
    return Matrices(data, "Dense", fields, along_depth, run)


def matrices(operand: Operand, length: int, depth: int, *, depth_axis: int) -> Matrices:
    """An operand of a `Matmul`, whose axis 1 or 2 is the depth."""
    data, batch_stride = Address(operand.buffer, operand.offset), operand.strides[0]
    stride, depth_stride = operand.strides[3 - depth_axis], operand.strides[depth_axis]
    if depth_stride == 1 or (depth == 1 and stride != 1):
        return dense(data, batch_stride, stride, depth, along_depth=True)
    assert stride == 1 or length == 1, "A matrix must be dense along one of its axes."
    return dense(data, batch_stride, depth_stride, length, along_depth=False)


def grid(
    batch_stride: int,
    outer_stride: int,
    *,
    size: Sequence[int] = (1, 1),
    strides: Sequence[int] = (0, 0),
) -> dict[str, Any]:
    """The fields of a `Grid`. By default its lines are simply `outer_stride` apart."""
    return {
        "batch_stride": batch_stride,
        "outer_stride": outer_stride,
        "vertical_stride": strides[0],
        "horizontal_stride": strides[1],
        "height": divisor(size[0]),
        "width": divisor(size[1]),
    }


class Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    left: Matrices
    right: Matrices
    target: Address
    grid: dict[str, Any]
    bias: Address | None = None
    bias_batch_stride: int = 0

    @property
    def fills_target(self) -> bool:
        return self.batch * self.rows * self.columns == self.target.buffer.size


def as_product(kernel: Matmul) -> Product:
    batch, rows, columns, depth, left, right, bias, target = kernel
    return Product(
        *(batch, rows, columns, depth),
        left=matrices(left, rows, depth, depth_axis=2),
        right=matrices(right, columns, depth, depth_axis=1),
        target=Address(target),
        grid=grid(rows * columns, columns),
        bias=None if bias is None else Address(bias.buffer, bias.offset),
    )


def plan_matmul(
    kernel: Matmul, uses_tensor_cores: UsesTensorCores, finished: FusedEpilogue | None
) -> list[Launch]:
    gathering, columns, bias = [], kernel.columns, kernel.bias
    if bias is not None and columns > 1 and bias.strides != (1,):
        strided, bias = bias, Operand(Buffer(columns, bias.buffer.dtype), (1,))
        gathering = plan_map(Map((columns,), (load(strided),), (Store(0, bias),)))
    product = as_product(kernel._replace(bias=bias))
    return gathering + plan_product("matmul", product, uses_tensor_cores, finished)


def require_indexable(*lengths: int) -> None:
    if max(lengths) > _LONGEST_AXIS:
        raise DeviceError(
            f"On a GPU, a matrix has at most {_LONGEST_AXIS:,} rows, columns or pixels, but this "
            f"one has {max(lengths):,}. Use a smaller batch."
        )


def _tiling(product: Product, tile: int) -> tuple[int, int, int]:
    """The number of tiles, and the number and depth of the parts that each is split into."""
    tiles = product.batch * ceil_divide(product.rows, tile) * ceil_divide(product.columns, tile)
    most = min(_WANTED_BLOCKS // tiles, product.depth // _SHORTEST_SPLIT)
    if most < 2 or not product.fills_target:
        return tiles, 1, product.depth
    split_depth = ceil_divide(product.depth, most * _SLICE_DEPTH) * _SLICE_DEPTH
    return tiles, ceil_divide(product.depth, split_depth), split_depth


def _tile_size(product: Product) -> int:
    """A large tile loads half as much for each sum, but needs more work and more registers."""
    tiles, splits, _ = _tiling(product, 128)
    fills_gpu = tiles * splits >= _WANTED_BLOCKS // 2
    is_lean = 1 not in (product.left.width, product.right.width)
    fits = product.left.data.buffer.dtype is not float64
    return 128 if fills_gpu and is_lean and fits and min(product.rows, product.columns) > 64 else 64


def _adding_parts(epilogue: Map, parts: Buffer) -> Map:
    """The epilogue on the sum of the parts, which saves a launch."""
    ((result, target),) = epilogue.stores
    steps = [Instruction("constant", parts.dtype, bits=bytes(parts.dtype.itemsize))]
    for start in range(0, parts.size, target.buffer.size):
        total = Instruction("add", parts.dtype, (len(steps) - 1, len(steps)))
        steps += [load(Operand(parts, (1,), start)), total]
    value = as_loaded(tuple(steps), len(steps) - 1, target.buffer)
    formula, moved = substitute(epilogue.formula, {target: value})
    return Map(epilogue.shape, formula, (Store(moved[result], target),))


def choose_engine(dtype: DType, tile: int, uses_tensor_cores: UsesTensorCores) -> tuple[str, str]:
    """The line that names a kernel's `Engine`, and the file that has it."""
    name, file = ("TensorCore", "tensor_cores") if uses_tensor_cores(dtype) else ("Fma", "fma")
    return f"using Engine = {name}Engine<{C_TYPES[dtype]}, {tile}>;", file


def add_target(
    signature: KernelInterface,
    product: Product,
    tile: int,
    written: Address,
    split_depth: int,
    finished: FusedEpilogue | None,
) -> str:
    """Adds the parameter `product`, and those of the `Epilogue` that it returns."""
    dtype, target = product.left.data.buffer.dtype, product.target
    c_type = C_TYPES[dtype]
    signature.add(f"const {c_type}*", "bias", product.bias)
    for name in ("addend", "gate"):
        buffer = finished and getattr(finished, name)
        signature.add(f"const {c_type}*", name, buffer and Address(buffer, target.offset))
    rounded, unrounded = (written, None) if written.buffer.dtype.is_half else (None, written)
    signature.add(f"{c_type}*", "rounded", rounded)
    signature.add(f"{C_TYPES[dtype.compute]}*", "unrounded", unrounded)
    sizes = {
        "target": product.grid,
        "split_stride": target.buffer.size,
        "bias_batch_stride": product.bias_batch_stride,
        "row_tiles": divisor(ceil_divide(product.rows, tile)),
        "column_tiles": divisor(ceil_divide(product.columns, tile)),
        "rows": product.rows,
        "columns": product.columns,
        "depth": product.depth,
        "split_depth": split_depth,
        "finishes": np.bool_(finished is not None),
        "relu": np.bool_(finished is not None and finished.relu),
    }
    signature.add("Product", "product", sizes)
    return f"Epilogue<{c_type}>{{bias, addend, gate, rounded, unrounded}}"


def plan_product(
    kind: str, product: Product, uses_tensor_cores: UsesTensorCores, finished: FusedEpilogue | None
) -> list[Launch]:
    require_indexable(product.rows, product.columns, product.depth)
    dtype, target = product.left.data.buffer.dtype, product.target
    tile = _tile_size(product)
    tiles, splits, split_depth = _tiling(product, tile)
    written, afterward = target, []
    if splits > 1:
        written = Address(Buffer(splits * target.buffer.size, dtype.compute))
        afterward = add_parts(written.buffer, target.buffer)
        if finished is not None:  # Only whole sums can be finished.
            epilogue_alone, finished = epilogue_map(finished), None
            if splits <= _FEW_SPLITS:
                epilogue_alone, afterward = _adding_parts(epilogue_alone, written.buffer), []
            afterward += plan_map(epilogue_alone)

    signature = KernelInterface()
    left = product.left.loader(signature, "left", "product.rows")
    right = product.right.loader(signature, "right", "product.columns")
    epilogue = add_target(signature, product, tile, written, split_depth, finished)
    engine, file = choose_engine(dtype, tile, uses_tensor_cores)
    # For a second block, the FMA engine and lesser loads would have to spill registers.
    is_light = file == "tensor_cores" and product.left.width == product.right.width == 8
    body = [
        engine,
        f"gemm<Engine>({left},",
        f"             {right},",
        f"             {epilogue}, product);",
    ]
    launch = signature.launch(
        kind,
        body,
        grid=(tiles, splits),
        block=2 * tile,
        files=("layouts", "loading", "gemm", file),
        bounds=(2 * tile, "RESIDENT_BLOCKS" if is_light else "1"),
    )
    return [launch, *afterward]
