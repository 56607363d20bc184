"""One number in one format: its bits, what rounding did to it, and its neighbors."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from amptutor.formats import float_format
from amptutor.formats.dtypes import DType, bfloat16, float16, float32
from amptutor.formats.number_text import Number, nearest_float
from amptutor.formats.rounding import convert

FORMATS = (float32, bfloat16, float16)
RECIPE_FORMATS = ("tf32", "e5m2", "e4m3", "e2m1", "e8m0")  # No dtype has these.


def _rounded_to_odd(value: Number) -> float:
    """A float64 that every narrower format rounds as it would `value` itself.

    Their numbers and ties are all even float64s, so an odd one lies on the same side of each.
    """
    near = nearest_float(value)
    if isinstance(value, float) or near == value or np.float64(near).view(np.uint64) & 1:
        return near
    return math.nextafter(near, math.inf if value > near else -math.inf)


def _saturated_code(value: Number, format: float_format.FloatFormat) -> int:
    """What a recipe makes of the float32 value. For inf and NaN, the nearest code there is."""
    single = Float.nearest(value, float32).value
    is_negative, top = math.copysign(1, single) < 0, format.largest_code
    sign = (is_negative and not format.is_scale) << (format.bits - 1)
    is_infinite = isinstance(value, float) and math.isinf(value)
    if is_infinite and format.specials == "inf and nan":
        return sign | (top + 1)
    if is_infinite or math.isnan(single) or (format.is_scale and value <= 0):
        return sign | ((1 << (format.exponent_bits + format.fraction_bits)) - 1)
    above = min(bisect.bisect_left(range(top + 1), abs(single), key=format.decode), top)
    below = max(above - 1, 0)
    middle = (format.decode(below) + format.decode(above)) / 2
    # With no fraction, 1.5 is a tie between 1 and 2 times the same power, and 2 is the even one.
    is_even = above % 2 == 0 or not format.fraction_bits
    return sign | (above if abs(single) > middle or (abs(single) == middle and is_even) else below)


@dataclass(frozen=True)
class Float:
    """A bit pattern of a format: the sign, then the exponent, then the fraction."""

    dtype: DType | str  # or one of RECIPE_FORMATS
    bits: int

    @staticmethod
    def nearest(value: Number, dtype: DType | str) -> "Float":
        """Rounds as the engine does. As under AMP, a half is made from the float32 value."""
        if isinstance(dtype, str):
            return Float(dtype, _saturated_code(value, float_format.FORMATS[dtype]))
        rounded = convert(np.array([_rounded_to_odd(value)]), dtype).astype(dtype.numpy)
        return Float(dtype, int(rounded.view(f"u{dtype.itemsize}")[0]))

    @property
    def format(self) -> float_format.FloatFormat:
        return float_format.FORMATS[str(self.dtype)]

    @property
    def width(self) -> int:
        return self.format.bits

    @property
    def fraction_width(self) -> int:
        return self.format.fraction_bits

    @property
    def fields(self) -> tuple[str, str, str]:
        """The sign, the exponent and the fraction as binary digits."""
        digits = f"{self.bits:0{self.width}b}"
        start, stop = int(not self.format.is_scale), self.width - self.fraction_width
        return digits[:start], digits[start:stop], digits[stop:]

    @property
    def value(self) -> float:
        return self.format.decode(self.bits)

    @property
    def is_subnormal(self) -> bool:
        """With an exponent of all zeros there is no leading 1, and so there are fewer digits."""
        return 0 < abs(self.value) < self.format.smallest_normal

    @property
    def factors(self) -> tuple[float, int]:
        """The significand and the power of two whose product is the magnitude.

        For inf they give the place where the format's next number would be.
        """
        _, exponent, fraction = self.fields
        format = self.format
        significand = ("1" in exponent or format.is_scale) + int(
            fraction or "0", 2
        ) * format.epsilon
        return significand, max(int(exponent, 2) - format.bias, format.min_exponent)

    @property
    def place(self) -> float:
        """Where it lies on a number line: the value, but for inf the first place out of range."""
        return math.copysign(math.ldexp(*self.factors), self.value)

    def flipped(self, position: int) -> "Float":
        """With one bit changed. The sign is at position 0."""
        return Float(self.dtype, self.bits ^ (1 << (self.width - 1 - position)))

    def neighbor(self, direction: int) -> "Float | None":
        """The next number above (1) or below (-1), or None if there is none."""
        if math.isnan(self.value) or self.value == direction * math.inf:
            return None
        # Apart from the sign, the patterns count up as the magnitudes do.
        sign = 1 << (self.width - (not self.format.is_scale))
        rank = (sign - self.bits if self.bits & sign else self.bits) + direction
        last = self.format.largest_code + (self.format.specials == "inf and nan")
        if abs(rank) > last or (rank < 0 and self.format.is_scale):
            return None
        return Float(self.dtype, sign - rank if rank < 0 else rank)


@dataclass(frozen=True)
class Rounding:
    """What became of `wanted` in one format."""

    wanted: Number
    stored: Float

    @property
    def outcome(self) -> str:
        """One of "nan", "exact", "overflow", "underflow", "tie" and "rounded".

        The formats of recipes also have "no code", "saturated" and, with no zero, "raised".
        """
        value, format = self.stored.value, self.stored.format
        is_special = isinstance(self.wanted, float) and not math.isfinite(self.wanted)
        if is_special and str(value) != str(self.wanted):
            return "no code"
        if format.is_scale and self.wanted <= 0:
            return "no code"
        if math.isnan(value):
            return "nan"
        if value == self.wanted:
            return "exact"
        if math.isinf(value):
            return "overflow"
        if (
            isinstance(self.stored.dtype, str)
            and not -format.largest <= self.wanted <= format.largest
        ):
            return "saturated"
        if format.is_scale and self.wanted < format.smallest:
            return "raised"
        if value == 0:
            return "underflow"
        other = self.stored.neighbor(1 if self.wanted > value else -1)
        return "tie" if other and (other.place + value) / 2 == self.wanted else "rounded"

    @property
    def relative_error(self) -> Fraction:
        """Of a finite stored value."""
        wanted = Fraction(self.wanted)
        return abs(Fraction(self.stored.value) / wanted - 1) if wanted else wanted

    @property
    def rounded_once(self) -> Float | None:
        """The neighbor that is nearer than the stored value, if float32 has made a tie of it."""
        if self.outcome in ("nan", "exact", "no code", "saturated"):
            return None
        direction = 1 if self.wanted > self.stored.value else -1
        other = self.stored.neighbor(direction)
        if other is None:
            return None
        middle = (other.place + self.stored.place) / 2
        is_past_middle = self.wanted > middle if direction > 0 else self.wanted < middle
        return other if is_past_middle else None


def roundings(
    value: Number, pattern: Float | None = None, formats: Sequence[DType | str] = FORMATS
) -> list[Rounding]:
    """`value` in each format. A `pattern` is kept as it is, which matters for the many NaNs."""
    return [
        Rounding(
            value, pattern if pattern and pattern.dtype == dtype else Float.nearest(value, dtype)
        )
        for dtype in formats
    ]
