"""Loops as people write them. Watching changes no bit of any, and raises no alert."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import amptutor as flow
from amptutor.pytorch.watching import ranges, state, tape
from tests.pytorch.watching.loops import attention, autocast, batch, bits, mlp, train, troubled
from tests.pytorch.watching.test_alerts import scaler, sgd
from tests.pytorch.watching.test_recording import everything_that_is_hooked

watch = flow.pytorch.watch


def update(optimizer, scaler, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def evaluating(model, region):
    optimizer, scaling = torch.optim.AdamW(model.parameters()), scaler()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=6)
    for _ in range(6):
        train(model.train(), optimizer, scaling, steps=1)
        schedule.step()
        with region(), autocast():
            x, y = batch()
            model.eval()(x)[y == 9].mean()  # NaN, for a class that is absent


def evaluation_in_inference_mode(model):
    evaluating(model, torch.inference_mode)


def evaluation_that_forgot_no_grad(model):
    evaluating(model, contextlib.nullcontext)


def errors_that_are_caught(model):
    optimizer, scaling = sgd(model), scaler()
    for step in range(8):
        x, y = batch()
        with contextlib.suppress(RuntimeError, ValueError):
            with autocast():
                loss = F.cross_entropy(model(x[:, : 7 if step == 2 else 8]), y[step == 4 :])
            update(optimizer, scaling, loss)


def two_scalers_far_apart(model):
    first, second = sgd(model[0]), sgd(model[4])
    high, low = scaler(), torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(3):
        for optimizer, scaling in ((first, high), (second, low)):
            loss = F.cross_entropy(model(batch()[0]), batch()[1])
            if scaling is low and step == 1:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            update(optimizer, scaling, loss)


def a_teacher_and_a_weight_penalty(model):
    teacher, optimizer, scaling = attention(), sgd(model), scaler()
    for _ in range(6):
        x = batch()[0]
        with autocast():
            with torch.no_grad():
                target = teacher(x).softmax(-1)
            loss = F.cross_entropy(model(x), target) + 1e-4 * model[0].weight.square().sum()
        update(optimizer, scaling, loss)


def gradients_of_each_example(model):
    optimizer = sgd(model)
    for _ in range(6):
        model.eval()
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(batch()[0].view(2, 8, 8))
        train(model.train(), optimizer, steps=1, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "loop",
    [
        evaluation_in_inference_mode,
        evaluation_that_forgot_no_grad,
        errors_that_are_caught,
        two_scalers_far_apart,
        a_teacher_and_a_weight_penalty,
        gradients_of_each_example,
    ],
)
def test_no_bit_and_no_alert(loop):
    loop(model := mlp())
    expected = bits(model)
    for every in (None, 1):
        with watch(model := mlp(), every=every) as run:
            loop(model)
        assert (bits(model), len(run), run.alerts, run.notes) == (expected, 6, [], [])


def test_an_evaluation_at_the_end_is_not_the_step_that_is_diagnosed():
    with watch(model := mlp()) as run:
        evaluation_that_forgot_no_grad(model)
    assert any(tensor.phase == "backward" for tensor in run.diagnose().tensors)


def test_the_report_says_what_it_could_not_follow():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.float().mean())
        backward = staticmethod(lambda context, gradient: gradient.expand(16, 4) / 32)

    with watch(model := mlp()) as run:
        a_teacher_and_a_weight_penalty(model)
        assert "takes it as a constant" in run.diagnose().warnings[0]
        update(sgd(model), scaler(), Doubled.apply(model(batch()[0])))
        assert "forward pass only" in run.diagnose().warnings[0]


def test_a_new_optimizer_takes_over():
    with watch(model := mlp(), first := sgd(model, lr=0.1)) as run:
        train(model, first, steps=2, dtype=None)
        for lr in (0.2, 0.3, 0.4):
            train(model, sgd(model, lr), scaler(), steps=2)
    assert run.lr.tolist() == [0.1, 0.1, 0.2, 0.2, 0.3, 0.3, 0.4, 0.4]


@pytest.mark.parametrize(
    ("owner", "name"), [(ranges.PeakMeter, "measure"), (tape.Tape, "end"), (state, "norms")]
)
def test_an_error_of_ours_ends_the_watching_and_not_the_run(owner, name, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("No room.")

    trained, before = ((model := mlp()), sgd(model), scaler()), everything_that_is_hooked()
    train(*trained)
    expected, trained = bits(*trained), ((model := mlp()), sgd(model), scaler())
    with pytest.warns(UserWarning, match="stopped after 2 steps.*No room"), watch(model) as run:
        train(*trained, steps=2)
        monkeypatch.setattr(owner, name, fail)
        train(*trained, steps=4)
    assert (bits(*trained), len(run), everything_that_is_hooked()) == (expected, 2, before)


def test_an_alert_that_is_made_an_error_and_a_hook_that_raises_stop_the_loop():
    with pytest.raises(UserWarning, match="Step 2"), watch(model := mlp()):
        train(model, sgd(model), scaler(), spoil=2)
    with pytest.raises(ZeroDivisionError), troubled(model := mlp()) as run:
        run.register_step_hook(lambda event: 1 / (3 - event.step))
        train(model, sgd(model))
    assert len(run) == 4
