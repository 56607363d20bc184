"""A graph only binds state, and compiles again when what its trace depended on has changed."""

import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.runtime.executor import CACHE_SIZE
from tests.engine import (
    FunctionGraph,
    batch,
    bits,
    classifier,
    compilations,
    full_graph,
    minimizing,
    weights,
)

CHANGES = {
    "AMP off": lambda g: g.config.enable_amp(False),
    "the AMP dtype": lambda g: g.config.enable_amp(True, dtype=flow.bfloat16),
    "the policy": lambda g: g.config.enable_amp(True, policy="pytorch"),
    "accumulation": lambda g: g.config.set_gradient_accumulation_steps(2),
    "eval": lambda g: g.model.eval(),
    "requires_grad": lambda g: g.model[0].requires_grad_(False),
    "a layer's setting": lambda g: setattr(g.model[3], "p", 0.75),
    "a layer": lambda g: g.model.__setitem__(2, nn.Tanh()),
    "the loss": lambda g: setattr(g, "loss_fn", nn.CrossEntropyLoss(label_smoothing=0.5)),
    "the scaler": lambda g: g.set_grad_scaler(flow.amp.StaticGradScaler(scale_factor=2.0)),
    "a tensor hook": lambda g: g.register_tensor_hook(lambda step, stats: None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_graph_acts_as_a_new_one_with_its_state(change):
    graph, new = full_graph(), full_graph()
    for each in (graph, new):
        each.set_grad_scaler(flow.amp.GradScaler(init_scale=8.0))
    graph(*batch())
    new.load_state_dict(graph.state_dict())
    traces = compilations(graph)
    for each in (graph, new):
        CHANGES[change](each)
        each(*batch())
        each(*batch())
    assert len(traces) == 1
    assert bits(graph.state_dict()) == bits(new.state_dict())
    assert graph.state_dict()["graph.counters"]["updates"] == 3


@pytest.mark.filterwarnings("ignore:The loss depends on parameters")
def test_a_new_optimizer_group_or_setting_takes_effect(device):
    model = weights(device, a=[0.0], b=[0.0], c=[0.0])
    sgd = flow.optim.SGD([model.a], lr=1.0)
    graph = minimizing(lambda: (model.a + model.b + model.c).sum(), model, sgd)
    run = flow.record(graph)
    graph()
    sgd.add_param_group({"params": model.b, "lr": 2.0})
    graph()
    graph.add_optimizer(flow.optim.SGD([model.c], lr=4.0))
    sgd.param_groups[0]["weight_decay"] = 1.0
    graph()
    assert [parameter.item() for parameter in model.parameters()] == [-1, -4, -4]
    np.testing.assert_array_equal(run.lrs, [[1, np.nan, np.nan], [1, 2, np.nan], [1, 2, 4]])


def test_shapes_dtypes_and_python_scalars_each_compile_once():
    graph = FunctionGraph(lambda x, factor: x * factor)
    traces = compilations(graph)
    calls = [([1], 2), ([1], 2.0), ([1, 1], 2), ([1.0], 2)]
    results = [graph(*call) for call in calls * 2]
    assert bits(results) == bits([flow.tensor(x) * factor for x, factor in calls * 2])
    assert len(traces) == len(calls)


def test_switching_back_or_editing_other_models_does_not_compile():
    graph = full_graph()
    traces = compilations(graph)
    with warnings.catch_warnings(action="error"):
        for step in range(8):
            graph.model.train(mode=step % 2 == 0)
            nn.Linear(1, 1).eval()
            graph(*batch())
    assert len(traces) == 2


@pytest.mark.filterwarnings("ignore:This graph compiles again")
def test_the_cache_drops_the_least_recently_used_step():
    graph = FunctionGraph(lambda x: x + 1)
    traces = compilations(graph)
    for size in range(2, CACHE_SIZE + 3):
        graph(np.ones(1))
        graph(np.ones(size))
    graph(np.ones(1))
    assert len(traces) == CACHE_SIZE + 2
    graph(np.ones(2))
    assert len(traces) == CACHE_SIZE + 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda graph, n: graph(np.ones(n), 1), "shapes or dtypes keep changing"),
        (lambda graph, n: graph(np.ones(1), n), "a Python argument keeps changing"),
        (lambda graph, n: (setattr(graph, "epoch", n), graph(np.ones(1), 1)), "graph.epoch keeps"),
    ],
)
def test_compiling_on_call_after_call_warns_once_with_the_cause(call, cause):
    graph = FunctionGraph(lambda x, factor: x * factor)
    with pytest.warns(UserWarning, match=cause) as caught:
        for number in range(1, 9):
            call(graph, number)
    assert len(caught) == 1


def test_a_numpy_scalar_is_data():
    graph = FunctionGraph(lambda factor: factor * 2)
    traces = compilations(graph)
    assert [graph(np.float64(n)).item() for n in range(3)] == [0, 2, 4] and len(traces) == 1


@pytest.mark.parametrize("is_attribute", [True, False])
def test_the_module_and_all_graphs_see_the_same_weights(is_attribute, device):
    trainer, (x, y) = classifier(amp=None), batch()
    model, start = trainer.model, trainer.model.state_dict()
    predict = FunctionGraph(lambda x: model(x), **({"model": model} if is_attribute else {}))
    edits = [
        lambda: trainer(x, y),
        lambda: model.load_state_dict(start),
        lambda: nn.init.ones_(model.fc1.weight),
        lambda: model.to(device),
        lambda: trainer(x, y),
        lambda: model.half().float(),
        lambda: trainer(x, y),
        lambda: setattr(model.fc2, "bias", nn.Parameter(flow.ones(3, device=device))),
    ]
    for edit in edits:
        edit()
        given = x if is_attribute else flow.tensor(x, device=trainer.device)
        np.testing.assert_allclose(predict(given).numpy(), model(x).numpy(), rtol=1e-5, atol=1e-6)


def test_results_are_not_overwritten_by_later_calls(device):
    model = weights(device, w=[0.0])
    graph = minimizing(lambda: model.w.sum(), model, flow.optim.SGD(model.parameters(), lr=1.0))
    assert [loss.item() for loss in [graph() for _ in range(3)]] == [0, -1, -2]
