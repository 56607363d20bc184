"""The claims of the lesson on fp8 and its scales."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

AMAX = "x.abs().max().clamp(min=1e-12)"
DELAYED = "careful = Recipe.preset('fp8_delayed').replace"


def scaled(scale, result="to_e4m3(x * scale) / scale"):
    return f"def round_trip(x):\n    scale = {scale}\n    return {result}"


RIGHT_ANSWERS = {
    "check_round_trip": [
        scaled("448 / (x.abs().max().item() or 1)"),
        scaled("448 / (x.abs().max() + 1e-6)"),
        scaled("x.abs().amax() / 448 + 1e-30", "to_e4m3(x / scale) * scale"),
        scaled(f"2 ** np.floor(np.log2(448 / {AMAX}.item())).item()"),
        scaled("None", "flow.amp.quantize(x, 'fp8_tensorwise')"),
    ],
    "check_spike": [
        f"{DELAYED}(margin=6)",
        f"{DELAYED}(margin=8, history_length=16)",
        "careful = Recipe.uniform(flow.amp.Quantizer('e4m3', scale='delayed')).replace(margin=5)",
    ],
}
WRONG_ANSWERS = {
    "check_round_trip": [
        ("", "Scale them up"),
        (scaled(f"448 / {AMAX}", "to_e4m3(x * scale)"), "divide by the same scale"),
        (scaled(f"448 / {AMAX}", "x * scale / scale"), "more different values"),
        (scaled("448 / x.abs().amax(dim=1, keepdim=True)"), "scales of their own"),
        (scaled(f"448 / {AMAX}", "to_e4m3(x * scale) / scale if x.max() else x"), "up to 0"),
        (scaled(f"1 / {AMAX}"), "Put the amax at its top"),
        (scaled("448 / (x.norm() + 1e-12)"), "Put the amax at its top"),
        (scaled("448 / (8 * x.std() + 1e-12)"), "measured from zero"),
        (scaled("448 / (x.abs().max() + 0.01)"), "floor under the amax"),
        (scaled("448 / (x.max() - x.min() + 1e-12)"), "measured from zero"),
        (scaled("448 / x.max().clamp(min=1e-12)"), "whatever its sign"),
        (scaled("448 / x.abs().max()"), "tensor of zeros"),
        (scaled("448 / x.abs().max().item()"), "tensor of zeros"),
        (scaled("1", "None"), "returns nothing"),
    ],
    "check_spike": [
        ("", "still clipped"),
        (f"{DELAYED}(margin=4)", "still clipped"),
        (f"{DELAYED}(history_length=4096)", "still clipped"),
        (f"{DELAYED}(margin=5, input=flow.amp.Quantizer('e5m2', scale='delayed'))", "Keep E4M3"),
        (f"{DELAYED}(margin=13)", "An ordinary step is now"),
        (f"{DELAYED}(margin=30)", "An ordinary step is now"),
        ("careful = 'fp8_tensorwise'", "Keep delayed scaling"),
        ("careful = 5", "a `Recipe`"),
    ],
}


def test_a_cast_clips_rounds_and_flushes(lesson):
    assert lesson.rounded == [448, 16, 0.1015625, 0]


def test_a_plain_cast_learns_nothing_and_a_scale_follows_float32(lesson):
    accuracy = lesson.accuracy
    assert accuracy["fp8_unscaled"] < 0.2 and accuracy[None] > 0.92
    assert accuracy["fp8_tensorwise"] == pytest.approx(accuracy[None], abs=0.02)


def test_a_small_batch_gets_by_without_a_scale(lesson):
    graph = lesson.make_graph(recipe="fp8_unscaled")
    for batch in lesson.train.batches(batch_size=64, steps=200, seed=lesson.SEED):
        graph(*batch)
    assert lesson.test.accuracy(graph.model) > 0.9


def test_every_gradient_lies_under_the_window_and_scaled_they_fit(lesson):
    before, after = lesson.flushed.values()
    assert lesson.amax.item() <= 1 / 1024 and before == 1 and after < 0.005


def test_diagnose_finds_it(lesson):
    assert lesson.report.verdict == "quantization_loss"
    assert lesson.report.fix.recipe.name == "fp8_tensorwise"


def test_only_delayed_scaling_suffers_from_the_spike_and_only_once(lesson):
    assert lesson.current.max() < 0.045 and 0.85 < lesson.delayed[8] < 0.9
    assert np.delete(lesson.delayed, 8).max() < 0.045
    assert np.mean(np.abs(lesson.stream[8]) > lesson.remembered[7]) > 0.8
