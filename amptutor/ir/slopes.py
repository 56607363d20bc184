"""The derivative of a kernel's scalar formula with respect to one of the elements that it reads.

The chain rule runs forward, from that element on. So `where` simply picks the slope of the branch
that it takes, and an inf in the other branch cannot become 0 * inf.
"""

import math
from collections.abc import Callable

from amptutor.formats.dtypes import Shape
from amptutor.kernels.formulas import prune
from amptutor.kernels.kernel_list import KernelList
from amptutor.kernels.lazy import Lazy, call, where
from amptutor.kernels.primitives import Formula

# Takes an argument's slope, the step's result, and all its arguments.
Rule = Callable[..., Lazy]


class NoDerivativeError(NotImplementedError):
    pass


def _same(slope: Lazy, *values: Lazy) -> Lazy:
    return slope


def _opposite(slope: Lazy, *values: Lazy) -> Lazy:
    return -slope


def _of_divisor(slope: Lazy, result: Lazy, top: Lazy, bottom: Lazy) -> Lazy:
    # The sigmoid 1 / (1 + exp(-x)) is flat where its divisor has overflowed.
    return where(abs(bottom).equals(math.inf), 0, -result * (slope / bottom))


def _of_base(slope: Lazy, result: Lazy, base: Lazy, exponent: Lazy) -> Lazy:
    is_flat = exponent.equals(0) | slope.equals(0)
    return where(is_flat, 0, slope * exponent * call("power", base, exponent - 1))


def _of_exponent(slope: Lazy, result: Lazy, base: Lazy, exponent: Lazy) -> Lazy:
    return where(base.equals(0) & (exponent >= 0), 0, slope * result * base.then("log"))


# At a tie the second argument wins: in gradient rules that is the bound, which is flat.
_SELECTION: tuple[Rule, ...] = (
    lambda slope, result, first, second: where(result.equals(second), 0, slope),
    lambda slope, result, first, second: where(result.equals(second), slope, 0),
)
# One rule for each argument. None stands for a slope of 0.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, _opposite),
    "negative": (_opposite,),
    "multiply": (
        lambda slope, result, left, right: slope * right,
        lambda slope, result, left, right: slope * left,
    ),
    "divide": (lambda slope, result, top, bottom: slope / bottom, _of_divisor),
    "power": (_of_base, _of_exponent),
    "maximum": _SELECTION,
    "minimum": _SELECTION,
    "where": (
        None,
        lambda slope, result, condition, *branches: where(condition, slope, 0),
        lambda slope, result, condition, *branches: where(condition, 0, slope),
    ),
    # At 0 it takes the side that minimum(x, 0) takes, as the smooth log-sigmoid needs of the two.
    "absolute": (lambda slope, result, x: where(x < 0, -slope, slope),),
    "exp": (lambda slope, result, x: slope * result,),
    "expm1": (lambda slope, result, x: slope * (result + 1),),
    "log": (lambda slope, result, x: slope / x,),
    "log1p": (lambda slope, result, x: slope / (1 + x),),
    "sqrt": (lambda slope, result, x: slope / (2 * result),),
    "tanh": (lambda slope, result, x: slope * (1 - result * result),),
    "erfc": (lambda slope, result, x: slope * (-2 / math.sqrt(math.pi)) * (-x * x).then("exp"),),
    "sin": (lambda slope, result, x: slope * x.then("cos"),),
    "cos": (lambda slope, result, x: -slope * x.then("sin"),),
    "floor": (None,),
    "convert": (lambda slope, result, x: slope.to(result.dtype),),
    "round_float16": (_same,),
    "round_bfloat16": (_same,),
}


def step_value(kernels: KernelList, shape: Shape, formula: Formula, position: int) -> Lazy:
    return Lazy(kernels, shape, prune(formula, [position])[0])


def chain(gradient: Lazy, formula: Formula, result: int, source: int) -> Lazy | None:
    """The gradient of the step `source`, given that of `result`. None if they are unrelated."""

    def value(position: int) -> Lazy:
        return step_value(gradient.kernels, gradient.shape, formula, position)

    one = gradient.constant(1, formula[source].dtype, gradient.shape)
    slopes = {source: one}
    for position in range(source + 1, result + 1):
        step = formula[position]
        if not step.dtype.is_floating_point or slopes.keys().isdisjoint(step.arguments):
            continue
        if step.function not in RULES:
            raise NoDerivativeError(step.function)
        values = [value(position), *map(value, step.arguments)]
        pairs = zip(RULES[step.function], step.arguments, strict=True)
        if terms := [rule(slopes[at], *values) for rule, at in pairs if rule and at in slopes]:
            slopes[position] = sum(terms[1:], terms[0])
    if (slope := slopes.get(result)) is None:
        return None
    # An element that is masked out gets 0, even if an inf comes from above.
    return gradient if slope is one else where(slope.equals(0), 0, gradient * slope)
