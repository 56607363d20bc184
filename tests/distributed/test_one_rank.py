"""The pass and the settings, in a process that no mpiexec has started."""

import sys

import numpy as np
import pytest

import amptutor as flow
from amptutor.ranks.world import world
from amptutor.support import config
from tests.distributed.programs import parallel
from tests.engine import FunctionGraph, batch, bits, classifier, compilations, full_graph


def test_the_script_runs_as_one_rank_without_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(world, "is_joined", False)
    flow.distributed.init()
    assert (flow.distributed.rank(), flow.distributed.world_size()) == (0, 1)
    flow.distributed.barrier()
    states = []
    for mode in (False, True):
        flow.manual_seed(0)
        graph = full_graph()
        graph.config.enable_data_parallel(mode=mode)
        for step in range(12):
            if step == 9:
                graph.inject_overflow()
            graph(*batch(seed=step))
        states.append(graph.state_dict())
    assert bits(states[0]) == bits(states[1]) and states[0]["graph.counters"]["updates"] > 3


def test_one_flat_float32_all_reduce_comes_before_the_finite_check():
    graph = parallel(classifier(scaler=flow.amp.GradScaler()))
    nodes = {node.name: node for node in graph.explain(*batch()).stages["train_step"]}
    (reduced,) = (node for node in nodes.values() if node.op == "all_reduce")
    gradients = sum(parameter.numel() for parameter in graph.model.parameters())
    assert (reduced.dtype, reduced.shape) == (flow.float32, (gradients + 2,))  # loss and flag

    check = next(node for node in nodes.values() if node.op == "isfinite")
    seen, waiting = set(), [check.name]
    while waiting:
        if (name := waiting.pop()) not in seen and name != reduced.name:
            waiting += nodes[name].inputs
        seen.add(name)
    assert reduced.name in seen and all(nodes[name].phase != "backward" for name in seen)


def test_the_drawing_shows_it_and_still_names_the_gradients():
    graph = classifier(scaler=flow.amp.GradScaler())
    assert "all_reduce" not in graph.explain(*batch()).draw(stage="train_step").svg()
    svg = parallel(graph).explain(*batch()).draw(stage="train_step").svg()
    assert "all_reduce" in svg and "∂ weight" in svg and "∂ parameter" not in svg


def test_the_switch_takes_effect_at_the_next_call():
    graph = classifier()
    traces = compilations(graph)
    graph(*batch())
    parallel(graph)(*batch())
    assert len(traces) == 2 and "data_parallel=True" in repr(graph.config)


def test_a_graph_that_does_not_train_says_that_the_switch_is_idle():
    with pytest.warns(UserWarning, match="enable_data_parallel has no effect"):
        parallel(FunctionGraph(lambda x: x + 1))(np.ones(2))


def test_a_diagnosis_needs_no_other_rank():
    graph = parallel(classifier(scaler=flow.amp.GradScaler(init_scale=2.0**10)))
    assert flow.diagnose(graph, *batch()).verdict == "healthy"


def test_with_no_argument_the_compute_stream_is_turned_on(monkeypatch):
    assert world.uses_compute_stream is False
    monkeypatch.setattr(world, "uses_compute_stream", False)
    flow.boxing.nccl.enable_use_compute_stream()
    assert world.uses_compute_stream is True


def test_the_switches_take_only_flags():
    for switch in (
        flow.boxing.nccl.enable_use_compute_stream,
        classifier().config.enable_data_parallel,
    ):
        with pytest.raises(TypeError, match="mode"):
            switch("off")


def test_ranks_on_one_machine_share_its_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(config.os, "cpu_count", lambda: 8)
    monkeypatch.setattr(config.os, "sched_getaffinity", lambda _: range(8), raising=False)
    untouched, chosen = config.Config(), config.Config()
    chosen.cpu_threads = 5
    for settings in (untouched, chosen):
        settings._share_cores(processes=4)
    assert (untouched.cpu_threads, chosen.cpu_threads) == (2, 5)
