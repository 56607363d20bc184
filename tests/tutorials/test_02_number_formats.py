"""The claims of the lesson on number formats."""

import math

import numpy as np
import pytest

import amptutor as flow

pytestmark = pytest.mark.slow

RIGHT = "in_float16 = {2049: 2048, 2051: 2052, 65519: 65504, 70000: float('inf'), 1e-8: 0}"
WIDE = "def normalize(x):\n    w = x.float()\n    return "
LENGTH = "(w * w).sum().sqrt()"
RIGHT_ANSWERS = {
    "check_rounding": [
        f"{RIGHT} | {{70000: 'inf'}}",
        f"{RIGHT} | {{2049: 2.0**11, 65519: '65,504', 70000: np.inf, 1e-8: 0.0}}",
        "in_float16 = {n: flow.tensor(float(n)).half() for n in in_float16}",
    ],
    "check_bits": ["value = -5.5", "value = -11 / 2", "value = '−5.5'"],
    "check_normalize": [
        WIDE + "(w / w.norm().clamp(min=1e-12)).half()",
        WIDE + "(w * (w.square().sum() + 1e-20).rsqrt()).to(x.dtype)",
        WIDE + f"(w / {LENGTH}).half() if w.abs().max() > 0 else x",
        WIDE + "flow.nn.functional.normalize(w, dim=0).half()",
        """
def normalize(x):  # All in half: the squares are at most 1.
    x = x / x.abs().max().clamp(min=2**-24)
    return x / (x * x).sum().sqrt().clamp(min=1)
""",
    ],
}
WRONG_ANSWERS = {
    "check_rounding": [
        (f"{RIGHT} | {{2049: 2050}}", "last bit is 0"),
        (f"{RIGHT} | {{2051: 2050}}", "do not always go down"),
        (f"{RIGHT} | {{65519: float('inf')}}", "midpoint"),
        (f"{RIGHT} | {{70000: 65504}}", "does not stop"),
        (f"{RIGHT} | {{1e-8: 2**-24}}", "nearer"),
        (f"{RIGHT} | {{70000: 'nan'}}", "does not become nan"),
        (f"{RIGHT} | {{70000: 'overflow'}}", "should be one number"),
        (f"{RIGHT} | {{65519: 6.55e4}}", "how NumPy prints"),
    ],
    "check_bits": [
        ("value = 5.5", "sign bit"),
        ("value = -1.375 * 2**17", "bias"),
        ("value = -1.5", "leading 1"),
        ("value = 7", "Read the exponent"),
        ("value = -1.011 * 4", "the fraction as"),
        ("value = '-11/2'", "without quotes"),
    ],
    "check_normalize": [
        ("", "past float16's range"),
        (WIDE + f"(w / {LENGTH}).half()", "0 / 0 is NaN. An epsilon prevents that"),
        (WIDE + f"(w.abs() / ({LENGTH} + 1e-12)).half()", "For [-3, 4, 12]"),
        (WIDE + "(w / (w.sum() + 1e-12)).half()", "square root of the sum"),
        (WIDE + f"x if w.sum() == 0 else (w / {LENGTH}).half()", "For [3, -3]"),
        (WIDE + f"(w / {LENGTH}).half() if w.max() > 0 else x", "For [-3, -4]"),
        (WIDE + "None", "returns nothing"),
        (WIDE + "(w / ((w * w).sum().sqrt() + 1e-4)).half()", "large epsilon"),
        (WIDE + "x / ((w * w).sum().sqrt() + 1e-7).half()", "Cast back last"),
        (WIDE + "w / ((w * w).sum().sqrt() + 1e-12)", "Cast the result back"),
        (WIDE + "(w.bfloat16() / (w.norm() + 1e-12).bfloat16()).half()", "too coarse"),
        (WIDE + "(x / ((x * x).float().sum().sqrt() + 1e-12)).half()", "300² is past"),
    ],
}


def test_bfloat16_has_the_range_and_float16_the_precision(lesson):
    single, brain, half = lesson.limits.values()
    assert float(brain.max) == pytest.approx(float(single.max), rel=0.01) and half.max == 65504
    assert float(brain.eps) == 8 * float(half.eps)


def test_the_picture_of_errors(lesson):
    sizes, half, brain = lesson.sizes, lesson.errors[flow.float16], lesson.errors[flow.bfloat16]
    assert (half[sizes < 2.9e-8] == 1).all() and (half[sizes > 65520] == 1).all()
    assert half[(sizes > 6.2e-5) & (sizes < 65504)].max() <= 2**-11
    assert half[(sizes > 1e-7) & (sizes < 1e-6)].max() > 0.05
    assert all(2**-9 < part.max() <= 2**-8 for part in np.split(brain, 10))


def test_each_line_breaks_in_the_formats_that_the_table_names(lesson):
    total, product, update, cosine = lesson.results.values()
    assert total == [70000, pytest.approx(70000, rel=0.01), math.inf]
    assert product[:2] == pytest.approx([1e-8, 1e-8], rel=0.01) and product[2] == 0
    assert update[0] < 1 == update[1] == update[2]
    assert cosine[1] < 0 < 0.8 < min(cosine[0], cosine[2])


def test_a_running_sum_sticks_and_a_sum_op_rounds_once(lesson):
    assert lesson.running == {flow.bfloat16: 256, flow.float16: 2048}
    assert lesson.at_once == {flow.bfloat16: 3008, flow.float16: 3000}


def test_a_half_norm_is_finite_and_wrong(lesson):
    assert (lesson.in_half.tolist(), lesson.fixed.tolist()) == ([0, 0], [1, -1])


def test_tf32_has_the_precision_of_float16_and_the_range_of_bfloat16(lesson):
    single, tf32, half, brain = lesson.matmul_errors.values()
    assert max(single) < 1e-6 and 1e-4 < min(tf32) <= max(tf32) < 5e-4
    assert half[0] / 2 < tf32[0] < half[0] < brain[0] / 4
    assert not math.isfinite(half[1]) and brain[1] < 0.01
