"""The functions as methods and operators. `Tensor` inherits them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from amptutor.frontend.functions import (
    assembly,
    elementwise,
    indexing,
    linear_algebra,
    reductions,
    sorting,
    views,
)

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

    Operator = Callable[[Any, Any], Tensor]


def _reflected(function: Operator) -> Operator:
    return lambda self, other: function(other, self)


def _comparing(function: Operator) -> Operator:
    """So that `tensor == None` is False, as for any object."""

    def method(self: Tensor, other: Any) -> Any:
        comparable = isinstance(other, Methods | int | float | np.ndarray | np.generic | list)
        return function(self, other) if comparable else NotImplemented

    return method


def _on_masks(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: Any) -> Tensor:
        if any(str(value.dtype) != "bool" for value in (self, *others) if hasattr(value, "dtype")):
            raise TypeError("&, | and ~ work on boolean tensors only. Convert with .bool().")
        return function(self, *others)

    return method


class Methods:
    __slots__ = ()

    __add__ = add = elementwise.add
    __sub__ = sub = elementwise.sub
    __mul__ = mul = elementwise.mul
    __truediv__ = div = elementwise.div
    __floordiv__ = floor_divide = elementwise.floor_divide
    __mod__ = remainder = elementwise.remainder
    __pow__ = pow = elementwise.pow
    __matmul__ = matmul = linear_algebra.matmul
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.sub)
    __rmul__ = _reflected(elementwise.mul)
    __rtruediv__ = _reflected(elementwise.div)
    __rfloordiv__ = _reflected(elementwise.floor_divide)
    __rmod__ = _reflected(elementwise.remainder)
    __rpow__ = _reflected(elementwise.pow)
    __rmatmul__ = _reflected(linear_algebra.matmul)
    __neg__ = neg = elementwise.neg
    __abs__ = abs = elementwise.abs

    eq = elementwise.eq
    ne = elementwise.ne
    __eq__ = _comparing(elementwise.eq)  # type: ignore[assignment]
    __ne__ = _comparing(elementwise.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lt__ = lt = elementwise.lt
    __le__ = le = elementwise.le
    __gt__ = gt = elementwise.gt
    __ge__ = ge = elementwise.ge
    logical_and = elementwise.logical_and
    logical_or = elementwise.logical_or
    logical_not = elementwise.logical_not
    __and__ = __rand__ = _on_masks(elementwise.logical_and)
    __or__ = __ror__ = _on_masks(elementwise.logical_or)
    __invert__ = _on_masks(elementwise.logical_not)
    isfinite = elementwise.isfinite
    isnan = elementwise.isnan
    allclose = elementwise.allclose
    isinf = elementwise.isinf

    maximum = elementwise.maximum
    minimum = elementwise.minimum
    clip = clamp = elementwise.clamp
    masked_fill = elementwise.masked_fill
    floor = elementwise.floor
    round = elementwise.round
    square = elementwise.square
    reciprocal = elementwise.reciprocal
    sqrt = elementwise.sqrt
    rsqrt = elementwise.rsqrt
    exp = elementwise.exp
    log = elementwise.log
    log1p = elementwise.log1p
    sin = elementwise.sin
    cos = elementwise.cos
    tanh = elementwise.tanh
    erf = elementwise.erf
    sigmoid = elementwise.sigmoid
    relu = elementwise.relu

    sum = reductions.sum
    cumsum = reductions.cumsum
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    logsumexp = reductions.logsumexp
    max = reductions.max
    min = reductions.min
    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    argmin = reductions.argmin
    any = reductions.any
    all = reductions.all
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    mm = linear_algebra.mm
    bmm = linear_algebra.bmm

    view = reshape = views.reshape
    flatten = views.flatten
    squeeze = views.squeeze
    unsqueeze = views.unsqueeze
    transpose = views.transpose
    t = views.t
    permute = views.permute
    expand = views.expand
    __getitem__ = indexing.getitem
    gather = indexing.gather
    index_select = indexing.index_select
    scatter_add = indexing.scatter_add
    index_add = indexing.index_add
    sort = sorting.sort
    argsort = sorting.argsort
    topk = sorting.topk
    flip = indexing.flip
    narrow = assembly.narrow
    split = assembly.split
    chunk = assembly.chunk
    unbind = assembly.unbind
    repeat = assembly.repeat
    repeat_interleave = assembly.repeat_interleave
    tril = assembly.tril
    triu = assembly.triu

    @property
    def T(self: Any) -> Tensor:
        """The dimensions in reverse order."""
        return (
            views.transpose(self, 0, -1)
            if self.ndim <= 2
            else views.permute(self, range(self.ndim)[::-1])
        )

    @property
    def mT(self: Any) -> Tensor:
        """The last two dimensions swapped."""
        if self.ndim < 2:
            raise ValueError(f".mT needs at least 2 dimensions, but the shape is {self.shape}.")
        return views.transpose(self, -2, -1)

    def clamp_min(self: Any, min: Tensor | float) -> Tensor:
        return elementwise.clamp(self, min=min)

    def clamp_max(self: Any, max: Tensor | float) -> Tensor:
        return elementwise.clamp(self, max=max)

    def where(self: Any, condition: Tensor, other: Tensor | float) -> Tensor:
        return elementwise.where(condition, self, other)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        return views.expand(self, other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        return views.reshape(self, other.shape)

    view_as = reshape_as
