"""The claims of the notebook on maxout and custom ops."""

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow

RIGHT = "classes = dict(cosh='black', channel_shuffle='clear', hard_swish='gray', bilinear='white')"
STABLE = "lambda x: x.relu() + (-x.abs()).exp().log1p()"


def softplus(forward=STABLE, backward="grad * x.sigmoid()", op_class="gray"):
    arguments = f"forward={forward}, backward=lambda grad, x: {backward}, op_class={op_class!r}"
    return f"my_softplus = flow.custom_op('my_softplus', {arguments})"


WRONG_ANSWERS = {
    "check_classes": [
        (f"{RIGHT} | dict(cosh='gray')", "where does float16 end"),
        (f"{RIGHT} | dict(hard_swish='clear')", "Is the result exact?"),
    ],
    "check_softplus": [
        ("", "At 200 it returns inf"),
        (softplus(forward="flow.relu"), "softplus is 0.048587"),
        (softplus(backward="x.sigmoid()"), "ignores `grad`"),
        (softplus(backward="grad * x.tanh()"), "its slopes are"),
        (softplus(op_class="unlisted"), "`op_class` is unlisted"),
    ],
}


def test_maxout_sends_the_gradient_to_the_first_maximum(lesson):
    assert lesson.largest.numpy().ravel().tolist() == [7, 5, -2]
    assert lesson.pixel.grad.numpy().tolist() == [0, 1, 1, 0, 0, 1]


def test_listing_maxout_spares_four_casts(lesson):
    assert len(lesson.unlisted.casts) - len(lesson.listed.casts) == 4
    assert "maxout" in lesson.default.clear


def test_maxout_is_exact_in_half(lesson):
    assert list(lesson.exact.values()) == [[True, True]] * 2


def test_one_op_survives_where_four_do_not(lesson):
    assert (lesson.composed_result[-1], lesson.fused_result[-1]) == (0, 1)
    assert [op.op_class for op in lesson.composed.explain().ops[1:-1]] == ["gray"] * 4
    assert [op.dtype for op in lesson.fused.explain().ops] == [flow.float16] * 3


def test_the_gradient_check_tells_right_from_wrong(lesson):
    assert lesson.errors["isru"] < 1e-8 and lesson.errors["a wrong exponent"] > 0.05


def test_the_custom_op_trains(lesson):
    assert lesson.accuracy > 0.95
