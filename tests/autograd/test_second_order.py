"""The gradient of every op's gradient, against PyTorch, for each row of the op table."""

import warnings

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.ops import running
from tests.ops.graphs import FunctionGraph
from tests.ops.table import ROWS

# Where no second derivative exists, PyTorch's value for it is not always ours.
WITHOUT_A_REFERENCE = {
    "pow-to the 0.5": "the square root of -inf",
    "var-var 0-dim": "the variance of one number is NaN",
    "elu-special": "the slope has a kink at 0",
    "elu-special alpha=0.5": "the slope has a kink at 0",
    "softplus-keeps the threshold": "the slope jumps there",
    "binary_cross_entropy-saturated": "the slope at 0 and 1 is infinite",
    "embedding-empty": "PyTorch raises an error",
}
DIFFERENTIABLE = [
    row
    for row in ROWS
    if any(data.requires_grad for data in row.inputs) and row.name not in WITHOUT_A_REFERENCE
]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def second_order(m, function, tensors):
    """Of the inputs, and of the gradients from above. Zeros stand for no gradient."""

    def weights(like, number):
        return m.tensor(running.upstream(like, number), dtype=like.dtype, device=like.device)

    results = [result for result in listed(function(m, *tensors)) if result.requires_grad]
    if not results:
        return []
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    seeds = [weights(r, n).detach().requires_grad_() for n, r in enumerate(results)]
    first = m.autograd.grad(results, inputs, seeds, create_graph=True, allow_unused=True)
    pairs = [(g, weights(g, 10 + n)) for n, g in enumerate(first) if g is not None]
    pairs = [(g, weight) for g, weight in pairs if g.requires_grad]
    if not pairs:
        return [m.zeros_like(tensor) for tensor in (*inputs, *seeds)]
    outputs, upstream = zip(*pairs, strict=True)
    return m.autograd.grad(outputs, [*inputs, *seeds], upstream, materialize_grads=True)


def in_pytorch(row, inputs):
    tensors = [
        torch.tensor(values, dtype=getattr(torch, running.widened(dtype)), requires_grad=trainable)
        for values, dtype, trainable in inputs
    ]
    plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain_attention, warnings.catch_warnings(action="ignore"):
        return [g.double().numpy(force=True) for g in second_order(torch, row.reference, tensors)]


def eagerly(row, inputs, device):
    tensors = [running.to_tensor(a, device).requires_grad_(a.requires_grad) for a in inputs]
    return second_order(flow, row.function, tensors)


def in_a_graph(row, inputs, device):
    constants = [running.to_tensor(array, device) for array in inputs]

    def build(anchor):
        pairs = zip(constants, inputs, strict=True)
        tensors = [tensor.detach().requires_grad_(array.requires_grad) for tensor, array in pairs]
        return anchor, second_order(flow, row.function, tensors)

    return FunctionGraph(build)(flow.ones(1, device=device))[1]


def check(row, inputs, run, device, tolerance):
    expected = in_pytorch(row, inputs)
    for actual, wanted in zip(run(row, inputs, device), expected, strict=True):
        known = np.abs(wanted) < actual.dtype.format.largest
        size = np.abs(wanted[known]).max(initial=1)
        values = actual.numpy().astype(np.float64)
        np.testing.assert_allclose(values[known], wanted[known], rtol=0, atol=tolerance * size)


def tolerance_for(inputs):
    return 1e-9 if all(a.dtype not in running.FLOATS[:3] for a in inputs) else 1e-2


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
def test_row(row, device):
    inputs = running.draw_inputs(row, "float64")
    check(row, inputs, eagerly, device, tolerance_for(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
def test_row_in_a_graph(row, device):
    inputs = running.draw_inputs(row, "float32")
    check(
        row,
        inputs,
        in_a_graph,
        device,
        1e-4 if all(a.dtype not in running.FLOATS[:2] for a in inputs) else 1e-2,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [row for row in DIFFERENTIABLE if "rounds" not in row.label and row.name != "mul-special"],
    ids=lambda row: row.name,
)
def test_row_in_half(row, device):
    """The reference is float32, so rows that are about rounding or overflow are left out."""
    check(row, running.draw_inputs(row, "float16"), eagerly, device, 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("special", [0.0, -800.0, 800.0])
@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
def test_row_at_special_points(row, special, device):
    """A rule may treat 0 apart, or overflow on its way, and still have the right value."""
    inputs = running.draw_inputs(row, "float64")
    first = next(array for array in inputs if array.requires_grad)
    if row.op == "binary_cross_entropy" or (row.op, special) == ("elu", 0):
        special = 1e-3  # The slope of one is infinite at 0, and that of the other has a kink.
    first.values.flat[:1] = special
    check(row, inputs, eagerly, device, max(1e-6, tolerance_for(inputs)))
