"""The claims of the notebook on regions, markers and policies."""

import math

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow

OFF = "flow.amp.auto_cast(enable=False)"
GELU = "flow.nn.functional.gelu(x @ weight)"
WHITE, BLACK = "flow.amp.white_identity", "flow.amp.black_identity"
F = "flow.nn.functional"


def attend(scores):
    return f"attend = lambda q, k, v: ({scores}).softmax(dim=-1) @ v"


def tail(result):
    return f"tail = lambda x, weight: {result}"


RIGHT_ANSWERS = {
    "check_region": [
        attend("(q / 8) @ k.t()"),
        attend(f"{F}.linear(q, k * 0.125)"),
        attend(f"{OFF}({F}.linear)(q, k) / 8"),
        f"attend = lambda q, k, v: {F}.scaled_dot_product_attention(q[None], k[None], v[None])[0]",
        attend("flow.autocast('cuda', enabled=False)(flow.matmul)(q, k.T) / 8"),
        attend(f"{OFF}({F}.linear)(flow.cat([q, v], dim=1)[:, :64], k) / 8"),
    ],
    "check_keep_fp32": [
        "keep = ['model.fc[345]']",
        "keep = '*.fc[3-5]'",
        "keep = {f'model.fc{n}/linear_0' for n in (5, 4, 3)}",
    ],
    "check_marker": [
        tail(f"{WHITE}({GELU} * 0.5).tanh()"),
        tail(f"flow.tanh({WHITE}({GELU} / 2))"),
        tail(f"{WHITE}(0.5 * {F}.gelu({F}.linear(x, weight.t()))).tanh()"),
    ],
}
WRONG_ANSWERS = {
    "check_region": [
        ("", "overflows at `matmul_0`"),
        (attend(f"{F}.linear(q, k) / 8"), "overflows at `linear_0`"),
        (attend("q.float() @ k.float().t() / 8"), "overflows at `matmul_0`"),
        (attend("(q @ k.t()).clamp(max=65504) / 8"), "For entries near 40"),
        (attend("q.clamp(-20, 20) @ k.T / 8"), "For large queries"),
        (attend("(q / 64) @ k.t()"), "no longer `softmax"),
        (attend("(k / 8) @ q.t()"), "no longer `softmax"),
        (f"{attend('q @ k.t() / 8')}\nattend = {OFF}(attend)", "`matmul_1`, runs in float32"),
        (
            f"wide = {OFF}(lambda q, k, v: (q @ k.t() / 8).softmax(dim=-1) @ v)\n"
            "attend = lambda q, k, v: wide(q, k, v) @ flow.eye(2)",
            "`matmul_1`, runs in float32",
        ),
        (
            "attend = lambda q, k, v: (((q / 8) @ k.t()).softmax(dim=-1)[..., None] * v).sum(1)",
            "no matmul weighs `value`",
        ),
        (attend("(q / 8) @ k.tranpose(0, 1)"), "Did you mean `transpose`?"),
    ],
    "check_keep_fp32": [
        ("keep = []", "`model.fc3` is half"),
        ("keep = ['model.fc3']", "`model.fc4` is half, and its result"),
        ("keep = ['model.fc3', 'model.fc4']", "`model.fc5` is half, and the cast of its input"),
        ("keep = ['model.*']", "`model.fc1` would be safe"),
        ("keep = ['fc3', 'fc4', 'fc5']", "Write `model.fc3`, not `fc3`"),
        ("keep = ['sealed.fc3']", "matches no op"),
        ("keep = [sealed.fc3]", "paths in quotes"),
        ("keep = ['model.fc[345]', 'model/relu_0']", "do without it"),
        ("keep = 3", "paths in quotes"),
    ],
    "check_marker": [
        ("", "has no `flow.amp.white_identity`"),
        (tail(f"{BLACK}({GELU} * 0.5).tanh()"), "has no `flow.amp.white_identity`"),
        (tail(f"({WHITE}({GELU}) * 0.5).tanh()"), "`mul` is still float32"),
        (tail(f"{WHITE}(({GELU} * 0.5).tanh())"), "`tanh` is half too"),
        (tail(f"{WHITE}({WHITE}({GELU}) * 0.5).tanh()"), "has 2 markers"),
        (tail(f"{WHITE}({GELU} * 5).tanh()"), "no longer"),
    ],
}


def in_half(plan):
    return {op.op for op in plan.ops if op.dtype is flow.float16}


def test_only_a_region_around_the_matmul_fixes_it(lesson):
    assert list(lesson.results.values()) == [math.inf] * 4 + [90000]


def test_the_reader_of_a_large_value_must_be_kept_too(lesson):
    assert lesson.model(lesson.x).isfinite().all().item()
    assert lesson.count_bad("default") > 0 and lesson.count_bad(lesson.one_layer) > 0
    assert lesson.count_bad(lesson.two_layers) == 0


def test_the_pictures_before_and_after(lesson):
    after = lesson.Forward(lesson.model, policy=lesson.two_layers).explain(lesson.x)
    assert {op.dtype for op in lesson.explorer.plan.ops} == {flow.float16}
    assert [op.dtype is flow.float32 for op in after.ops] == [0, 0, 1, 1, 1, 0, 0]


def test_a_black_marker_protects_gray_ops(lesson):
    assert (lesson.unmarked_result, lesson.marked_result) == (math.inf, 300)


def test_a_white_marker_opens_a_half_stretch_and_casts_the_table(lesson):
    assert in_half(lesson.plain_stem) == {"linear"}
    assert in_half(lesson.marked_stem) >= {"embedding", "add", "layer_norm", "linear"}
    assert "model.table" in [cast.source for cast in lesson.marked_stem.casts]
    assert "model.table" not in [cast.source for cast in lesson.plain_stem.casts]


def test_the_frameworks_differ_as_the_text_says(lesson):
    common = {"linear", "transpose", "matmul"}
    assert {name: in_half(plan) - common for name, plan in lesson.plans.items()} == {
        "default": set(),
        "oneflow": {"softmax", "layer_norm", "mean"},
        "pytorch": {"mean", "sigmoid"},
        "paddle": {"sigmoid"},
    }
    assert min(lesson.plans, key=lambda name: len(lesson.plans[name].casts)) == "oneflow"
