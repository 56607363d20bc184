import math

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.engine import minimizing, weights

A, B = np.random.default_rng(seed=0).normal(size=(2, 5)).astype(np.float32)
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.5}),
    ("RMSprop", {}),
    (
        "RMSprop",
        {"alpha": 0.5, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    ),
]


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_two_groups_with_clipping_follow_pytorch(name, settings, mode, device):
    def loss_fn(a, b):
        return (a * a * b + b * b).sum()

    theirs = [torch.tensor(value, requires_grad=True) for value in (A, B)]
    groups = [{"params": theirs[:1]}, {"params": theirs[1:], "lr": 0.02}]
    reference = getattr(torch.optim, name)(groups, lr=0.1, **settings)
    model = weights(device, a=A, b=B)
    groups = [{"params": model.a, "clip_grad_max_norm": 0.5}, {"params": [model.b], "lr": 0.02}]
    optimizer = getattr(flow.optim, name)(groups, lr=0.1, **settings)
    graph = minimizing(lambda: loss_fn(model.a, model.b), model, optimizer)
    for _ in range(8):
        reference.zero_grad()
        loss_fn(*theirs).backward()
        torch.nn.utils.clip_grad_norm_(theirs[:1], max_norm=0.5)
        reference.step()
        if mode == "graph":
            graph()
        else:
            optimizer.zero_grad()
            loss_fn(model.a, model.b).backward()
            optimizer.step()
    for ours, expected in zip(model.parameters(), theirs, strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.detach().numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, 3.0, math.inf])
def test_each_norm_type_clips_as_in_pytorch(norm_type):
    theirs = [torch.zeros(5), torch.zeros(5)]
    theirs[0].grad, theirs[1].grad = torch.tensor(A), torch.tensor(B)
    norm = torch.nn.utils.clip_grad_norm_(theirs, max_norm=0.5, norm_type=norm_type)
    model = weights(a=0 * A, b=0 * B)
    group = {
        "params": model.parameters(),
        "clip_grad_max_norm": 0.5,
        "clip_grad_norm_type": norm_type,
    }

    def loss_fn():
        return (model.a * A + model.b * B).sum()

    loss_fn().backward()
    found = flow.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5, norm_type=norm_type)
    minimizing(loss_fn, model, flow.optim.SGD([group], lr=1.0))()
    assert found.item() == pytest.approx(norm.item())
    for ours, expected in zip(model.parameters(), theirs, strict=True):
        np.testing.assert_allclose(
            [ours.grad.numpy(), -ours.numpy()], [expected.grad.numpy()] * 2, rtol=1e-5
        )


def test_adams_state_is_float32_for_half_weights():
    model = weights(w=flow.ones(2, dtype=flow.float16))
    adam = flow.optim.Adam(model.parameters(), lr=1e-3)
    model.w.grad = flow.tensor([0, 1e-3], dtype=flow.float16)
    adam.step()
    assert model.w.tolist() == [1, np.float16(0.999)]
    assert adam.state[model.w]["exp_avg_sq"].dtype is flow.float32


def test_eager_steps_and_graph_calls_share_the_momentum():
    model = weights(w=[0.0])
    sgd = flow.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    graph = minimizing(lambda: model.w.sum(), model, sgd)
    model.w.sum().backward()
    for step in (graph, sgd.step, graph):
        step()
    assert model.w.item() == -(1 + 1.5 + 1.75)


def test_a_parameter_with_no_gradient_is_left_alone():
    model = weights(used=[1.0], unused=[1.0])
    adamw = flow.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    minimizing(lambda: model.used.sum(), model, adamw)()
    model.used.sum().backward()
    adamw.step()
    adamw.zero_grad(set_to_none=False)
    assert (model.unused.item(), model.unused.grad, model.used.grad.item()) == (1, None, 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda m: flow.optim.SGD(m), TypeError, r"model.parameters\(\)"),
        (lambda m: flow.optim.SGD(m.named_parameters()), TypeError, r"Pass model.parameters\(\)"),
        (lambda m: flow.optim.SGD(iter([])), ValueError, "a fresh"),
        (lambda m: flow.optim.SGD([m.w, m.w]), ValueError, "listed twice"),
        (lambda m: flow.optim.SGD([m.w * 2]), TypeError, "a computed tensor"),
        (lambda m: flow.optim.SGD([torch.ones(1)]), TypeError, "PyTorch's"),
        (lambda m: flow.optim.SGD([m.w], lr=-1), ValueError, "lr must be .* at least 0"),
        (lambda m: flow.optim.SGD([m.w], nesterov=True), ValueError, "needs a momentum"),
        (lambda m: flow.optim.Adam([m.w], betas=(0.9, 1)), ValueError, "below 1"),
        (lambda m: flow.optim.Adam([{"params": m.w, "momentum": 0.9}]), ValueError, "no setting"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make(weights(w=[1.0]))


@pytest.mark.filterwarnings("error")
def test_a_group_keeps_the_users_keys_but_warns_of_a_typo():
    model = weights(w=[1.0])
    (group,) = flow.optim.SGD([{"params": model.w, "name": "head"}]).param_groups
    assert group["name"] == "head"
    with pytest.warns(UserWarning, match="Did you mean 'weight_decay'"):
        group["weight_decy"] = 0.1
