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


CLEAR = "default.with_class('abs', 'clear').with_class('clamp', 'clear')"
RIGHT_ANSWERS = {
    "check_colors": [
        "in_half = {'relu', 'reshape', 'gelu'}",
        "in_half = ('linear', 'gelu', 'linear', 'reshape', 'linear', 'relu')",
        "in_half = 'GELU, reshape, ReLU'.split(',')",
        "in_half = 'gelu, reshape, relu'",
        "in_half = map(str.lower, ['GELU', 'reshape', 'ReLU'])",
    ],
    "check_policy": [
        f"my_policy = {CLEAR}",
        "my_policy = flow.amp.Policy.preset('pytorch')",
        "my_policy = default.replace(gray=[*default.gray, 'abs', 'clamp'])",
        "my_policy = flow.amp.Policy(white=['linear'], gray=['abs', 'clamp', 'add'])",
    ],
    "check_sweep": [
        sweep("name in reach and black.intersection(inputs[name])"),
        """
def black_set(classes, inputs, reach):
    def is_black(name):
        return classes[name] == "black" or name in reach and any(map(is_black, inputs[name]))
    return list(filter(is_black, classes))
""",
        """
def black_set(classes, inputs, reach):
    black = {name for name in classes if classes[name] == "black"}
    while tainted := {name for name in reach if black & set(inputs[name])} - black:
        black |= tainted
        reach -= tainted
    return black
""",
    ],
}
WRONG_ANSWERS = {
    "check_colors": [
        ("in_half = ['gelu', 'reshape', 'relu', 'mul']", "`mul`. It is gray"),
        ("in_half = ['gelu', 'dropout', 'reshape', 'relu']", "just before it"),
        ("in_half = ['gelu', 'relu']", "Is it in the reach?"),
        ("in_half = ['transpose', 'gelu', 'reshape', 'relu']", "either of its neighbors"),
        ("in_half = ['tanh']", "no op called 'tanh'"),
        ("in_half = [flow.relu]", "a list of names"),
    ],
    "check_policy": [
        ("default.with_class('abs', 'clear')", "returns a changed copy"),
        ("my_policy = default.with_class('abs', 'clear')", "clamp is unlisted"),
        ("my_policy = default.with_class('abs', 'white')", "`abs` is white"),
        ("my_policy = flow.amp.Policy.preset('all_half')", "`abs` is white"),
        (f"my_policy = {CLEAR}.with_class('add', 'black')", "add is black"),
        ("my_policy = flow.amp.Policy(gray=['abs', 'clamp', 'add'])", "linear is unlisted"),
        ("my_policy = 'oneflow'", "should be a `flow.amp.Policy`"),
        ("my_policy = default.replace(gray=['abs', 'clamp'])", "add is unlisted"),
    ],
    "check_sweep": [
        ("def black_set(classes, inputs, reach): pass", "returns nothing"),
        ("black_set = lambda classes, inputs, reach: set()", "Black ops are the seeds"),
        (sweep("False"), "its input `exp_0` is in your set"),
        (sweep("name in reach"), "no input of it is black"),
        (sweep("name in reach and inputs[name]"), "no input of it is black"),
        (sweep("name in reach and black"), "no input of it is black"),
        (sweep("name in reach and 'black' in map(classes.get, inputs[name])"), "input `mul_1` is"),
        (sweep("name in reach and inputs[name] and black >= set(inputs[name])"), "is missing"),
        (sweep("black & set(inputs[name])"), "Only members of `reach`"),
        (sweep("classes[name] == 'gray' and black & set(inputs[name])"), "`relu_1` is missing"),
        (sweep("name in reach and black & set(inputs[name][:1])"), "input `exp_1` is"),
    ],
}


def test_one_gray_op_gets_two_precisions(lesson):
    tanhs = [op for op in lesson.first_plan.ops if op.op == "tanh"]
    assert [(op.op_class, str(op.dtype)) for op in tanhs] == [
        ("gray", "float16"),
        ("gray", "float32"),
    ]


def test_the_counts_of_casts_are_those_of_the_pictures(lesson):
    plans = (lesson.first_plan, lesson.plan, lesson.attention_plan, lesson.stopped, lesson.fixed)
    assert [len(plan.casts) for plan in plans] == [4, 7, 7, 6, 4]


def test_taint_passes_a_clear_op_only_on_its_way_to_a_gray_one(lesson):
    assert lesson.reshapes == {True: flow.float32, False: flow.float16}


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
    assert {op.dtype for op in lesson.fixed.ops} == {flow.float16}
    assert len(lesson.stopped.casts) - len(lesson.fixed.casts) == 2


def test_the_backward_pass_mirrors_the_casts(lesson):
    step = lesson.step.stages["train_step"]
    dtypes = [str(node.dtype) for node in step if node.phase == "backward"]
    assert dtypes == ["float32", "bfloat16", "bfloat16", "float32"]
