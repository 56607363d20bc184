"""Fills parameters and buffers in place, with PyTorch's formulas. `manual_seed` governs them."""

import math

import numpy as np

from amptutor.frontend import Tensor, creation
from amptutor.frontend.creation import randomness
from amptutor.frontend.grad_mode import no_grad
from amptutor.support.checks import check_choice, check_number

_LINEAR = ("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2)}


def _fill(tensor: Tensor, values: object) -> Tensor:
    with no_grad():
        return tensor.copy_(creation.tensor(np.asarray(values), dtype=tensor.dtype))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Sets every element to `val`."""
    return _fill(tensor, np.full(tensor.shape, val))


def zeros_(tensor: Tensor) -> Tensor:
    """Sets every element to 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Sets every element to 1."""
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draws uniformly from `a` to `b`."""
    return _fill(tensor, randomness.generator.uniform(a, b, tensor.shape))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draws from a normal distribution."""
    check_number("std", std, at_least=0)
    return _fill(tensor, randomness.generator.normal(mean, std, tensor.shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through an activation."""
    if check_choice("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu")) == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(
            f"This initialization needs two or more dimensions, but got {tensor.shape}. "
            "Fill a bias with zeros_ or uniform_."
        )
    field = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * field, "fan_out": tensor.shape[0] * field}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fan = _fans(tensor)[check_choice("mode", mode, ("fan_in", "fan_out"))]
    return calculate_gain(nonlinearity, a) / math.sqrt(fan)


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform, with standard deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with standard deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """He initialization: uniform, with standard deviation gain / sqrt(fan)."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """He initialization: normal, with standard deviation gain / sqrt(fan)."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def reset_weight_and_bias(weight: Tensor, bias: Tensor | None) -> None:
    """PyTorch's default for linear and convolutional layers: uniform within 1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(_fans(weight)["fan_in"])
    for tensor in (weight, bias):
        if tensor is not None:
            uniform_(tensor, -bound, bound)
