"""Matmuls. They accumulate in float32, whatever their inputs' dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING

from amptutor.frontend import dispatch
from amptutor.ir import regions
from amptutor.ops import linear_algebra

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """(..., n, k) @ (..., k, m) gives (..., n, m). Either side may be a vector."""
    return dispatch.apply(linear_algebra.matmul, x=input, other=other)


def _of_rank(name: str, rank: int, input: Tensor, other: Tensor) -> Tensor:
    if (input.ndim, other.ndim) != (rank, rank) or input.shape[:-2] != other.shape[:-2]:
        raise ValueError(
            f"{name} needs two tensors of {rank} dimensions with one batch size, but got shapes "
            f"{input.shape} and {other.shape}. matmul takes any ranks."
        )
    return matmul(input, other)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two matrices."""
    return _of_rank("mm", 2, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two batches of matrices."""
    return _of_rank("bmm", 3, input, mat2)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, rounded once. The weight is (out_features, in_features)."""
    if (scope := regions.current.recipe) is not None:
        quantized: Tensor = scope.linear(input, weight, bias)
        return quantized
    return dispatch.apply(linear_algebra.linear, x=input, weight=weight, bias=bias)
