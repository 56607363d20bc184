"""The claims of the notebook on eager code, graphs and grad modes."""

import math

import pytest

pytestmark = pytest.mark.slow


def step(*lines):
    body = "; ".join(["scaler.scale(loss).backward()", "scaler.unscale_(optimizer)", *lines])
    return f"def clipped_step(loss, parameters, optimizer, scaler): {body}"


CLIP = "flow.nn.utils.clip_grad_norm_(parameters, max_norm=1.0)"
WRONG_ANSWERS = {
    "check_clipping": [
        ("", "still carried the scale"),
        (step("scaler.step(optimizer)", CLIP, "scaler.update()"), "Clip to 1 before the step"),
        (step(CLIP, "scaler.step(optimizer)"), "Keep `scaler.update()`"),
        (step(CLIP), "did not move"),
    ],
    "check_branch": [
        ("", "The graph refuses it"),
        ("tame = lambda x: flow.where(x > 10, x / 2, x)", "returns [2.0, 20.0]"),
    ],
    "check_evaluate": [
        ("", "turns them on"),
        ("evaluate = lambda model, x: model(x)", "with gradients off"),
        ("evaluate = lambda model, x: (flow.set_grad_enabled(False), model(x))", "still off"),
        (
            "def evaluate(model, x): was = flow.is_grad_enabled(); flow.set_grad_enabled(False); "
            "model(x); flow.set_grad_enabled(was)",
            "When the model raises",
        ),
    ],
}


def test_eager_and_graph_are_the_same_computation_skips_included(lesson):
    assert lesson.distance == 0
    assert lesson.eager_scaler.get_scale() == lesson.graph_scaler.get_scale() < 2**20


def test_only_the_graph_sees_that_no_white_op_follows(lesson):
    assert (lesson.eager_energy.item(), lesson.graph_energy.item()) == (math.inf, 90000)


def test_python_runs_once_for_each_shape(lesson):
    assert lesson.printed.count("Python runs") == 2
    assert (lesson.results, lesson.fresh) == ([2, 2, 2, 30], [2, 20])
    assert "where" in lesson.refusal


def test_only_a_bare_call_lasts(lesson):
    assert list(lesson.modes.values()) == [False, True, True, False, True, False]


def test_no_grad_in_build_freezes_a_layer(lesson):
    assert lesson.changed == ["fc2.weight", "fc2.bias"]
