"""A floating format is two widths. Its range and its precision follow from them.

A number is sign * 1.fraction * 2^exponent. The lowest code of the exponent stands for the
subnormals, which have no leading 1, and the highest for inf and NaN.
"""

from typing import NamedTuple


class FloatFormat(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def max_exponent(self) -> int:
        """That of the largest finite number. It is also the exponent's bias."""
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def min_exponent(self) -> int:
        """That of the smallest normal number."""
        return 1 - self.max_exponent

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
        return (2 - self.epsilon) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        """The smallest number above zero, a subnormal."""
        return self.epsilon * self.smallest_normal


FORMATS = {
    "float16": FloatFormat(exponent_bits=5, fraction_bits=10),
    "bfloat16": FloatFormat(exponent_bits=8, fraction_bits=7),
    "float32": FloatFormat(exponent_bits=8, fraction_bits=23),
    "float64": FloatFormat(exponent_bits=11, fraction_bits=52),
}
