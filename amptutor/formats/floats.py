"""One number in one format: its bits, what rounding did to it, and its neighbors."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from amptutor.formats.dtypes import DType, bfloat16, float16, float32
from amptutor.formats.number_text import Number, nearest_float
from amptutor.formats.rounding import convert

FORMATS = (float32, bfloat16, float16)


def _rounded_to_odd(value: Number) -> float:
    """A float64 that every narrower format rounds as it would `value` itself.

    Their numbers and ties are all even float64s, so an odd one lies on the same side of each.
    """
    near = nearest_float(value)
    if isinstance(value, float) or near == value or np.float64(near).view(np.uint64) & 1:
        return near
    return math.nextafter(near, math.inf if value > near else -math.inf)


@dataclass(frozen=True)
class Float:
    """A bit pattern of a format: the sign, then the exponent, then the fraction."""

    dtype: DType
    bits: int

    @staticmethod
    def nearest(value: Number, dtype: DType) -> "Float":
        """Rounds as the engine does. As under AMP, a half is made from the float32 value."""
        rounded = convert(np.array([_rounded_to_odd(value)]), dtype).astype(dtype.numpy)
        return Float(dtype, int(rounded.view(f"u{dtype.itemsize}")[0]))

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def fraction_width(self) -> int:
        return self.dtype.format.fraction_bits

    @property
    def fields(self) -> tuple[str, str, str]:
        """The sign, the exponent and the fraction as binary digits."""
        digits = f"{self.bits:0{self.width}b}"
        return digits[0], digits[1 : -self.fraction_width], digits[-self.fraction_width :]

    @property
    def value(self) -> float:
        with np.errstate(invalid="ignore"):  # A signaling NaN signals.
            return float(np.array([self.bits], f"u{self.dtype.itemsize}").view(self.dtype.numpy)[0])

    @property
    def is_subnormal(self) -> bool:
        """With an exponent of all zeros there is no leading 1, and so there are fewer digits."""
        return "1" not in self.fields[1] and self.value != 0

    @property
    def factors(self) -> tuple[float, int]:
        """The significand and the power of two whose product is the magnitude.

        For inf they give the place where the format's next number would be.
        """
        _, exponent, fraction = self.fields
        significand = ("1" in exponent) + int(fraction, 2) / 2 ** len(fraction)
        return significand, max(int(exponent, 2), 1) - self.dtype.format.bias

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
        sign = 1 << (self.width - 1)
        rank = (sign - self.bits if self.bits & sign else self.bits) + direction
        return Float(self.dtype, sign - rank if rank < 0 else rank)


@dataclass(frozen=True)
class Rounding:
    """What became of `wanted` in one format."""

    wanted: Number
    stored: Float

    @property
    def outcome(self) -> str:
        """One of "nan", "exact", "overflow", "underflow", "tie" and "rounded"."""
        value = self.stored.value
        if math.isnan(value):
            return "nan"
        if value == self.wanted:
            return "exact"
        if math.isinf(value):
            return "overflow"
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
        if self.outcome in ("nan", "exact"):
            return None
        direction = 1 if self.wanted > self.stored.value else -1
        other = self.stored.neighbor(direction)
        if other is None:
            return None
        middle = (other.place + self.stored.place) / 2
        is_past_middle = self.wanted > middle if direction > 0 else self.wanted < middle
        return other if is_past_middle else None


def roundings(value: Number, pattern: Float | None = None) -> list[Rounding]:
    """`value` in each format. A `pattern` is kept as it is, which matters for the many NaNs."""
    return [
        Rounding(
            value, pattern if pattern and pattern.dtype is dtype else Float.nearest(value, dtype)
        )
        for dtype in FORMATS
    ]
