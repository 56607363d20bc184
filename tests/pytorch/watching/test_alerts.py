"""Runs that go wrong over time are caught, at the right module. Healthy ones raise no alert."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import amptutor as flow
from tests.pytorch.watching.loops import (
    attention,
    autocast,
    batch,
    bits,
    found,
    mlp,
    train,
    troubled,
)

watch = flow.pytorch.watch


def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr=lr)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024)


def grow(model, optimizer, scaler, steps):
    for _ in range(steps):
        model[1].gain *= 1.02
        if math.isnan(train(model, optimizer, scaler, steps=1)[0][0]):
            break


def test_shrinking_headroom_is_told_once_and_early():
    trained = (model := attention()), sgd(model), scaler()
    with pytest.warns(UserWarning) as warned, watch(*trained) as run:
        grow(*trained, steps=400)
    early, late = run.alerts
    assert [(alert.kind, alert.module) for alert in run.alerts] == [
        ("headroom", "1"),
        ("not_finite", "1"),
    ]
    assert early.step + 20 <= late.step == len(run) - 1
    assert "scores = self.query(" in early.text and "scores = self.query(" in late.text
    assert [str(warning.message) for warning in warned] == [str(early), str(late)]
    assert warned[0].filename.endswith("loops.py")


def padded(fill):
    calls = []

    def mask(scores):
        calls.append(None)  # The first batches have no padding.
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1) & (len(calls) > 3)
        return scores + torch.zeros_like(scores).masked_fill(hidden, fill)

    return mask


@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float16).min, -math.inf])
def test_a_mask_is_not_a_lack_of_headroom(fill):
    trained, samples = ((model := attention(padded(fill))), sgd(model), scaler()), {}
    with watch(*trained, every=1) as run:
        run.register_headroom_hook(samples.__setitem__)
        train(*trained, steps=8)
    assert run.alerts == [] and samples[7]["1"] > 1000


def test_little_headroom_that_holds_and_one_odd_batch_are_no_trouble():
    for gains in ([140] * 8, [1, 1, 1, 140, 1, 1]):
        trained, samples = ((model := attention()), sgd(model), scaler()), {}
        with watch(*trained, every=1) as run:
            run.register_headroom_hook(samples.__setitem__)
            for gain in gains:
                model[1].gain.fill_(gain)
                train(*trained, steps=1)
        assert run.alerts == [] and 1 < samples[3]["1"] < 8


def test_a_skipped_batch_that_poisons_batch_norm():
    def run_it():
        trained = (model := mlp()), sgd(model), scaler()
        model.noise = torch.Generator().manual_seed(0)
        model.register_forward_pre_hook(lambda _, x: x[0] + torch.rand(8, generator=model.noise))
        train(*trained, steps=8, spoil=5)
        return bits(*trained)

    with troubled() as run:
        watched = run_it()
    assert found(run) == [(5, "not_finite", "0"), (5, "state_poisoned", "1")]
    assert watched == run_it(), "Finding the op ran the model again, which must leave no trace."


def test_a_buffer_that_is_poisoned_under_a_finite_loss_and_one_that_is_meant_to_hold_inf():
    model = mlp()
    model.register_buffer("mask", torch.full((2,), -math.inf))
    with troubled(model, every=2) as run:
        train(model, optimizer := sgd(model), steps=3)
        model[1].running_var[0] = math.inf
        train(model, optimizer, steps=3)
    assert found(run) == [(4, "state_poisoned", "1")]


@pytest.mark.parametrize("reaction", ["stop", "skip"])
def test_a_loop_that_looks_at_its_loss_and_has_no_backward_pass(reaction):
    optimizer = sgd(model := attention())
    with troubled(model, optimizer) as run:
        for step in range(8):
            x, y = batch()
            with autocast():
                loss = F.cross_entropy(model(x * (1000 if step == 5 else 1)), y)
            if not loss.isfinite():
                if reaction == "stop":
                    break
                continue
            loss.backward()
            optimizer.step()
    assert found(run) == [(5, "not_finite", "1")]
    assert len(run) == {"stop": 5, "skip": 7}[reaction]


def test_adam_on_float16_weights():
    model = attention().half()
    with troubled(model) as run:
        train(model, torch.optim.Adam(model.parameters()), steps=3, dtype=None)
    assert found(run) == [(0, "not_finite", "0")]
    assert "from finite gradients" in run.alerts[0].text


class Root(nn.Module):
    """The gradient of a square root is inf at 0."""

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.level.sqrt()


@pytest.mark.parametrize(("scaled", "kind"), [(True, "scale"), (False, "not_finite")])
def test_a_gradient_that_overflows_at_every_scale(scaled, kind):
    model = nn.Sequential(nn.Linear(8, 4), Root())
    trained = model, sgd(model), scaler() if scaled else None
    with troubled(*trained) as run:
        train(*trained, steps=3)
        model[1].level.data.zero_()
        train(*trained, steps=12)
    assert [(alert.kind, alert.module) for alert in run.alerts] == [(kind, "1")]


def test_a_long_calibration_and_frequent_probing_are_no_trouble():
    model = mlp()
    eager = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=2)
    with watch(model) as run:
        train(model, sgd(model), eager, steps=60)
    assert run.skipped[:20].all() and run.skipped[30:].sum() > 5 and run.alerts == []


@pytest.mark.parametrize(("lr", "alerts"), [(1e-6, ["update_lost"]), (1e-2, [])])
def test_updates_to_bfloat16_weights(lr, alerts):
    model = attention().bfloat16()
    with troubled(model) as run:
        train(model, torch.optim.AdamW(model.parameters(), lr=lr), steps=10, dtype=None)
    assert [alert.kind for alert in run.alerts] == alerts


@pytest.mark.parametrize(
    ("optimizer", "lr", "has_norm", "lost"),
    [
        (torch.optim.AdamW, 1e-3, True, "1"),  # A norm's weights are 1, where bfloat16 is coarse.
        (torch.optim.SGD, 0.02, True, "0"),
        (torch.optim.AdamW, 3e-4, False, "0"),
        (torch.optim.AdamW, 3e-2, True, None),
        (torch.optim.SGD, 0.5, False, None),
    ],
)
def test_an_alert_for_half_weights_agrees_with_the_diagnosis(optimizer, lr, has_norm, lost):
    norm = nn.LayerNorm(64) if has_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(8, 64), norm, nn.ReLU(), nn.Linear(64, 4)).bfloat16()
    with troubled(model) as run:
        train(model, optimizer(model.parameters(), lr=lr), steps=4, dtype=None)
    assert found(run) == ([(2, "update_lost", lost)] if lost else [])
    assert (run.diagnose(latest=True).verdict == "update_lost") == bool(lost)


def test_tiny_updates_at_the_start_of_a_warm_up_are_meant():
    model = attention().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model) as run:
        for step in range(10):
            optimizer.param_groups[0]["lr"] = step * 1e-6
            train(model, optimizer, steps=1, dtype=None)
    assert run.alerts == []


def subtracting(slow, fast):
    slow.sub_(0.001 * (slow - fast.to(slow.dtype)))


AVERAGES = {
    "sub_": subtracting,
    "lerp_": lambda slow, fast: slow.lerp_(fast.to(slow.dtype), 0.001),
    "mul_ add_": lambda slow, fast: slow.mul_(0.999).add_(fast, alpha=0.001),
    "copy_ from float32": lambda slow, fast: slow.copy_(0.999 * slow.float() + 0.001 * fast),
    "new data": lambda slow, fast: setattr(slow, "data", slow * 0.999 + (fast / 1000).to(slow)),
    "foreach": lambda slow, fast: torch._foreach_lerp_([slow], [fast.to(slow.dtype)], 0.001),
}


def average_with(update, dtype):
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 4))
    optimizer, average = sgd(model, lr=0.5), copy.deepcopy(model).to(dtype)
    with troubled(model, optimizer) as run:
        for _ in range(8):
            train(model, optimizer, steps=1, dtype=None)
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                    update(slow, fast)
    return run


@pytest.mark.parametrize("update", AVERAGES.values(), ids=AVERAGES)
def test_an_average_in_bfloat16(update):
    assert found(average_with(update, torch.bfloat16)) == [(2, "update_lost", "1")]
    assert found(average_with(update, torch.float32)) == []


def test_a_half_copy_of_master_weights_is_no_average():
    assert found(average_with(lambda slow, fast: slow.copy_(fast), torch.bfloat16)) == []


def test_pytorchs_own_average():
    model = attention().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    with troubled(model, optimizer) as run:
        for _ in range(10):
            train(model, optimizer, steps=1, dtype=None)
            average.update_parameters(model)
    assert [alert.kind for alert in run.alerts] == ["update_lost"]


class Integrator(nn.Module):
    def __init__(self, dt):
        super().__init__()
        self.dt = dt

    def forward(self, state, force):
        for _ in range(3):
            state = state + self.dt * force
        return state


class Simulation(nn.Module):
    def __init__(self, dt):
        super().__init__()
        self.force, self.integrate = nn.Linear(8, 8), Integrator(dt)

    def forward(self, x, state):
        return self.integrate(state, self.force(x))


def simulate(dt, *, is_training, is_carried=True):
    model, state = Simulation(dt), torch.full((16, 8), 10.0, dtype=torch.bfloat16)
    optimizer = sgd(model) if is_training else None
    with troubled(model, optimizer) as run, torch.set_grad_enabled(is_training):
        for _ in range(6):
            with autocast(torch.bfloat16):
                output = model(batch()[0], state)
            if is_training:
                output.float().mean().backward()
                optimizer.step()
            state = output.detach() if is_carried else state
    return run


@pytest.mark.parametrize("is_training", [True, False])
def test_a_carried_state_that_drifts(is_training):
    assert found(simulate(0.01, is_training=is_training)) == [(2, "update_lost", "integrate")]
    assert found(simulate(1.0, is_training=is_training)) == []
    assert found(simulate(0.01, is_training=is_training, is_carried=False)) == []


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("time", torch.tensor(200.0, dtype=torch.bfloat16))

    def forward(self, x):
        self.time += 1
        return x


def test_a_counter_that_stops_at_256():
    model = nn.Sequential(Clock(), nn.Linear(8, 4))
    with troubled(model) as run:
        train(model, sgd(model), steps=70, dtype=torch.bfloat16)
    assert found(run) == [(64, "update_lost", "0")]


def test_a_large_value_counts_from_the_start_whatever_op_made_it():
    model, samples = nn.Sequential(nn.Linear(8, 4), nn.Hardtanh(30_000, 40_000)), {}
    with watch(model) as run:
        run.register_headroom_hook(samples.__setitem__)
        train(model, sgd(model), steps=1)
    assert samples[0]["1"] == pytest.approx(65504 / 30_000, rel=1e-3)
