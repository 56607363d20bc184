"""Batch norm's running statistics in a graph, where they are bookkeeping beside one op."""

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import nn
from tests.layers.counterparts import assert_same_state, copy_weights

BATCHES = np.random.default_rng(0).normal(2, 3, (3, 4, 2, 5, 5)).astype(np.float32)
LABELS = np.array([0, 1, 2, 0])


def network(nn, *, momentum=0.1):
    norm = nn.BatchNorm2d(num_features=2, momentum=momentum)
    convolve = (nn.Conv2d(in_channels=2, out_channels=2, kernel_size=2) for _ in range(2))
    head = nn.Linear(in_features=18, out_features=3)
    # The norm runs twice a step, and each time moves its statistics.
    return nn.Sequential(next(convolve), norm, next(convolve), norm, nn.Flatten(), head)


def train_graph(model, **settings):
    sgd = flow.optim.SGD(model.parameters(), lr=0.01)
    return nn.TrainGraph(model, loss_fn=nn.functional.cross_entropy, optimizer=sgd, **settings)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(("amp", "tolerance"), [(None, 1e-5), (flow.float16, 5e-3)], ids=str)
def test_a_graph_tracks_what_pytorch_tracks(momentum, amp, tolerance, device):
    ours, theirs = network(nn, momentum=momentum).to(device), network(torch.nn, momentum=momentum)
    copy_weights(ours, theirs)
    graph, sgd = train_graph(ours, amp=amp), torch.optim.SGD(theirs.parameters(), lr=0.01)
    for x in BATCHES:
        graph(x, LABELS)
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(LABELS)).backward()
        sgd.step()
    assert ours[1].num_batches_tracked.item() == 6
    assert_same_state(ours, theirs, tolerance=tolerance)


def test_it_is_one_half_op_whose_parameters_are_not_cast():
    plan = train_graph(network(nn), amp=flow.float16).explain(BATCHES[0], LABELS)
    in_norm = [(op.op, op.dtype) for op in plan.ops if op.module == "model.1"]
    assert in_norm == [("batch_norm", flow.float16)] * 2
    assert not [cast for cast in plan.casts if cast.source.startswith("model.1")]


def test_a_skipped_step_leaves_the_statistics_alone(device):
    model = network(nn).to(device)
    graph = train_graph(model, amp=flow.float16, scaler=flow.amp.GradScaler(init_scale=8.0))
    graph(BATCHES[0], LABELS)
    before = model.state_dict()
    graph(BATCHES[1] * 1e5, LABELS)
    assert before["1.num_batches_tracked"].item() == 2
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), before[name].numpy(), err_msg=name)


def test_the_function_moves_the_buffers_that_it_is_given(device):
    layer = nn.BatchNorm1d(num_features=1).to(device)
    x = flow.tensor([[1.0], [5.0]], device=device)
    nn.functional.batch_norm(x, layer.running_mean, layer.running_var, training=True, momentum=0.5)
    assert (layer.running_mean.item(), layer.running_var.item()) == (1.5, 4.5)
    layer.reset_parameters()
    assert (layer.running_mean.item(), layer.running_var.item()) == (0, 1)


def test_a_refused_batch_changes_nothing():
    layer = nn.BatchNorm2d(num_features=3, affine=False)
    with pytest.raises(ValueError, match=r"expected shape \(N, C, H, W\)"):
        layer(flow.ones(4, 3))
    with pytest.raises(ValueError, match="running_mean of shape"):
        layer(flow.ones(4, 2, 2, 2))
    assert layer.num_batches_tracked.item() == 0


def test_a_mean_far_beyond_the_spread_does_not_cancel(device):
    x = (1000 + np.random.default_rng(seed=0).normal(size=(4096, 3)) / 8).astype(np.float32)
    layer = nn.BatchNorm1d(num_features=3, momentum=1.0).to(device)
    layer(x)
    expected = x.var(axis=0, ddof=1, dtype=np.float64)
    np.testing.assert_allclose(layer.running_var.numpy(), expected, rtol=1e-4)
