"""The claims of the lesson on loss scaling."""

import math

import numpy as np
import pytest

import amptutor as flow

pytestmark = pytest.mark.slow


def rule(overflow="max(scale / 2, 1), 0", growth="scale * 2, 0", due="clean_steps == 2"):
    return f"""
def next_state(scale, clean_steps, overflowed):
    if overflowed:
        return {overflow}
    return ({growth}) if {due} else (scale, clean_steps + 1)
"""


WRONG_ANSWERS = {
    "check_scale": [
        ("scale = 16", "still flushed"),
        ("scale = 65536", "overflows"),
        ("scale = 3000", "power of two"),
        ("scale = 32", "room for a higher scale"),
    ],
    "check_rule": [
        (rule(overflow="scale, 0"), "halves"),
        (rule(overflow="scale / 2, 0"), "min_scale"),
        (rule(overflow="max(scale / 2, 1), clean_steps"), "restarts the count"),
        (rule(growth="scale * 2, 3"), "starts again"),
        (rule(due="clean_steps == 1"), "only the second"),
    ],
    "check_resume": [
        ("", "batches away"),
        ("load = lambda graph, checkpoint: None", "weights are not back"),
        (
            """
save = lambda graph: (graph.model.state_dict(), graph.grad_scaler.state_dict())
def load(graph, checkpoint):
    graph.model.load_state_dict(checkpoint[0])
    graph.grad_scaler.load_state_dict(checkpoint[1])
""",
            "optimizer has state",
        ),
    ],
}


def test_unscaled_float16_fails_in_silence_and_a_scaler_cures_it(lesson):
    assert lesson.unscaled_accuracy < 0.3 and np.isfinite(lesson.unscaled_run.loss).all()
    assert min(lesson.float32_accuracy, lesson.scaled_accuracy) > 0.85
    assert abs(lesson.float32_accuracy - lesson.scaled_accuracy) < 0.08


def test_a_small_relu_network_needs_no_scale(lesson):
    flow.manual_seed(lesson.SEED)
    model = flow.models.MLP(sizes=[64, 32, 10]).to(lesson.device)
    adam = flow.optim.Adam(model.parameters(), lr=0.01)
    graph = flow.nn.TrainGraph(model, loss_fn=lesson.loss_fn, optimizer=adam, amp=flow.float16)
    assert lesson.fit(graph) > 0.9


def test_the_first_layer_loses_its_gradient_until_it_is_scaled(lesson):
    layers = [layer.values for layer in lesson.explorer._ranges.layers if "linear" in layer.name]
    counted = [values["gradients"].magnitudes for values in layers]
    shares = [each.flushed(flow.float16) / each.nonzero for each in counted]
    assert shares == sorted(shares, reverse=True) and shares[0] > 0.99 and shares[-1] == 0
    assert not any(values["activations"].magnitudes.overflowed(flow.float16) for values in layers)
    assert lesson.explorer._ranges.highest_safe_exponent(flow.float16) >= 16
    assert lesson.shifted.flushed < 0.001 and lesson.shifted.overflowed == 0
    assert lesson.errors[0] > 0.9 and lesson.errors[16] < 0.02


def test_a_fixed_scale_that_is_too_high_ruins_the_model(lesson):
    first, *later = lesson.greedy_losses
    assert math.isfinite(first) and all(map(math.isnan, later))


def test_the_scaler_calibrates_and_then_probes(lesson):
    skipped = lesson.run.skipped[:800]
    first_growth = np.argmax(lesson.run.next_loss_scale > lesson.run.loss_scale)
    assert skipped[:2].all() and 5 <= skipped[first_growth:].sum() <= 30


def test_a_skip_changes_only_the_scaler_and_the_count_of_calls(lesson):
    names = {name.rpartition("/")[2] for name in lesson.changed}
    assert {"scale", "calls"} <= names <= {"scale", "clean_steps", "calls"}
    assert len(lesson.before) > 3 * 14  # The weights and both moments were among those compared.


def test_no_scale_cures_a_forward_overflow_and_bfloat16_does(lesson):
    assert lesson.stuck_run.skipped.all() and lesson.stuck_run.loss_scale[-1] == 1
    assert lesson.report.verdict == "forward_overflow" and lesson.report.culprit.op == "linear"
    assert not lesson.bfloat16_run.skipped.any()
