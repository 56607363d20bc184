"""Policies, and the rules for casts and markers."""

import dataclasses
import json

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import Policy, black_identity, white_identity
from tests.engine import REFERENCE, FunctionGraph, batch, classifier, dtypes_of, explain

X = flow.ones(2, 2)
DEFAULT = Policy.preset("default")


@pytest.mark.parametrize(
    ("preset", "op_class", "names"),
    [
        ("default", "white", "matmul linear conv2d white_identity"),
        (
            "default",
            "black",
            "exp log pow square reciprocal rsqrt sum mean var softmax log_softmax layer_norm "
            "rms_norm group_norm cross_entropy mse_loss black_identity",
        ),
        (
            "default",
            "gray",
            "add sub mul div sqrt tanh sigmoid gelu silu batch_norm avg_pool2d dropout",
        ),
        (
            "default",
            "clear",
            "relu max maximum max_pool2d maxout reshape transpose cat where embedding",
        ),
        ("oneflow", "gray", "softmax sum layer_norm batch_norm"),
    ],
)
def test_the_lists(preset, op_class, names):
    assert set(names.split()) <= getattr(Policy.preset(preset), op_class)


def test_oneflow_has_one_black_op_and_leaves_exp_unlisted():
    policy = Policy.preset("oneflow")
    assert policy.black == {"black_identity"}
    assert not {"exp", "log", "sigmoid"} & (policy.white | policy.gray | policy.clear)


def test_paddle_has_paddles_lists_for_the_names_that_we_share():
    theirs = json.loads((REFERENCE / "op_lists.json").read_text())["paddle"]
    policy = Policy.preset("paddle")
    ours = Policy.preset("all_half").white - {"mul"}  # Paddle's mul is a matrix product.
    assert set(theirs["white"]) & ours <= policy.white
    assert set(theirs["black"]) & ours <= policy.black


def chain(x):
    return (x @ x).tanh().exp().sin().mean(dim=0)


@pytest.mark.parametrize(
    ("policy", "half_ops"),
    [
        ("default", "matmul"),
        ("pytorch", "matmul tanh"),
        ("paddle", "matmul tanh"),
        ("all_half", "matmul tanh exp sin mean"),
        (Policy(), ""),
        (DEFAULT.with_class("sin", "white").with_class("exp", "gray"), "matmul tanh exp sin"),
    ],
)
@pytest.mark.filterwarnings("ignore:AMP is on, but no op")
def test_what_each_policy_makes_half(policy, half_ops):
    plan = explain(chain, X, policy=policy)
    assert [op.op for op in plan.ops if op.dtype.is_half] == half_ops.split()
    assert len(plan.sweeps) == (0 if policy in ("pytorch", "paddle") else 6)


def test_op_by_op_the_rest_go_to_their_widest_input():
    plan = explain(lambda x: ((x @ x) * (x @ x)) + x, X, policy="pytorch")
    assert [op.dtype.is_half for op in plan.ops] == [True, True, True, False]
    assert "widest input, x" in plan.ops[-1].reason


def test_a_policy_is_a_frozen_value():
    with pytest.raises(dataclasses.FrozenInstanceError):
        DEFAULT.white = ()
    moved = DEFAULT.with_class("exp", "unlisted")
    assert "exp" in DEFAULT.black and "exp" not in moved.black
    assert len({DEFAULT, moved.with_class("exp", "black")}) == 1
    kept = DEFAULT.replace(keep_fp32="model.fc1")
    assert kept.keep_fp32 == ("model.fc1",) and eval(repr(kept)) == kept


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Policy(white=["matmull"]), ValueError, "no op type. Did you mean 'matmul'"),
        (lambda: Policy(black=["model.fc1"]), ValueError, "keep_fp32"),
        (lambda: Policy(white=["exp"], gray=["exp"]), ValueError, "both white and gray"),
        (lambda: Policy(white=[flow.matmul]), TypeError, "names as text"),
        (lambda: Policy(algorithm="greedy"), ValueError, "'sweep', 'per_op'"),
        (lambda: Policy.preset("torch"), ValueError, "'pytorch'"),
        (lambda: DEFAULT.with_class("exp", "grey"), ValueError, "'gray'"),
        (lambda: classifier(policy={"white": []}), TypeError, "a preset's name"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ("model.fc2", [False, True]),
        ("model.fc1/linear_0", [True, False]),
        ("*.fc?", [True, True]),
        ("model", [True, True]),
    ],
)
def test_keep_fp32_takes_names_paths_and_globs(entry, kept):
    plan = classifier(policy=DEFAULT.replace(keep_fp32=[entry])).explain(*batch())
    assert [op.dtype is flow.float32 for op in plan.ops if op.op == "linear"] == kept


def test_a_keep_fp32_entry_that_matches_nothing_is_a_warning():
    graph = classifier(policy=DEFAULT.replace(keep_fp32=["model.fc"]))
    with pytest.warns(UserWarning, match="'model.fc' matches no op.*Did you mean"):
        assert "matches no op" in graph.explain(*batch()).warnings[0]


def test_only_float32_values_are_cast():
    def build(doubles, integers, own):
        return doubles @ doubles, white_identity(integers), white_identity(integers > 0), own.exp()

    inputs = (X.double(), X.long(), X.bfloat16())
    assert not explain(build, *inputs).casts
    results = FunctionGraph(build, amp=flow.float16)(*inputs)
    assert [result.dtype for result in results] == [result.dtype for result in build(*inputs)]


def test_a_mismatch_that_remains_names_the_op_and_its_line():
    assert dtypes_of(explain(lambda x: x.half() @ x, X))["matmul_0"] == "float16"
    with pytest.raises(flow.GraphError, match=r"(?s)matmul_0.*bfloat16.*x.bfloat16\(\) @ x"):
        explain(lambda x: x.bfloat16() @ x, X)


def test_norms_keep_their_parameters_and_statistics_in_float32():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2), nn.GroupNorm(1, 2), nn.RMSNorm(2))
    for mode in (True, False):
        plan = explain(lambda x: model(x), X, policy="all_half", model=model.train(mode))
        assert all(op.dtype.is_half for op in plan.ops)
        assert [cast.source for cast in plan.casts] == ["x", "model.3/rms_norm_0"]


def test_a_white_marker_on_a_table_opens_a_half_region():
    table, norm = nn.Embedding(4, 2), nn.LayerNorm(2)

    def half_ops(mark):
        def build(ids, x):
            return norm(nn.functional.embedding(ids, mark(table.weight)) + x) @ x

        plan = explain(build, [0, 1], X, policy="oneflow", table=table, norm=norm)
        return [op.op for op in plan.ops if op.dtype.is_half]

    assert half_ops(lambda weight: weight) == ["matmul"]
    assert half_ops(white_identity) == [
        "white_identity",
        "embedding",
        "add",
        "layer_norm",
        "matmul",
    ]


def test_a_black_marker_keeps_the_gray_ops_after_it_from_overflowing(device):
    def result(mark):
        graph = FunctionGraph(lambda x: (mark(x @ x) * 1e5 / 1e5) @ x, amp=flow.float16)
        return graph(flow.ones(1, 1, device=device)).item()

    assert (result(lambda x: x), result(black_identity)) == (np.inf, 1)


def test_in_plain_eager_code_markers_return_their_input():
    x = flow.tensor([1.0001], requires_grad=True)
    y = black_identity(white_identity(x))
    y.backward()
    assert (y.item(), y.dtype, x.grad.item()) == (x.item(), flow.float32, 1)


def test_a_policy_that_starts_from_empty_lists_warns_and_gives_the_fix():
    model, x = flow.nn.Sequential(flow.nn.Linear(2, 2), flow.nn.Linear(2, 2)), flow.ones(1, 2)
    sgd, empty = flow.optim.SGD(model.parameters(), lr=0.1), flow.amp.Policy(keep_fp32=["model.1"])
    graph = flow.nn.TrainGraph(model, flow.nn.MSELoss(), sgd, amp=flow.bfloat16, policy=empty)
    with pytest.warns(UserWarning, match="no op runs in half") as heard:
        graph(x, x)
    fix = str(heard[0].message).partition("write ")[2].rstrip(".")
    graph.config.enable_amp(True, dtype=flow.bfloat16, policy=eval(fix, vars(flow.amp).copy()))
    plan = graph.explain(x, x)
    assert [op.dtype for op in plan.ops[:2]] == [flow.bfloat16, flow.float32] and not plan.warnings
