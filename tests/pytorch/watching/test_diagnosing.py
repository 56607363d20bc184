"""`run.diagnose()` runs the right step again, with the right weights and the loop's own loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.watching.loops import attention, autocast, batch, bits, mlp, train, troubled
from tests.pytorch.watching.test_alerts import (
    average_with,
    grow,
    scaler,
    sgd,
    simulate,
    subtracting,
)


def blamed(report):
    return report.verdict, report.culprit and report.culprit.module


def test_the_fix_carries_the_run_past_its_overflow():
    trained = (model := attention()), sgd(model), scaler()
    with troubled(*trained) as run:
        grow(*trained, steps=400)
    report = run.diagnose()
    assert blamed(report) == ("forward_overflow", "1")
    assert f"step {len(run) - 1} of the run" in report.evidence[0]
    page = report._repr_html_()
    assert "Or by hand (not tested)" in page and "<summary>In PyTorch:" in page
    assert "No GradScaler" not in str(report) and "by now" not in str(report)

    trained = (model := attention()), sgd(model), scaler()
    report.fix.apply(model)
    with flow.pytorch.watch(*trained) as again:
        grow(*trained, steps=len(run) + 20)
    assert len(again) == len(run) + 20 and not again.skipped.any()


def test_a_step_between_the_alert_and_the_overflow_is_not_plainly_healthy():
    trained = (model := attention()), sgd(model), scaler()
    with troubled(*trained, every=1) as run:
        for gain in (1, 1, 100, 140):
            model[1].gain.fill_(gain)
            train(*trained, steps=1)
    assert "Headroom is down" in run.diagnose().warnings[0]


def test_with_no_scaler_the_ruined_weights_are_not_the_ones_diagnosed():
    optimizer = sgd(model := attention())
    with troubled(model, optimizer) as run:
        train(model, optimizer, steps=8, parts=2, spoil=5)
    before = bits(model, optimizer)
    assert blamed(run.diagnose()) == ("forward_overflow", "0")
    assert "inf or NaN by now" in run.diagnose().warnings[0]
    assert run.diagnose(latest=True).verdict not in ("healthy", "forward_overflow")
    assert bits(model, optimizer) == before


def test_poisoned_batch_norm_has_a_cause_and_a_present():
    trained = (model := mlp()), sgd(model), scaler()
    with troubled(*trained) as run:
        train(*trained, spoil=3)
    assert blamed(run.diagnose()) == ("forward_overflow", "0")
    assert blamed(run.diagnose(latest=True)) == ("state_poisoned", "1")


def test_a_fault_in_the_loops_own_loss_names_its_line():
    model = nn.Linear(8, 4)
    with troubled(model, optimizer := sgd(model)) as run:
        with autocast():
            error = model(batch()[0]) - 300
            error[0] = 0
            squares = error * error
            loss = squares.float().mean()
        loss.backward()
        optimizer.step()
    report = run.diagnose()
    assert report.verdict == "forward_overflow"
    assert report.culprit.source.code == "squares = error * error"
    assert "squares = error * error" in run.alerts[0].text


def test_a_model_that_is_called_twice_for_one_loss():
    model = attention()
    with troubled(model) as run, autocast():
        x = batch()[0]
        F.mse_loss(model(x), model(x * 1000))
    assert blamed(run.diagnose()) == ("forward_overflow", "1")


def test_a_forward_pass_that_raises():
    model = attention(lambda scores: scores.masked_fill(scores > 0, -1e9))
    with pytest.raises(RuntimeError, match="overflow"), flow.pytorch.watch(model) as run:
        train(model, sgd(model))
    assert blamed(run.diagnose()) == ("raises", "1")


def test_adam_on_float16_weights():
    model = attention().half()
    with troubled(model) as run:
        train(model, torch.optim.Adam(model.parameters()), steps=3, dtype=None)
    assert run.diagnose().verdict == "update_lost"


def test_what_only_a_run_can_show():
    report = average_with(subtracting, torch.bfloat16).diagnose()
    assert blamed(report) == ("update_lost", "1")
    assert "slow.sub_(" in str(report) and "slow.sub_(" in report._repr_html_()
    assert blamed(simulate(0.01, is_training=False).diagnose()) == ("update_lost", "integrate")


def test_a_healthy_run_in_the_middle_of_its_loop_and_before_it():
    trained = (model := mlp()), sgd(model), scaler()
    train(*trained, steps=4)
    expected = bits(*trained)
    trained = (model := mlp()), sgd(model), scaler()
    with flow.pytorch.watch(*trained) as run:
        with pytest.raises(RuntimeError, match="No step has been seen"):
            run.diagnose()
        train(*trained, steps=2)
        report = run.diagnose()
        train(*trained, steps=2)
    assert (report.verdict, report.scale, len(run)) == ("healthy", 1024, 4)
    assert bits(*trained) == expected
