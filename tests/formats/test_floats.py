"""Bits, rounding and neighbors, against NumPy and the formats' known values."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor.formats.floats import FORMATS, Float, Rounding
from amptutor.formats.number_text import nearest_float, parse_number
from amptutor.viz.floats import describe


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
    [
        ("1/3", 1 / 3),
        (" 2^-24", 2**-24),
        ("1 − 1e-4", 0.9999),
        ("-INF", -math.inf),
        ("007", 7),
        ("1.005e-03", 0.001005),
        ("65,504", 65504),
        ("60,000 + 1,000,000.5", 1060000.5),
        ("1e-4 × 1e-4", 1e-8),
        ("3·10⁻⁸", 3e-8),
        ("2¹⁶ ÷ 4", 16384),
        ("8^(1/3)", 2),
        ("1e400 * 1e-400", 1),
    ],
)
def test_reads_arithmetic(text, value):
    assert nearest_float(parse_number(text)) == value


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1 +",
        "1/0",
        "9^9^9",
        "(-1)^0.5",
        "print(1)",
        "x",
        "1j",
        "1 % 2",
        "\0",
        "1" * 999,
        "0,001",
        "1,5",
        "1e999999999",
        "0^-1",
    ],
)
def test_refuses_what_is_no_number(text):
    with pytest.raises(ValueError, match="number"):
        parse_number(text)


@pytest.mark.parametrize(
    ("text", "dtype", "stored", "words"),
    [
        ("1e400", flow.float32, math.inf, "Overflow"),
        ("-10^400", flow.bfloat16, -math.inf, "Overflow"),
        ("1e-400", flow.float32, 0, "Underflow"),
        ("1e-200 * 1e-200", flow.float16, 0, "Underflow"),
        ("1 + 1e-30", flow.float32, 1, "Rounded. Relative error 1e-30."),
        ("1 + 1e-400", flow.float16, 1, "Rounded. Relative error 1e-400."),
        ("1/3 * 3", flow.float16, 1, "Exact."),
        ("2^24 + 1 + 1e-30", flow.float32, 2**24 + 2, "Rounded. "),  # float64 would make it a tie.
        ("2049.0001", flow.float16, 2048, "it 2049, a tie. Rounding once would give 2050."),
        ("2048.9999", flow.float16, 2048, "Rounded. "),  # Twice, but to no effect.
        ("65519.999", flow.float16, math.inf, "it 65520, a tie. Rounding once would give 65504."),
        ("-257.000001", flow.bfloat16, -256, "Rounding once would give -258."),
        ("2^-25 + 1e-20", flow.float16, 0, "Rounded twice"),
        ("65520", flow.float16, math.inf, "Overflow"),
    ],
)
def test_the_sentence_is_true_of_the_number_as_written(text, dtype, stored, words):
    wanted = parse_number(text)
    rounding = Rounding(wanted, Float.nearest(wanted, dtype))
    assert rounding.stored.value == stored
    assert words in describe(rounding).sentence


def test_minus_zero_keeps_its_sign():
    assert Float.nearest(parse_number("-0.0"), flow.float16).bits == 0x8000


@pytest.mark.parametrize("name", ["tf32", "e5m2", "e4m3", "e2m1"])
def test_a_recipe_s_format_rounds_as_the_engine_does(name):
    quantizer = flow.amp.Quantizer(name, scale=None)
    format = quantizer.elements
    codes = range(0, format.largest_code, format.largest_code // 200 + 1)
    ties = [(format.decode(code) + format.decode(code + 1)) / 2 for code in codes]
    values = np.array([*ties, format.largest, 3.4028e38, 0], np.float32)
    values = np.concatenate([values, np.nextafter(values, np.inf), -np.nextafter(values, 0)])
    stored = [Float.nearest(value, name).value for value in values.tolist()]
    assert stored == flow.amp.quantize(values, quantizer).tolist()


@pytest.mark.parametrize(
    ("wanted", "name", "outcome", "stored"),
    [
        (449.0, "e4m3", "saturated", 448),
        (-1e300, "e5m2", "saturated", -57344),
        (-math.inf, "e5m2", "exact", -math.inf),
        (math.inf, "e4m3", "no code", math.nan),
        (math.nan, "e4m3", "nan", math.nan),
        (math.nan, "e2m1", "no code", 6),
        (2.5, "e2m1", "tie", 2),
        (0.25, "e2m1", "underflow", 0),
        (3.0, "e8m0", "tie", 4),
        (1e-300, "e8m0", "raised", 2.0**-127),
        (0.0, "e8m0", "no code", math.nan),
        (-2.0, "e8m0", "no code", math.nan),
    ],
)
def test_the_edges_of_a_recipe_s_formats(wanted, name, outcome, stored):
    rounding = Rounding(wanted, Float.nearest(wanted, name))
    assert (rounding.outcome, rounding.stored.value) == (outcome, pytest.approx(stored, 0, 0, True))


@pytest.mark.parametrize(
    ("name", "count"), [("e5m2", 249), ("e4m3", 253), ("e2m1", 15), ("e8m0", 255)]
)
def test_neighbors_lead_through_all_numbers(name, count):
    number, values = Float.nearest(1.0, name), []
    while below := number.neighbor(-1):
        number = below
    while number:
        values.append(number.value)
        number = number.neighbor(1)
    assert len(values) == count and values == sorted(set(values))
