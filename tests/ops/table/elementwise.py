"""Arithmetic, logic, activations, casts and random numbers."""

import math
import operator

import numpy as np

from tests.ops.table.rows import (
    call,
    frozen,
    given,
    integers,
    mask,
    master,
    normal,
    row,
    ties,
    uniform,
)

SPECIAL = [-math.inf, -60000.0, -1.5, -0.0, 0.0, 2.0**-20, 1.0, 3.0, 60000.0, math.inf, math.nan]
EACH_SPECIAL = given(SPECIAL)
ALL_PAIRS = [given(grid) for grid in np.meshgrid(SPECIAL, SPECIAL)]


def _unary(op, *, data=normal, takes_integers=True, special_reference=None, **settings):
    function = call(op, **settings)
    suffix = "".join(f" {name}={value}" for name, value in settings.items())
    yield row(op, f"plain{suffix}", function, data(3, 17))
    yield row(op, f"special{suffix}", function, EACH_SPECIAL, reference=special_reference)
    if not settings:
        yield row(op, "0-dim", function, data())
        yield row(op, "empty", function, data(0, 3))
    if takes_integers:
        yield row(op, "integers", function, integers(7, low=-3))


def _binary(op, symbol=None, *, data=normal):
    function = call(op)
    yield row(op, "broadcast", function, data(4, 1, 3), data(5, 1))
    yield row(op, "0-dim", function, data(), data(2, 3))
    yield row(op, "empty", function, data(0, 3), data(3))
    yield row(op, "special", function, *ALL_PAIRS)
    yield row(op, "integers", function, integers(9, low=-5), integers(9, low=1, dtype="int32"))
    yield row(op, "integers and floats", function, integers(5, low=1), data(5))
    yield row(op, "half and float32", function, data(5), master(data(5)))
    if symbol:
        yield row(op, "number on the right", lambda m, x: symbol(x, 0.75), data(9))
        if op not in ("lt", "le", "gt", "ge"):  # Python turns those around.
            # PyTorch has no gradient for the divisor of a number's remainder.
            right = frozen(data(9)) if op == "remainder" else data(9)
            yield row(op, "number on the left", lambda m, x: symbol(1.5, x), right)
        yield row(op, "integers and a float", lambda m, x: symbol(x, 2.5), integers(9))


def _wide(*shape):
    return normal(*shape, scale=3.0)


def _gelu_in_float64(m, x):
    """PyTorch's float32 kernel for CPUs gives NaN at inf."""
    return m.nn.functional.gelu(x.double()).to(x.dtype)


ROWS = [
    *_binary("add", operator.add),
    *_binary("sub", operator.sub),
    *_binary("mul", operator.mul),
    *_binary("div", operator.truediv, data=uniform),
    *_binary("pow", operator.pow, data=uniform),
    *(
        case._replace(inputs=tuple(map(frozen, case.inputs)))
        for case in _binary("floor_divide", operator.floordiv, data=uniform)
    ),
    *_binary("remainder", operator.mod, data=uniform),
    *_binary("maximum", data=ties),
    *_binary("minimum", data=ties),
    *(
        case
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for case in _binary(name, getattr(operator, name), data=ties)
    ),
    *_binary("logical_and", data=ties),
    *_binary("logical_or", data=ties),
    row("add", "booleans", call("add"), mask(9), mask(9)),
    row("mul", "booleans", call("mul"), mask(9), mask(9)),
    row("mul", "by a mask", call("mul"), normal(9), mask(9)),
    row("mul", "a number beyond half", lambda m, x: x * 1e5, normal(9, scale=1e-3)),
    row("mul", "0-dim float32", call("mul"), normal(9), master(normal())),
    row("div", "a divisor whose square overflows", call("div"), normal(4), given([300.0] * 4)),
    row("eq", "booleans", call("eq"), mask(9), mask(9)),
    row("logical_and", "operator", lambda m, a, b: a & b, mask(9), mask(9)),
    row("logical_or", "operator", lambda m, a, b: a | b, mask(9), mask(9)),
    row("logical_not", "operator", lambda m, a: ~a, mask(9)),
    *(
        row("pow", f"to the {exponent}", call("pow", exponent), EACH_SPECIAL)
        for exponent in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)
    ),
    row("pow", "integers to the 5", call("pow", 5), integers(9, low=-4)),
    row("pow", "large integers", call("pow", 39), given([3, -3, 2])),
    row(
        "pow",
        "negative integer exponents",
        call("pow"),
        given([2, 1, -1, -1]),
        given([-1, -3, -3, -2]),
    ),
    row("floor_divide", "negative", call("floor_divide", -0.3), frozen(_wide(17))),
    row(
        "remainder",
        "of a tenth",
        call("remainder", 0.1),
        given([1.0, 100.0])._replace(dtype="float32"),
    ),
    row("remainder", "negative", call("remainder"), _wide(17), uniform(17, low=-2, high=-1)),
    row("clamp", "numbers", call("clamp", min=-1.0, max=1.0), EACH_SPECIAL),
    row("clamp", "at the bounds", call("clamp", min=-1, max=0), ties(17)),
    row("clamp", "min only", call("clamp", min=0.25), normal(17)),
    row("clamp", "crossed", call("clamp", min=1.0, max=-1.0), normal(17)),
    row("clamp", "tensors", call("clamp"), normal(4, 9), normal(9), normal(4, 1)),
    row("clamp", "integers", call("clamp", max=2), integers(9)),
    row("clamp", "integers and a float", call("clamp", max=1.5), integers(9)),
    row("where", "broadcast", call("where"), mask(4, 1), normal(3), normal(4, 3)),
    row("where", "special", call("where"), mask(11, 11), *ALL_PAIRS),
    row("where", "a number", call("where", -2.5), mask(9), normal(9)),
    row("where", "two numbers", call("where", 1.0, 0.0), mask(9)),
    row("where", "integers", call("where"), mask(9), integers(9), integers(9)),
    row(
        "masked_fill", "-inf", call("masked_fill", -math.inf), normal(4, 5), mask(5), poisoned="all"
    ),
    row("masked_fill", "tensor", call("masked_fill"), normal(4, 5), mask(4, 1), normal()),
    row("masked_fill", "integers", call("masked_fill", 2**40 + 1), integers(9), mask(9)),
    row(
        "masked_fill",
        "integers and a float",
        call("masked_fill", 7.0),
        given([2**40 + 1, 2]),
        given([False, True]),
    ),
    row("masked_fill", "booleans", call("masked_fill", False), mask(9), mask(9)),
    *_unary("logical_not", data=ties),
    *_unary("isfinite"),
    *_unary("isnan"),
    *_unary("isinf"),
    *_unary("neg"),
    *_unary("abs"),
    *_unary("floor", data=_wide),
    *_unary("round", data=_wide),
    *_unary("round", data=_wide, takes_integers=False, decimals=1),
    row("round", "to tens", call("round", decimals=-1), normal(17, scale=100)),
    row("round", "ties", call("round"), given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 1023.5])),
    row("round", "near ties", call("round"), given([0.49999997, -0.49999997, 2.0**23 + 1])),
    *_unary("square"),
    *_unary("reciprocal"),
    *_unary("sqrt", data=uniform),
    *_unary("rsqrt", data=uniform),
    *_unary("exp"),
    *_unary("log", data=uniform),
    *_unary("log1p", data=uniform),
    *_unary("sin", data=_wide),
    *_unary("cos", data=_wide),
    *_unary("tanh"),
    *_unary("erf"),
    *_unary("sigmoid", data=_wide),
    *_unary("relu"),
    *_unary("leaky_relu", takes_integers=False),
    *_unary("leaky_relu", takes_integers=False, negative_slope=0.2),
    *_unary("elu", takes_integers=False),
    *_unary("elu", takes_integers=False, alpha=0.5),
    *_unary("softplus", takes_integers=False, data=_wide),
    *_unary("softplus", takes_integers=False, beta=2.0, threshold=1.0),
    *_unary("silu", takes_integers=False, data=_wide),
    *_unary("gelu", takes_integers=False, data=_wide, special_reference=_gelu_in_float64),
    *_unary("gelu", takes_integers=False, approximate="tanh"),
    row("cast", "to float64", lambda m, x: x.float().double(), EACH_SPECIAL),
    row("cast", "to integers", lambda m, x: x.long(), _wide(17)),
    row("cast", "to booleans", lambda m, x: x.bool(), EACH_SPECIAL),
    row("cast", "from integers", lambda m, x: x.half(), given([2049, 2051, 65520, -7])),
    row("cast", "between the halves", lambda m, x: x.bfloat16().half(), given([257, 70000, 3])),
    row(
        "cast",
        "down and up",
        lambda m, x: x.half().float(),
        given([1e5, 1e-8, 1.0001])._replace(dtype="float32"),
    ),
    row("detach", "stops the gradient", lambda m, x: x * x.detach(), normal(5)),
    *(
        row(
            marker,
            "returns its input",
            lambda m, x, marker=marker: getattr(m.amp, marker)(x),
            EACH_SPECIAL,
            reference=lambda m, x: x.clone(),
        )
        for marker in ("white_identity", "black_identity")
    ),
    # No two libraries draw alike. These rows hold for any draw, and test_random.py does the rest.
    row("dropout", "everything", call("dropout", p=1.0), EACH_SPECIAL),
    row("dropout", "empty", call("dropout", p=0.5), normal(0, 3)),
    row("rand", "is below 1", lambda m, x: m.rand(9999, dtype=x.dtype).floor(), normal()),
    row(
        "randint", "is in range", lambda m, x: m.randint(6, 9, (99,), dtype=x.dtype) // 3, normal()
    ),
    row("randn", "is finite", lambda m, x: m.randn(9999, dtype=x.dtype) * 0, normal()),
]
