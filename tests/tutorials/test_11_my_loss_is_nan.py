"""The claims of "My loss is NaN"."""

import numpy as np
import pytest

import amptutor as flow

pytestmark = pytest.mark.slow


def attention(scores):
    return f"def attention(query, key):\n    return ({scores}).softmax(dim=-1)"


WRONG_ANSWERS = {
    "check_scale": [
        ("highest, skips = 16384, 2", "would be inf"),
        ("highest, skips = 4096, 4", "not the highest"),
        ("highest, skips = 8192, 4", "count the halvings"),
    ],
    "check_attention": [
        ("", "`matmul_0` still overflows"),
        (attention("(query @ key.t()).float() / 8"), "too late"),
        (attention("(query / 64) @ key.t()"), "no longer"),
        (attention("flow.amp.auto_cast(enable=False)(flow.matmul)(query, key.t()) / 8"), "float32"),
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


def test_the_loud_layer_is_blamed_and_keeping_it_cures_the_run(lesson):
    report = lesson.report
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "model.loud")
    assert report.fix.kept == (report.culprit,) and lesson.accuracy > 0.9


def test_bad_data_gets_no_fix(lesson):
    assert (lesson.bad_data.verdict, lesson.bad_data.fix) == ("not_amp", None)


def test_the_norm_is_finite_and_wrong_and_its_epsilon_is_zero(lesson):
    assert lesson.normalized == [0, 0] and lesson.silent.culprit.op == "square"
    assert "1e-12 becomes 0" in lesson.silent.warnings[-1]


def test_the_deep_network_needs_a_scale(lesson):
    assert lesson.starved.verdict == "gradient_underflow" and lesson.starved.usable_scales[0] > 1
