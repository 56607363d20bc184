"""Delayed scaling's amaxes and scales: from the step to a recording and to the dashboard."""

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.observe.delayed_scales import DelayedScales, ScaleLog
from amptutor.widgets import TrainingDashboard

X, Y = flow.ones(4, 8), flow.zeros(4, 8)
INPUT = "model.fc1/linear_0/input"


def make_graph(recipe="fp8_delayed", **options):
    model = flow.models.MLP([8, 8, 8])
    optimizer = flow.optim.SGD(model.parameters(), lr=1e-4)
    return nn.TrainGraph(model, nn.functional.mse_loss, optimizer, recipe=recipe, **options)


def summaries(dashboard):
    dashboard._complete()
    return {line["label"]: line["summary"] for line in dashboard._frame["delayedScales"]["lines"]}


def test_a_recording_has_what_the_histories_got():
    recipe = flow.amp.Recipe.preset("fp8_delayed").replace(history_length=2, margin=1)
    graph = make_graph(recipe)
    with flow.record(graph) as run:
        for size in (2, 8, 1, 1, 1):
            graph(size * X, Y)
    assert run.amaxes[INPUT].tolist() == [2, 8, 1, 1, 1]
    assert run.delayed_scales[INPUT].tolist() == [1, 112, 28, 28, 224]
    histories = graph._parts.histories
    assert run.amaxes.keys() == histories.keys() and len(histories) == 6
    for name, history in histories.items():
        assert run.amaxes[name][:-3:-1].tolist() == history.tolist()
    gradient = "model.fc2/linear_0/grad_output"
    assert run.delayed_scales[gradient][1] == pytest.approx(57344 / 2 / run.amaxes[gradient][0])
    assert {"amax", "Delayed scale"} < {axes.get_title("left") for axes in run.plot().axes}


def test_a_skip_and_another_recipe_leave_gaps():
    graph = make_graph(amp=flow.float16, scaler=flow.amp.GradScaler(init_scale=2.0))
    with flow.record(graph) as run:
        graph(X, Y)
        graph.inject_overflow()
        graph(2 * X, Y)
        graph(3 * X, Y)
        graph.config.set_recipe("mxfp8")
        graph(4 * X, Y)
    np.testing.assert_array_equal(run.amaxes[INPUT], [1, np.nan, 3, np.nan])


def test_the_worst_micro_batch_stands_for_its_step():
    graph = make_graph()
    graph.config.set_gradient_accumulation_steps(4)
    with flow.record(graph) as run:
        graph(X * flow.tensor([[1.0], [4.0], [8.0], [2.0]]), Y)
    assert (run.amaxes[INPUT].item(), run.delayed_scales[INPUT].item()) == (4, 448)
    assert len(run.amaxes) == 6


def test_the_dashboard_names_a_spike_and_forgets_what_is_undone():
    graph, plain = make_graph(), make_graph("mxfp8")
    dashboard, without = TrainingDashboard(graph, plain), TrainingDashboard(plain)
    run = flow.record(graph)
    graph(X, Y)
    plain(X, Y)
    saved = graph.state_dict()
    graph(X, Y)
    graph(30 * X, Y)
    label = "float32, fp8_delayed: model.fc1 input"
    assert summaries(dashboard)[label] == "clipped in 1 step; 30× too large at step 2"
    assert dashboard._picture().startswith(b"\x89PNG")
    without._complete()
    assert without._frame["delayedScales"] is None

    graph._step_source.trainable().reset(saved)
    graph(X, Y)
    assert summaries(dashboard)[label] == "never clipped"
    assert run.amaxes[INPUT].tolist() == [1, 1]


def test_a_long_log_keeps_each_spike_and_counts_every_clip():
    log, tensors = ScaleLog(), ("a", "b")
    for step in range(3000):
        fills = np.array([50 if step == 777 else 0.5, 1.1 + (step == 778) if step % 2 == 0 else 1])
        log.add(step, DelayedScales(tensors, fills * 448, np.ones(2), fills))
    a, b = log.lines().values()
    assert len(a.steps) <= 512 and (a.clips.sum(), b.clips.sum()) == (1, 1500)
    assert (a.steps[a.fills.argmax()], b.steps[b.fills.argmax()]) == (777, 778)


def test_the_advice_calls_the_graph_by_its_name():
    cell = {"af": flow, "runs": {"fp8": make_graph()}, "TrainingDashboard": TrainingDashboard}
    exec("dashboard = TrainingDashboard(runs['fp8'])", cell)
    assert "af.diagnose(runs['fp8'], *batch)" in cell["dashboard"]._legend["nonfinite"]
