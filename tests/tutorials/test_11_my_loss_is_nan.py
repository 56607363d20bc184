"""The claims of "My loss is NaN"."""

import numpy as np
import pytest

import amptutor as flow

pytestmark = pytest.mark.slow


def attention(scores):
    return f"def attention(query, key):\n    return ({scores}).softmax(dim=-1)"


LINEAR = "nn.functional.linear"
RIGHT_ANSWERS = {
    "check_scale": [
        "highest, skips = 2**13, 16 - 13",
        "highest, skips = '8,192', 3",
        "highest = 2 ** np.floor(np.log2(65504 / 5)); skips = np.log2(65536 / highest)",
    ],
    "check_attention": [
        attention("query @ (key.t() * 0.125)"),
        attention("(query / 8**0.5) @ (key / 8**0.5).t()"),
        attention(f"{LINEAR}(query / 8, key)"),
        attention("query @ (key - key.mean(dim=0)).t() / 8"),
        attention("(query / 64) @ key.T * 8"),
    ],
}
WRONG_ANSWERS = {
    "check_scale": [
        ("highest, skips = 16384, 2", "more than 65,504"),
        ("highest, skips = 13100, 3", "not the highest power of two"),
        ("highest, skips = 4096, 4", "not the highest"),
        ("highest, skips = 13, 3", "not the highest"),
        ("highest, skips = 8192, 4", "count the halvings"),
    ],
    "check_attention": [
        ("", "overflows at `matmul_0`"),
        (attention("(query @ key.t()).float() / 8"), "no later op"),
        (attention(f"{LINEAR}(query, key) / 8"), "overflows at `linear_0`"),
        (attention("(query @ key.t()).clamp(max=65504) / 8"), "For entries near 40"),
        (attention("query.clamp(-20, 20) @ key.T / 8"), "For large queries"),
        (attention("(query / 8) @ (key.t() / 8)"), "no longer"),
        (attention("(query.clamp(max=10) / 8) @ key.clamp(max=10).t()"), "For entries near 40"),
        (attention("flow.amp.auto_cast(enable=False)(flow.matmul)(query, key.t()) / 8"), "float32"),
        (attention("(query.double() @ key.double().T / 8)"), "runs in float64"),
        (attention("(query[:, None] * key).sum(dim=-1) / 8"), "no matmul left"),
    ],
}


def test_the_scale_collapses_and_nothing_is_learned(lesson):
    assert lesson.failed.skipped.all() and lesson.failed.loss_scale[-1] == 1
    assert np.isnan(lesson.failed.loss).all()


def test_the_network_trains_well_in_float32(lesson):
    flow.manual_seed(lesson.SEED)
    graph = lesson.training_graph(lesson.Net(), amp=None, scaler=None)
    for batch in lesson.batches:
        graph(*batch)
    assert lesson.test.accuracy(graph.model) > 0.9


def test_the_loud_layer_is_blamed_and_keeping_it_fixes_the_run(lesson):
    report = lesson.report
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "model.loud")
    assert report.fix.kept == (report.culprit,) and lesson.accuracy > 0.9


def test_only_the_loud_layer_has_no_headroom(lesson):
    names = {op.name for op in lesson.report.plan.ops}
    tight = [t.name for t in lesson.report.tensors if t.name in names and t.headroom < 1]
    assert tight == [lesson.report.culprit.name]


def test_bad_data_gets_no_fix(lesson):
    assert (lesson.bad_data.verdict, lesson.bad_data.fix) == ("not_amp", None)


def test_the_norm_is_finite_and_wrong_and_its_epsilon_is_zero(lesson):
    assert lesson.normalized == [0, 0] and lesson.silent.culprit.op == "square"
    assert "1e-12 becomes 0" in lesson.silent.warnings[-1]


def test_the_deep_network_needs_a_scale(lesson):
    assert lesson.starved.verdict == "gradient_underflow" and lesson.starved.usable_scales[0] > 1
