"""The claims of the lesson on outliers and blocks."""

import pytest

from tests.tutorials.test_15_fp8_needs_a_scale import scaled

pytestmark = pytest.mark.slow

BY_ROW = "448 / x.abs().amax(dim=1, keepdim=True)"
FLOOR = ".clamp(min=1e-12)"
RIGHT_ANSWERS = {
    "check_rowwise": [
        scaled("448 / (x.abs().max(dim=-1, keepdim=True).values + 1e-20)"),
        scaled("None", "flow.amp.quantize(x, 'fp8_rowwise')"),
        scaled("None", "flow.stack([flow.amp.quantize(row, 'fp8_tensorwise') for row in x])"),
    ],
    "check_quantizer": [
        "quantizer = Quantizer('e4m3', (1, 16), 'mx_rceil')",
        "quantizer = Quantizer('e4m3', (8, 8), 'current')",
        "quantizer = Quantizer('e5m2', 'row', 'current')",
    ],
}
WRONG_ANSWERS = {
    "check_rowwise": [
        ("", "still spoils the other rows"),
        (scaled(f"448 / x.abs().amax(dim=0, keepdim=True){FLOOR}"), "spoils its column"),
        (scaled(f"448 / x.abs().amax(dim=1){FLOOR}"), "keepdim"),
        (scaled(BY_ROW.replace("448", "1") + FLOOR), "Put the amax at its top"),
        (scaled(f"448 / x.abs().sum(dim=1, keepdim=True){FLOOR}"), "Put the amax at its top"),
        (scaled(f"{BY_ROW}.clamp(min=1)"), "row of tiny values"),
        (scaled(BY_ROW), "row of zeros"),
        (scaled(BY_ROW + FLOOR, "to_e4m3(x * scale)"), "Scale back"),
        (scaled(BY_ROW + FLOOR, "x"), "more different values"),
    ],
    "check_quantizer": [
        ("", "100% of the other values"),
        ("quantizer = Quantizer('e4m3', (1, 64), 'current')", "are flushed"),
        ("quantizer = Quantizer('e4m3', (1, 32), 'current')", "stores 9 bits"),
        ("quantizer = Quantizer('e4m3', (64, 1), 'current')", "at least 8 long"),
        ("quantizer = Quantizer('e4m3', scale=None)", "outliers themselves are clipped"),
        ("quantizer = Quantizer('bfloat16', scale=None)", "stores 16 bits"),
        ("quantizer = 'mxfp8'", "a `Quantizer`"),
    ],
}


def test_the_outlier_flushes_every_other_pixel(lesson):
    assert lesson.images.max() == 1 and lesson.explorer.flushed == 1


def test_a_large_outlier_takes_its_block_and_a_modest_one_nothing(lesson):
    pixels = lesson.images != 0
    blocks = {"fp8_tensorwise": pixels, "fp8_rowwise": pixels[0], "mxfp8": pixels[0, :32]}
    for name, shares in lesson.flushed.items():
        assert shares[-1] == pytest.approx(blocks[name].sum() / pixels.sum())
        assert not shares[lesson.sizes < 2000].any()


def test_only_one_scale_for_the_tensor_stops_the_training(lesson):
    accuracy = lesson.accuracy
    assert accuracy["fp8_tensorwise"] < 0.2 and accuracy[None] > 0.92
    for name in ("fp8_rowwise", "mxfp8"):
        assert accuracy[name] == pytest.approx(accuracy[None], abs=0.025)


def test_four_bits_are_a_tenth_off_and_nvfp4_is_the_closer(lesson):
    errors = lesson.errors
    assert errors["mxfp8"] < 0.03 and 0.08 < errors["nvfp4"] < errors["mxfp4"] < 0.13


def test_stochastic_rounding_is_worse_once_and_better_on_average(lesson):
    assert lesson.one_draw > 1.2 * lesson.errors["nvfp4"] > 6 * lesson.mean_of_draws


def test_the_outlier_defeats_the_recipes_with_a_scale_for_the_tensor(lesson):
    assert not any(map(lesson.ordinary.over_limit, lesson.candidates))
    failing = [name for name in lesson.candidates if lesson.with_one.over_limit(name)]
    assert {"fp8_tensorwise", "nvfp4"} <= set(failing)
    assert not {"fp8_rowwise", "mxfp8"} & set(failing)
    assert not lesson.with_one.errors["mxfp4"][0].is_over_limit
    eight, four = (lesson.with_one.worst(name, "model.fc3") for name in ("mxfp8", "mxfp4"))
    assert eight.matmul == four.matmul == "grad_weight" and 0.06 < eight.error < four.error
