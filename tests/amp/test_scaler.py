import math
import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor.amp import GradScaler, StaticGradScaler
from tests.engine import FunctionGraph, minimizing, reference_cases, weights

GRADIENTS = {".": 1.0, "i": math.inf, "m": -math.inf, "n": math.nan}
CASES = reference_cases("scaler_pytorch")


def stepper(mode, scaler, device="cpu"):
    """A weight, and a function that takes one step in which its gradient is the argument."""
    model = weights(device, w=[0.0])
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    graph = minimizing(lambda x: (model.w * x).sum(), model, sgd, scaler=scaler)

    def step(gradient):
        if mode == "graph":
            graph([gradient])
            graph.flush()
        else:
            sgd.zero_grad()
            scaler.scale((model.w * flow.tensor([gradient], device=device)).sum()).backward()
            scaler.step(sgd)
            scaler.update()

    return model.w, step


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    return request.param


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_scales_and_skips_are_pytorchs(case, mode, device):
    scaler = GradScaler(**case["config"], min_scale=2.0**-100)
    w, step = stepper(mode, scaler, device)
    scales, stepped = [], []
    for event in case["pattern"]:
        before = w.item()
        step(GRADIENTS[event])
        scales.append(scaler.get_scale())
        stepped.append(w.item() != before)
    assert (scales, stepped) == (case["scale_after"], case["stepped"])


def test_ten_overflows_in_a_row_at_the_floor_warn_once(mode, device):
    scaler = GradScaler(init_scale=6.0, min_scale=2.0)
    _, step = stepper(mode, scaler, device)
    with warnings.catch_warnings(action="error"):
        for gradient in [math.inf] * 11 + [1.0] + [math.inf] * 9:  # Two are above the floor.
            step(gradient)
    assert scaler.get_scale() == 2
    with pytest.warns(UserWarning, match="cannot fix") as caught:
        for _ in range(12):
            step(math.inf)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_static_scaler_never_checks_or_skips(mode, device):
    scaler = StaticGradScaler(scale_factor=1024)
    w, step = stepper(mode, scaler, device)
    step(3.0)
    assert w.item() == -3
    step(math.inf)
    assert (w.item(), scaler.get_scale()) == (-math.inf, 1024)


def test_a_disabled_scaler_does_nothing(mode):
    scaler = GradScaler(enabled=False)
    w, step = stepper(mode, scaler)
    step(1e38)
    assert (w.item(), scaler.get_scale()) == (np.float32(-1e38), 1)


@pytest.mark.parametrize(("scaler", "expected"), [(None, 0), (GradScaler(), 9.997e-9)])
def test_scaling_saves_a_gradient_that_would_underflow(scaler, expected):
    model = weights(w=[[0.0]])
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    loss_fn = lambda x: (x @ model.w).sum() * 1e-8  # noqa: E731
    minimizing(loss_fn, model, sgd, scaler=scaler, amp=flow.float16)([[1.0]])
    assert -model.w.item() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"init_scale": 0}, ValueError, "init_scale must be a finite number above 0, but got 0"),
        ({"init_scale": math.nan}, ValueError, "init_scale"),
        ({"init_scale": 1e39}, ValueError, "must fit a float32"),
        ({"init_scale": 0.5}, ValueError, "Lower min_scale too"),
        ({"device": "tpu"}, ValueError, "must be 'cuda' or 'cpu'"),
        ({"growth_factor": 1}, ValueError, "growth_factor .* above 1"),
        ({"backoff_factor": 1}, ValueError, "backoff_factor .* below 1"),
        ({"backoff_factor": 0}, ValueError, "backoff_factor .* above 0"),
        ({"growth_interval": 0}, ValueError, "growth_interval must be at least 1"),
        ({"growth_interval": 2.5}, TypeError, "growth_interval must be an integer"),
        ({"min_scale": 0}, ValueError, "min_scale"),
        ({"enabled": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        GradScaler(**arguments)


def test_half_parameters_are_an_error_that_names_them():
    model = flow.nn.Linear(2, 1).half()
    sgd, scaler = flow.optim.SGD(model.parameters()), GradScaler(init_scale=2.0)
    x = flow.ones(1, 2, dtype=flow.float16)
    graph = minimizing(lambda x: model(x).sum(), model, sgd, scaler=scaler)
    with pytest.raises(flow.GraphError, match=r"half: model.bias, model.weight.*model.float\(\)"):
        graph(x)
    model.weight.requires_grad = False
    scaler.scale(model(x).sum()).backward()
    with pytest.raises(ValueError, match=r"half: parameter 1 \(float16\[1\]\)\."):
        scaler.step(sgd)


def test_a_scaler_with_no_optimizer_is_a_warning():
    graph = FunctionGraph(lambda x: x + 1)
    graph.set_grad_scaler(GradScaler())
    with pytest.warns(UserWarning, match="scaler has no effect.*add_optimizer"):
        assert graph([1.0]).tolist() == [2]


def test_eager_calls_out_of_order_say_what_comes_next():
    model, scaler = weights(w=[1.0]), GradScaler(init_scale=4.0)
    sgd = flow.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match=r"backward\(\) first"):
        scaler.step(sgd)
    with pytest.raises(RuntimeError, match=r"step\(optimizer\) first"):
        scaler.update()
    with pytest.raises(TypeError, match="optimizers"):
        scaler.step(model)
    scaler.scale(model.w.sum()).backward()
    scaler.unscale_(sgd)
    with pytest.raises(RuntimeError, match="already unscaled"):
        scaler.unscale_(sgd)
    scaler.step(sgd)
    with pytest.raises(RuntimeError, match=r"update\(\) next"):
        scaler.step(sgd)
    with pytest.raises(ValueError, match="new_scale .* at least 1"):
        scaler.update(new_scale=0.5)
    scaler.update(new_scale=32.0)
    assert scaler.get_scale() == 32
    assert [loss.item() for loss in scaler.scale([flow.ones(1), flow.zeros(1)])] == [32, 0]


def test_state_moves_between_scalers_of_one_kind():
    scaler, other = GradScaler(init_scale=8.0, growth_interval=2), GradScaler()
    _, step = stepper("graph", other)
    step(1.0)
    stepper("eager", scaler)[1](1.0)
    other.load_state_dict(scaler.state_dict())
    step(1.0)
    assert other.get_scale() == 16
    with pytest.raises(flow.CheckpointError, match="is a GradScaler's"):
        StaticGradScaler(scale_factor=2).load_state_dict(scaler.state_dict())
    with pytest.raises(flow.CheckpointError, match="has no 'growth_factor'"):
        scaler.load_state_dict(StaticGradScaler(scale_factor=2).state_dict())
