"""Rounding is checked against its definition, on every half value and between each two."""

import numpy as np
import pytest

import amptutor as flow
from tests.engine import HALVES, FunctionGraph


def grid(dtype):
    """The finite values from 0 up, then the power of two that stands for infinity."""
    with np.errstate(invalid="ignore"):
        values = np.arange(2**15, dtype=np.uint16).view(dtype.numpy).astype(np.float64)
    finite = values[np.isfinite(values)]
    return np.append(finite, 2 * finite[-1] - finite[-2])


def cases(dtype):
    """Each value, each midpoint, and the float32 just below and above that midpoint."""
    points = grid(dtype)
    below, above = points[:-1], np.append(points[1:-1], np.inf)
    middle = ((points[:-1] + points[1:]) / 2).astype(np.float32)
    even = np.where(np.arange(len(below)) % 2 == 0, below, above)
    given = [
        below,
        np.nextafter(middle, np.float32(0)),
        middle,
        np.nextafter(middle, np.float32(np.inf)),
    ]
    given = np.concatenate([*given, [np.finfo(np.float32).max, np.inf]]).astype(np.float32)
    expected = np.concatenate([below, below, even, above, [np.inf, np.inf]]).astype(np.float32)
    return np.concatenate([given, -given]), np.concatenate([expected, -expected])


WAYS = {
    "on upload": lambda x, dtype, device: flow.tensor(x, dtype=dtype, device=device).float(),
    "in an eager cast": lambda x, dtype, device: flow.tensor(x, device=device).to(dtype).float(),
    "in a graph": lambda x, dtype, device: FunctionGraph(lambda x: x.to(dtype).float())(
        flow.tensor(x, device=device)
    ),
    "in AMP's casts": lambda x, dtype, device: FunctionGraph(flow.amp.white_identity, amp=dtype)(
        flow.tensor(x, device=device)
    ),
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_every_value_and_midpoint_rounds_to_nearest_even(way, dtype, device):
    given, expected = cases(dtype)
    if device != "cpu":  # Kernels flush float32's own subnormals, which only bfloat16 shares.
        is_normal = np.abs(given) >= np.finfo(np.float32).tiny
        given, expected = given[is_normal], expected[is_normal]
    found = WAYS[way](given, dtype, device).numpy()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_all_65536_patterns_survive_a_round_trip(dtype):
    patterns = np.arange(2**16, dtype=np.uint16)
    back = flow.tensor(patterns.view(dtype.numpy)).float().to(dtype).numpy()
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(patterns.view(dtype.numpy))
        np.testing.assert_array_equal(np.isnan(back), is_nan)
    np.testing.assert_array_equal(back.view(np.uint16)[~is_nan], patterns[~is_nan])


def run(function, mode, *inputs):
    return (function if mode == "eager" else FunctionGraph(function))(*inputs).tolist()


@pytest.mark.parametrize("mode", ["eager", "graph"])
class TestHalfArithmetic:
    def test_an_op_accumulates_in_float32_and_rounds_once(self, mode, device):
        ones = flow.ones(4096, dtype=flow.float16, device=device)
        assert run(flow.sum, mode, ones) == 4096  # A half accumulator sticks at 2048.
        assert run(flow.matmul, mode, ones, ones) == 4096

    def test_a_sum_overflows_where_the_mean_does_not(self, mode, device):
        ones = flow.ones(256, 256, dtype=flow.float16, device=device)
        assert (run(flow.sum, mode, ones), run(flow.mean, mode, ones)) == (np.inf, 1)

    def test_each_op_of_a_chain_keeps_its_rounding(self, mode, device):
        x = flow.tensor([60000, 2048], dtype=flow.float16, device=device)
        assert run(lambda x: x * 2 / 2, mode, x) == [np.inf, 2048]
        assert run(lambda x: x + 1 + 1, mode, x) == [60000, 2048]

    def test_a_python_scalar_stays_float32_but_a_constant_is_rounded(self, mode, device):
        x = flow.tensor([2.0**-10], dtype=flow.float16, device=device)
        assert run(lambda x: x * 2.0**20, mode, x) == [1024]
        assert run(lambda x: x * flow.full_like(x, 2.0**20), mode, x) == [np.inf]
        assert run(lambda x: x.masked_fill(x > 0, -1e9), mode, x) == [-np.inf]

    def test_a_cast_down_and_up_is_never_removed(self, mode, device):
        x = flow.tensor([1e5, 1e-8, 1.0001], device=device)
        assert run(lambda x: x.half().float(), mode, x) == [np.inf, 0, 1]

    def test_nan_passes_through_relu_and_max(self, mode, device):
        x = flow.tensor([1, np.nan, 2], dtype=flow.float16, device=device)
        assert np.isnan(run(lambda x: x.relu().max(), mode, x))
