"""A learner can write by hand what a graph schedules, and get the same numbers."""

import copy

import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import GradScaler, auto_cast
from tests.engine import HALVES, batch, bits, minimizing, weights


class Network(nn.Module):
    """It has a value with several consumers, a weight used twice, and both kinds of norm."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.batch_norm, self.layer_norm = nn.BatchNorm1d(8), nn.LayerNorm(8)

    def forward(self, x):
        x = self.layer_norm(self.batch_norm(self.first(x)).relu())
        return self.last(x + self.twice(nn.functional.gelu(self.twice(x))) * self.twice(x))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_hand_written_loop_equals_the_graph_bit_for_bit(half, device):
    def parts(model, **group):
        adam = flow.optim.Adam([{"params": model.parameters(), **group}], lr=0.01)
        warmup = flow.optim.lr_scheduler.WarmUpLR(adam, warmup_factor=0.5, warmup_iters=4)
        return adam, warmup, GradScaler(init_scale=2.0**18, growth_interval=3)

    model = Network().to(device)
    counterpart = copy.deepcopy(model)
    adam, warmup, scaler = parts(counterpart, clip_grad_max_norm=0.5)
    loss_fn = nn.functional.cross_entropy
    graph = nn.TrainGraph(
        counterpart, loss_fn, adam, lr_sch=warmup, scaler=scaler, amp=half, policy="pytorch"
    )
    run = flow.record(graph)
    adam, warmup, scaler = parts(model)
    for step in range(12):
        x, y = batch(seed=step)
        adam.zero_grad()
        with auto_cast(enable=True, dtype=half):
            loss = loss_fn(model(x), y)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.unscale_(adam)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
        scaler.step(adam)
        scaler.update()
        if scaler.get_scale() >= scale:
            warmup.step()
        assert bits(graph(x, y)) == bits(loss)
        assert bits(list(counterpart.parameters())) == bits(list(model.parameters()))
    assert scaler.state_dict() == graph.grad_scaler.state_dict()
    assert run.updates[-1] > 4 and run.skipped.any() == (half is flow.float16)


def test_one_region_around_the_loop_has_no_stale_cast():
    model, losses = weights(w=[[1.0]]), []
    sgd = flow.optim.SGD(model.parameters(), lr=0.25)
    with auto_cast(enable=True):
        for _ in range(3):
            sgd.zero_grad()
            losses.append((flow.ones(1, 1) @ model.w).sum())
            losses[-1].backward()
            assert model.w.grad.dtype is flow.float32
            sgd.step()
    assert [loss.item() for loss in losses] == [1, 0.75, 0.5]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_clipping_comes_after_unscaling(mode):
    model, scaler = weights(w=[0.0, 0.0]), GradScaler(init_scale=1024.0)
    group = {"params": model.parameters(), "clip_grad_max_norm": 1.0 if mode == "graph" else None}
    sgd = flow.optim.SGD([group], lr=1.0)
    if mode == "graph":
        minimizing(lambda x: (model.w * x).sum(), model, sgd, scaler=scaler)([3.0, 4.0])
    else:
        scaler.scale((model.w * [3.0, 4.0]).sum()).backward()
        scaler.unscale_(sgd)
        assert nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0).item() == 5
        scaler.step(sgd)
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])


def test_scaled_gradients_accumulate_under_one_scale():
    model, scaler = weights(w=[0.0]), GradScaler(init_scale=1024.0)
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        scaler.scale((model.w * 2).sum()).backward()
    scaler.step(sgd)
    assert model.w.item() == -4
