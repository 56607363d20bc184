"""Reductions over `dim`: one dimension, several, or with None all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from amptutor.formats.dtypes import DType, check_dtype
from amptutor.frontend import dispatch
from amptutor.ir.op import Op
from amptutor.ops import activations, arithmetic, reductions

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

Dims = int | Sequence[int] | None


class Extremum(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduce(op: Op, input: Tensor, dim: Dims, keepdim: bool, **attributes: Any) -> Tensor:
    dim = tuple(dim) if isinstance(dim, list) else dim
    return dispatch.apply(op, x=input, dim=dim, keepdim=keepdim, **attributes)


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum. Half inputs accumulate in float32, and the result is rounded once."""
    return _reduce(reductions.sum, input, dim, keepdim, dtype=dtype and check_dtype(dtype))


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The arithmetic mean."""
    return _reduce(reductions.mean, input, dim, keepdim, dtype=dtype and check_dtype(dtype))


def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along `dim`, after a cast to `dtype` if one is given."""
    total = dispatch.apply(reductions.cumsum, x=input.to(dtype) if dtype else input, dim=dim)
    return total if dtype in (None, total.dtype) else total.to(dtype)


def _correction(unbiased: bool, correction: float | None) -> float:
    return int(unbiased) if correction is None else correction


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """sum((x - mean)^2) / (count - correction). The correction is 1 unless `unbiased=False`."""
    return _reduce(
        reductions.var, input, dim, keepdim, correction=_correction(unbiased, correction)
    )


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _reduce(
        reductions.std, input, dim, keepdim, correction=_correction(unbiased, correction)
    )


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))), without overflow on the way."""
    return _reduce(reductions.logsumexp, input, dim, keepdim)


def norm(input: Tensor, p: float | str = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The vector norm sum(|x|^p)^(1/p); with p = inf, the largest magnitude. "fro" means 2."""
    return _reduce(reductions.norm, input, dim, keepdim, p=2 if p == "fro" else p)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element. Ties share the gradient."""
    return _reduce(reductions.max, input, dim, keepdim, first_only=False)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient."""
    return _reduce(reductions.min, input, dim, keepdim, first_only=False)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element."""
    return _reduce(reductions.argmax, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest element."""
    return _reduce(reductions.argmin, input, dim, keepdim)


def _extremum(ops: tuple[Op, Op, Op], input: Tensor, dim: Any, keepdim: bool) -> Any:
    value, position, pairwise = ops
    if hasattr(dim, "requires_grad"):
        return dispatch.apply(pairwise, x=input, other=dim)
    values = _reduce(value, input, dim, keepdim, first_only=dim is not None)
    return values if dim is None else Extremum(values, _reduce(position, input, dim, keepdim))


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; along `dim`, `(values, indices)`; with a tensor, `maximum`."""
    return _extremum((reductions.max, reductions.argmax, arithmetic.maximum), input, dim, keepdim)


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; along `dim`, `(values, indices)`; with a tensor, `minimum`."""
    return _extremum((reductions.min, reductions.argmin, arithmetic.minimum), input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _reduce(reductions.any, input, dim, keepdim)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _reduce(reductions.all, input, dim, keepdim)


def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`, after a cast to `dtype` if one is given."""
    return dispatch.apply(activations.softmax, x=input.to(dtype) if dtype else input, dim=dim)


def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """x - logsumexp(x) along `dim`, after a cast to `dtype` if one is given."""
    return dispatch.apply(activations.log_softmax, x=input.to(dtype) if dtype else input, dim=dim)
