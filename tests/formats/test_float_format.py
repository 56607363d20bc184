"""Each record's limits are those that ml_dtypes knows."""

import ml_dtypes
import pytest

import amptutor as flow


@pytest.mark.parametrize("dtype", [dtype for dtype in flow.DType if dtype.is_floating_point])
def test_the_limits(dtype):
    ours, known = dtype.format, ml_dtypes.finfo(dtype.numpy)
    expected = known.max, known.smallest_normal, known.smallest_subnormal, known.eps
    assert (ours.largest, ours.smallest_normal, ours.smallest, ours.epsilon) == tuple(
        map(float, expected)
    )
    assert 1 + ours.exponent_bits + ours.fraction_bits == 8 * dtype.itemsize
