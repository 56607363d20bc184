"""The claims of the lesson on warm-up."""

import math

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def schedule(inner="CosineDecayLR(optimizer, decay_steps=90)", **changes):
    settings = {"warmup_factor": 0.1, "warmup_iters": 10, "warmup_prefix": True} | changes
    return f"make_schedule = lambda optimizer: WarmUpLR({inner}, **{settings})"


def finish(*lines):
    start = ["def finish_step(optimizer, scaler, schedule):", "scale = scaler.get_scale()"]
    return "\n    ".join([*start, *lines])


STEP, UPDATE = "scaler.step(optimizer)", "scaler.update()"
SCHEDULERS = "flow.optim.lr_scheduler"
RIGHT_ANSWERS = {
    "check_rates": [
        "rates = np.linspace(0.2, 0.8, 4, dtype=np.float32)",
        "rates = tuple(0.8 * (0.25 + 0.75 * t / 3) for t in range(4))",
        "rates = flow.tensor([1, 2, 3, 4]) / 5",
        "rates = (0.2 * k for k in range(1, 5))",
    ],
    "check_schedule": [
        schedule(),
        schedule(f"{SCHEDULERS}.CosineAnnealingLR(optimizer, T_max=90)"),
        "make_schedule = lambda sgd: WarmUpLR(CosineDecayLR(sgd, 90), 0.1, 10, 'linear', True)",
    ],
    "check_eager_step": [
        finish(STEP, UPDATE, "if scaler.get_scale() < scale: return", "schedule.step()"),
        finish(STEP, UPDATE, "if scaler.get_scale() in (scale, 2 * scale): schedule.step()"),
        finish(
            "(weight,) = optimizer.param_groups[0]['params']",
            "is_clean = weight.grad.isfinite().all().item()",
            STEP,
            "if is_clean: schedule.step()",
            UPDATE,
        ),
    ],
}
WRONG_ANSWERS = {
    "check_rates": [
        ("rates = [0.2, 0.8, 0.8, 0.8]", "if skipped calls advance"),
        ("rates = [0.25, 0.5, 0.75, 1]", "first learning rate"),
        ("rates = [0.4, 0.6, 0.8, 0.8]", "first learning rate"),
        ("rates = [0.2, 0.4, 0.4, 0.4, 0.6, 0.8]", "four updates"),
        ("rates = [0.2, 0.5, 0.8, 0.8]", "equal steps"),
    ],
    "check_schedule": [
        ("", "tells it to wait"),
        (schedule("CosineDecayLR(optimizer, decay_steps=100)"), "still at 0.0245"),
        (schedule("CosineDecayLR(optimizer, decay_steps=80)"), "not before"),
        (schedule("optimizer"), "never comes down"),
        (schedule(f"{SCHEDULERS}.LinearLR(optimizer, 1.0, 0.0, 90)"), "half a cosine"),
        (schedule(warmup_factor=0.5), "starts at 0.5"),
        (schedule(warmup_iters=5), "peak is at step 5"),
        (schedule(warmup_method="constant"), "straight line"),
        ("make_schedule = lambda sgd: CosineDecayLR(sgd, decay_steps=90)", "has no warm-up"),
        (schedule("CosineDecayLR(toy_optimizer(lr=0.5), 90)"), "that you are given"),
        (schedule("CosineDecayLR(optimizer, decay_steps=91)"), "still at 0.000298"),
    ],
    "check_eager_step": [
        ("", "moved on all the same"),
        (finish(STEP, UPDATE), "did not advance"),
        (finish(STEP, "schedule.step()"), "Keep `scaler.update()`"),
        (finish("schedule.step()", STEP, UPDATE), "before the schedule moves"),
        (finish(STEP, "if scaler.get_scale() >= scale: schedule.step()", UPDATE), "all the same"),
        (finish(STEP, UPDATE, "if scaler.get_scale() == scale: schedule.step()"), "scale grew"),
        (finish(STEP, UPDATE, "if scaler.get_scale() >= 1024: schedule.step()"), "after a skip"),
        (finish(f"if {STEP}: schedule.step()", UPDATE), "did not advance"),
    ],
}


def test_the_two_methods(lesson):
    assert lesson.by_method == {
        "linear": [0.025, 0.03125, 0.0375, 0.04375, 0.05, 0.05],
        "constant": [0.025] * 4 + [0.05] * 2,
    }


def test_only_the_run_with_a_warm_up_learns(lesson):
    for name in ("float32, none", "float16, none"):
        loss = lesson.runs[name].loss
        assert lesson.accuracies[name] < 0.2
        assert loss.max() > 3 * loss[0] and loss[-1] == pytest.approx(math.log(10), abs=0.05)
    assert lesson.accuracies["float16, warm-up"] > 0.95


def test_the_prefix_reaches_the_base_rate_and_ends_later(lesson):
    assert lesson.shapes == {False: (0.075, 75), True: (0.1, 100)}


def test_the_first_update_on_each_clock(lesson):
    for run, rate in [(lesson.by_updates, 0.25), (lesson.by_calls, 0.75)]:
        assert run.skipped.tolist() == [True] * 2 + [False] * 4 and run.lr[2] == rate


def test_opening_skips_use_up_a_warm_up_that_counts_calls(lesson):
    for name, rate in [("counts updates", 0.0007), ("counts calls", 0.07)]:
        run = lesson.clock_runs[name]
        first = np.argmin(run.skipped)
        assert first > 100 and run.lr[first] == pytest.approx(rate)
    assert lesson.clock_accuracies["counts calls"] < 0.2
    assert lesson.clock_accuracies["counts updates"] > 0.95
