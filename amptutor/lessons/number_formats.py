"""The exercises on number formats. Right answers come from the engine's own rounding."""

import math
from collections.abc import Callable, Mapping

import numpy as np

import amptutor as flow
from amptutor.formats.floats import Float
from amptutor.lessons.checking import exercise, given, given_as, require

_ROUNDING_HINTS = {
    2049: "Above 2048 the gap is 2, and a tie goes to the neighbor whose last bit is 0.",
    2051: "It is a tie too. Ties do not always go down: which neighbor's last bit is 0?",
    65519: "The largest number is 65504, and the gap there is 32. Is this past the midpoint?",
    70000: "A format does not stop at its largest number. What comes after that?",
    1e-8: "The smallest number is 2⁻²⁴, about 6e-8. Is this nearer to that, or to zero?",
}
_PATTERN = Float(flow.float16, 0b1_10001_0110000000)


@exercise
def check_rounding(in_float16: Mapping[float, float]) -> str:
    """What float16 makes of five numbers."""
    for number, hint in _ROUNDING_HINTS.items():
        require(number in in_float16, f"Give a value for {number} too.")
        is_right = in_float16[number] == flow.tensor(float(number)).half().item()
        require(is_right, f"{number} does not become {in_float16[number]}. {hint}")
    return "Nearest, ties to even, and both ends of the range."


@exercise
def check_bits(value: float) -> str:
    """The value of a float16 bit pattern."""
    right, (significand, exponent) = _PATTERN.value, _PATTERN.factors
    slips = {
        abs(right): "The size is right. Now look at the sign bit.",
        math.ldexp(significand, exponent + 15): "The exponent is stored with a bias: subtract 15.",
        math.ldexp(
            significand - 1, exponent
        ): "The significand has a leading 1 that is not stored.",
    }
    require(
        value == right,
        slips.get(abs(value), "Read the exponent as an integer, and the fraction as ½, ¼, ⅛, …"),
    )
    return f"−{significand} × 2^{exponent}. Click those bits into the explorer to see it."


_VECTORS: list[tuple[list[float], list[float], str]] = [
    ([3, 4], [0.6, 0.8], "Divide by the square root of the sum of the squares."),
    ([300, 400], [0.6, 0.8], "300² is past float16's range, and x / inf is 0."),
    ([0, 0], [0, 0], "In float16 an epsilon of 1e-12 is zero, and 0 / 0 is NaN."),
    ([3e-4, 4e-4], [0.6, 0.8], "Their squares are tiny: they underflow, or a large epsilon wins."),
    ([48000, 64000], [0.6, 0.8], "Even the length, 80,000, is past the range. Cast back last."),
]


@exercise
def check_normalize(normalize: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """A float16 vector divided by its length, at any size."""
    for vector, expected, hint in _VECTORS:
        answer = given(normalize(flow.tensor(vector, dtype=flow.float16)))
        result = given_as(answer, flow.Tensor, "a tensor")
        found = result.float().numpy()
        require(
            np.allclose(found, expected, atol=2e-3),
            f"For {vector} it returns {np.round(found, 3)}, not {expected}. {hint}",
        )
        require(result.dtype is flow.float16, f"It returns {result.dtype}. Cast the result back.")
    return "Half at the ends and float32 in between: what AMP does for a black op."
