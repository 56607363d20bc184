"""What the table cannot ask PyTorch about: the ops that draw random numbers."""

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor.nn import functional as F
from tests.ops.graphs import FunctionGraph


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float32], ids=str)
def test_dropout_scales_what_it_keeps_and_so_does_its_gradient(dtype, device):
    x = flow.full((200, 200), 3.0, dtype=dtype, device=device, requires_grad=True)
    y = F.dropout(x, p=0.25)
    y.backward(gradient=x.detach())
    values = y.float().numpy()
    assert y.dtype is dtype
    assert set(np.unique(values)) == {0, 4}
    assert (values == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(x.grad.float().numpy(), values)


def test_masks_differ_by_op_and_step_but_not_by_dtype(device):
    def masks(dtype):
        flow.manual_seed(1)
        graph = FunctionGraph(lambda x: [F.dropout(x, p=0.5) > 0, F.dropout(x, p=0.5) > 0])
        x = flow.ones(4000, dtype=dtype, device=device)
        return np.array([mask.numpy() for _ in range(2) for mask in graph(x)])

    drawn = masks(flow.float32)
    assert np.abs(np.corrcoef(drawn) - np.eye(4)).max() < 0.06
    np.testing.assert_array_equal(masks(flow.float16), drawn)


@pytest.mark.parametrize(
    ("draw", "quantiles"),
    [(flow.rand, [0.025, 0.25, 0.5, 0.975]), (flow.randn, [-1.96, -0.674, 0, 1.96])],
    ids=["rand", "randn"],
)
def test_distributions(draw, quantiles, device):
    graph = FunctionGraph(lambda x: draw(40_000) + x)
    for values in (draw(40_000, device=device), graph(flow.zeros(1, device=device))):
        shares = [(values.numpy() < bound).mean() for bound in quantiles]
        assert shares == pytest.approx([0.025, 0.25, 0.5, 0.975], abs=0.01)


def test_randint_is_uniform_and_a_graph_draws_anew(device):
    graph = FunctionGraph(lambda x: flow.randint(-2, 3, (20_000,)) + x)
    zero = flow.zeros(1, dtype=flow.int64, device=device)
    draws = [flow.randint(-2, 3, (20_000,), device=device), graph(zero), graph(zero)]
    for values in draws:
        assert values.dtype is flow.int64
        assert np.bincount(values.numpy() + 2) / 20_000 == pytest.approx([0.2] * 5, abs=0.015)
    assert (draws[1] == draws[2]).float().mean().item() == pytest.approx(0.2, abs=0.015)


def test_attention_uses_one_dropout_mask_forward_and_backward(device):
    rng = np.random.default_rng(0)
    # With the identity as values, the result is the weights, and shows which were dropped.
    arrays = [rng.standard_normal((2, 30, 4)), rng.standard_normal((2, 20, 4)), np.eye(20)]
    upstream = rng.standard_normal((2, 30, 20))
    ours = [flow.tensor(array, device=device, requires_grad=True) for array in arrays]
    result = F.scaled_dot_product_attention(*ours, dropout_p=0.25)
    result.backward(gradient=flow.tensor(upstream, device=device))
    kept = result.numpy() != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.05)

    query, key, value = theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = ((query @ key.mT / 2).softmax(dim=-1) * torch.tensor(kept) / 0.75) @ value
    expected.backward(torch.tensor(upstream))
    np.testing.assert_allclose(result.numpy(), expected.detach(), atol=1e-12)
    for actual, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual.grad.numpy(), wanted.grad, atol=1e-12)
