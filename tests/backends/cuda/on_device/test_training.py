"""Training through the public API, against the CPU."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import amptutor as flow
from amptutor import doctor
from tests.backends.cuda.launch_plans import DIGITS, make_graph
from tests.engine import FunctionGraph


def weights(graph):
    return np.concatenate([p.numpy().ravel() for p in graph.model.parameters()])


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_fifty_steps_with_overflows_follow_the_cpu(dtype):
    found, expected = (doctor.train(device, dtype=dtype, steps=50) for device in ("cuda", "cpu"))
    assert np.flatnonzero(found.skipped).tolist() == [3, 4, 19, 20, 35, 36]
    assert len(set(found.loss_scale)) > 2 and len(set(found.lr)) > 2
    for field in ("step", "updates", "skipped", "loss_scale", "next_loss_scale", "lr"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))
    tolerance = doctor.LOSS_TOLERANCE[dtype]
    np.testing.assert_allclose(found.loss, expected.loss, rtol=0, atol=tolerance)
    assert found.loss[-5:].mean() < found.loss[:5].mean() / 2


def test_a_returned_loss_stays_valid():
    graph = make_graph()
    run = flow.record(graph)
    losses = [graph(x, y) for x, y in DIGITS.batches(batch_size=32, steps=10)]
    graph.flush()
    assert [loss.item() for loss in losses] == run.loss.tolist()


def test_a_bad_label_raises_and_changes_no_weight():
    graph = make_graph()
    before = weights(graph)
    with pytest.raises(ValueError, match="12"):
        graph(DIGITS.x[:32], np.full(shape=32, fill_value=12))
        graph.flush()
    np.testing.assert_array_equal(weights(graph), before)
    graph(DIGITS.x[:32], DIGITS.y[:32])
    assert (weights(graph) != before).any()


def test_two_threads_train_as_if_alone():
    def train(graph):
        for x, y in DIGITS.batches(batch_size=32, steps=10):
            graph(x, y)
        return weights(graph)

    alone = [train(make_graph(seed=seed)) for seed in (1, 2)]
    with ThreadPoolExecutor(max_workers=2) as pool:
        together = list(pool.map(train, [make_graph(seed=seed) for seed in (1, 2)]))
    np.testing.assert_array_equal(together, alone)


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(flow.DeviceError, match="cuda.*cpu|cpu.*cuda"):
        flow.ones(3, device="cuda") + flow.ones(3, device="cpu")


def test_tensors_cross_to_cupy_and_back():
    ours = flow.arange(6, device="cuda").reshape(2, 3).half()
    theirs = cupy.from_dlpack(ours)
    assert theirs.get().tolist() == [[0, 1, 2], [3, 4, 5]]
    back = flow.from_dlpack(theirs.T)
    assert (back.device, back.dtype) == ("cuda", flow.float16)
    assert back.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_statistics_count_subnormals_despite_flush_to_zero(dtype):
    def statistics(device):
        graph, seen = FunctionGraph(lambda x: x.reshape(2, 3)), []
        graph.register_tensor_hook(lambda step, stats: seen.extend(stats))
        graph(flow.tensor([0, 2.0**-133, -(2.0**-127), 2.0**-126, 1, np.inf], dtype, device))
        graph.flush()
        return seen[0]

    found, expected = statistics("cuda"), statistics("cpu")
    assert (found.zeros, found.subnormals, found.min_abs) == (1, 2, 2.0**-133)
    np.testing.assert_array_equal(found.histogram, expected.histogram)
