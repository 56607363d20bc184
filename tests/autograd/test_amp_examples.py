"""PyTorch's AMP examples give PyTorch's numbers, with only the import changed."""

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.autograd import programs
from tests.engine import FunctionGraph


def assert_same_training(actual, expected):
    start = programs.values(programs.make_model(flow))
    assert np.abs(expected[0][: start.size] - start).max() > 0.01
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=3e-4)
    assert actual[1] == expected[1]


@pytest.mark.parametrize("program", programs.ALL, ids=lambda program: program.__name__)
def test_an_eager_example(program, device):
    assert_same_training(program(flow, device), program(torch, "cpu"))


def train_in_a_graph(step, device, policy):
    model = programs.make_model(flow, device)
    scaler = flow.amp.GradScaler(device, init_scale=2.0**19, growth_interval=3)
    graph = FunctionGraph(
        lambda x, y: step(model, scaler, x, y), model=model, amp=flow.float16, policy=policy
    )
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
    graph.set_grad_scaler(scaler)
    for x, y in programs.batches(flow, device):
        graph(x, y)
    return programs.values(model), scaler.get_scale()


@pytest.mark.parametrize("policy", ["pytorch", "default"])
def test_the_scaled_penalty_inside_build(policy, device):
    actual = train_in_a_graph(lambda *args: programs.penalized_step(flow, *args), device, policy)
    assert_same_training(actual, programs.scaled_penalty(torch, "cpu"))


@pytest.mark.parametrize("policy", ["pytorch", "default"])
def test_custom_functions_inside_build(policy, device):
    def step(model, scaler, x, y):
        programs.through_functions(flow, model, x, y).backward()

    actual = train_in_a_graph(step, device, policy)
    assert_same_training(actual, programs.custom_functions(torch, "cpu"))


def product_dtype():
    return (flow.ones(2, 2) @ flow.ones(2, 2)).dtype


@pytest.mark.parametrize(
    ("region", "dtype"),
    [
        (lambda: flow.autocast("cuda"), flow.float16),
        (lambda: flow.autocast("cpu"), flow.bfloat16),
        (lambda: flow.amp.autocast("cuda", flow.bfloat16, True, False), flow.bfloat16),
        (lambda: flow.autocast("cuda", dtype=flow.float32), flow.float32),
        (lambda: flow.autocast(device_type="cuda", enabled=False), flow.float32),
        (lambda: flow.cuda.amp.autocast(), flow.float16),
        (lambda: flow.cuda.amp.autocast(False), flow.float32),
        (lambda: flow.cuda.amp.autocast(dtype=flow.bfloat16), flow.bfloat16),
    ],
)
def test_the_spellings_of_autocast(region, dtype):
    with region():
        assert product_dtype() is dtype
        assert flow.is_autocast_enabled() == dtype.is_half
    assert region()(product_dtype)() is dtype
    assert product_dtype() is flow.float32


def test_a_disabled_autocast_casts_nothing():
    half = flow.ones(2, 2).half()
    with flow.autocast("cuda", dtype=flow.bfloat16), flow.autocast("cuda", enabled=False):
        assert (half @ half).dtype is half.sum().dtype is flow.float16
        with flow.autocast("cuda"):
            assert product_dtype() is flow.get_autocast_dtype("cuda") is flow.bfloat16
    with flow.autocast("cuda", dtype=flow.float32):
        assert (half @ half).dtype is flow.float32


def test_autocast_in_a_graph_without_amp_warns():
    graph = FunctionGraph(flow.autocast("cuda")(lambda x: x @ x))
    with pytest.warns(UserWarning, match="AMP is off for this graph"):
        graph(flow.ones(2, 2))


def test_autocast_takes_a_graphs_dtype_by_default():
    graph = FunctionGraph(flow.autocast("cuda")(lambda x: x @ x), amp=flow.bfloat16)
    assert graph.explain(flow.ones(2, 2)).ops[0].dtype is flow.bfloat16


@pytest.mark.parametrize(
    "make",
    [
        lambda: flow.amp.GradScaler("cuda", 8.0),
        lambda: flow.amp.GradScaler("cpu", init_scale=8.0),
        lambda: flow.amp.GradScaler(torch.device("cuda:0"), 8.0),
        lambda: flow.amp.GradScaler(device="cuda", init_scale=8.0),
        lambda: flow.cuda.amp.GradScaler(8.0, 2.0, 0.5, 2000, True),
    ],
)
def test_the_spellings_of_the_scaler(make):
    assert make().get_scale() == 8


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda: flow.autocast("tpu"), ValueError, "must be 'cuda' or 'cpu'"),
        (lambda: flow.autocast(print), TypeError, "needs parentheses"),
        (lambda: flow.autocast("cuda", enabled="no"), TypeError, "True or False"),
        (lambda: flow.amp.custom_fwd(cast_inputs=flow.int32), TypeError, "floating dtype"),
        (lambda: flow.amp.custom_fwd(print)(1), TypeError, "first argument is ctx"),
        (lambda: flow.nn.utils.clip_grad_value_([], -1), ValueError, "at least 0"),
        (lambda: flow.cuda.memory_allocated("cpu"), ValueError, "Expected a GPU"),
    ],
)
def test_mistakes(mistake, kind, text):
    with pytest.raises(kind, match=text):
        mistake()


def test_without_a_gpu_there_is_nothing_to_wait_for_or_to_count(monkeypatch):
    monkeypatch.setattr(flow.cuda, "is_available", lambda: False)
    flow.cuda.synchronize()
    flow.cuda.empty_cache()
    flow.cuda.reset_peak_memory_stats()
    assert flow.cuda.memory_allocated() == flow.cuda.max_memory_allocated() == 0
