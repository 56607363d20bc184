"""Reads a number as people write it, exactly: float64 would itself round 0.1, and lose 1e-400."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction

Number = Fraction | float  # inf, NaN and -0.0 are no fractions.

_LONGEST_TEXT = 200
_MOST_DIGITS = 10_000  # Of a power. Beyond that, exact arithmetic would keep the kernel busy.
_NAMES = {"inf": math.inf, "infinity": math.inf, "nan": math.nan, "pi": math.pi, "e": math.e}
_SIGNS = str.maketrans(
    {"^": "**", "−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "∞": "inf", "π": "pi"}
)
_SUPERSCRIPTS = "⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "-+0123456789")
# Only where it cannot be a decimal comma: 65,504, but neither 0,001 nor 1,5.
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])")
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")


class _TooExtreme(ValueError):
    pass


def parse_number(text: str) -> Number:
    """The value of a number or of plain arithmetic, such as "65,504", "1 - 1e-4" or "3·10⁻⁸"."""
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"A number may have {_LONGEST_TEXT} characters, but this has {len(text)}.")
    source = text.strip().lower().translate(_SIGNS)
    source = re.sub(f"[{_SUPERSCRIPTS}]+", lambda up: f"**({up[0].translate(_LOWERED)})", source)
    source = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), source)
    source = _LEADING_ZEROS.sub("", source)
    try:
        tree = ast.parse(source, mode="eval").body
        number = _evaluate(tree, source)
    except _TooExtreme:
        raise ValueError(
            f"Cannot work out {text!r} exactly: it has over {_MOST_DIGITS:,} digits. "
            "Write a number with a smaller exponent."
        ) from None
    except (ArithmeticError, KeyError, SyntaxError, ValueError):
        raise ValueError(
            f"Cannot make a number of {text!r}. Write one such as 0.1, 1e-8, 1/3, 2^-24 or inf."
        ) from None
    is_negated = isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.USub)
    return -0.0 if number == 0 and is_negated else number


def nearest_float(number: Number) -> float:
    """As a float64, which may be 0 or inf."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _evaluate(node: ast.expr, source: str) -> Number:
    number: Number
    match node:
        case ast.Constant(value=int() as whole):
            number = Fraction(whole)
        case ast.Constant(value=float()):
            literal = Decimal(ast.get_source_segment(source, node) or "")
            if abs(literal.adjusted()) > _MOST_DIGITS:
                raise _TooExtreme
            number = Fraction(literal)
        case ast.Name(id=name):
            number = _NAMES[name]
        case ast.UnaryOp(op=op, operand=operand):
            number = _OPERATORS[type(op)](_evaluate(operand, source))
        case ast.BinOp(left=left, op=op, right=right):
            number = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case _:
            raise ValueError
    return Fraction(number) if isinstance(number, float) and math.isfinite(number) else number


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, float) or isinstance(exponent, float):
        return math.pow(base, exponent)
    digits = math.log10(max(abs(base.numerator), base.denominator))
    if digits and abs(exponent) > _MOST_DIGITS / digits:
        raise _TooExtreme
    if exponent.denominator == 1:
        return base**exponent.numerator
    # Worked out to more digits than are kept, so that 8^(1/3) is 2.
    wide = Context(prec=60)
    base_digits, exponent_digits = (wide.divide(*n.as_integer_ratio()) for n in (base, exponent))
    return Fraction(Context(prec=50).plus(wide.power(base_digits, exponent_digits)))


_OPERATORS: dict[type, Callable[..., Number]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
