"""What is recorded of loops of every shape, and that watching leaves no trace."""

import contextlib
import copy
import cProfile
import gc
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import amptutor as flow
from amptutor.pytorch.watching import readback, thinning
from amptutor.widgets import TrainingDashboard
from tests.pytorch.watching.loops import attention, autocast, batch, bits, mlp, train, troubled

watch = flow.pytorch.watch


def set_up(fused=False, scaled=True):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=3) if scaled else None
    return model, optimizer, scaler


@pytest.mark.parametrize("told", [3, 1, 0], ids=["all given", "model given", "none given"])
@pytest.mark.parametrize(
    ("fused", "scaled", "parts"), [(False, True, 1), (True, True, 3), (True, False, 2)]
)
def test_it_records_what_the_loop_sees_and_changes_no_bit(fused, scaled, parts, told):
    plain = set_up(fused, scaled)
    train(*plain, steps=12, parts=parts)
    expected = bits(*filter(None, plain))

    watched = set_up(fused, scaled)
    with watch(*watched[:told]) as run:
        losses, scales, norms = np.array(train(*watched, steps=12, parts=parts)).T
    assert bits(*filter(None, watched)) == expected
    np.testing.assert_allclose(run.loss, losses, rtol=1e-6)
    assert run.loss_scale.tolist() == scales.tolist()
    assert run.next_loss_scale[:-1].tolist() == scales[1:].tolist()
    assert run.skipped.tolist() == (~np.isfinite(norms)).tolist()
    assert run.skipped.any() == scaled
    np.testing.assert_allclose(run.grad_norm[~run.skipped], norms[~run.skipped], rtol=1e-5)
    assert run.lr.tolist() == [0.01] * 12 and run.updates[-1] == (~run.skipped).sum()
    assert run.alerts == [] and run.precision == "float16" + ", scaled" * scaled


def test_a_gradient_penalty_keeps_its_bits():
    def trained(watching):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.01)
        with watching(model):
            for _ in range(3):
                x = torch.randn(64, 8, requires_grad=True)
                score = model(x).sigmoid().prod(-1).sum()
                torch.autograd.grad(score, x, create_graph=True)[0].norm().backward()
                optimizer.step()
        return bits(model)

    assert trained(watch) == trained(contextlib.nullcontext)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_model_can_be_traced_in_the_block():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.01)
    with watch(every=1):
        train(model, optimizer, steps=2, dtype=torch.bfloat16)
        traced = torch.jit.trace(model.eval(), x := torch.randn(2, 8))
    assert torch.equal(traced(x), model(x))


def test_a_fused_optimizer_that_unscales_by_itself():
    model, optimizer, _ = set_up(fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with watch(model, optimizer, scaler) as run:
        scaler.scale(model(batch()[0]).square().mean()).backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()]) / 64
        scaler.step(optimizer)
        scaler.update()
    assert run.grad_norm.tolist() == pytest.approx([norm.item()])


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("is_given", [True, False])
def test_two_optimizers_make_one_step(scaled, is_given):
    model = nn.ModuleDict({"generator": nn.Linear(8, 8), "critic": nn.Linear(8, 1)})
    first = torch.optim.SGD(model.critic.parameters(), lr=0.1)
    second = torch.optim.SGD(model.generator.parameters(), lr=0.2)
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=8, enabled=scaled), []
    with watch(model, [first, second] if is_given else None) as run:
        for _ in range(4):
            fake, total = model.generator(batch()[0]), 0
            for optimizer, x in ((first, fake.detach()), (second, fake)):
                optimizer.zero_grad()
                loss = model.critic(x).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                total += loss.item()
            scaler.update()
            losses.append(total)
    assert run.loss.tolist() == pytest.approx(losses)
    assert run.lrs.tolist() == [[0.1, 0.2]] * 4


def test_a_closure_that_runs_many_times_is_one_step():
    model, (x, y) = nn.Linear(8, 4), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    with watch(model, optimizer) as run:
        losses = [optimizer.step(closure).item() for _ in range(3)]
    assert run.loss.tolist() == pytest.approx(losses)


def test_sparse_gradients_checkpointing_and_another_models_steps():
    model = nn.Sequential(nn.Embedding(5, 8, sparse=True), nn.Linear(8, 1))
    optimizer, other = torch.optim.SGD(model.parameters(), lr=0.1), set_up()
    with watch(model, optimizer) as run:
        for _ in range(2):
            train(*other, steps=2)
            hidden = model[0](torch.tensor([1, 1, 3]))
            loss = checkpoint(model[1], hidden, use_reentrant=False).sum()
            loss.backward()
            optimizer.step()
    norm = nn.utils.get_total_norm([weight.grad.to_dense() for weight in model.parameters()])
    assert len(run) == 2
    assert (run.loss[-1], run.grad_norm[-1]) == pytest.approx((loss.item(), norm.item()))


def everything_that_is_hooked():
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return [
        *(dict(vars(kind)) for kind in (nn.Module, torch.amp.GradScaler)),
        torch.Tensor.backward,
        torch.autograd.backward,
        len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks),
        torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack(),
    ]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("place", ["forward", "backward", "update"])
def test_an_exception_anywhere_leaves_no_hook(error, place):
    def fail(*_):
        raise error

    model, optimizer, _ = set_up()
    before = everything_that_is_hooked()
    with pytest.raises(error), watch(model, optimizer, every=1) as run:
        train(model, optimizer, steps=2)
        {
            "forward": model[2].register_forward_hook,
            "backward": model[0].weight.register_hook,
            "update": optimizer.register_step_pre_hook,
        }[place](fail)
        train(model, optimizer)
    assert everything_that_is_hooked() == before
    assert len(run) == 2


def test_watches_may_end_in_any_order_and_start_again():
    first, second = set_up(), set_up()
    before = everything_that_is_hooked()
    outer, inner = watch(*first).__enter__(), watch(*second).__enter__()
    train(*first, steps=2)
    outer.stop()
    train(*first, steps=1)
    train(*second, steps=3)
    inner.stop()
    assert everything_that_is_hooked() == before
    with outer:
        train(*first, steps=2)
        with pytest.raises(RuntimeError, match="being watched already"):
            outer.__enter__()
    assert (outer.step.tolist(), len(inner)) == ([0, 1, 2, 3], 3)


def test_a_copy_of_the_model_carries_nothing_of_ours():
    model, optimizer, scaler = set_up()
    with watch(model, optimizer, scaler):
        train(model, optimizer, scaler, steps=1)
        assert b"amptutor" not in pickle.dumps((copy.deepcopy(model), optimizer, scaler))


def test_the_users_own_modes_may_end_in_the_middle_of_a_step():
    def count():
        model, optimizer, scaler = set_up()
        with FlopCounterMode(display=False) as counter, torch.device("cpu"):
            train(model, optimizer, scaler, steps=2)
            model(batch()[0])
        train(model, optimizer, scaler, steps=2)
        return counter.get_total_flops()

    with watch(every=1) as run:
        flops = count()
    assert (flops, len(run)) == (count(), 4)


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_dashboard_shows_the_whole_run(when):
    trained = set_up()
    run = watch(*trained)
    dashboard = TrainingDashboard(run) if when == "before" else None
    with run:
        train(*trained, steps=5)
        dashboard = dashboard or TrainingDashboard(run)
        train(*trained, steps=5)
    dashboard._complete()
    (curve,) = dashboard._frame["curves"]
    assert np.frombuffer(curve["rows"]["loss"]).tolist() == run.loss.tolist()
    assert len(run) == 10 and curve["name"] == "float16, scaled"


def test_every_sets_the_sampled_steps_and_headroom_is_exact():
    model, samples = nn.Sequential(nn.Linear(8, 4)), {}
    optimizer, peaks = torch.optim.SGD(model.parameters(), lr=0.1), []
    with watch(model, optimizer, every=3) as run:
        run.register_headroom_hook(samples.__setitem__)
        for _ in range(7):
            x = batch()[0] * 100
            with autocast():
                output = model(x)
            peaks.append(max(x.half().abs().max().item(), output.abs().max().item()))
            (output.float().mean() / 100).backward()
            optimizer.step()
    assert {step: sample["0"] for step, sample in samples.items()} == {
        step: 65504 / peaks[step] for step in (0, 3, 6)
    }


def test_a_long_run_and_an_evaluation_with_no_no_grad_hold_no_more_tensors():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    def work():
        train(*trained, steps=20)
        for _ in range(20):
            trained[0](batch()[0]).sum().item()
        return tensors()

    trained = set_up()
    with watch(*trained, every=10):
        assert work() >= work()


def test_an_inner_module_costs_an_unsampled_step_one_call_of_ours():
    def our_calls(depth):
        model = nn.Sequential(nn.Linear(8, 4), *[nn.Identity() for _ in range(depth)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with watch(model, optimizer, every=100):
            train(model, optimizer, steps=2, dtype=None)
            with cProfile.Profile() as profile:
                train(model, optimizer, steps=1, dtype=None)
        folder = os.path.dirname(readback.__file__)
        return sum(each.callcount for each in profile.getstats() if folder in str(each.code))

    assert our_calls(depth=10) - our_calls(depth=0) == 10


def test_a_long_run_is_thinned_and_keeps_what_matters(monkeypatch):
    def record(most_rows):
        monkeypatch.setattr(thinning, "MOST_ROWS", most_rows)
        model, sizes = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        with troubled(model, optimizer, scaler) as run:
            run.register_step_hook(lambda event: sizes.append(len(run)))
            for steps, spoil in ((100, 41), (200, 3)):
                train(model, optimizer, scaler, steps=steps, spoil=spoil)
        assert max(sizes) == min(most_rows, 300)
        return run

    whole, thinned = record(300), record(100)
    steps = thinned.step
    assert {*range(20), 41, 42, 103, 104, *range(0, 300, 16), *range(275, 300)} <= set(steps)
    for name in ("loss", "loss_scale", "skipped", "lrs"):
        np.testing.assert_array_equal(getattr(thinned, name), getattr(whole, name)[steps])
    assert repr(thinned) == repr(whole) and "300 steps, 2 skipped" in repr(whole)
    assert whole.notes == [] and "passed 100 steps" in thinned.notes[0]
    assert thinned.plot().axes


def test_a_run_that_skips_every_step_is_bounded_too(monkeypatch):
    monkeypatch.setattr(thinning, "MOST_ROWS", 20)
    model, optimizer, scaler = set_up()
    model[0].weight.register_hook(lambda gradient: gradient * torch.inf)
    with troubled(model, optimizer, scaler) as run:
        train(model, optimizer, scaler, steps=70)
    assert len(run) <= 20 and "70 steps, 70 skipped" in repr(run)
    assert run.alerts and {alert.step for alert in run.alerts} <= set(run.step)


class Late:
    """In the place of a CUDA event. Only its waits are counted."""

    waits = 0

    def __init__(self):
        self.questions = 0

    def query(self):
        self.questions += 1
        return self.questions > 3

    def synchronize(self):
        Late.waits += 1


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Results arrive some steps late."""
    monkeypatch.setattr(Late, "waits", 0)
    monkeypatch.setattr(readback, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(readback, "record_event", lambda device: Late())


@pytest.mark.parametrize("scaled", [True, False])
def test_an_unsampled_step_asks_the_device_for_nothing(as_on_a_gpu, scaled):
    def reads(is_watched):
        model, optimizer, scaler = set_up(fused=True, scaled=scaled)
        run = watch(model, optimizer, scaler, every=100)
        if is_watched:
            run.__enter__()
        train(model, optimizer, scaler, steps=2)
        Late.waits = 0
        with torch.profiler.profile() as profile:
            train(model, optimizer, scaler, steps=10)
        assert Late.waits == 0
        run.stop()
        assert len(run) == 12 * is_watched
        waiting = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
        return sum(event.name in waiting for event in profile.events())

    assert reads(is_watched=True) == reads(is_watched=False) > 0


def test_news_that_comes_late_still_gets_the_weights_of_the_bad_step(as_on_a_gpu):
    model = attention()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with troubled(model, optimizer, every=100) as run:
        train(model, optimizer, steps=4)
        weight = model[0].weight.detach().clone()
        train(model, optimizer, steps=8, spoil=0)
    assert [(alert.step, alert.module) for alert in run.alerts] == [(4, "0")]
    assert model[0].weight.isnan().all()
    assert torch.equal(run._monitor.evidence._kept[model[0].weight][1], weight)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (lambda m, o, s: (o, m), {}, TypeError, "torch.nn.Module, but got AdamW"),
        (lambda m, o, s: (m, s), {}, TypeError, "The order is"),
        (lambda m, o, s: (m, o, o), {}, TypeError, "Several optimizers go in a list"),
        (lambda m, o, s: (m, o), {"every": 0}, ValueError, "every must be at least 1"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        watch(*arguments(*set_up()), **options)


def test_a_loop_that_updates_by_hand_is_told_that_nothing_was_recorded():
    model = mlp()
    with pytest.warns(UserWarning, match="nothing was recorded"), watch(model):
        for _ in range(2):
            model(batch()[0]).sum().backward()
