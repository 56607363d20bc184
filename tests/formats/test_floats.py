"""Bits, rounding and neighbors, against NumPy and the formats' known values."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor.formats.floats import FORMATS, Float, Rounding, parse_number


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_patterns_agree_with_numpy(dtype):
    width = 8 * dtype.itemsize
    special = [Float.nearest(v, dtype).bits for v in (0.0, -0.0, math.inf, -math.inf, 1.0)]
    sample = np.random.default_rng(seed=0).integers(2**width, size=300).tolist()
    for bits in [*special, *(bits + 1 for bits in special), special[2] - 1, *sample]:
        number = Float(dtype, bits)
        assert int("".join(number.fields), 2) == bits
        if math.isnan(number.value):
            assert number.neighbor(1) is None
            continue
        assert Float.nearest(number.value, dtype) == number
        assert math.isinf(number.value) or number.place == number.value
        for way in (-1, 1):
            with np.errstate(over="ignore"):
                expected = np.nextafter(*np.array([number.value, way * math.inf], dtype.numpy))
            neighbor = number.neighbor(way)
            assert neighbor.value == expected if neighbor else number.value == way * math.inf


@pytest.mark.parametrize(
    ("wanted", "dtype", "stored", "outcome"),
    [
        (65504, flow.float16, 65504, "exact"),
        (65519, flow.float16, 65504, "rounded"),
        (65520, flow.float16, math.inf, "overflow"),
        (-1e39, flow.float32, -math.inf, "overflow"),
        (math.inf, flow.float16, math.inf, "exact"),
        (2**-25, flow.float16, 0, "underflow"),
        (3e-8, flow.float16, 2**-24, "rounded"),
        (2049, flow.float16, 2048, "tie"),
        (-2051, flow.float16, -2052, "tie"),
        (257, flow.bfloat16, 256, "tie"),
        (70000, flow.bfloat16, 70144, "rounded"),
    ],
)
def test_outcomes(wanted, dtype, stored, outcome):
    rounding = Rounding(wanted, Float.nearest(wanted, dtype))
    assert (rounding.stored.value, rounding.outcome) == (stored, outcome)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1/3", 1 / 3), (" 2^-24", 2**-24), ("1 − 1e-4", 0.9999), ("-INF", -math.inf), ("007", 7)],
)
def test_reads_arithmetic(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize(
    "text", ["", "1 +", "1/0", "9^9^9", "(-1)^0.5", "print(1)", "x", "1j", "1 % 2", "\0", "1" * 999]
)
def test_refuses_what_is_no_number(text):
    with pytest.raises(ValueError, match="number"):
        parse_number(text)
