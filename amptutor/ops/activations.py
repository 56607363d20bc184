"""Activation functions and the softmax family. All of them pass a NaN on."""

import math

from amptutor.formats.dtypes import float64
from amptutor.ir.op import Trait, only_floating
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import normalize_axis
from amptutor.ops.arithmetic import unary
from amptutor.ops.registry import define, register
from amptutor.support.checks import check_choice

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def logistic(x: Lazy) -> Lazy:
    return 1 / (1 + (-x).then("exp"))


def _normal_cdf(x: Lazy, approximate: str) -> Lazy:
    if check_choice("approximate", approximate, ("none", "tanh")) == "none":
        return 0.5 * (x * -math.sqrt(0.5)).then("erfc")
    return 0.5 * (1 + (_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)).then("tanh"))


def _gelu_gradient(grad: Lazy, x: Lazy, approximate: str) -> Lazy:
    cdf = _normal_cdf(x, approximate)
    if approximate == "none":
        density = (-0.5 * x * x).then("exp") / math.sqrt(2 * math.pi)
    else:
        density = 2 * cdf * (1 - cdf) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    return grad * (cdf + x * density)


def _erf(x: Lazy) -> Lazy:
    """1 - erfc(x) cancels near 0, so there the Taylor series takes over."""
    series = x.constant(0)
    for n in reversed(range(7)):
        series = series * (x * x) + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    is_small = abs(x) < (0.1 if x.dtype is float64 else 0.5)
    return where(is_small, x * series * _ERF_SLOPE, 1 - x.then("erfc"))


erf = unary("erf", "unlisted", _erf, lambda grad, x: grad * _ERF_SLOPE * (-x * x).then("exp"))
relu = register(
    "relu",
    lambda x: x.maximum(0),
    traits=Trait.SATURATES,
    op_class="clear",
    gradients={"x": lambda grad, result: where(result <= 0, 0, grad)},
)
leaky_relu = unary(
    "leaky_relu",
    "unlisted",
    lambda x, negative_slope: where(x > 0, x, x * negative_slope),
    lambda grad, x, negative_slope: where(x > 0, grad, grad * negative_slope),
)
elu = unary(
    "elu",
    "unlisted",
    lambda x, alpha: where(x > 0, x, alpha * x.then("expm1")),
    lambda grad, x, alpha: where(x <= 0, grad * alpha * x.then("exp"), grad),
)
softplus = unary(
    "softplus",
    "unlisted",
    lambda x, beta, threshold: where(
        x * beta > threshold, x, (x * beta).then("exp").then("log1p") / beta
    ),
    lambda grad, x, beta, threshold: where(x * beta > threshold, grad, grad * logistic(x * beta)),
)
tanh = unary(
    "tanh",
    "gray",
    lambda x: x.then("tanh"),
    lambda grad, result: grad * (1 - result * result),
    traits=Trait.SATURATES,
)
sigmoid = unary(
    "sigmoid",
    "gray",
    logistic,
    lambda grad, result: grad * (1 - result) * result,
    traits=Trait.SATURATES,
)
silu = unary(
    "silu",
    "gray",
    lambda x: x * logistic(x),
    lambda grad, x: grad * logistic(x) * (1 + x * (1 - logistic(x))),
)
gelu = unary("gelu", "gray", lambda x, approximate: x * _normal_cdf(x, approximate), _gelu_gradient)


def _shifted(x: Lazy, dim: int) -> Lazy:
    """Subtracting the maximum changes no softmax, and keeps exp from overflowing."""
    axis = normalize_axis(dim, x.ndim)
    return x - x.max(axis, keep=True) if x.size else x


def probabilities(x: Lazy, dim: int) -> Lazy:
    weights = _shifted(x, dim).then("exp").stored()
    return weights / weights.sum(dim, keep=True)


def log_probabilities(x: Lazy, dim: int) -> Lazy:
    shifted = _shifted(x, dim)
    return shifted - shifted.then("exp").sum(dim, keep=True).then("log")


@define(
    "softmax",
    traits=Trait.SATURATES,
    op_class="black",
    dtype=only_floating,
    gradients={
        "x": lambda grad, result, dim: result * (grad - (grad * result).sum(dim, keep=True))
    },
)
def softmax(x: Lazy, dim: int) -> Lazy:
    return probabilities(x, dim)


@define(
    "log_softmax",
    op_class="black",
    dtype=only_floating,
    gradients={"x": lambda grad, result, dim: grad - result.then("exp") * grad.sum(dim, keep=True)},
)
def log_softmax(x: Lazy, dim: int) -> Lazy:
    return log_probabilities(x, dim)
