"""The explorer's curves, against its own printed code stepped as a user would step it."""

import numpy as np
import pytest

import amptutor as flow
from amptutor.optim.schedule_curves import INNER_SCHEDULERS, ScheduleSettings, schedule_curves


def pasted(settings):
    names = {}
    exec(settings.code, names)
    return names


@pytest.mark.parametrize("inner", INNER_SCHEDULERS)
@pytest.mark.parametrize(("method", "prefix"), [("linear", False), ("constant", True)])
def test_the_code_makes_the_curve(inner, method, prefix):
    settings = ScheduleSettings(
        lr=np.float32(0.5),
        warmup_iters=np.int64(3),
        warmup_method=method,
        warmup_prefix=prefix,
        inner=inner,
        inner_steps=4,
        steps=10,
    )
    schedule, rates = pasted(settings)["schedule"], []
    for _ in range(11):
        rates += schedule.get_last_lr()
        schedule.step()
    np.testing.assert_allclose(schedule_curves(settings).combined, rates, rtol=1e-12, atol=1e-15)


def test_the_parts_and_the_handover():
    settings = ScheduleSettings(lr=1, warmup_factor=0.5, warmup_iters=4, inner_steps=10, steps=10)
    curves = schedule_curves(settings)
    np.testing.assert_allclose(curves.warmup[:6], [0.5, 0.625, 0.75, 0.875, 1, 1])
    np.testing.assert_allclose(curves.inner[[0, 5, 10]], [1, 0.5, 0], atol=1e-15)
    assert curves.handover == pytest.approx((0.6159, 0.6545), abs=1e-4)


def test_the_curve_after_skips_is_that_of_a_real_graph():
    settings = ScheduleSettings(warmup_iters=4, inner_steps=8, skips=3, steps=9)
    model = flow.nn.Linear(in_features=1, out_features=1)
    schedule = pasted(settings)["make_schedule"](flow.optim.SGD(model.parameters(), lr=settings.lr))
    graph = flow.nn.TrainGraph(
        model,
        loss_fn=flow.nn.functional.mse_loss,
        optimizer=schedule.optimizer,
        lr_sch=schedule,
        scaler=flow.amp.GradScaler(),
    )
    run = flow.record(graph)
    for call in range(10):
        if call < 3:
            graph.inject_overflow()
        graph([[1.0]], [[1.0]])
    curves = schedule_curves(settings)
    np.testing.assert_allclose(curves.after_skips, run.lr, rtol=1e-6)
    assert curves.rate_past_skips == curves.combined[3]
