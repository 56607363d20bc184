"""The dense layer, and the small layers that go around it."""

from typing import Any

from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor
from amptutor.frontend.creation import random_key
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.linear_algebra import linear
from amptutor.layers import init
from amptutor.layers.module import Module, empty_parameter
from amptutor.ops import random
from amptutor.support.checks import check_integer, check_number


class Linear(Module):
    """y = x @ weight.T + bias, from (..., in_features) to (..., out_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, at_least=1)
        self.out_features = check_integer("out_features", out_features, at_least=1)
        self.weight = empty_parameter(out_features, in_features, device=device, dtype=dtype)
        self.bias = empty_parameter(out_features, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_weight_and_bias(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class Identity(Module):
    """Returns its input. It adds no op."""

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Joins dimensions; by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the rest by 1 - p.

    Even with `inplace`, the result is only the returned tensor.
    """
    if not (check_number("p", p, at_least=0, at_most=1) and training):
        return input
    return apply(random.dropout, x=input, **random_key(), p=p)


class Dropout(Module):
    """`dropout` while training. In a graph the mask depends on seed, step and op alone."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = check_number("p", p, at_least=0, at_most=1)

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
