"""Rounding float32 numbers to the half formats, without leaving float32.

NumPy's float16 is slow and sums in half, which no GPU kernel does. So the CPU keeps half values
in float32 arrays and rounds them to the half grid after each op: to the nearest value, ties to
even, with subnormals, and overflowing to infinity.
"""

import numpy as np

from amptutor.formats.dtypes import DType, HostArray, bfloat16, float16

_EXPONENT_BITS = np.array(0x7F80_0000, np.uint32)
_SIGN_BIT = np.array(0x8000_0000, np.uint32)
_SMALLEST_NORMAL = np.array(2.0**-14, np.float32)
_BEYOND_RANGE = np.array(2.0**16, np.float32)
_DROPPED_BITS = np.array(1.5 * 2.0**13, np.float32)
_RANGE_UP = np.array(2.0**112, np.float32)
_RANGE_DOWN = np.array(2.0**-112, np.float32)


def round_to_float16(x: HostArray) -> HostArray:
    """Equal to `x.astype(float16).astype(float32)`, and fifty times as fast on tiny values."""
    if x.size <= 256:  # For so few, the nine calls below cost more than they save.
        return x.astype(np.float16).astype(np.float32)
    bits = x.view(np.uint32)
    magnet: HostArray = (bits & _EXPONENT_BITS).view(np.float32)
    magnet.clip(_SMALLEST_NORMAL, _BEYOND_RANGE, out=magnet)
    magnet *= _DROPPED_BITS
    # Next to the magnet, float32's own spacing is float16's spacing at x: the addition rounds.
    rounded = x + magnet
    rounded -= magnet
    # 2^16 becomes 2^128, so what is too large for float16 overflows.
    rounded *= _RANGE_UP
    rounded *= _RANGE_DOWN
    # What was rounded to 0 has lost its sign.
    signs = np.bitwise_and(bits, _SIGN_BIT, out=magnet.view(np.uint32))
    signs |= rounded.view(np.uint32)
    return magnet


def round_to_bfloat16(x: HostArray) -> HostArray:
    return x.astype(bfloat16.numpy).astype(np.float32)


ROUNDERS = {float16: round_to_float16, bfloat16: round_to_bfloat16}


def check_fits(array: HostArray, dtype: DType) -> None:
    """A float that is too large becomes inf, for all to see. An integer would silently wrap."""
    if not dtype.is_integer or not array.size or np.can_cast(array.dtype, dtype.numpy):
        return
    limits = np.iinfo(dtype.numpy)
    for extreme in np.array([array.min(), array.max()]).tolist():
        if not limits.min <= extreme < limits.max + 1:
            raise ValueError(
                f"{extreme} does not fit {dtype}, which holds {limits.min} to {limits.max}. "
                "Use a wider or a floating-point dtype."
            )


def convert(array: HostArray, dtype: DType) -> HostArray:
    """A new contiguous array of `dtype.compute` that holds only values of `dtype`."""
    check_fits(np.asarray(array), dtype)
    with np.errstate(all="ignore"):
        converted = np.array(array, dtype=dtype.compute.numpy, order="C")
        return np.asarray(ROUNDERS[dtype](converted)) if dtype.is_half else converted
