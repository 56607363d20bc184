"""The claims of the notebook on eager code, graphs and grad modes."""

import math

import pytest

pytestmark = pytest.mark.slow


def step(*lines):
    return "\n    ".join(["def clipped_step(loss, parameters, optimizer, scaler):", *lines])


def clip(limit="1.0", what="parameters"):
    return f"flow.nn.utils.clip_grad_norm_({what}, max_norm={limit})"


def tame(condition):
    return f"tame = lambda x: flow.where({condition}, x / 2, x)"


def evaluate(*lines):
    return "\n    ".join(["def evaluate(model, x):", *lines])


BACKWARD, UNSCALE = "scaler.scale(loss).backward()", "scaler.unscale_(optimizer)"
STEP, UPDATE = "scaler.step(optimizer)", "scaler.update()"
WAS, OFF = "was = flow.is_grad_enabled()", "flow.set_grad_enabled(False)"
BACK = "flow.set_grad_enabled(was)"
RIGHT_ANSWERS = {
    "check_clipping": [
        step(BACKWARD, clip("scaler.get_scale()"), STEP, UPDATE),
        step("optimizer.zero_grad()", BACKWARD, UNSCALE, clip(), STEP, UPDATE, "return loss"),
        step(BACKWARD, UNSCALE, f"if {clip()}.isfinite(): optimizer.step()", UPDATE),
    ],
    "check_branch": [
        tame("(x > 10).any()"),
        "tame = lambda x: x / (1 + (x.max() > 10).float())",
        "tame = lambda x: flow.where(x.max() <= 10, x, 0.5 * x)",
    ],
    "check_evaluate": [
        evaluate("with flow.no_grad(): return model(x)"),
        evaluate("model.eval()", f"with {OFF}: result = model(x)", "return result"),
        evaluate(WAS, OFF, "try: return model(x)", f"finally: {BACK}"),
        "evaluate = flow.inference_mode()(lambda model, x: model(x))",
    ],
}
WRONG_ANSWERS = {
    "check_clipping": [
        ("", "still carried the scale"),
        (step(BACKWARD, UNSCALE, clip(), "optimizer.step()", UPDATE), "does not look for an inf"),
        (step(BACKWARD, UNSCALE, f"if not {clip()}.isinf(): optimizer.step()", UPDATE), "a NaN"),
        (step(BACKWARD, UNSCALE, STEP, clip(), UPDATE), "before the step"),
        (step(BACKWARD, UNSCALE, clip(), STEP), "Keep `scaler.update()`"),
        (step(BACKWARD, UNSCALE, clip()), "did not move"),
        (step(BACKWARD, clip("1024"), STEP, UPDATE), "not at 64"),
        (step("loss.backward()", clip(), STEP, UPDATE), "once more than"),
        (step(BACKWARD, UNSCALE, f"for p in parameters: {clip(what='[p]')}", STEP), "together"),
        (step("loss.backward()", UNSCALE, clip(), STEP, UPDATE), "once more than"),
        (step(BACKWARD, "for p in parameters: p.grad /= 1024", clip(), STEP), "once more than"),
    ],
    "check_branch": [
        ("", "The graph refuses it"),
        (tame("x > 10"), "returns [2.0, 20.0, 1.0]"),
        (tame("x.mean() > 10"), "For [1, 1, 12]"),
        (tame("x.sum() > 10"), "For [6, 7, 8]"),
        (tame("x.abs().max() > 10"), "For [-40, 2, 4]"),
        (tame("x.max() >= 10"), "10, is not above 10"),
        (tame("x.max() < 10"), "For [2, 4, 1]"),
        (tame("x.max(dim=-1, keepdim=True).values > 10"), "For [[1, 2], [3, 40]]"),
    ],
    "check_evaluate": [
        ("", "turns them on"),
        (evaluate("with flow.no_grad(): model(x)"), "returns nothing"),
        (evaluate("with flow.no_grad(): model(x)", "return x"), "returns [3.0]"),
        (evaluate("return model(x).detach()"), "with gradients on"),
        (evaluate(OFF, "return model(x)"), "still off"),
        (evaluate(WAS, OFF, "y = model(x)", BACK, "return y"), "gradients stay off"),
        (
            evaluate(
                WAS, OFF, "try: return model(x)", "except Exception: pass", f"finally: {BACK}"
            ),
            "hides the error",
        ),
        (evaluate("flow.no_grad()", "return model(x)"), "with gradients on"),
        (evaluate("return x"), "runs 0 times"),
    ],
}


def test_eager_and_graph_are_the_same_computation_skips_included(lesson):
    assert lesson.distance == 0
    assert lesson.eager_scaler.get_scale() == lesson.graph_scaler.get_scale() < 2**20


def test_only_the_graph_sees_that_no_white_op_follows(lesson):
    assert (lesson.eager_energy.item(), lesson.graph_energy.item()) == (math.inf, 90000)


def test_python_runs_again_for_a_new_constant_or_shape_but_not_for_a_new_value(lesson):
    assert lesson.printed.count("Python runs, with shape") == 3
    assert lesson.printed.count("(Python runs)") == 1
    assert (lesson.results, lesson.by_argument) == ([2, 2, 20, 30], [2, 20])
    assert "where" in lesson.refusal


def test_a_leaked_mode_breaks_the_next_training_step(lesson):
    assert "Epoch 1: validation loss" in lesson.printed
    assert f"Epoch 2: {lesson.leak}" in lesson.printed and "grad" in lesson.leak


def test_only_a_bare_call_lasts(lesson):
    assert list(lesson.modes.values()) == [False, True, True, False, True, False]


def test_no_grad_in_build_freezes_a_layer(lesson):
    assert lesson.changed == ["fc2.weight", "fc2.bias"]
