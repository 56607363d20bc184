"""Activations, as functions and as layers.

They accept `inplace` where PyTorch's do, so that its models run unchanged. Tensors are values,
so the input never changes: the result is always the returned tensor.
"""

from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions import elementwise, reductions
from amptutor.layers.configured import Configured
from amptutor.ops import activations


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0). Even with `inplace`, the result is only the returned tensor."""
    return elementwise.relu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where x > 0, else negative_slope * x. For `inplace`, see `relu`."""
    return apply(activations.leaky_relu, x=input, negative_slope=negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, else alpha * (exp(x) - 1). For `inplace`, see `relu`."""
    return apply(activations.elu, x=input, alpha=alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x * Phi(x), with the normal distribution's Phi or, for "tanh", its usual approximation."""
    return apply(activations.gelu, x=input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x). For `inplace`, see `relu`."""
    return apply(activations.silu, x=input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above `threshold`."""
    return apply(activations.softplus, x=input, beta=beta, threshold=threshold)


class ReLU(Configured):
    """max(x, 0). Even with `inplace`, the result is only the returned tensor."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(elementwise.relu)


class Tanh(Configured):
    """The hyperbolic tangent."""

    def __init__(self) -> None:
        super().__init__(elementwise.tanh)


class Sigmoid(Configured):
    """1 / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__(elementwise.sigmoid)


class SiLU(Configured):
    """`silu` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(silu)


class GELU(Configured):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(gelu, approximate=approximate)


class LeakyReLU(Configured):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(leaky_relu, negative_slope=negative_slope)


class ELU(Configured):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(elu, alpha=alpha)


class Softplus(Configured):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(softplus, beta=beta, threshold=threshold)


class Softmax(Configured):
    """`softmax` as a layer."""

    def __init__(self, dim: int) -> None:
        super().__init__(reductions.softmax, dim=dim)


class LogSoftmax(Configured):
    """`log_softmax` as a layer."""

    def __init__(self, dim: int) -> None:
        super().__init__(reductions.log_softmax, dim=dim)
