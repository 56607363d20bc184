"""`autograd.grad` and `create_graph`, in eager code and inside `build`."""

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import nn
from tests.autograd import programs
from tests.engine import FunctionGraph, minimizing, weights

grad = flow.autograd.grad


def leaf(*values):
    return flow.tensor(list(values), requires_grad=True)


def test_gradients_of_any_order():
    x = leaf(0.5)
    derivative = (x * 2).sin() * x
    for _ in range(3):
        (derivative,) = grad(derivative, x, create_graph=True)
    assert derivative.item() == pytest.approx(-12 * np.sin(1) - 4 * np.cos(1), rel=1e-5)
    assert x.grad is None


def test_backward_with_create_graph_leaves_a_differentiable_grad():
    x = leaf(2.0)
    (x**3).backward(create_graph=True)
    (x**2).backward(create_graph=True)
    assert (x.grad.item(), grad(x.grad, x)[0].item()) == (16, 14)


def test_backward_with_inputs_fills_only_those():
    x, y = leaf(2.0), leaf(3.0)
    flow.autograd.backward([x * y, x * x], inputs=[x])
    assert (x.grad.item(), y.grad) == (7, None)


def test_an_intermediate_and_what_lies_before_it():
    x = leaf(3.0)
    hidden = x * x
    assert [g.item() for g in grad(hidden * hidden + x, [hidden, x, hidden])] == [18, 109, 18]


def test_the_walk_frees_only_what_it_needs_and_retains_on_request():
    x = leaf(3.0)
    hidden = x.exp()
    y = hidden * hidden
    grad(y, hidden, retain_graph=True)
    grad(y, hidden)
    assert grad(hidden, x)[0].item() == hidden.item()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        grad(y, hidden)


def test_second_order_uses_the_weights_of_the_forward_pass():
    w = nn.Parameter([2.0])
    y = w * w * w
    with flow.no_grad():
        w.copy_(flow.tensor([10.0]))
    assert grad(grad(y, w, create_graph=True), w)[0].item() == 12


def unused(x, **options):
    a, b = x.detach().requires_grad_(), x.detach().requires_grad_()
    return grad((a * a).sum(), [a, b], **options)


@pytest.mark.parametrize("run", [lambda f: f, FunctionGraph], ids=["eager", "graph"])
def test_unused_inputs_and_mistakes(run):
    x = flow.tensor([1.0, 2.0])
    first, second = run(lambda x: unused(x, allow_unused=True))(x)
    assert (first.tolist(), second) == ([2, 4], None)
    assert run(lambda x: unused(x, materialize_grads=True))(x)[1].tolist() == [0, 0]
    mistakes = {
        "allow_unused=True": unused,
        "does not require grad": lambda x: grad(x.detach().requires_grad_().sum(), x),
        "needs a scalar": lambda x: grad(x.detach().requires_grad_() * 2, x),
        "create_graph=True": lambda x: grad(unused(x, allow_unused=True)[0].sum(), x),
        "inputs is empty": lambda x: grad(x.detach().requires_grad_().sum(), iter([])),
    }
    for text, mistake in mistakes.items():
        with pytest.raises((RuntimeError, ValueError), match=text):
            run(mistake)(x)


def test_uses_before_requires_grad_have_no_gradient_in_a_graph():
    model = weights(w=[3.0])

    def slope(x):
        before = x * model.w
        return grad(before + x.requires_grad_() * x, x)[0]

    assert FunctionGraph(slope, model=model)(flow.tensor([5.0])).item() == 10


def critic(m):
    model = m.nn.Sequential(
        *(m.nn.Conv2d(2, 4, 3, stride=2, padding=1, bias=False), m.nn.BatchNorm2d(4), m.nn.GELU()),
        *(m.nn.Conv2d(4, 4, 3, padding=1), m.nn.GroupNorm(2, 4), m.nn.LeakyReLU(0.2)),
        *(m.nn.AvgPool2d(2), m.nn.Flatten(), m.nn.LayerNorm(16), m.nn.Linear(16, 1)),
    )
    rng = np.random.default_rng(0)
    with m.no_grad():
        for parameter in model.parameters():
            parameter.copy_(m.tensor(rng.normal(0, 0.5, tuple(parameter.shape)), dtype=m.float32))
    return model


def input_penalty(m, model, x):
    x.requires_grad_(True)
    scores = model(x)
    (slopes,) = m.autograd.grad(scores, x, m.ones_like(scores), create_graph=True)
    return scores.mean() + (slopes.flatten(1).norm(2, dim=1) - 1).pow(2).mean()


IMAGES = np.random.default_rng(1).normal(size=(4, 2, 8, 8)).astype(np.float32)


def penalty_graph(device="cpu", **settings):
    model = critic(flow).to(device)
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    return minimizing(lambda x: input_penalty(flow, model, x), model, sgd, **settings)


@pytest.mark.parametrize(
    ("amp", "policy", "tolerance"),
    [
        (None, "default", 1e-5),
        (flow.float16, "default", 1e-2),
        (flow.float16, "oneflow", 1e-2),
        (flow.bfloat16, "pytorch", 1e-1),
    ],
)
def test_a_penalty_on_the_input_trains_as_in_pytorch(amp, policy, tolerance, device):
    reference = critic(torch)
    input_penalty(torch, reference, torch.tensor(IMAGES)).backward()
    expected = np.concatenate([p.grad.numpy().ravel() for p in reference.parameters()])
    graph = penalty_graph(device, amp=amp, policy=policy, scaler=flow.amp.GradScaler(64.0))
    before = programs.values(graph.model)
    graph(IMAGES)
    error = before - programs.values(graph.model) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


def test_gradient_ops_take_their_forward_ops_precision_and_are_shown():
    policy = flow.amp.Policy.preset("default").replace(keep_fp32=["model.3"])
    graph = penalty_graph(amp=flow.float16, policy=policy, scaler=flow.amp.GradScaler(64.0))
    plan = graph.explain(IMAGES)
    found = {n.name: n.dtype for n in plan.stages["cast"] if n.op == "conv2d_grad"}
    assert found == {
        "autograd.model.3/conv2d_grad_0": flow.float32,
        "autograd.model.0/conv2d_grad_0": flow.float16,
    }
    assert "autograd" in plan.draw().svg()
    assert plan.cost().with_amp.activations > 0
    assert plan.warnings == ()


def scaled_graph(step, *, has_scaler=True, scale=256.0):
    model, scaler = programs.make_model(flow), flow.amp.GradScaler(scale)
    graph = FunctionGraph(lambda x, y: step(model, scaler, x, y), model=model, amp=flow.float16)
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
    graph.set_grad_scaler(scaler if has_scaler else None)
    return graph


def penalized(*args):
    return programs.penalized_step(flow, *args)


def through_functions(model, scaler, x, y):
    programs.through_functions(flow, model, x, y).backward()


@pytest.mark.parametrize("step", [penalized, through_functions])
def test_diagnosis_sees_through_it(step):
    batch = next(programs.batches(flow))
    assert flow.diagnose(scaled_graph(step), *batch).verdict == "healthy"
    assert flow.diagnose(scaled_graph(step, scale=2.0**24), *batch).verdict != "healthy"


def test_accumulation_averages_penalized_micro_batches():
    x, y = next(programs.batches(flow))
    graph = scaled_graph(penalized)
    graph.config.set_gradient_accumulation_steps(2)
    graph(x, y)
    model, scaler = programs.make_model(flow), flow.amp.GradScaler(256.0)
    for part in (slice(4), slice(4, 8)):
        penalized(model, scaler, x[part], y[part])
    scaler.step(flow.optim.SGD(model.parameters(), lr=0.05))
    np.testing.assert_allclose(programs.values(graph.model), programs.values(model), atol=3e-4)


def test_a_graph_never_scales_twice_or_with_another_scaler():
    batch = next(programs.batches(flow))
    with pytest.raises(flow.GraphError, match="set_grad_scaler"):
        scaled_graph(penalized, has_scaler=False)(*batch)
    with pytest.raises(flow.GraphError, match="scale it again"):
        scaled_graph(lambda model, s, x, y: (s.scale(model(x).sum()) / 2).backward())(*batch)
