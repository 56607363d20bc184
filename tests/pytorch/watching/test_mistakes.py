"""Loops that go wrong with no NaN in their loss, and calls that have no loss at all."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.watching.loops import autocast, batch, found, mlp, train, troubled


def setting():
    model = mlp()
    return model, torch.optim.SGD(model.parameters(), lr=1e-4), torch.amp.GradScaler("cpu", 1024)


def loss_of(model, dtype=torch.float16):
    x, y = batch()
    with autocast(dtype):
        return F.cross_entropy(model(x), y)


def test_clipping_before_unscaling():
    model, optimizer, scaler = setting()
    with troubled(model, optimizer, scaler) as run:
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert found(run) == [(2, "loop", "")]
    assert "scaler.unscale_(optimizer)" in run.diagnose().warnings[0]


@pytest.mark.parametrize("divides", [False, True])
def test_a_step_that_bypasses_the_scaler(divides):
    model, optimizer, scaler = setting()
    with troubled(model, optimizer, scaler) as run:
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            for weight in model.parameters() if divides else ():
                weight.grad /= scaler.get_scale()
            optimizer.step()
    assert found(run) == ([] if divides else [(0, "loop", "")])


@pytest.mark.parametrize("is_around_the_loop", [False, True])
def test_autocast_around_the_update(is_around_the_loop):
    model, optimizer, _ = setting()
    outer = torch.bfloat16 if is_around_the_loop else None
    with troubled(model, optimizer) as run, autocast(outer) if outer else torch.enable_grad():
        for _ in range(3):
            with autocast(torch.bfloat16):
                loss_of(model, torch.bfloat16).backward()
                optimizer.step()
    assert found(run) == ([(1, "loop", "")] if is_around_the_loop else [])


def test_gradients_that_vanish_with_no_scaler():
    model, optimizer, _ = setting()
    with troubled(model, optimizer) as run:
        for _ in range(4):
            optimizer.zero_grad()
            (1e-6 * loss_of(model)).backward()
            optimizer.step()
    assert found(run) == [(2, "loop", "")]
    assert run.diagnose().verdict == "gradient_underflow"


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_that_overflows(without_gradients):
    model, optimizer, scaler = setting()
    x = 1e5 * batch()[0]
    with troubled(model, optimizer, scaler) as run:
        train(model, optimizer, scaler, steps=2)
        with without_gradients(), autocast():
            model.eval()(x)
        train(model.train(), optimizer, scaler, steps=2)
    assert found(run) == [(2, "output", "0")]
    report = run.diagnose()
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "0")
    with torch.no_grad(), autocast():
        assert report.fix.apply(model).eval()(x).isfinite().all()


def test_a_teacher_that_overflows():
    model, optimizer, scaler = setting()
    teacher = nn.Sequential(nn.Linear(8, 4))
    with troubled(model, optimizer, scaler) as run:
        x, _ = batch()
        with autocast():
            with torch.no_grad():
                target = teacher(1e6 * x).float().softmax(1)
            loss = F.cross_entropy(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    report = run.diagnose()
    assert report.verdict == "forward_overflow"
    assert "set_dtypes(teacher.get_submodule('0')" in report.fix.code


def test_a_bad_gradient_in_an_earlier_micro_batch():
    model, optimizer, _ = setting()
    with troubled(model, optimizer) as run:
        for weight in (1, 1e8, 1):
            (weight * loss_of(model)).backward()
        optimizer.step()
    assert run.diagnose().verdict == "backward_overflow"


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8)

    def training_step(self, x):
        h = self.encoder(x)
        return F.cross_entropy(h @ h.T / 1e6, torch.arange(len(x)))


@pytest.mark.parametrize("is_pasted", [False, True])
def test_a_fix_reaches_a_method_other_than_forward(is_pasted):
    model, x = Contrastive(), 1000 * batch()[0]
    with troubled(model) as run, autocast():
        assert not model.training_step(x).isfinite()
    fix = run.diagnose().fix
    if is_pasted:
        exec(fix.other_code["PyTorch"], {"model": model, "__name__": __name__})
    else:
        fix.apply(model)
    with autocast():
        assert model.training_step(x).isfinite()


def test_a_sound_evaluation_is_no_alert():
    model = mlp().eval()
    model.register_forward_hook(lambda _, x, logits: logits.masked_fill(logits < 0, -torch.inf))
    with flow.pytorch.watch(model) as run, torch.no_grad(), autocast():
        model(batch()[0])
    assert run.alerts == []
