"""Maxout against Paddle's recorded results, and exact in half at full size."""

import json
from pathlib import Path

import numpy as np
import pytest

import amptutor as flow

PADDLE = json.loads((Path(__file__).parents[1] / "reference" / "maxout_paddle.json").read_text())


def run(x, upstream, *, groups, axis, dtype, device):
    x = flow.tensor(x, dtype=dtype, device=device, requires_grad=True)
    y = flow.nn.Maxout(groups=groups, axis=axis)(x)
    y.backward(gradient=flow.tensor(upstream, dtype=dtype, device=device))
    assert y.dtype is x.grad.dtype is dtype
    return y.float().numpy(), x.grad.float().numpy()


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float32], ids=str)
@pytest.mark.parametrize("case", PADDLE["cases"], ids=lambda case: case["name"])
def test_equals_paddle(case, dtype, device):
    y, dx = run(
        case["x"], case["dy"], groups=case["groups"], axis=case["axis"], dtype=dtype, device=device
    )
    np.testing.assert_array_equal(y, case["y"])
    np.testing.assert_array_equal(dx, case["dx"])


@pytest.mark.parametrize(
    ("dtype", "axis"),
    [
        (flow.float16, 1),
        pytest.param(flow.bfloat16, 1, marks=pytest.mark.slow),
        pytest.param(flow.float16, 3, marks=pytest.mark.slow),
        pytest.param(flow.bfloat16, 3, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_half_is_exact_at_full_size(dtype, axis, device):
    rng = np.random.default_rng(0)

    def draw(shape):
        values = rng.standard_normal(shape, dtype=np.float32)
        return values.astype(dtype.numpy).astype(np.float32)

    x, upstream = draw((32, 12, 128, 128)), draw((32, 6, 128, 128))
    first, second = x[:, 0::2], x[:, 1::2]
    assert (first == second).any(), "There should be ties, which go to the first."
    dx = np.empty_like(x)
    dx[:, 0::2] = np.where(first >= second, upstream, 0)
    dx[:, 1::2] = np.where(first >= second, 0, upstream)

    given = (np.moveaxis(array, 1, axis) for array in (x, upstream))
    results = run(*given, groups=2, axis=axis, dtype=dtype, device=device)
    for actual, expected in zip(results, (np.maximum(first, second), dx), strict=True):
        assert np.array_equal(np.moveaxis(actual, axis, 1), expected)
