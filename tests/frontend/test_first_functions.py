"""The functions that are no ops, or not only, against PyTorch's."""

import math

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.engine import FunctionGraph


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_finfo(name):
    ours, theirs = flow.finfo(getattr(flow, name)), torch.finfo(getattr(torch, name))
    for field in ("dtype", "bits", "eps", "max", "min", "tiny", "smallest_normal", "resolution"):
        assert getattr(ours, field) == getattr(theirs, field), field


@pytest.mark.parametrize("size", [(3,), (2, 4), (3, 1), (0,)])
def test_eye(size, device):
    ours = flow.eye(*size, device=device)
    assert (ours.dtype, ours.tolist()) == (flow.float32, torch.eye(*size).tolist())
    assert flow.eye(*size, dtype=flow.bool).tolist() == torch.eye(*size).bool().tolist()


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ([1.0, 2.0], [1.000001, 2.0], {}),
        ([1.0, 2.0], [1.0001, 2.0], {}),
        ([1.0], [2.0], {"rtol": 0.5}),
        ([2.0], [1.0], {"rtol": 0.5}),
        ([[0.0], [0.1]], [0.0, 0.05], {"atol": 0.2}),
        ([math.inf], [math.inf], {}),
        ([1.0], [math.inf], {"rtol": 1.0}),
        ([math.nan], [math.nan], {}),
        ([math.nan], [math.nan], {"equal_nan": True}),
        ([], [], {}),
    ],
)
def test_allclose(first, second, settings, device):
    ours = flow.tensor(first, device=device, requires_grad=True)
    expected = torch.allclose(torch.tensor(first), torch.tensor(second), **settings)
    assert flow.allclose(ours, flow.tensor(second, device=device), **settings) is expected
    assert ours.allclose(torch.tensor(second, requires_grad=True), **settings) is expected


def test_allclose_compares_half_with_float32():
    x = flow.tensor([0.1])
    assert not flow.allclose(x.bfloat16(), x)
    assert flow.allclose(x.bfloat16(), x, rtol=flow.finfo(flow.bfloat16).eps)


@pytest.mark.parametrize(
    ("args", "kwargs", "values"),
    [
        ((3, (9, 11)), {}, {0, 1, 2}),
        ((-1, 1, [9, 11]), {}, {-1, 0}),
        ((2,), {"size": (9, 11)}, {0, 1}),
        ((), {"high": 2, "size": (9, 11)}, {0, 1}),
        ((), {"low": 2**40, "high": 2**40 + 1, "size": (9, 11)}, {2**40}),
    ],
)
def test_randint_takes_pytorchs_calls(args, kwargs, values):
    for library in (torch, flow):
        drawn = library.randint(*args, **kwargs)
        assert (drawn.shape, drawn.dtype) == ((9, 11), library.int64)
        assert set(drawn.flatten().tolist()) == values


def identity(x):
    return FunctionGraph(lambda x: x + 0)(x)


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (lambda: flow.randint(0, 10), TypeError, "needs a size"),
        (lambda: flow.randint(3, 3, (2,)), ValueError, "high must exceed low"),
        (lambda: flow.randint(0.5, 3, (2,)), TypeError, "low must be an integer"),
        (lambda: flow.randint(999, (2,), dtype=flow.bfloat16), ValueError, "from -256 to 256"),
        (lambda: flow.randint(2**40, (2,), dtype=flow.int32), ValueError, "a wider dtype"),
        (lambda: flow.eye(-1), ValueError, "at least 0"),
        (lambda: flow.finfo(flow.int64), TypeError, "floating-point dtype"),
        (lambda: flow.allclose(flow.ones(2), flow.ones(3)), ValueError, "do not broadcast"),
        (lambda: FunctionGraph(lambda x: x.allclose(x))(flow.ones(1)), flow.GraphError, "build"),
        (lambda: flow.tensor(np.array([2**63 + 5], "u8")), ValueError, "does not fit int64"),
        (lambda: identity(np.array([1, 2**63], "u8")), ValueError, "does not fit int64"),
        (lambda: flow.tensor([1, -(2**40)], dtype=flow.int32), ValueError, "does not fit int32"),
        (lambda: flow.full((2,), math.nan, dtype=flow.int64), ValueError, "nan does not fit"),
    ],
)
def test_bad_calls(function, kind, text):
    with pytest.raises(kind, match=text):
        function()


def test_the_largest_integers_fit():
    assert flow.tensor(np.array([2**63 - 1], "u8")).item() == 2**63 - 1
    assert flow.tensor([-(2**31), 2**31 - 1], dtype=flow.int32).tolist() == [-(2**31), 2**31 - 1]


def test_the_mean_of_kl_div_warns_that_it_is_not_the_divergence():
    arrays = np.random.default_rng(0).uniform(0.1, 1, (2, 3, 4))
    with pytest.warns(UserWarning, match="batchmean"):
        expected = torch.nn.KLDivLoss()(*map(torch.tensor, arrays))
    with pytest.warns(UserWarning, match="batchmean"):
        assert flow.nn.KLDivLoss()(*map(flow.tensor, arrays)).item() == pytest.approx(expected)
