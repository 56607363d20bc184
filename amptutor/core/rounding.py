"""Rounding float32 numbers to the half formats, without leaving float32.

NumPy's float16 is slow and sums in half, which no GPU kernel does. So the CPU keeps half values
in float32 arrays and rounds them to the half grid after each op: to the nearest value, ties to
even, with subnormals, and overflowing to infinity.
"""

import ml_dtypes
import numpy as np

from amptutor.core.dtypes import DType, HostArray, bfloat16, float16

_EXPONENT_BITS = np.uint32(0x7F80_0000)
_SMALLEST_NORMAL = np.float32(2.0**-14)
_BEYOND_RANGE = np.float32(2.0**16)
_DROPPED_BITS = np.float32(1.5 * 2.0**13)
_RANGE_UP = np.float32(2.0**112)
_RANGE_DOWN = np.float32(2.0**-112)


def round_to_float16(x: HostArray) -> HostArray:
    """Equal to `x.astype(float16).astype(float32)`, and fifty times as fast on tiny values."""
    power = (x.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
    magnet = np.minimum(np.maximum(power, _SMALLEST_NORMAL), _BEYOND_RANGE)
    magnet *= _DROPPED_BITS
    # Next to the magnet, float32's own spacing is float16's spacing at x: the addition rounds.
    rounded = x + magnet
    rounded -= magnet
    # 2^16 becomes 2^128, so what is too large for float16 overflows.
    rounded *= _RANGE_UP
    rounded *= _RANGE_DOWN
    signed: HostArray = np.copysign(rounded, x)
    return signed


def round_to_bfloat16(x: HostArray) -> HostArray:
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


ROUNDERS = {float16: round_to_float16, bfloat16: round_to_bfloat16}


def convert(array: HostArray, dtype: DType) -> HostArray:
    """A new contiguous array of `dtype.compute` that holds only values of `dtype`."""
    with np.errstate(all="ignore"):
        converted = np.array(array, dtype=dtype.compute.numpy, order="C")
        return np.asarray(ROUNDERS[dtype](converted)) if dtype.is_half else converted
