"""One number in one format: its bits, what rounding did to it, and its neighbors."""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from amptutor.formats.dtypes import DType, bfloat16, float16, float32
from amptutor.formats.rounding import convert

FORMATS = (float32, bfloat16, float16)

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_NAMES = {"inf": math.inf, "nan": math.nan, "pi": math.pi, "e": math.e}
_LONGEST_TEXT = 200


def parse_number(text: str) -> float:
    """The float64 value of a number or of plain arithmetic, such as "1 - 1e-4" or "2^-24"."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Name(id=name):
                return _NAMES[name]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](value(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](value(left), value(right))
        raise ValueError

    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"A number may have {_LONGEST_TEXT} characters, but this has {len(text)}.")
    source = text.strip().lower().replace("^", "**").replace("−", "-")
    try:
        return float(source)
    except ValueError:
        pass
    try:
        return value(ast.parse(source, mode="eval").body)
    except (ArithmeticError, KeyError, SyntaxError, ValueError):
        raise ValueError(
            f"Cannot make a number of {text!r}. Write one such as 0.1, 1e-8, 1/3, 2^-24 or inf."
        ) from None


@dataclass(frozen=True)
class Float:
    """A bit pattern of a format: the sign, then the exponent, then the fraction."""

    dtype: DType
    bits: int

    @staticmethod
    def nearest(value: float, dtype: DType) -> "Float":
        """Rounds as the engine does. As under AMP, a half is made from the float32 value."""
        rounded = convert(np.array([value]), dtype).astype(dtype.numpy)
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
        return significand, max(int(exponent, 2), 1) - self.dtype.format.max_exponent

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

    wanted: float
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
    def relative_error(self) -> float:
        return abs(self.stored.value - self.wanted) / abs(self.wanted) if self.wanted else 0.0


def roundings(value: float, pattern: Float | None = None) -> list[Rounding]:
    """`value` in each format. A `pattern` is kept as it is, which matters for the many NaNs."""
    return [
        Rounding(
            value, pattern if pattern and pattern.dtype is dtype else Float.nearest(value, dtype)
        )
        for dtype in FORMATS
    ]
