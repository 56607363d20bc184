"""What a model gets from `torch.finfo(h.dtype)` while it is exported.

A `Limit` is the float32 answer, and also knows the answer for every dtype that `h` may get. Python
arithmetic carries all of them along. When a torch function takes the number, it becomes a step.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from amptutor.formats.dtypes import DType
from amptutor.ir.decisions import is_castable
from amptutor.pytorch.importing.dtype_reads import DtypeOf, DtypeReads, map_arguments, plain
from amptutor.pytorch.importing.exported import FINFO
from amptutor.pytorch.importing.notes import IGNORED, our_dtype, their_dtype

_FINFO = torch.finfo
_FLOATS = [dtype for dtype in DType if is_castable(dtype)]
_MOST_ORIGINS = 2

Values = Mapping[tuple[Any, ...], Any]  # by the dtypes of the origins


def finfo(*args: Any, **kwargs: Any) -> Any:
    given = next(iter((*args, *kwargs.values())), None)
    if type(given) is DtypeOf and given.reads.is_open:
        return _FinfoOf(given)
    return _FINFO(*map_arguments(args, plain), **map_arguments(kwargs, plain))


class _FinfoOf:
    def __init__(self, origin: DtypeOf) -> None:
        self._origin = origin

    def __getattr__(self, name: str) -> Any:
        values = {(dtype,): getattr(_FINFO(their_dtype(dtype)), name) for dtype in _FLOATS}
        return _answer((self._origin,), values)


def _answer(origins: tuple[DtypeOf, ...], values: Values) -> Any:
    """A truth value cannot carry the other answers, so it is frozen if there are any."""
    answer = values[tuple(our_dtype(origin.dtype) for origin in origins)]
    if len(set(values.values())) == 1:
        return answer
    if isinstance(answer, float) and len(origins) <= _MOST_ORIGINS:
        return Limit(answer, origins, values)
    for origin in origins:
        origin.frozen()
    return answer


def in_each_dtype(function: Callable[..., Any], *operands: Any) -> Any:
    limits = [operand for operand in operands if type(operand) is Limit]
    origins = {id(origin.tensor): origin for limit in limits for origin in limit.origins}
    for limit in limits:
        limit.spend()

    def value_of(operand: Any, dtypes: Mapping[int, DType]) -> Any:
        if type(operand) is not Limit:
            return operand
        return operand.values[tuple(dtypes[id(origin.tensor)] for origin in operand.origins)]

    values = {
        dtypes: function(*(value_of(o, dict(zip(origins, dtypes, strict=True))) for o in operands))
        for dtypes in itertools.product(_FLOATS, repeat=len(origins))
    }
    return _answer(tuple(origins.values()), values)


def choosing(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Python's `max` or `min`, for limits too."""

    def function(*args: Any, **kwargs: Any) -> Any:
        is_ours = Limit in map(type, args) and all(isinstance(a, int | float) for a in args)
        return in_each_dtype(choose, *args) if is_ours and not kwargs else choose(*args, **kwargs)

    return function


def _method(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            return NotImplemented
        return in_each_dtype(function, *(reversed(operands) if swap else operands))

    return method


class Limit(float):
    origins: tuple[DtypeOf, ...] = ()

    def __new__(cls, answer: float, origins: tuple[DtypeOf, ...], values: Values) -> Limit:
        return super().__new__(cls, answer)

    def __init__(self, answer: float, origins: tuple[DtypeOf, ...], values: Values) -> None:
        self.origins, self.values = origins, values
        self.reads: DtypeReads = origins[0].reads
        # `math.sqrt` takes a float unseen. So each counts as frozen until its use is seen.
        first = len(self.reads.notes.notes)
        self.frozen()
        self._notes = range(first, len(self.reads.notes.notes))

    def frozen(self) -> float:
        for origin in self.origins:
            origin.frozen()
        return float.__float__(self)

    def spend(self) -> None:
        notes = self.reads.notes.notes
        for position in self._notes:
            notes[position] = notes[position]._replace(op=IGNORED)

    def as_tensor(self) -> Any:
        self.spend()
        tensors = [origin.tensor for origin in self.origins]
        with self.reads.notes.step(FINFO, tensors, values=tuple(self.values.items())):
            return torch.ops.aten.new_zeros(tensors[0], (), dtype=torch.float32)

    __float__, __hash__ = frozen, float.__hash__
    __neg__, __abs__, __pow__ = _method(operator.neg), _method(abs), _method(operator.pow)
    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, swap=True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, swap=True)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
