"""Sorting along one dimension. Equal elements keep their order, and NaN counts as the largest."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from amptutor.frontend import dispatch
from amptutor.ops import sorting
from amptutor.support.checks import check_flag, check_integer

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


class Sorted(NamedTuple):
    values: Tensor
    indices: Tensor


def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """The positions that sort `input` along `dim`. It is stable, whether or not `stable` asks."""
    descending = check_flag("descending", descending)
    return dispatch.apply(sorting.argsort, x=input, dim=dim, descending=descending, k=None)


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Sorted:
    """`(values, indices)`, in order along `dim`. It is stable, whether or not `stable` asks."""
    indices = argsort(input, dim, descending)
    return Sorted(dispatch.apply(sorting.sort, x=input, index=indices, dim=dim), indices)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sorted:
    """`(values, indices)` of the `k` largest or smallest elements along `dim`, always sorted."""
    k, largest = check_integer("k", k, at_least=0), check_flag("largest", largest)
    indices = dispatch.apply(sorting.argsort, x=input, dim=dim, descending=largest, k=k)
    return Sorted(dispatch.apply(sorting.topk, x=input, index=indices, dim=dim), indices)
