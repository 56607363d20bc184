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


def resume(saved, *loads):
    return "\n    ".join([f"save = lambda graph: {saved}\ndef load(graph, saved):", *loads])


WEIGHTS_AND_SCALER = "(graph.model.state_dict(), graph.grad_scaler.state_dict())"
LOAD_WEIGHTS = "graph.model.load_state_dict(saved[0])"
RIGHT_ANSWERS = {
    "check_scale": [
        "scale = 2048.0",
        "scale = '2,048'",
        "scale = 2 ** np.floor(np.log2(65504 / 20))",
    ],
    "check_rule": [
        rule(),
        rule(overflow="[scale / 2 if scale >= 2 else 1, 0]", due="clean_steps + 1 >= 3"),
        """
def next_state(scale, clean_steps, overflowed):
    count = np.where(overflowed, 0, clean_steps + 1)
    factor = np.where(overflowed, 0.5, np.where(count == 3, 2, 1))
    return np.maximum(scale * factor, 1), count % 3
""",
    ],
    "check_resume": [
        "save, load = flow.nn.Graph.state_dict, flow.nn.Graph.load_state_dict",
        resume("{'graph': graph.state_dict()}", "graph.load_state_dict(saved['graph'])"),
        resume("flow.save(graph.state_dict(), 'run')", "graph.load_state_dict(flow.load('run'))"),
    ],
}
WRONG_ANSWERS = {
    "check_scale": [
        ("scale = 16", "still flushed"),
        ("scale = 65536", "overflows"),
        ("scale = 4096", "overflows"),
        ("scale = 3000", "power of two"),
        ("scale = 1024", "room for a higher scale"),
    ],
    "check_rule": [
        (rule(overflow="scale, 0"), "halves"),
        (rule(overflow="scale / 2, 0"), "min_scale"),
        (rule(overflow="scale / 2 if scale > 1 else 1, 0"), "min_scale"),
        (rule(overflow="max(scale / 2, 1), clean_steps"), "restarts the count"),
        (rule(growth="scale * 2, 3"), "starts again"),
        (rule(growth="min(scale * 2, 65536), 0"), "doubles"),
        (rule(due="clean_steps == 1"), "only clean step 2"),
        (rule(due="clean_steps == 3"), "third clean step"),
        ("next_state = lambda scale, clean_steps, overflowed: scale", "Return a pair"),
        (rule(overflow="max(scale // 2, 1), 0"), "halves"),
    ],
    "check_resume": [
        ("", "the resumed run starts at 16,384"),
        (resume("graph.state_dict()", "pass"), "weights are not back"),
        (resume("graph", "graph.load_state_dict(saved.state_dict())"), "when `save` was called"),
        (
            resume(WEIGHTS_AND_SCALER, LOAD_WEIGHTS, "graph.grad_scaler.update(saved[1]['scale'])"),
            "counts clean steps",
        ),
        (
            resume(WEIGHTS_AND_SCALER, LOAD_WEIGHTS, "graph.grad_scaler.load_state_dict(saved[1])"),
            "optimizer has state",
        ),
        ("save = lambda graph: graph.state_dict()", "cannot use what `save` returned"),
        (resume("None", "graph.load_state_dict(saved)"), "`save` returns nothing"),
        (resume("graph.optimizer.state_dict()", "pass"), "has no `optimizer`"),
    ],
}


def test_unscaled_float16_fails_in_silence_and_a_scaler_fixes_it(lesson):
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
    skipped = lesson.run.skipped
    first_growth = np.argmax(lesson.run.next_loss_scale > lesson.run.loss_scale)
    assert skipped[:2].all() and 5 <= skipped[first_growth:].sum() <= 30


def test_a_skip_changes_only_the_scaler_and_the_count_of_calls(lesson):
    names = {name.rpartition("/")[2] for name in lesson.changed}
    assert {"scale", "calls"} <= names <= {"scale", "clean_steps", "calls"}
    assert len(lesson.before) > 3 * 14  # The weights and both moments were among those compared.


def test_no_scale_fixes_a_forward_overflow_and_bfloat16_does(lesson):
    assert lesson.stuck_run.skipped.all() and lesson.stuck_run.loss_scale[-1] == 1
    assert lesson.report.verdict == "forward_overflow" and lesson.report.culprit.op == "linear"
    assert not lesson.bfloat16_run.skipped.any()
