"""What one training call does, and what a skipped one leaves alone."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import (
    FunctionGraph,
    batch,
    bits,
    classifier,
    full_graph,
    minimizing,
    reference_cases,
    weights,
)

CASES = reference_cases("training_oneflow")


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_each_state_is_oneflows(case, device):
    model, steps = weights(device, w=[0.0, 0.0], u=[0.0]), case["accumulation_steps"]
    name, settings = case["optimizer"]
    group = {"params": model.parameters(), "clip_grad_max_norm": case["clip_max_norm"]}
    optimizer = getattr(flow.optim, name)([group], **settings)
    graph = minimizing(
        lambda x: (model.w * x).sum() + model.u.sum(),
        model,
        optimizer,
        lr_sch=case["warmup"] and flow.optim.lr_scheduler.WarmUpLR(optimizer, **case["warmup"]),
        scaler=case["scaler_class"] and getattr(flow.amp, case["scaler_class"])(**case["scaler"]),
        amp=flow.float16 if case["enable_amp"] else None,
    )
    graph.config.set_gradient_accumulation_steps(steps)
    for expected in case["steps"]:
        x = np.outer(np.arange(1, steps + 1), case["x"])
        x[-1, 0] = {".": x[-1, 0], "I": math.inf, "N": math.nan}[expected["event"]]
        found = {"loss": graph(x), "w": model.w, "u": model.u}
        for key, value in found.items():
            wanted = np.array(expected[key], dtype=float)
            assert value.shape == wanted.shape
            np.testing.assert_allclose(value.numpy(), wanted, rtol=2e-5, atol=1e-7)
        state = graph.state_dict()
        assert state["graph.counters"]["updates"] == expected["train_step"]
        if "scale" in expected:
            scaler = state["graph.scaler"]
            assert (scaler["scale"], scaler["clean_steps"]) == (
                expected["scale"],
                expected["good_steps"],
            )


@pytest.mark.parametrize("cause", ["injected", "an inf in the batch"])
def test_a_skip_changes_only_the_scale_its_counter_and_the_call_count(cause, device):
    graph = full_graph(device)
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=256.0))
    x, y = batch()
    graph(x, y)
    expected = graph.state_dict()
    assert expected["graph.scaler"]["clean_steps"] == 1
    expected["graph.scaler"].update(scale=128.0, clean_steps=0)
    expected["graph.counters"].update(calls=2)
    if cause == "injected":
        graph.inject_overflow()
    else:
        x[0, 0] = math.inf
    graph(x, y)
    assert bits(graph.state_dict()) == bits(expected)
    graph(*batch())
    assert graph.state_dict()["graph.counters"]["updates"] == 2


def test_with_no_scaler_the_injected_inf_is_real():
    model = weights(w=[0.0, 0.0])
    graph = minimizing(lambda: model.w.sum(), model, flow.optim.SGD(model.parameters(), lr=1.0))
    graph.inject_overflow()
    graph()
    assert model.w.tolist() == [-math.inf, -1]


def test_one_optimizers_overflow_skips_them_all(device):
    model = weights(device, a=[0.0], b=[0.0])
    first, second = flow.optim.SGD([model.a], lr=1.0), flow.optim.Adam([model.b], lr=0.5)
    graph = minimizing(
        lambda x: (model.a + model.b * x).sum(), model, first, scaler=flow.amp.GradScaler()
    )
    graph.add_optimizer(second, lr_sch=flow.optim.lr_scheduler.ExponentialLR(second, gamma=0.5))
    run = flow.record(graph)
    for x in (1.0, math.inf, 1.0):
        graph([x])
    assert [model.a.item(), model.b.item()] == pytest.approx([-2, -0.75])
    assert run.lrs.tolist() == [[1, 0.5], [1, 0.25], [1, 0.25]]


def test_frozen_and_tied_weights(device):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3))).to(device)
    for layer in model:
        nn.init.constant_(layer.weight, val=2.0)
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    sgd = flow.optim.SGD(model.parameters(), lr=0.125)
    graph = minimizing(lambda x: model(x).sum(), model, sgd, amp=flow.float16)
    graph([[1.0]])
    assert [layer.weight.item() for layer in model] == [1, 2, 1]
    assert [cast.source for cast in graph.explain().casts].count("model.0.weight") == 1
    assert all(
        parameter.grad is None and parameter.dtype is flow.float32
        for parameter in model.parameters()
    )


def test_a_call_leaves_grad_alone():
    graph = classifier()
    graph.model.fc1.bias.grad = flow.ones(8)
    graph(*batch())
    assert graph.model.fc1.bias.grad.tolist() == [1] * 8


def test_several_backward_calls_add_up():
    model = weights(w=[0.0, 0.0])

    def build():
        model.w.sum().backward()
        (model.w * 2).backward(gradient=flow.tensor([1.0, 2.0]))

    graph = FunctionGraph(build, model=model)
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=1.0))
    assert graph() is None and model.w.tolist() == [-3, -5]


def test_accumulation_equals_the_whole_batch(device):
    whole, split = classifier(device, amp=None), classifier(device, amp=None)
    split.model.load_state_dict(whole.model.state_dict())
    split.config.set_gradient_accumulation_steps(4)
    run = flow.record(split)
    loss, losses = whole(*batch()), split(*batch())
    assert losses.shape == (4,) and run.loss == pytest.approx([loss.item()])
    for one, other in zip(whole.model.parameters(), split.model.parameters(), strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=1e-6)
    with pytest.raises(ValueError, match="x has 6 rows.*multiple of 4"):
        split(*batch(rows=6))


def test_accumulation_sums_in_float32_and_updates_once(device):
    model, scaler = weights(device, w=[[0.0]]), flow.amp.GradScaler(init_scale=2.0**14)
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    graph = minimizing(lambda x: (x @ model.w).sum(), model, sgd, scaler=scaler, amp=flow.float16)
    graph.config.set_gradient_accumulation_steps(2)
    graph([[2.0], [2.0]])  # Each scaled gradient fits float16, and their sum does not.
    assert (model.w.item(), scaler.state_dict()["clean_steps"]) == (-2, 1)


def test_each_micro_batch_moves_batch_norm_and_has_its_own_mask():
    norm, counterpart = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def build(x):
        norm(x).sum().backward()
        return nn.functional.dropout(flow.ones_like(x), p=0.5)

    graph = FunctionGraph(build, norm=norm)
    graph.add_optimizer(flow.optim.SGD(norm.parameters(), lr=0.0))
    graph.config.set_gradient_accumulation_steps(2)
    x, _ = batch(rows=16)
    masks = [half.tobytes() for _ in range(2) for half in np.split(graph(x).numpy(), 2)]
    assert len(set(masks)) == 4
    for part in [x[:8], x[8:]] * 2:
        counterpart(part)
    for one, other in zip(norm.buffers(), counterpart.buffers(), strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=1e-6)


def test_dropout_masks_depend_on_seed_step_and_op_alone(device):
    def build(x):
        return [nn.functional.dropout(x @ x, p=0.5) @ x for _ in range(2)]

    def masks(seed, amp):
        flow.manual_seed(seed)
        graph = FunctionGraph(build, amp=amp, policy="all_half")
        x = flow.tensor(np.eye(64, dtype=np.float32), device=device)
        return [result.numpy().tobytes() for _ in range(2) for result in graph(x)]

    first = masks(seed=1, amp=None)
    assert len(set(first)) == 4
    assert masks(seed=1, amp=flow.float16) == first
    assert set(masks(seed=2, amp=None)).isdisjoint(first)


def test_the_same_seed_gives_the_same_bits():
    def final_state():
        flow.manual_seed(5)
        graph = full_graph()
        for step in range(8):
            graph(*batch(seed=step))
        return bits(graph.state_dict())

    assert final_state() == final_state()
