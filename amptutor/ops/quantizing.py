"""The ops of a recipe: quantize an operand, rotate it, and remember its amax.

A tensor counts as a matrix, with all its leading axes as rows. `axis` is the one that the matmul
sums over: 1 for the features, 0 for the rows. Blocks run along it. The quantized values are handed
on in a wider dtype, so this shows the numerics of the narrow formats, and not their speed.
"""

import math

from amptutor.formats.dtypes import DType, Shape, float32
from amptutor.formats.quantizer import Quantizer, block_shape, depends_on_axis
from amptutor.ir.op import Op, Trait, given_dtype
from amptutor.kernels import contractions
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops import random
from amptutor.ops.assembly import join
from amptutor.ops.linear_algebra import as_rows
from amptutor.ops.narrowing import saturate_to
from amptutor.ops.scaling import scales_of

HADAMARD_SIZE = 16
# Bit i says whether row i of the Hadamard matrix is negated. Any fixed, irregular choice will do.
_NEGATED_ROWS = 0b1101_0111_1110_1000


def _padded(matrix: Lazy, block: Shape) -> Lazy:
    """With zeros up to whole blocks. They change no amax, and add nothing to a matmul."""
    shape = tuple(math.ceil(n / size) * size for n, size in zip(matrix.shape, block, strict=True))
    if shape == matrix.shape:
        return matrix
    rows, columns = matrix.shape
    piece = (lambda whole: whole.narrow(0, 0, rows).narrow(1, 0, columns), matrix)
    return contractions.paste(shape, matrix.storage, [piece], fill=0)


def _in_blocks(x: Lazy, quantizer: Quantizer, axis: int) -> Lazy:
    """Of shape (blocks down, a block's rows, blocks across, a block's columns)."""
    matrix = (as_rows(x) if x.ndim else x.reshape((1, 1))).to(float32)
    order = -1 if axis == 0 and depends_on_axis(quantizer) else 1
    height, width = block_shape(quantizer, *matrix.shape[::order])[::order]
    matrix = _padded(matrix, (height, width))
    return matrix.reshape((matrix.shape[0] // height, height, matrix.shape[1] // width, width))


def _finite_magnitudes(x: Lazy) -> Lazy:
    return where(x.then("is_finite"), abs(x), 0)


def _amax(blocks: Lazy) -> Lazy:
    return _finite_magnitudes(blocks).max((1, 3), keep=True)


def _quantize(
    x: Lazy,
    quantizer: Quantizer,
    axis: int,
    dtype: DType,
    operand: str | None = None,  # for views: the recipe's name for it
    history: Lazy | None = None,
    margin: int = 0,
    seed: Lazy | None = None,
    step: Lazy | None = None,
    stream: int = 0,
) -> Lazy:
    if not x.size:
        return x
    blocks, noise = _in_blocks(x, quantizer, axis), None
    if seed is not None and step is not None:
        noise = random.rounding_noise(blocks.shape, seed, step, stream)
    if quantizer.scale is None:
        values = saturate_to(blocks, quantizer.elements, noise)
    else:
        multiplier, divisor, _ = scales_of(_amax(blocks), quantizer, history, margin)
        codes = saturate_to(blocks * multiplier, quantizer.elements, noise)
        values = codes / multiplier if divisor is None else codes * divisor
    # To saturate an inf would hide an overflow from the loss scaler.
    values = where(blocks.then("is_finite"), values, blocks).stored(dtype)
    down, height, across, width = blocks.shape
    columns = x.shape[-1] if x.ndim else 1
    matrix = values.reshape((down * height, across * width))
    return matrix.narrow(0, 0, x.size // columns).narrow(1, 0, columns).reshape(x.shape)


quantize = Op(
    "quantize",
    _quantize,
    {"x": lambda grad: grad},  # Straight through: rounding's own slope is 0 almost everywhere.
    dtype=given_dtype,
    never_cast=("x", "history", *random.KEY),
    traits=Trait.QUANTIZES,
)


def _block_scales(
    x: Lazy,
    quantizer: Quantizer,
    axis: int,
    part: str,
    history: Lazy | None = None,
    margin: int = 0,
) -> Lazy:
    amax = _amax(_in_blocks(x, quantizer, axis))
    scales = scales_of(amax, quantizer, history, margin)
    chosen = {"amax": amax, "multiplier": scales.multiplier, "stored": scales.stored}[part]
    return chosen.expand(amax.shape).reshape(amax.shape[::2])


# For views: one number for each block, in the blocks' own arrangement.
block_scales = Op("block_scales", _block_scales, dtype=lambda call: float32, never_cast=("x",))


def _bit(number: Lazy, position: int) -> Lazy:
    return number // (1 << position) - number // (2 << position) * 2


def _hadamard_matrix(like: Lazy) -> Lazy:
    """Entry (i, j) is negative where i and j share an odd number of bits. It is orthogonal."""
    grid = like.constant(0, shape=(HADAMARD_SIZE, HADAMARD_SIZE))
    row, column = grid.positions(0), grid.positions(1)
    flips = row * 0
    for position in range(HADAMARD_SIZE):
        if _NEGATED_ROWS >> position & 1:
            flips = where(row.equals(position), 1, flips)
    for position in range(HADAMARD_SIZE.bit_length() - 1):
        flips = flips.stored() + _bit(row, position) * _bit(column, position)
    return where(_bit(flips, 0).equals(1), grid - HADAMARD_SIZE**-0.5, HADAMARD_SIZE**-0.5)


def _rotate(x: Lazy) -> Lazy:
    """Mixes each 16 rows, which spreads an outlier over them. Done to both operands, it cancels."""
    matrix = _padded(as_rows(x), (HADAMARD_SIZE, 1))
    rows, columns = matrix.shape
    groups = matrix.reshape((rows // HADAMARD_SIZE, HADAMARD_SIZE, columns))
    rotation = _hadamard_matrix(x).swap().stored(groups.storage)
    return contractions.matmul(rotation, groups, rounded=False).reshape(matrix.shape)


rotate = Op("hadamard", _rotate, dtype=lambda call: call.types[0].dtype.compute)


def amax_of(x: Lazy) -> Lazy:
    return _finite_magnitudes(x.to(float32)).max()


def _record_amax(x: Lazy, history: Lazy) -> Lazy:
    """The latest comes first. A tensor of zeros says nothing of the scale, and is not recorded."""
    if not x.size:
        return history
    amax = amax_of(x)
    shifted = join([amax.reshape((1,)), history.narrow(0, 0, history.size - 1)], axis=0)
    return where(amax > 0, shifted, history)


record_amax = Op("record_amax", _record_amax, dtype=lambda call: float32, never_cast=("x",))
