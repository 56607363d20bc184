"""A compilation is a value: any earlier stage can be taken up again, and nothing else changes."""

from dataclasses import replace

import pytest

import amptutor as flow
from amptutor.compiler import pipeline
from amptutor.compiler.pipeline import resume

X = flow.ones(2, 4)


@pytest.fixture
def graph():
    model = flow.nn.Sequential(flow.nn.Linear(4, 4), flow.nn.ReLU())
    adam = flow.optim.Adam(model.parameters())
    warmup = flow.optim.lr_scheduler.WarmUpLR(flow.optim.lr_scheduler.StepLR(adam, step_size=2))
    loss_fn, scaler = flow.nn.functional.mse_loss, flow.amp.GradScaler()
    return flow.nn.TrainGraph(model, loss_fn, adam, lr_sch=warmup, scaler=scaler, amp=flow.float16)


def test_an_earlier_stage_gives_the_same_step_whatever_was_edited_since(graph):
    first = graph.explain(X, X)._step.compilation
    bound = dict(first.at("prune").bindings.tensors)
    optimizer = graph._parts.optimizations[0].optimizer
    optimizer.param_groups[0]["eps"], optimizer._schedule.scheduler.gamma = 0.5, 0.9
    again = resume(first.at("prune"), "update")
    assert again.program.nodes == first.program.nodes
    assert first.at("prune").bindings.tensors.keys() == bound.keys()
    assert optimizer.state == {}


def test_a_variant_is_what_a_graph_with_those_settings_compiles(graph):
    variant = graph.explain(X, X)._step.compilation.at("prune", amp_dtype=flow.bfloat16)
    graph.config.enable_amp(True, dtype=flow.bfloat16)
    expected = graph.explain(X, X).stages["train_step"]
    found = resume(variant, "update").program.nodes
    assert [(n.name, n.dtype) for n in found] == [(n.name, n.dtype) for n in expected]


def test_a_pass_that_loses_a_kernel_is_caught(graph, monkeypatch):
    def lossy(lowered):
        plan = lowered.launch_plan
        return replace(lowered, launch_plan=plan.with_kernels(plan.kernels[1:]))

    monkeypatch.setitem(pipeline.STAGES, "fuse", pipeline.Pass(lossy))
    with pytest.raises(flow.GraphError, match="'fuse' made a broken program"):
        graph(X, X)


def test_a_diagnosis_carries_the_warnings_of_the_trace(graph):
    tied = graph.model[0].weight.T
    graph.loss_fn = lambda y, target: (y @ tied).mean()
    with pytest.warns(UserWarning, match="computed from trainable tensors outside"):
        explained = graph.explain(X, X).warnings
    assert flow.diagnose(graph, X, X).warnings == explained
