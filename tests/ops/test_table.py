"""Every row of the table: value, dtype and gradient against PyTorch, eagerly and in a graph.

A half op must equal PyTorch's float32 result, rounded once. Infinities and NaNs must be in the
very same places.
"""

import re

import ml_dtypes
import numpy as np
import pytest

from amptutor.frontend import dispatch
from amptutor.ops import BUILT_IN
from tests.ops import running
from tests.ops.running import FLOATS
from tests.ops.table import ERRORS, ROWS, numbers


def assert_close(actual, expected, dtype, *, rounds_once, what):
    assert (actual.dtype, actual.values.shape) == (dtype, expected.values.shape), what
    if dtype not in FLOATS:
        np.testing.assert_array_equal(actual.values, expected.values, err_msg=what)
        return
    stored = running.rounded(expected.values, dtype)
    finite = np.isfinite(stored)
    np.testing.assert_array_equal(
        np.where(np.isfinite(actual.values), 0, actual.values),
        np.where(finite, 0, stored),
        err_msg=f"{what}: inf and NaN",
    )
    exact = expected.values[finite]
    limits = ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))
    # Terms that cancel leave an error at the size of typical elements, whatever their sum is.
    size = np.maximum(np.abs(exact), np.median(np.abs(exact)) if exact.size else 0) + 0.25
    allowed = size * (1e-12 if dtype == "float64" else 1e-5)
    if dtype in FLOATS[:2]:
        gap = np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), float(limits.tiny)))))
        allowed += float(limits.eps) * (gap / 2 if rounds_once else 3 * size)
    errors = np.abs(actual.values[finite] - exact)
    assert (errors <= allowed).all(), f"{what}: {actual.values[finite]} is not {exact}"


@pytest.fixture
def called(monkeypatch):
    """The ops that amptutor has run or traced."""
    ops, lower_alone = [], dispatch.lower_alone

    def spy(call):
        ops.append(call.op)
        return lower_alone(call)

    monkeypatch.setattr(dispatch, "lower_alone", spy)
    return ops


def check_row(row, dtype, device, called, *, poisoned):
    inputs = running.draw_inputs(row, dtype, poisoned=poisoned)
    expected = running.run_pytorch(row, inputs, wide=not row.in_own_dtype, with_gradients=True)
    narrow = running.run_pytorch(row, inputs, wide=False, with_gradients=False)
    dtypes = [result.dtype for result in narrow.results]
    outcomes = {"eager": running.run_eagerly(row, inputs, device)}
    is_one_op = len({op for op in called if op.name in BUILT_IN}) <= 1
    # As in PyTorch, some gradients start from the result, which has been rounded.
    rules = BUILT_IN[row.op].gradient_ops.values()
    starts_afresh = not any("result" in rule.needs for rule in rules)
    outcomes["graph"] = running.run_in_graph(row, inputs, device)
    assert BUILT_IN[row.op] in called, "This row does not call the op that it names."
    if not poisoned and dtype in ("float16", "float32"):
        outcomes["strided"] = running.run_in_graph(row, inputs, device, strided=True)

    once = row.rounds_once and is_one_op
    for how, outcome in outcomes.items():
        for actual, wanted, own in zip(outcome.results, expected.results, dtypes, strict=True):
            assert_close(actual, wanted, own, rounds_once=once, what=f"{how} result")
        if poisoned and row.poisoned == "values":
            continue
        for number, wanted in enumerate(expected.gradients):
            actual, what = outcome.gradients[number], f"{how} gradient {number}"
            assert (actual is None) == (wanted is None), what
            if wanted is not None:
                own = inputs[number].dtype
                # In a half dtype, PyTorch rounds each step of a gradient.
                is_tight = once and starts_afresh and not row.in_own_dtype
                assert_close(actual, wanted, own, rounds_once=is_tight, what=what)


def _follows_dtype(inputs):
    return any(data.dtype in (None, "compute") for data in inputs)


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, dtype, id=f"{row.name}-{dtype}")
        for row in ROWS
        for dtype in (FLOATS if _follows_dtype(row.inputs) else ["float32"])
    ],
)
def test_row(row, dtype, device, called):
    check_row(row, dtype, device, called, poisoned=False)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if row.poisoned and _follows_dtype(row.inputs[:1])],
    ids=lambda row: row.name,
)
def test_row_with_inf_and_nan(row, dtype, device, called):
    check_row(row, dtype, device, called, poisoned=True)


@pytest.mark.parametrize("run", [running.run_eagerly, running.run_in_graph], ids=["eager", "graph"])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: error.name)
def test_error(error, run, device):
    with pytest.raises(error.kind, match=re.escape(error.text)):
        run(error, running.draw_inputs(error, "float32"), device)


def test_every_op_has_a_row():
    assert {row.op for row in ROWS} == set(BUILT_IN)
    assert {error.op for error in ERRORS} <= set(BUILT_IN)
    assert len({row.name for row in ROWS}) == len(ROWS)


def test_every_op_that_takes_a_number_has_a_row_with_one_that_rounding_changes():
    takes_one = {op.name for op in BUILT_IN.values() if op.scalar_operands or op.fills}
    unary = {"logical_not", "isfinite", "isnan", "isinf"}
    assert takes_one - {row.op for row in numbers.ROWS} == unary


def test_default_classes():
    classes = {
        "white": """matmul linear conv2d conv_transpose2d scaled_dot_product_attention
            white_identity""",
        "black": """exp log log1p pow square reciprocal rsqrt sum cumsum mean var std norm logsumexp
            softmax log_softmax layer_norm rms_norm group_norm cross_entropy nll_loss mse_loss
            l1_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits
            kl_div scatter_add index_add black_identity""",
        "gray": """add sub mul div sqrt tanh sigmoid gelu silu batch_norm avg_pool2d
            adaptive_avg_pool2d dropout interpolate""",
        "clear": """relu max min maximum minimum max_pool2d adaptive_max_pool2d maxout reshape
            flatten squeeze unsqueeze transpose permute expand slice detach cat stack pad tril triu
            where embedding gather index_select sort topk""",
    }
    expected = {name: op_class for op_class, names in classes.items() for name in names.split()}
    listed = {name: op.op_class for name, op in BUILT_IN.items() if op.op_class != "unlisted"}
    assert listed == expected
