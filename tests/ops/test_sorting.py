"""Sorting at lengths that the table does not reach."""

import tracemalloc

import numpy as np
import pytest

import amptutor as flow

VOCABULARY = 50_257


@pytest.mark.parametrize("length", [2, 3, 4, 7, 8, 9, 33])
def test_runs_of_every_shape_are_merged_stably(length, device):
    values = np.random.default_rng(length).integers(0, length, (40, length))
    expected = np.argsort(-values, kind="stable")
    x = flow.tensor(values, device=device)
    for k in {1, 2, length // 2, length - 1, length}:
        np.testing.assert_array_equal(x.topk(k).indices.numpy(), expected[:, :k])


def test_a_vocabulary_takes_linear_memory():
    logits = np.random.default_rng(0).standard_normal((1, VOCABULARY), dtype=np.float32)
    flow.config.cpu_kernels = "numpy"
    x = flow.tensor(logits, requires_grad=True)
    tracemalloc.start()
    try:
        values, indices = x.sort(descending=True)
        values[:, :50].sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    expected = np.argsort(-logits, kind="stable")
    np.testing.assert_array_equal(indices.numpy(), expected)
    np.testing.assert_array_equal(x.topk(50).indices.numpy(), expected[:, :50])
    assert set(np.flatnonzero(x.grad.numpy())) == set(expected[0, :50])
    assert peak < 500 * VOCABULARY
