"""Rounding a float32 to any narrower format, with arithmetic that every back end does exactly.

Between two neighboring powers of two, a format's numbers are evenly spaced. So count x in those
spaces, round the count to an integer, and multiply back.
"""

from amptutor.formats.dtypes import DType
from amptutor.formats.float_format import FloatFormat
from amptutor.ir.op import Op, given_dtype
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops import random

# The float32 numbers around this one are the integers, so adding it rounds, with ties to even.
_MAGNET = 1.5 * 2**23


def round_to(x: Lazy, target: FloatFormat, noise: Lazy | None = None) -> Lazy:
    """To the nearest number, or with uniform `noise` to either neighbor, the nearer more often.

    The exponent has no upper limit here.
    """
    # The subnormals are spaced as the lowest normal numbers are.
    power = x.then("binade").maximum(target.smallest_normal)
    count = x / power * (1 / target.epsilon)
    if noise is None:
        whole = (count + _MAGNET) - _MAGNET
    else:
        inner = abs(count).then("floor")
        size = where(abs(count) - inner >= 1 - noise, inner + 1, inner)
        whole = where(x < 0, -size, size)
    return whole * target.epsilon * power


def saturate_to(x: Lazy, target: FloatFormat, noise: Lazy | None = None) -> Lazy:
    """As `round_to`, but what is too large becomes the largest number."""
    x = x.maximum(-target.largest).minimum(target.largest)
    if noise is not None or target.largest >= _MAGNET:
        return round_to(x, target, noise)
    # With so little range, the magnet can be brought to x's spacing, which saves the division.
    magnet = x.then("binade").maximum(target.smallest_normal) * (_MAGNET * target.epsilon)
    return (x + magnet) - magnet


def _cast_stochastically(x: Lazy, dtype: DType, seed: Lazy, step: Lazy, stream: int) -> Lazy:
    noise = random.rounding_noise(x.shape, seed, step, stream)
    return where(x.then("is_finite"), round_to(x, dtype.format, noise), x)


# From float32 to a half dtype. Like any cast, it overflows to inf.
stochastic_cast = Op(
    "stochastic_cast", _cast_stochastically, dtype=given_dtype, never_cast=random.KEY
)
