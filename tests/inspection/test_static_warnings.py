"""Each warning of `plan.warnings`, beside the nearest case that must not get it."""

import math
import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor.amp import auto_cast, black_identity, white_identity
from amptutor.inspection import steps
from tests.engine import batch, classifier, explain, minimizing

X = np.ones((2, 2), dtype=np.float32)
OFF, ON = auto_cast(enable=False), auto_cast(enable=True)


def unused_marker(x):
    white_identity(x)
    return x @ x


def in_each_layer(x):
    for _ in range(3):
        x = (x @ x) + 1e-12
    return x @ x


WARNED = {
    "epsilon": (lambda x: ((x @ x) + 1e-12) @ x, "1e-12 becomes 0 in float16, in add_0"),
    "once for a line": (in_each_layer, "1e-12 becomes 0"),
    "tensor": (lambda x: ((x @ x) + flow.full((2,), -1e9)) @ x, "-1e+09 becomes -inf"),
    "view of a tensor": (lambda x: x @ flow.full((4,), 7e4).reshape(2, 2), "7e+04 becomes inf"),
    "mask factor": (lambda x: ((x @ x) * -1e9) @ x, "-1e+09 becomes -inf"),
    "fill": (lambda x: x.half().masked_fill(x > 0, -1e9), "-1e+09 becomes -inf"),
    "bound": (lambda x: x.half().clamp(min=1e-10), "1e-10 becomes 0"),
    "down and up": (lambda x: x.half().t().float(), "by your cast_0, and straight back"),
    "up and down": (lambda x: black_identity(x @ x) @ x, "to float32 by AMP, and straight back"),
    "marker's trip": (lambda x: white_identity(x).exp(), "float16 by AMP, and straight back"),
    "white marker": (lambda x: white_identity(x @ x) @ x, "white_identity does nothing"),
    "black marker": (lambda x: black_identity(x) @ x, "use auto_cast(enable=False)"),
    "unused marker": (unused_marker, "its result is not used"),
    "late region": (lambda x: OFF(flow.exp)(x @ x), "its ops are float32 anyway"),
    "enabled region": (lambda x: ON(flow.matmul)(x, x), "AMP is on here anyway"),
    "idle list": (
        lambda x: auto_cast(custom_black_list=["tanh"])(flow.matmul)(x, x),
        "region does nothing",
    ),
}
SILENT = {
    "epsilon in float32": lambda x: (x @ x).exp() + 1e-12,
    "epsilon that survives": lambda x: ((x @ x) + 1e-5) @ x,
    "intended -inf": lambda x: ((x @ x) + flow.tensor([0, -math.inf])) @ x,
    "table with a tiny entry": lambda x: x @ flow.tensor([1e-9, 1.0]),
    "small factor": lambda x: ((x @ x) * 1e-9) @ x,
    "work between casts": lambda x: (x.half() * 2).float(),
    "integer trip": lambda x: x.long().float(),
    "marker that opens": lambda x: white_identity(x).tanh() @ x,
    "marker that taints": lambda x: black_identity(x @ x).tanh() @ x,
    "region around": lambda x: OFF(flow.matmul)(x, x),
    "region in a region": lambda x: OFF(lambda y: ON(flow.matmul)(y.exp(), y))(x),
    "list that works": lambda x: auto_cast(custom_white_list=["exp"])(flow.exp)(x),
}


@pytest.mark.parametrize(("function", "words"), WARNED.values(), ids=WARNED)
def test_a_warning_names_the_trouble_and_the_line(function, words):
    (warning,) = explain(function, X).warnings
    assert words in warning and f"at {__file__}:" in warning


@pytest.mark.parametrize("function", SILENT.values(), ids=SILENT)
def test_sound_code_gets_none(function):
    assert explain(function, X).warnings == ()


def test_bfloat16_holds_those_constants():
    for name in ("epsilon", "tensor", "mask factor"):
        assert explain(WARNED[name][0], X, amp=flow.bfloat16).warnings == ()


@pytest.mark.parametrize("name", ["marker that opens", "region around"])
def test_markers_and_regions_do_nothing_with_amp_off(name):
    (warning,) = explain(SILENT[name], X, amp=None).warnings
    assert "AMP is off for this graph" in warning


def test_only_float16_training_needs_a_scaler():
    def warned(**settings):
        return classifier(**settings).explain(*batch()).warnings

    for scaler in (None, flow.amp.GradScaler(enabled=False)):
        assert "no loss scaler" in warned(amp=flow.float16, scaler=scaler)[0]
    assert warned(amp=flow.float16, scaler=flow.amp.GradScaler()) == ()
    assert warned(amp=flow.bfloat16) == warned(amp=None) == ()


def test_a_call_neither_looks_for_them_nor_prints_them(monkeypatch):
    graph = classifier(amp=flow.float16, scaler=None)
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        patch.setattr(steps, "static_warnings", pytest.fail)
        graph(*batch())
        plan = graph.explain()
    assert "Warning: This graph trains in float16" in repr(plan)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_half_weights_are_plainly_healthy_only_if_no_update_rounds_away(rounding):
    model, x = flow.nn.Linear(2, 2).to(flow.bfloat16), flow.tensor(X, flow.bfloat16)
    sgd = flow.optim.SGD(model.parameters(), lr=1e-4, weight_rounding=rounding)
    report = flow.diagnose(flow.nn.TrainGraph(model, flow.nn.functional.mse_loss, sgd), x, x)
    assert report.verdict == "healthy" and len(report.warnings) == (rounding == "nearest")
    for words in ("healthy, with 1 warning", "rounded away", "model.float()", "weight_rounding"):
        assert (words in str(report)) == (rounding == "nearest")


def test_frozen_half_weights_lose_no_update():
    model, x = flow.nn.Linear(2, 2).to(flow.bfloat16), flow.tensor(X, flow.bfloat16)
    model.requires_grad_(False).gain = flow.nn.Parameter([1.0])
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = minimizing(lambda x: (model(x).float() * model.gain).sum(), model, sgd)
    assert not graph.explain(x).warnings
