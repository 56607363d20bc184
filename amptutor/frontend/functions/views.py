"""Reshaping and reordering. Tensors are values, so a "view" never shares later changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from amptutor.formats.dtypes import Shape
from amptutor.frontend import dispatch
from amptutor.ops import views
from amptutor.support.checks import check_integer

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def integers(spread: tuple[int | Sequence[int], ...], named: Sequence[int] | None) -> Shape:
    """Accepts `f(2, 3)`, `f((2, 3))` and `f(shape=(2, 3))`."""
    given = spread[0] if len(spread) == 1 and isinstance(spread[0], Sequence) else spread
    return tuple(check_integer("Each size or dimension", value) for value in named or given)


def reshape(
    input: Tensor, *sizes: int | Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    return dispatch.apply(views.reshape, x=input, shape=integers(sizes, shape))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Joins the dimensions from `start_dim` to `end_dim` into one."""
    return dispatch.apply(views.flatten, x=input, start_dim=start_dim, end_dim=end_dim)


def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Drops dimensions of size 1: those among `dim`, or all."""
    return dispatch.apply(views.squeeze, x=input, dim=tuple(dim) if isinstance(dim, list) else dim)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts a dimension of size 1."""
    return dispatch.apply(views.unsqueeze, x=input, dim=dim)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two dimensions."""
    return dispatch.apply(views.transpose, x=input, dim0=dim0, dim1=dim1)


def t(input: Tensor) -> Tensor:
    """Transposes a matrix."""
    if input.ndim > 2:
        raise ValueError(
            f"t needs a matrix, but got shape {input.shape}. Use transpose or permute."
        )
    return transpose(input, 0, -1)


def permute(
    input: Tensor, *order: int | Sequence[int], dims: Sequence[int] | None = None
) -> Tensor:
    """Reorders all dimensions."""
    return dispatch.apply(views.permute, x=input, dims=integers(order, dims))


def expand(input: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None) -> Tensor:
    """Repeats dimensions of size 1, and adds leading ones. -1 keeps a size."""
    return dispatch.apply(views.expand, x=input, shape=integers(sizes, size))
