"""The `pytorch` preset and eager `auto_cast` against PyTorch's recorded CUDA autocast."""

import json
from pathlib import Path

import pytest

import amptutor as flow
from amptutor.nn import functional as F
from tests.ops.graphs import FunctionGraph

RECORDED = Path(__file__).parents[1] / "reference" / "autocast_pytorch.json"
CASES = {case.pop("op"): case for case in json.loads(RECORDED.read_text())["cases"]}
MATRIX, VECTOR, IMAGES = (4, 4), (4,), (2, 4, 4, 4)
LABELS = [0, 1, 2, 3]

# PyTorch's name: our function, and the shapes of its floating inputs.
CALLS = {
    "matmul": (flow.matmul, MATRIX, MATRIX),
    "mm": (flow.mm, MATRIX, MATRIX),
    "bmm": (flow.bmm, (2, 4, 4), (2, 4, 4)),
    "mv": (flow.matmul, MATRIX, VECTOR),
    "einsum": (lambda x, y: flow.einsum("ij,jk->ik", x, y), MATRIX, MATRIX),
    "linear": (F.linear, MATRIX, MATRIX, VECTOR),
    "conv2d": (F.conv2d, IMAGES, (4, 4, 3, 3), VECTOR),
    "conv1d": (F.conv1d, (2, 4, 4), (4, 4, 3), VECTOR),
    "conv_transpose2d": (F.conv_transpose2d, IMAGES, (4, 4, 3, 3), VECTOR),
    "interpolate_nearest": (lambda x: F.interpolate(x, scale_factor=2), IMAGES),
    "scaled_dot_product_attention": (F.scaled_dot_product_attention, IMAGES, IMAGES, IMAGES),
    "softmax": (lambda x: x.softmax(dim=0), MATRIX),
    "log_softmax": (lambda x: x.log_softmax(dim=0), MATRIX),
    "logsumexp": (lambda x: x.logsumexp(dim=0), MATRIX),
    "cumsum": (lambda x: x.cumsum(dim=0), MATRIX),
    "pow": (lambda x: x**2, MATRIX),
    "clamp": (lambda x: x.clamp(min=0), MATRIX),
    "scalar_mul": (lambda x: x * 2.0, MATRIX),
    "scalar_over_tensor": (lambda x: 2.0 / x, MATRIX),
    "sum_dtype_half": (lambda x: x.sum(dtype=flow.float16), MATRIX),
    "add_inplace": (lambda x, y: x.__iadd__(y), MATRIX, MATRIX),
    "mul_by_0dim": (flow.mul, MATRIX, ()),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, VECTOR, weight=w, bias=b),
        MATRIX,
        VECTOR,
        VECTOR,
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x, VECTOR, weight=w), MATRIX, VECTOR),
    "group_norm": (lambda x, w: F.group_norm(x, num_groups=2, weight=w), IMAGES, VECTOR),
    "batch_norm": (
        lambda x, w: F.batch_norm(x, None, None, weight=w, training=True),
        IMAGES,
        VECTOR,
    ),
    "max_pool2d": (lambda x: F.max_pool2d(x, kernel_size=2), IMAGES),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, kernel_size=2), IMAGES),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, output_size=1), IMAGES),
    "pad": (lambda x: F.pad(x, pad=(1, 1)), MATRIX),
    "embedding": (lambda weight: F.embedding(LABELS, weight=weight), MATRIX),
    "cross_entropy": (lambda x: F.cross_entropy(x, target=LABELS), MATRIX),
    "nll_loss": (lambda x: F.nll_loss(x, target=LABELS), MATRIX),
    "reshape": (lambda x: x.reshape(-1), MATRIX),
    "transpose": (lambda x: x.transpose(dim0=0, dim1=1), MATRIX),
    "cat": (lambda *parts: flow.cat(parts), MATRIX, MATRIX),
    "stack": (lambda *parts: flow.stack(parts), MATRIX, MATRIX),
    "where": (lambda x, y: flow.where(x > 0, x, y), MATRIX, MATRIX),
    "vector_norm": (flow.norm, MATRIX),
}
for name in CASES.keys() - CALLS.keys():
    if function := getattr(F, name, None) or getattr(flow, name, None):
        CALLS[name] = (function, *[MATRIX] * (1 + ("first_low_rest_fp32" in CASES[name])))

NOT_OURS = {"addmm", "dot", "prelu", "addcmul", "tan", "prod"}
DIFFERENCES = {
    # PyTorch computes it as a reciprocal, which is black. Here it is a division like any other.
    "scalar_over_tensor": {"all_low": "float16"},
    # Tensors are values, so `x += y` is `x = x + y`, and takes the wider dtype.
    "add_inplace": {"first_low_rest_fp32": "float32"},
    # PyTorch refuses it under autocast. Here it runs in float32, so that a lesson can show why.
    "binary_cross_entropy": CASES["mse_loss"],
}


def test_every_recorded_op_that_we_have_is_called():
    assert CASES.keys() - CALLS.keys() == NOT_OURS
    for name, differences in DIFFERENCES.items():
        assert all(CASES[name][column] != dtype for column, dtype in differences.items())


@pytest.mark.parametrize("half", [flow.float16, flow.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(CALLS))
def test_result_dtypes(name, half, device):
    function, *shapes = CALLS[name]
    columns = {
        "all_fp32": (flow.float32, flow.float32),
        "all_low": (half, half),
        "all_fp64": (flow.float64, flow.float64),
        "first_low_rest_fp32": (half, flow.float32),
    }
    for column, recorded in (CASES[name] | DIFFERENCES.get(name, {})).items():
        follows_half = recorded == "float16" and name != "sum_dtype_half"
        expected = half if follows_half else getattr(flow, recorded)
        first, rest = columns[column]
        inputs = [
            flow.full(shape, 0.5, dtype=rest if position else first, device=device)
            for position, shape in enumerate(shapes)
        ]
        with flow.amp.auto_cast(enable=True, dtype=half):
            assert function(*inputs).dtype is expected, f"eager, {column}"
        graph = FunctionGraph(function)
        graph.config.enable_amp(True, dtype=half, policy="pytorch")
        assert graph.explain(*inputs).ops[-1].dtype is expected, f"graph, {column}"
