"""What outlives a step is judged, and a diagnosis leaves all of it as it was."""

import collections
import copy
import pickle
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.diagnosing.failures import Chain, linear


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(linear(8, 8, std=3e4), nn.BatchNorm1d(8), nn.Dropout())
        self.table = nn.Embedding(4, 8, max_norm=0.1)
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.recent, self.log = 0, collections.deque(maxlen=2), {"losses": []}
        self.tracker, self.counts = types.SimpleNamespace(seen=0), np.zeros(2)
        self.generator, self.numpy_generator = torch.Generator(), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.tracker.seen += len(x)
        self.counts += 1
        self.total = self.total + 1
        self.cache = nn.Identity()
        self.table.weight.data = 2 * self.table.weight.data
        x += torch.rand(8, generator=self.generator) * self.numpy_generator.random()
        loss = (self.net(x) + self.table(torch.arange(4))).square().mean()
        self.recent.append(random.random() + np.random.rand())
        self.log["losses"].append(loss.item())
        self.net.eval()
        return loss


def snapshot(model, optimizer, x):
    def plain(value):
        if torch.is_tensor(value):
            return value.dtype, value.requires_grad, value.tolist()
        return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else value

    tensors = dict(model.state_dict(keep_vars=True)) | {"x": x, "global": torch.get_rng_state()}
    tensors |= {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return (
        plain(tensors | optimizer.state_dict()["state"] | {"own": model.generator.get_state()}),
        [(id(p), p.data_ptr()) for p in model.parameters()],
        [(sorted(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()],
        pickle.dumps([model.calls, model.recent, model.log, model.tracker, model.counts]),
        pickle.dumps([random.getstate(), np.random.get_state(), model.numpy_generator]),
    )


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_nothing_is_changed(is_interrupted):
    model, x = Restless(), torch.randn(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    model.table.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    before = snapshot(model, optimizer, x)

    def interrupt(loss):
        raise KeyboardInterrupt

    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            flow.pytorch.diagnose(model, x, loss_fn=interrupt)
    else:
        report = flow.pytorch.diagnose(model, x, loss_scale=128, optimizer=optimizer)
        assert report.verdict == "forward_overflow" and report.fix
    assert snapshot(model, optimizer, x) == before
    assert len(model.table.weight._post_accumulate_grad_hooks) == 1
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


def regression(dtype):
    model = Chain(nn.Sequential(linear(8, 8, std=1.0), nn.Tanh(), linear(8, 1)), nn.MSELoss())
    return model.to(dtype), (torch.randn(32, 8, dtype=dtype), torch.randn(32, 1, dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "make", "words"),
    [
        (torch.float16, lambda p: torch.optim.Adam(p, lr=1e-3), "inf or NaN|becomes 0"),
        (torch.bfloat16, lambda p: torch.optim.SGD(p, lr=1e-4), "rounds away"),
    ],
)
def test_updates_that_half_weights_cannot_hold(dtype, make, words):
    model, inputs = regression(dtype)
    assert "Pass optimizer=" in flow.pytorch.diagnose(model, inputs, dtype=None).warnings[0]
    optimizer = make(model.parameters())
    report = flow.pytorch.diagnose(model, inputs, dtype=None, optimizer=optimizer)
    assert report.verdict == "update_lost"
    assert any(each in report.evidence[0] for each in words.split("|"))

    exact = copy.deepcopy(model).float()
    exact(*(x.float() for x in inputs)).backward()
    start = exact.net[0].weight.detach().clone()
    make(exact.parameters()).step()
    report.fix.apply(model)
    with flow.pytorch.cuda_autocast(report.fix.dtype):
        model(*inputs).backward()
    optimizer.step()
    own, true = (each.net[0].weight.detach() - start for each in (model, exact))
    assert (own - true).norm() < 0.1 * true.norm()


def test_a_grad_scaler_refuses_float16_weights():
    (model, inputs), scaler = regression(torch.float16), torch.amp.GradScaler("cpu", 256.0)
    report = flow.pytorch.diagnose(model, inputs, loss_scale=scaler)
    assert report.verdict == "raises"

    def train(model):
        scaler = torch.amp.GradScaler("cpu", 256.0)
        with flow.pytorch.cuda_autocast():
            scaler.scale(model(*inputs)).backward()
        scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))

    with pytest.raises(ValueError, match="unscale FP16"):
        train(copy.deepcopy(model))
    train(report.fix.apply(model))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear(8, 8)
        self.register_buffer("center", torch.ones(8))

    def forward(self, x):
        h = self.layer(x)
        self.center.lerp_(h.detach().mean(0).to(self.center.dtype), 1e-3)
        return F.mse_loss(h, self.center.expand_as(h).to(h.dtype))


def test_an_average_that_stands_still():
    model, x = Averaging().bfloat16(), torch.randn(8, 8).bfloat16()
    report = flow.pytorch.diagnose(model, x, dtype=None)
    assert report.verdict == "update_lost"
    model(x)
    assert (model.center == 1).all()
    report.fix.apply(model)(x)
    assert (model.center < 1).all() and model.layer.weight.dtype == torch.bfloat16


def test_a_poisoned_buffer():
    model, x = nn.Sequential(linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(8, 8)
    model[1].running_var[2] = torch.nan
    report = flow.pytorch.diagnose(model, x)
    assert (report.verdict, report.culprit.module) == ("state_poisoned", "1")
    assert report.fix.apply(model)(x).isfinite().all()


class Statistics(nn.Module):
    def __init__(self, statistic):
        super().__init__()
        self.layer, self.statistic = nn.Linear(4, 4), statistic
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        h = self.layer(x)
        self.total += self.statistic(h.detach())
        return h.float().tanh().mean()


def squares(h):
    return (h.T @ h).diagonal()


def counts(h):
    return h.new_zeros(4).index_add(0, torch.arange(len(h)) % 4, torch.ones_like(h[:, 0]))


@pytest.mark.parametrize(
    ("statistic", "dtype", "verdict"),
    [(squares, torch.float16, "forward_overflow"), (counts, torch.bfloat16, "precision_loss")],
)
def test_a_float32_buffer_that_takes_in_a_bad_value(statistic, dtype, verdict):
    model, x = Statistics(statistic), 40 * torch.randn(4096, 4)
    report = flow.pytorch.diagnose(model, x, dtype=dtype, backward=False)
    assert report.verdict == verdict
    assert "buffer total" in report.warnings[0]
    exact = statistic(model.layer(x).detach())
    with flow.pytorch.cuda_autocast(dtype):
        report.fix.apply(model)(x)
    assert torch.allclose(model.total, exact, rtol=0.01)
