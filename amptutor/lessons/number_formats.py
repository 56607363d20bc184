"""The exercises on number formats. Right answers come from the engine's own rounding."""

import math
from collections.abc import Callable, Mapping

import numpy as np

import amptutor as flow
from amptutor.formats.floats import Float
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given_as,
    given_number,
    require,
    returned_tensor,
)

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
    given_as(in_float16, dict, "a dict")
    for number, hint in _ROUNDING_HINTS.items():
        require(number in in_float16, f"Give a value for {number} too.")
        answer = given_number(in_float16[number])
        is_right = answer == flow.tensor(float(number)).half().item()
        require(
            (number, answer) != (65519, 65500),
            "6.55e+04 is how NumPy prints that number, with the fewest digits that identify it. "
            "`float()` gives them all.",
        )
        require(is_right, f"{number} does not become {answer:g}. {hint}")
    return "Nearest, ties to even, and both ends of the range."


@exercise
def check_bits(value: float) -> str:
    """The value of a float16 bit pattern."""
    value = given_number(value)
    right, (significand, exponent) = _PATTERN.value, _PATTERN.factors
    slips = {
        abs(right): "The size is right. Now look at the sign bit.",
        math.ldexp(significand, exponent + 15): "The exponent is stored with a bias: subtract 15.",
        math.ldexp(
            significand - 1, exponent
        ): "Before the fraction is a leading 1 that is not stored.",
    }
    require(
        value == right,
        slips.get(abs(value), "Read the exponent as an integer, and the fraction as ½, ¼, ⅛, …"),
    )
    return f"−{significand} × 2^{exponent}. Click those bits into the explorer to see it."


# Each vector, and why a result of zeros, infs or NaNs would come of it.
_VECTORS: list[tuple[list[float], str]] = [
    ([3, 4], ""),
    ([-3, 4, 12], ""),
    ([-3, -4], ""),
    ([3, -3], ""),  # Its sum is zero, and its length is not.
    ([300, 400], "300² is past float16's range, and x / inf is 0."),
    ([0, 0], "0 / 0 is NaN. An epsilon prevents that only in float32: in float16, 1e-12 is zero."),
    ([3e-5, 4e-5], "Squares as small as these are zero in float16."),
    ([3e-4, 4e-4], ""),
    ([48000, 64000], "Even the length, 80,000, is past float16's range. Cast back last."),
]


@exercise
def check_normalize(normalize: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """A float16 vector divided by its length, at any size."""
    for vector, why_lost in _VECTORS:
        x = flow.tensor(vector, dtype=flow.float16)
        stored = x.float().numpy()
        length = float(np.linalg.norm(stored))
        expected = stored / (length or 1)
        result = returned_tensor(normalize(x), "normalize")
        found = result.float().numpy()
        if found.shape != expected.shape or not np.allclose(found, expected, atol=5e-3):
            if why_lost and not (np.isfinite(found).all() and found.any()):
                hint = why_lost
            elif 0 < length < 1:
                hint = f"Its length is only {length:.1g}: mind tiny squares, and a large epsilon."
            else:
                hint = "Divide by the square root of the sum of the squares."
            raise Mistake(
                f"For {vector} it returns {found.round(3)}, not {expected.round(3)}. {hint}"
            )
        require(result.dtype is flow.float16, f"It returns {result.dtype}. Cast the result back.")
        require(
            length < 1 or np.allclose(found, expected, atol=1.2e-3),
            f"For {vector} it returns {found.round(4)}, where float16 can hold "
            f"{expected.round(3)} to three digits. Something on the way is too coarse.",
        )
    return "It takes and returns float16, and is right for long, short and zero vectors."
