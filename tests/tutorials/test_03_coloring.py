"""The claims of the notebook on coloring."""

import math

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow


def sweep(tainted):
    return f"""
def black_set(classes, inputs, reach):
    black = set()
    for name in classes:
        if classes[name] == "black" or ({tainted}):
            black.add(name)
    return black
"""


WRONG_ANSWERS = {
    "check_colors": [
        ("in_half = ['gelu', 'reshape', 'relu', 'mul']", "`mul`. It is gray"),
        ("in_half = ['gelu', 'dropout', 'reshape', 'relu']", "just before it"),
        ("in_half = ['gelu', 'relu']", "Is it in the reach?"),
        ("in_half = ['tanh']", "no op called 'tanh'"),
        ("in_half = 'gelu'", "a list of names"),
    ],
    "check_policy": [
        ("default.with_class('abs', 'clear')", "returns a changed copy"),
        ("my_policy = default.with_class('abs', 'clear')", "`clamp` is unlisted"),
        ("my_policy = default.with_class('abs', 'white')", "`abs` is white"),
        ("my_policy = 'oneflow'", "should be a `flow.amp.Policy`"),
    ],
    "check_sweep": [
        ("def black_set(classes, inputs, reach): pass", "returns nothing"),
        (sweep("False"), "A black input taints"),
        (sweep("name in reach"), "needs a black op before it"),
        (sweep("any(classes[n] == 'black' for n in inputs[name])"), "A tainted op taints too"),
        (sweep("inputs[name] and inputs[name][0] in black"), "whichever it is"),
        (sweep("black & set(inputs[name])"), "Only members of `reach`"),
        (sweep("classes[name] == 'gray' and black & set(inputs[name])"), "a clear op too"),
    ],
}


def test_each_sweep_has_the_part_that_the_text_gives_it(lesson):
    added = [{name.rpartition("/")[2] for name in sweep.added} for sweep in lesson.plan.sweeps]
    assert "div_0" in added[1] and "tanh_0" in added[2] & added[3]
    assert added[4:] == [{"relu_0"}, {"flatten_0"}]
    assert lesson.half_ops == ["flatten", "linear", "tanh", "linear", "relu", "linear"]


def test_taint_prevents_an_overflow(lesson):
    assert lesson.forced == math.inf
    assert lesson.tainted == pytest.approx(math.exp(12) / 1000, rel=1e-3)


def test_three_readers_share_one_cast(lesson):
    casts = lesson.attention_plan.casts
    assert sorted(len(cast.consumers) for cast in casts) == [1] * 6 + [3]
    assert sum(cast.to is flow.float32 for cast in casts) == 2  # For softmax, and for the output.


def test_an_unlisted_op_costs_two_casts(lesson):
    assert [op.dtype for op in lesson.stopped.ops[1:3]] == [flow.float32] * 2
    assert {op.dtype for op in lesson.mended.ops} == {flow.float16}
    assert len(lesson.stopped.casts) - len(lesson.mended.casts) == 2


def test_the_backward_pass_mirrors_the_casts(lesson):
    dtypes = [str(node.dtype) for node in lesson.backward]
    assert dtypes == ["float32", "float16", "float16", "float32"]
