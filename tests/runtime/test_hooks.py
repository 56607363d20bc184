import csv
import math

import numpy as np
import pytest

import amptutor as flow
from tests.engine import FunctionGraph, batch, bits, classifier, compilations, minimizing, weights


def test_a_step_event_has_every_field(device):
    model = weights(device, w=[1.0, 1.0])
    sgd = flow.optim.SGD([{"params": model.w, "clip_grad_max_norm": 0.1}], lr=0.5)
    scaler = flow.amp.GradScaler(init_scale=8.0, growth_interval=1)
    graph = minimizing(lambda x: (model.w * x).sum(), model, sgd, scaler=scaler)
    events = []
    graph.register_step_hook(events.append)
    graph([3.0, 4.0])
    graph.inject_overflow()
    graph([0.0, 0.0])
    graph.flush()
    common = {"updates": 1, "lr": 0.5, "lrs": (0.5,)}
    assert [event._asdict() for event in events] == [
        {
            "step": 0,
            "loss": 7,
            "loss_scale": 8,
            "next_loss_scale": 16,
            "skipped": False,
            "grad_norm": pytest.approx(5),
            **common,
        },
        {
            "step": 1,
            "loss": 0,
            "loss_scale": 16,
            "next_loss_scale": 8,
            "skipped": True,
            "grad_norm": math.inf,
            **common,
        },
    ]


def test_a_hook_hears_of_just_the_calls_while_it_is_registered(device):
    graph, steps = classifier(device), []
    graph(*batch())
    with graph.register_step_hook(lambda event: steps.append(event.step)) as handle:
        graph(*batch())
        graph(*batch())
    graph(*batch())
    handle.remove()
    assert steps == [1, 2]
    with pytest.raises(TypeError, match="must be a function"):
        graph.register_step_hook(steps)


def test_a_hook_that_raises_costs_the_others_nothing(device):
    graph = classifier(device)
    graph.register_step_hook(lambda event: 1 / event.step)
    run = flow.record(graph)
    with pytest.raises(ZeroDivisionError):
        graph(*batch())
        graph.flush()
    graph(*batch())
    assert run.step.tolist() == [0, 1]


def test_a_hook_may_remove_itself_and_use_the_graph():
    graph, states = classifier(), []

    def once(event):
        handle.remove()
        states.append(graph.state_dict()["graph.counters"]["calls"])
        graph(*batch())

    handle, run = graph.register_step_hook(once), flow.record(graph)
    graph(*batch())
    assert (states, run.step.tolist()) == ([1], [0, 1])


def test_the_pass_hook_sees_each_stage_of_the_plan():
    graph, seen = classifier(), {}
    with graph.register_pass_hook(seen.__setitem__):
        graph(*batch())
    graph(*batch(rows=3))
    stages = graph.explain(*batch()).stages
    assert {name: list(stage) for name, stage in seen.items()} == {
        n: list(s) for n, s in stages.items()
    }
    assert [name for name in seen if name in ("traced", "cast", "train_step")] == [
        "traced",
        "cast",
        "train_step",
    ]


def test_tensor_statistics_are_those_of_the_values(device):
    values = [0, 2.0**-20, 1e-9, -3, 2, 1e5, math.nan]
    graph, seen = FunctionGraph(lambda x: x.half()), []
    graph.register_tensor_hook(lambda step, stats: seen.extend(stats))
    graph(flow.tensor(values, device=device))
    graph.flush()
    (entry,) = seen
    assert (entry.name, entry.phase, entry.dtype, entry.size) == (
        "cast_0",
        "forward",
        flow.float16,
        7,
    )
    assert (entry.min_abs, entry.max_abs) == (2.0**-20, 3)
    assert (entry.zeros, entry.subnormals, entry.nonfinite) == (2, 1, 2)
    counts = dict(zip(entry.exponents.tolist(), entry.histogram.tolist(), strict=True))
    assert {exponent: count for exponent, count in counts.items() if count} == {-20: 1, 1: 2}


def test_a_tensor_hook_sees_every_nth_step_and_changes_no_number(device):
    watched, plain, seen = classifier(device), classifier(device), {}
    plain.load_state_dict(watched.state_dict())
    watched.register_tensor_hook(seen.__setitem__, every=3)
    traces = compilations(watched)
    for step in range(7):
        for graph in (watched, plain):
            graph(*batch(seed=step))
    assert bits(watched.state_dict()) == bits(plain.state_dict())
    assert (list(seen), len(traces)) == ([0, 3, 6], 2)
    ops = {op.name for op in plain.explain().ops}
    assert ops <= {entry.name for entry in seen[3] if entry.phase == "forward"}
    assert ops <= {entry.origin for entry in seen[3] if entry.phase == "backward"}


def test_a_recording_has_an_array_for_each_field_and_writes_them(tmp_path, device):
    graph, events = classifier(device, scaler=flow.amp.GradScaler(init_scale=2.0**19)), []
    with flow.record(graph) as run, graph.register_step_hook(events.append):
        assert len(run) == 0 and run.loss.shape == (0,)
        for step in range(6):
            graph(*batch(seed=step))
    graph(*batch())
    for field in events[0]._fields:
        np.testing.assert_array_equal(getattr(run, field), [getattr(e, field) for e in events])
    assert run.skipped.dtype == bool and 0 < run.skipped.sum() < 6
    run.to_csv(tmp_path / "steps.csv")
    with open(tmp_path / "steps.csv", newline="") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == run.loss.tolist()
    with pytest.raises(TypeError, match="takes an nn.Graph"):
        flow.record(graph.model)
