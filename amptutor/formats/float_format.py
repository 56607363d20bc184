"""A floating format is two widths. Its range and its precision follow from them.

A number is sign * 1.fraction * 2^exponent. The lowest code of the exponent stands for the
subnormals, which have no leading 1, and the highest for inf and NaN. Formats of few bits cannot
spare so many codes, and use the highest exponent for numbers too.
"""

import math
from typing import Literal, NamedTuple


class FloatFormat(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    specials: Literal["inf and nan", "nan", "none"] = "inf and nan"  # "nan": one code, all ones
    is_scale: bool = False  # It has no sign, no zero and no subnormals.

    @property
    def bits(self) -> int:
        return (not self.is_scale) + self.exponent_bits + self.fraction_bits

    @property
    def bias(self) -> int:
        """What the exponent's code is above the exponent."""
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def largest_code(self) -> int:
        """The bits of the largest finite number. Those above it, but for the sign, are special."""
        reserved = {"inf and nan": 1 << self.fraction_bits, "nan": 1, "none": 0}[self.specials]
        return (1 << (self.exponent_bits + self.fraction_bits)) - 1 - reserved

    @property
    def max_exponent(self) -> int:
        """That of the largest finite number."""
        return (self.largest_code >> self.fraction_bits) - self.bias

    @property
    def min_exponent(self) -> int:
        """That of the smallest normal number."""
        return (not self.is_scale) - self.bias

    @property
    def flush_exponent(self) -> int:
        """Magnitudes up to this power of two round to zero."""
        return self.min_exponent - self.fraction_bits - 1

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next number. Rounding errs by at most half of it."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        return self.decode(self.largest_code)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        """The smallest number above zero, a subnormal."""
        return self.epsilon * self.smallest_normal

    def decode(self, code: int) -> float:
        """The number that a bit pattern stands for."""
        sign, magnitude = divmod(code, 1 << (self.exponent_bits + self.fraction_bits))
        exponent, fraction = divmod(magnitude, 1 << self.fraction_bits)
        if magnitude > self.largest_code:
            value = math.inf if self.specials == "inf and nan" and not fraction else math.nan
        else:
            significand = (exponent > 0 or self.is_scale) + fraction * self.epsilon
            value = math.ldexp(significand, max(exponent - self.bias, self.min_exponent))
        return -value if sign else value


FORMATS = {
    "float16": FloatFormat(exponent_bits=5, fraction_bits=10),
    "bfloat16": FloatFormat(exponent_bits=8, fraction_bits=7),
    "float32": FloatFormat(exponent_bits=8, fraction_bits=23),
    "float64": FloatFormat(exponent_bits=11, fraction_bits=52),
    # No tensor has these as its dtype. Recipes round a matmul's operands to them.
    "tf32": FloatFormat(exponent_bits=8, fraction_bits=10),
    "e5m2": FloatFormat(exponent_bits=5, fraction_bits=2),
    "e4m3": FloatFormat(exponent_bits=4, fraction_bits=3, specials="nan"),
    "e2m1": FloatFormat(exponent_bits=2, fraction_bits=1, specials="none"),
    "e8m0": FloatFormat(exponent_bits=8, fraction_bits=0, specials="nan", is_scale=True),
}
# The formats for a tensor's values that have a narrower range than float16's.
NARROW_FORMATS = ("e5m2", "e4m3", "e2m1")
