import cProfile
import gc
import inspect
import sys
import tracemalloc

import numpy as np
import pytest

import amptutor as flow
from amptutor.frontend import tracing
from tests.engine import FunctionGraph, minimizing, weights


def chain(length):
    """A half chain between two matmuls, so that the colors travel its whole length."""
    model = weights(w=[[1.0]])

    def loss_fn(x):
        x = x @ model.w
        for position in range(length):
            x = x.relu() if position % 2 else x * 1.0
        return (x @ model.w).sum()

    sgd = flow.optim.SGD(model.parameters(), lr=0.125)
    return minimizing(loss_fn, model, sgd, amp=flow.float16)


def work_of_first_call(length):
    """Counts calls of Python and C functions, with room for only a shallow stack."""
    graph, limit = chain(length), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(context=0)) + 150)
    try:
        with cProfile.Profile() as profile:
            assert graph([[1.0]]).item() == 1
    finally:
        sys.setrecursionlimit(limit)
    assert graph.model.w.item() == 0.75
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("length", [100, pytest.param(2500, marks=pytest.mark.slow)])
def test_compiling_a_chain_takes_linear_work_and_no_recursion(length):
    chain(10)([[1.0]])  # Fills the caches and imports that every compilation shares.
    assert work_of_first_call(8 * length) < 8.4 * work_of_first_call(length)


def test_eager_backward_does_not_recurse():
    x = y = flow.ones(1, requires_grad=True)
    for _ in range(3 * sys.getrecursionlimit()):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


@pytest.mark.parametrize("limit", [1000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_an_endless_build_is_stopped_at_the_limit(limit, monkeypatch):
    assert tracing.MAX_NODES == 200_000
    monkeypatch.setattr(tracing, "MAX_NODES", limit)
    with pytest.raises(flow.GraphError, match=f"more than {limit:,} ops.*outside build"):
        chain(10**12)([[1.0]])


def test_too_many_accumulation_steps_are_refused_before_they_are_unrolled():
    graph = chain(100)
    graph.config.set_gradient_accumulation_steps(2000)
    with pytest.raises(flow.GraphError, match="more than 200,000 ops"):
        graph(np.ones((2000, 1)))


def test_a_step_that_needs_more_memory_than_there_is_is_refused(device):
    graph = FunctionGraph(lambda x: x @ x.T)
    with pytest.raises(flow.DeviceError, match="GiB.*smaller batch"):
        graph(flow.ones(2**21, 1, device=device))


@pytest.mark.parametrize("steps", [400, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernels", ["numpy", "numba"])  # "auto" would load the second midway.
def test_a_long_run_grows_only_by_the_recording(steps, kernels):
    flow.config.cpu_kernels = kernels
    model, x = weights(w=[1.0]), np.ones(1)
    sgd = flow.optim.SGD(model.parameters())
    graph = minimizing(lambda x: x @ model.w, model, sgd, scaler=flow.amp.GradScaler())
    run = flow.record(graph)
    graph(x)

    def memory_after(calls):
        for _ in range(calls):
            graph(x)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(50)
        growth = memory_after(steps) - before
    finally:
        tracemalloc.stop()
    row = 8 * 8 + 1  # Eight numbers and a flag. Arrays keep up to a sixteenth in reserve.
    assert len(run) == steps + 51 and growth < steps * row * 1.07 + 4096
