"""The claims of the notebook on regions, markers and policies."""

import math

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow

OFF = "flow.amp.auto_cast(enable=False)"
GELU = "flow.nn.functional.gelu(x @ weight)"
WRONG_ANSWERS = {
    "check_region": [
        ("", "inf as they leave `matmul_0`"),
        (
            f"attend = {OFF}(lambda q, k, v: (q @ k.t() / 8).softmax(dim=-1) @ v)",
            "also holds the last product",
        ),
        ("attend = lambda q, k, v: ((q / 64) @ k.t()).softmax(dim=-1) @ v", "no longer softmax"),
    ],
    "check_keep_fp32": [
        ("keep = ['model.fc3']", "`model.fc4` is half, and its result"),
        ("keep = ['model.fc3', 'model.fc4']", "`model.fc5` is half, and the cast of its input"),
        ("keep = ['model.*']", "`model.fc1` would be safe"),
        ("keep = ['fc3']", "matches no op"),
    ],
    "check_marker": [
        ("", "has no `flow.amp.white_identity`"),
        (
            f"tail = lambda x, weight: (flow.amp.white_identity({GELU}) * 0.5).tanh()",
            "`mul` is still float32",
        ),
        (
            f"tail = lambda x, weight: flow.amp.white_identity(({GELU} * 0.5).tanh())",
            "`tanh` is half too",
        ),
    ],
}


def in_half(plan):
    return {op.op for op in plan.ops if op.dtype is flow.float16}


def test_only_a_region_around_the_product_cures_it(lesson):
    assert list(lesson.products.values()) == [math.inf] * 4 + [90000]


def test_the_reader_of_a_large_value_must_be_kept_too(lesson):
    assert lesson.model(lesson.x).isfinite().all().item()
    assert lesson.count_bad("default") > 0 and lesson.count_bad(lesson.one_layer) > 0
    assert lesson.count_bad(lesson.two_layers) == 0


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
