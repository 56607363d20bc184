"""Python numbers that do not survive rounding to a half dtype, for each op that takes one."""

import math
import operator

from tests.ops.table.rows import call, frozen, given, mask, master, normal, row

NUMBER, ALMOST_ONE = 0.3003, 1 - 1e-6
# In a half dtype, three of these equal a rounded number and differ from the number itself.
NEAR = given([NUMBER, -NUMBER, 1.0, 0.0, 0.25, 3.0, -7.5])
POSITIVE = given([NUMBER, 1.0, 3.0, 7.5, 900.0, 6000.0])
ZERO_DIM = master(given(NUMBER))
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _rounded(op, label, function, *inputs, **options):
    """PyTorch rounds the number first, on a CPU and on CUDA."""
    case = row(op, f"rounds {label}", function, *inputs, **options)
    return case._replace(in_own_dtype=True)


def _kept(op, label, function, *inputs, **options):
    """PyTorch's CUDA kernels keep it in float32. On a CPU, `add` and `sub` do not."""
    return row(op, f"keeps {label}", function, *inputs, **options)


def _with_tensor(op):
    """PyTorch takes only a tensor there."""
    return lambda m, x: getattr(m, op)(x, m.tensor(NUMBER, dtype=m.float64))


ROWS = [
    *(_rounded(op, "a number", call(op, NUMBER), NEAR) for op in COMPARISONS),
    _rounded("le", "up to 1", lambda m, x: x <= ALMOST_ONE, NEAR),
    _rounded("gt", "down to 0", lambda m, x: m.gt(x, -1e-9), NEAR),
    _rounded("gt", "to inf", lambda m, x: x > 1e5, given([math.inf, 1.0])),
    _rounded("eq", "an integer", lambda m, x: x == 3001, given([3000.0, 3001.0, 3008.0])),
    _rounded("eq", "integer tensors", call("eq"), given([3001.0]), given([3001])),
    _rounded("ge", "a 0-dim tensor", call("ge"), NEAR, ZERO_DIM),
    _rounded("lt", "a 0-dim tensor", call("lt"), ZERO_DIM, NEAR),
    _rounded("clamp", "numbers", call("clamp", NUMBER, ALMOST_ONE), NEAR),
    _rounded("clamp", "negative numbers", call("clamp", -1, -NUMBER), NEAR),
    _rounded("clamp", "a 0-dim tensor", call("clamp"), NEAR, frozen(ZERO_DIM)),
    *(
        case
        for op in ("maximum", "minimum")
        for case in (
            _rounded(op, "a number", call(op, NUMBER), NEAR, reference=_with_tensor(op)),
            _rounded(op, "a 0-dim tensor", call(op), frozen(ZERO_DIM), NEAR),
        )
    ),
    _rounded("pow", "the exponent", call("pow", 1.1), POSITIVE),
    _rounded("pow", "to a whole exponent", call("pow", 2 + 1e-4), frozen(NEAR)),
    _rounded("pow", "the base", lambda m, x: NUMBER**x, NEAR),
    _rounded("remainder", "the divisor", lambda m, x: x % NUMBER, given([NUMBER, 3.0, -7.5])),
    _rounded("remainder", "the dividend", lambda m, x: NUMBER % x, frozen(POSITIVE)),
    _rounded("floor_divide", "the dividend", lambda m, x: NUMBER // x, frozen(POSITIVE)),
    _rounded("where", "a number", call("where", NUMBER), mask(7), NEAR),
    _rounded("masked_fill", "a number", call("masked_fill", NUMBER), NEAR, mask(7)),
    _rounded("pad", "the value", call("pad", (1, 1), value=NUMBER), NEAR),
    _rounded(
        "index_add",
        "alpha",
        lambda m, x, index: m.index_add(m.zeros_like(x), 0, index, x, alpha=NUMBER),
        normal(40),
        given(range(40)),
    ),
    *(
        case
        for op in ("add", "sub", "mul")
        for case in (
            _kept(op, "a number", call(op, NUMBER), NEAR),
            _kept(
                op, "one on the left", lambda m, x, op=op: getattr(operator, op)(NUMBER, x), NEAR
            ),
        )
    ),
    _kept("add", "a number beyond half", lambda m, x: x + 1e5, given([-60000.0, 0.0])),
    _kept("div", "the divisor", call("div", NUMBER), normal(40)),
    _kept("div", "the dividend", lambda m, x: NUMBER / x, POSITIVE),
    _kept("floor_divide", "the divisor", lambda m, x: x // NUMBER, frozen(NEAR)),
    *(
        _kept(op, "a tiny number", call(op, 1e-9), NEAR, reference=_with_tensor(op))
        for op in ("logical_and", "logical_or")
    ),
    _kept("leaky_relu", "the slope", call("leaky_relu", NUMBER), normal(40)),
    _kept("elu", "alpha", call("elu", NUMBER), normal(40)),
    _kept("softplus", "the threshold", call("softplus", 1.0, NUMBER), NEAR),
]
