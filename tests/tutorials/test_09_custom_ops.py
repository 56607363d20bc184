"""The claims of the notebook on maxout and custom ops."""

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow

RIGHT = "classes = dict(cosh='black', channel_shuffle='clear', hard_swish='gray', bilinear='white')"
STABLE = "lambda x: x.relu() + (-x.abs()).exp().log1p()"


def softplus(forward=STABLE, backward="grad * x.sigmoid()", op_class="gray"):
    arguments = f"forward={forward}, backward=lambda grad, x: {backward}, op_class={op_class!r}"
    return f"my_softplus = flow.custom_op('my_softplus', {arguments})"


TAIL = "(1 + (-x.abs()).exp()).log()"
RIGHT_ANSWERS = {
    "check_classes": [
        f"{RIGHT} | dict(hard_swish='grey')",
        f"{RIGHT} | dict(cosh='Black', bilinear='WHITE')",
        "classes = dict(zip(classes, ['black', 'clear', 'gray', 'white']))",
    ],
    "check_softplus": [
        softplus(f"lambda x: x.clamp(min=0) + {TAIL}", "grad / (1 + (-x).exp())"),
        softplus(f"lambda x: flow.maximum(x, flow.zeros_like(x)) + {TAIL}"),
        softplus("lambda x: flow.where(x > 20, x, x.exp().log1p())", "flow.sigmoid(x) * grad"),
        softplus("lambda x: flow.logsumexp(flow.stack([x, x * 0]), dim=0)"),
    ],
}
WRONG_ANSWERS = {
    "check_classes": [
        (f"{RIGHT} | dict(cosh='grey')", "where does float16 end"),
        (f"{RIGHT} | dict(hard_swish='clear')", "Is the result exact?"),
        (f"{RIGHT} | dict(channel_shuffle='gray')", "any new value"),
        (f"{RIGHT} | dict(bilinear='black')", "Which hardware"),
        (f"{RIGHT} | dict(cosh='float32')", "choose white, black, gray or clear"),
    ],
    "check_softplus": [
        ("", "At 200 it returns inf"),
        (softplus(f"lambda x: max(x, 0) + {TAIL}"), "is `x.relu()`"),
        (softplus(f"lambda x: x.max(0) + {TAIL}"), "is `x.relu()`"),
        (softplus("lambda x: x + (1 + (-x).exp()).log()"), "At -200 it returns inf"),
        (softplus("lambda x: x.clamp(max=80).exp().log1p()"), "At 200 it returns 80"),
        (softplus("flow.relu"), "softplus is 0.97408"),
        (f"my_softplus = {STABLE}", "Make it one"),
        (softplus(backward="x.sigmoid()"), "ignores `grad`"),
        (softplus(backward="grad * x.tanh()"), "The slope there is 0.6225"),
        (softplus(backward="grad * x.exp() / (1 + x.exp())"), "At 200, with a `grad`"),
        (softplus(op_class="unlisted"), "`op_class` is unlisted"),
        (softplus(op_class="clear"), "It rounds"),
        (softplus("lambda x: flow.where(x > 5, x, x.exp().log1p())"), "At 5.5"),
        (softplus("lambda x: flow.where(x > 100, x, x.exp().log1p())"), "At 90 it returns inf"),
        (softplus("lambda x: np.logaddexp(x, 0)"), "is traced"),
        (softplus("lambda x: np.log1p(x.exp().item())"), "is traced"),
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
