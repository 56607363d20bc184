"""Attention that never writes its scores must round, and overflow, where the CPU's does."""

import numpy as np
import pytest

import amptutor as flow
from amptutor.backends.cuda import planning
from amptutor.formats.dtypes import bfloat16, float16


@pytest.fixture
def fused_launches(monkeypatch):
    planned, plan = [], planning.plan_attention

    def recording(kernel, uses_tensor_cores):
        planned.append(kernel)
        return plan(kernel, uses_tensor_cores)

    monkeypatch.setattr(planning, "plan_attention", recording)
    return planned


def operands(*, batch=(2,), targets=70, sources=133, width=16, value_width=24):
    generator = np.random.default_rng(seed=0)
    shapes = [(targets, width), (sources, width), (sources, value_width), (targets, value_width)]
    return [generator.normal(size=(*batch, *shape)) for shape in shapes]


def attend(device, dtype, arrays, *, mask=None, **options):
    """The result, and the gradients of query, key and value, from one graph."""

    class Attention(flow.nn.Graph):
        def build(self, query, key, value, grad, mask):
            inputs = [x.requires_grad_() for x in (query, key, value)]
            result = flow.nn.functional.scaled_dot_product_attention(*inputs, mask, **options)
            return result, *flow.autograd.grad(result, inputs, grad)

    flow.manual_seed(0)
    tensors = [flow.tensor(x, dtype=dtype, device=device) for x in arrays]
    mask = None if mask is None else flow.tensor(mask, device=device)
    return [x.float().numpy() for x in Attention()(*tensors, mask)]


def assert_like_the_cpu(dtype, arrays, **options):
    found, expected = (attend(device, dtype, arrays, **options) for device in ("cuda", "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        largest = np.max(np.abs(theirs), where=np.isfinite(theirs), initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2 * dtype.format.epsilon * largest)
        # Another order of summing changes few elements. Another rounding point changes a third.
        assert np.mean((ours == theirs) | np.isnan(theirs)) > 0.9
    return found


@pytest.mark.slow
def test_ragged_causal_attention_and_its_overflows(fused_launches):
    query, key, value, grad = operands()
    assert_like_the_cpu(float16, [query, key, value, grad], is_causal=True)
    assert len(fused_launches) == 7

    # Scores far beyond float16's range do no harm,
    result, *_ = assert_like_the_cpu(
        float16, [query * 300, key * 300, value, 0 * grad], is_causal=True
    )
    assert np.isfinite(result).all()
    # but their gradient is rounded to it,
    arrays = [query / 100, key / 100, value * 100, grad * 10000]
    _, of_query, _, _ = assert_like_the_cpu(float16, arrays, is_causal=True)
    assert 0 < np.isfinite(of_query).mean() < 1
    # and a mask does not hide an infinite value.
    value[0, -1, 3] = np.inf
    result, *_ = assert_like_the_cpu(float16, [query, key, value, grad], is_causal=True)
    assert np.isnan(result[0, :, 3]).all() and np.isfinite(result[1]).all()


@pytest.mark.slow
def test_a_boolean_mask_with_dropout_and_wide_odd_heads(fused_launches):
    arrays = operands(batch=(2, 3), targets=65, sources=66, width=33, value_width=71)
    mask = np.random.default_rng(seed=1).random(size=(2, 1, 65, 66)) < 0.7
    mask[0, 0, 5] = False
    result, *_ = assert_like_the_cpu(bfloat16, arrays, mask=mask, dropout_p=0.25)
    assert len(fused_launches) == 7 and not result[0, :, 5].any()


def test_an_eager_call_is_fused_too(fused_launches):
    query, key, value, _ = operands(targets=71)

    def call(device):
        tensors = (flow.tensor(x, dtype=float16, device=device) for x in (query, key, value))
        return flow.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True).numpy()

    np.testing.assert_allclose(call("cuda"), call("cpu"), rtol=0, atol=4e-3)
    assert len(fused_launches) == 3
