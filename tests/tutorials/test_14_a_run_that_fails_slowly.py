"""The claims of "A run that fails slowly"."""

import pytest
import torch

pytestmark = pytest.mark.slow


def average(start, update):
    return (
        f"class Average:\n    def __init__(self, weight):\n        self.value = {start}\n"
        f"    def update(self, weight):\n        {update}"
    )


PLAIN = "self.value += 0.001 * (weight - self.value)"
RIGHT_ANSWERS = {
    "check_overflow_step": [
        "overflow_step = 3000 + 4 * 500",
        "overflow_step = '5,000'",
        "overflow_step = 1000 + 500 * torch.tensor(256.0).log2()",
    ],
    "check_average": [
        average("weight.double()", PLAIN),
        average("weight.to(torch.float32)", "self.value.lerp_(weight.float(), 0.001)"),
        average(
            "weight.clone()", "self.value = 0.999 * self.value.float() + weight.float() / 1000"
        ),
        average(
            "weight.clone(); self.sum = weight.float()",
            "self.sum.lerp_(weight.float(), 0.001); self.value = self.sum.bfloat16()",
        ),
    ],
}
WRONG_ANSWERS = {
    "check_overflow_step": [
        ("overflow_step = 2000", "still 16"),
        ("overflow_step = 3125", "the headroom is 13.5"),
        ("overflow_step = 4500", "the headroom is 2 "),
        ("overflow_step = 5500", "the headroom is 0.5"),
        ("overflow_step = 'inf'", "never reaches 0"),
    ],
    "check_average": [
        ("", "moved 0% as far as the true average. `value` is in bfloat16"),
        (average("weight.half()", PLAIN), "is in float16"),
        (
            average(
                "weight.clone()", "self.value += 0.001 * (weight.float() - self.value.float())"
            ),
            "rounds away",
        ),
        (average("weight.clone()", PLAIN.replace("0.001", "0.1")), "should add `0.001"),
        (average("weight.float()", "self.value += 0.001 * weight"), "should add `0.001"),
        (average("weight", PLAIN), "the latest weight"),
        (average("weight.float()", "self.value += weight.sub_(self.value) / 1000"), "changes the"),
    ],
}


def test_only_the_headroom_gives_notice(lesson):
    run = lesson.run
    kinds = [(alert.kind, alert.module) for alert in run.alerts]
    assert kinds == [("headroom", "attention"), ("not_finite", "attention")]
    assert lesson.notice >= 20 and len(run) < lesson.STEPS
    assert run.loss[-20:].mean() < run.loss[:20].mean() / 2 and not run.skipped.any()


def test_the_matmul_of_the_scores_is_blamed(lesson):
    report = lesson.report
    assert (report.verdict, report.culprit.op) == ("forward_overflow", "matmul")
    assert report.culprit.name == "attention/matmul_0" and report.fix.kept[0] == report.culprit
    # Scores this large move by whole units when the query and the key are rounded. On some batches
    # that changes the softmax too much, and the fix also keeps ops that make those two.
    makers = {"embed.0", "embed.1", "attention.query", "attention.key"}
    assert {op.module for op in report.fix.kept[1:]} <= makers


def test_the_fixed_run_finishes_while_its_scores_go_on_growing(lesson):
    run = lesson.fixed_run
    assert len(run) == lesson.STEPS and run.alerts == [] and run.loss[-50:].mean() < 0.6
    model, x = lesson.fixed_model, torch.tensor(lesson.digits.x[:256])
    rows = model.embed(x.view(-1, 8, 8))
    assert (model.attention.query(rows) @ model.attention.key(rows).mT).abs().max() > 65504


def test_the_average_is_stuck_and_the_alert_comes_early(lesson):
    (alert,) = lesson.quiet_run.alerts
    assert lesson.covered < 0.02 and alert.kind == "update_lost" and alert.step < 5
