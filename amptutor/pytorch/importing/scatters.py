"""ATen's writes by index. All of them come down to positions in the flattened tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amptutor.formats import dtypes
from amptutor.frontend import Tensor, creation
from amptutor.frontend.functions import assembly, elementwise, indexing, sorting
from amptutor.pytorch.importing.casting import cast_like


def _positions(x: Tensor) -> Tensor:
    return creation.tensor(np.arange(x.numel()).reshape(x.shape), device=x.device)


def _totals(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """The sum of the values for each element of `x`."""
    zeros = creation.zeros(x.numel(), dtype=values.dtype, device=x.device)
    flat = values.expand(places.shape).flatten()
    return indexing.scatter_add(zeros, 0, places.flatten(), flat).reshape(x.shape)


def _counts(x: Tensor, places: Tensor) -> Tensor:
    return _totals(x, places, creation.ones((), dtype=dtypes.int64, device=x.device))


def _put(x: Tensor, places: Tensor, values: Any) -> Tensor:
    """Of several values for one place the last one wins, as on PyTorch's CPU."""
    if not isinstance(values, Tensor) or not values.ndim:
        return x.masked_fill(_counts(x, places) > 0, values)
    if not places.numel():
        return x
    in_order, order = sorting.sort(places.flatten())
    is_last = in_order != assembly.pad(in_order[1:], (0, 1), value=-1)
    winners = _totals(x, in_order, elementwise.where(is_last, order + 1, 0)) - 1
    taken = cast_like(values, x).expand(places.shape).flatten()[winners.clamp(min=0)]
    return elementwise.where(winners >= 0, taken, x)


def _corner(source: Any, index: Tensor) -> Any:
    is_larger = isinstance(source, Tensor) and source.shape != index.shape
    return source[tuple(map(slice, index.shape))] if is_larger else source


def scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _put(x, _positions(x).gather(dim, index), _corner(source, index))


def index_copy(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _put(x, _positions(x).index_select(dim, index), source)


def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[-1]
    if any(index is not None and index.dtype is dtypes.boolean for index in indices):
        if values.numel() != 1 or any(index is not None for index in indices[:-1]):
            raise ValueError("with a mask, only `x[mask] = number` is supported")
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim - len(indices) + 1))
        value = values.reshape(()) if values.ndim else values
        return elementwise.where(mask, x + value, x) if accumulate else x.masked_fill(mask, value)
    places = _positions(x)[tuple(slice(None) if index is None else index for index in indices)]
    return x + _totals(x, places, values) if accumulate else _put(x, places, values)


def _extreme(x: Tensor, places: Tensor, values: Tensor, is_largest: bool) -> Tensor:
    """For each place the extreme of its values. Equal ones share its gradient, as in PyTorch."""
    in_order, order = sorting.sort(values.detach(), descending=not is_largest)
    best = _put(x.detach(), places[order], in_order)
    if not values.requires_grad:
        return best
    wins = values == best.flatten()[places]
    change = elementwise.where(wins & values.isfinite(), values - values.detach(), 0)
    return best + _totals(x, places, change) / _totals(x, places, wins.long()).clamp(min=1)


def _reduce(x: Tensor, places: Tensor, values: Tensor, reduce: str, include_self: bool) -> Tensor:
    places, values = places.flatten(), values.flatten()
    if include_self:
        places = assembly.cat([_positions(x).flatten(), places])
        values = assembly.cat([x.flatten(), values])
    if reduce in ("amax", "amin"):
        result = _extreme(x, places, values, reduce == "amax")
    elif reduce in ("sum", "mean"):
        result = _totals(x, places, values)
        if reduce == "mean":
            counts = _counts(x, places).clamp(min=1)
            result = result / counts if x.dtype.is_floating_point else result // counts
    else:
        raise ValueError(f"reduce={reduce!r} is not supported")
    return result if include_self else elementwise.where(_counts(x, places) > 0, result, x)


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    places = _positions(x).gather(dim, index)
    return _reduce(x, places, _corner(source, index), reduce, include_self)


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return _reduce(x, _positions(x).index_select(dim, index), source, reduce, include_self)


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(x.shape)
    ranks = (mask.flatten().long().cumsum(0) - 1).clamp(min=0).reshape(x.shape)
    return elementwise.where(mask, cast_like(source, x).flatten()[ranks], x)


def histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max or not math.isfinite(max - min):
        raise ValueError("its range must be given")
    x = x.detach().flatten()
    places = ((x.float() - min) * bins / (max - min)).long().clamp(0, bins - 1)
    empty = creation.zeros(bins, dtype=x.dtype, device=x.device)
    return _totals(empty, places, ((x >= min) & (x <= max)).to(x.dtype))
