import pytest

import amptutor as flow
from amptutor.optim import lr_scheduler
from amptutor.optim.lr_scheduler import StepLR, WarmUpLR
from tests.engine import compilations, minimizing, reference_cases, weights


def descent(lr, device="cpu"):
    """A weight whose gradient is 1, so that each update shows its rate."""
    model = weights(device, w=flow.zeros(1, dtype=flow.float64))
    return model, flow.optim.SGD(model.parameters(), lr=lr)


def graph_of(model, sgd, **settings):
    return minimizing(lambda: model.w.sum(), model, sgd, **settings)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", reference_cases("lr_oneflow"))
def test_rates_are_oneflows(case, mode, device):
    model, sgd = descent(case["base_lr"], device)
    schedule = sgd
    if inner := case["inner"]:
        schedule = getattr(lr_scheduler, inner["class"])(sgd, **inner["kwargs"])
    if case["warmup"] is not None:
        schedule = WarmUpLR(schedule, **case["warmup"])
    graph = graph_of(model, sgd, lr_sch=schedule) if mode == "graph" else None
    model.w.sum().backward()
    for rate in case["lr"]:
        expected, before = pytest.approx(rate, rel=1e-9, abs=1e-14), model.w.item()
        assert schedule.get_last_lr() == [expected] and sgd.param_groups[0]["lr"] == expected
        if graph:
            graph()
        else:
            sgd.step()
            schedule.step()
        assert before - model.w.item() == expected


def test_a_skipped_step_holds_the_schedule(device):
    model, sgd = descent(1.0, device)
    warmup = lr_scheduler.WarmupLR(sgd, warmup_factor=0.25, warmup_iters=3)
    graph = graph_of(model, sgd, lr_sch=warmup, scaler=flow.amp.GradScaler())
    run = flow.record(graph)
    for step in range(6):
        if step < 2:
            graph.inject_overflow()
        graph()
    assert run.lr.tolist() == [0.25, 0.25, 0.25, 0.5, 0.75, 1]
    assert (run.step[-1] + 1, run.updates[-1], warmup.last_step) == (6, 4, 4)


@pytest.mark.parametrize(("is_scheduled", "expected"), [(False, [1, 8, 8]), (True, [1, 4, 2])])
def test_a_written_rate_takes_effect_without_compiling(is_scheduled, expected, device):
    model, sgd = descent(1.0, device)
    schedule = StepLR(sgd, step_size=1, gamma=0.5) if is_scheduled else None
    graph = graph_of(model, sgd, lr_sch=schedule)
    run, traces = flow.record(graph), compilations(graph)
    graph()
    sgd.param_groups[0]["lr"] = 8.0
    graph()
    graph()
    assert (run.lr.tolist(), len(traces)) == (expected, 1)


def test_a_scheduler_that_the_graph_does_not_drive_is_stepped_by_hand():
    model, sgd = descent(1.0)
    schedule, graph = StepLR(sgd, step_size=1, gamma=0.5), graph_of(model, sgd)
    run = flow.record(graph)
    for _ in range(2):
        graph()
        graph()
        schedule.step()
    assert run.lr.tolist() == [1, 1, 0.5, 0.5]


def test_stepping_the_wrong_scheduler_is_an_error():
    model, sgd = descent(1.0)
    inner = StepLR(sgd, step_size=2)
    warmup = WarmUpLR(inner)
    with pytest.raises(RuntimeError, match="follows WarmUpLR"):
        inner.step()
    graph = graph_of(model, sgd, lr_sch=warmup)
    with pytest.raises(flow.GraphError, match=r"remove the call of step\(\)"):
        warmup.step()
    with pytest.raises(ValueError, match="another optimizer"):
        graph.add_optimizer(descent(1.0)[1], lr_sch=warmup)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("WarmUpLR", {"warmup_factor": 2}, "warmup_factor .* at most 1, but got 2"),
        ("WarmUpLR", {"warmup_iters": -1}, "warmup_iters must be at least 0"),
        ("WarmUpLR", {"warmup_iters": 2.5}, "warmup_iters must be an integer"),
        ("WarmUpLR", {"warmup_method": "cosine"}, "'constant', 'linear'"),
        ("StepLR", {"step_size": 0}, "step_size"),
        ("MultiStepLR", {"milestones": 5}, "a list of steps"),
        ("ExponentialLR", {"gamma": 0}, "gamma"),
        ("CosineAnnealingLR", {"T_max": 0}, "T_max"),
        ("CosineDecayLR", {"decay_steps": 0}, "decay_steps"),
        ("PolynomialLR", {"decay_batch": 5, "power": -1}, "power"),
        ("ConstantLR", {"factor": 1.5}, "factor"),
        ("LinearLR", {"total_iters": 0}, "total_iters"),
        ("CosineAnnealingWarmRestarts", {"T_0": 5, "T_mult": 0}, "T_mult"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_rate_alone(name, arguments, message):
    _, sgd = descent(1.0)
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(lr_scheduler, name)(sgd, **arguments)
    assert sgd.param_groups[0]["lr"] == 1


def composed(schedulers, sgd, name):
    warmup = schedulers.LinearLR(sgd, 0.1, total_iters=3) if name != "lambda" else None
    if name == "sequential":
        rest = [schedulers.CosineAnnealingLR(sgd, 4), schedulers.ExponentialLR(sgd, 0.5)]
        return schedulers.SequentialLR(sgd, [warmup, *rest], milestones=[3, 6])
    custom = schedulers.LambdaLR(sgd, [lambda t: 1 / (t + 1), lambda t: [1, 3][t % 2] if t else 0])
    return schedulers.SequentialLR(sgd, [warmup, custom], [3]) if warmup else custom


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("name", ["sequential", "lambda", "both"])
def test_composed_schedules_are_pytorchs(name, mode, device):
    torch = pytest.importorskip("torch")
    zero = flow.zeros(1, dtype=flow.float64)
    model, theirs = weights(device, v=zero, w=zero), [torch.zeros(1), torch.zeros(1)]
    sgd, their_sgd = (
        library.optim.SGD([{"params": [v]}, {"params": [w], "lr": 2.0}], lr=0.5)
        for library, (v, w) in ((flow, (model.v, model.w)), (torch, theirs))
    )
    schedule = composed(lr_scheduler, sgd, name)
    reference = composed(torch.optim.lr_scheduler, their_sgd, name)
    if mode == "graph":
        scaler = flow.amp.GradScaler()
        graph = minimizing(
            lambda: (model.v + model.w).sum(), model, sgd, lr_sch=schedule, scaler=scaler
        )
        traces = compilations(graph)
    (model.v + model.w).sum().backward()
    for _ in range(9):
        before = model.v.item(), model.w.item()
        if mode == "graph":
            graph.inject_overflow()  # A skipped call holds the schedule.
            graph()
            graph()
            assert len(traces) == 1
        else:
            sgd.step()
            schedule.step()
        moved = [before[0] - model.v.item(), before[1] - model.w.item()]
        assert moved == pytest.approx(reference.get_last_lr(), rel=1e-9, abs=1e-14)
        their_sgd.step()
        reference.step()


def test_a_graph_follows_what_a_lambda_reads():
    (model, sgd), factor = descent(1.0), [1.0]
    graph = graph_of(
        model, sgd, lr_sch=WarmUpLR(lr_scheduler.LambdaLR(sgd, lambda t: factor[0]), 1)
    )
    for factor[0] in [1.0] * 6 + [4.0]:
        graph()
    assert model.w.item() == -10


def test_mistakes_with_composed_schedules():
    _, sgd = descent(1.0)
    with pytest.raises(ValueError, match="one fewer"):
        lr_scheduler.SequentialLR(sgd, [StepLR(sgd, 1)], [3])
    with pytest.raises(ValueError, match="of this optimizer"):
        lr_scheduler.SequentialLR(sgd, [StepLR(descent(1.0)[1], 1)], [])
    with pytest.raises(ValueError, match="2 functions for 1"):
        lr_scheduler.LambdaLR(sgd, [abs, abs])
    with pytest.raises(ValueError, match=r"lr_lambda\(0\)"):
        lr_scheduler.LambdaLR(sgd, lambda t: float("nan")).get_last_lr()
    with pytest.raises(AttributeError, match="no OneCycleLR. Use SequentialLR"):
        lr_scheduler.OneCycleLR  # noqa: B018
