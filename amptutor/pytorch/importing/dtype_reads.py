"""What a model gets for `h.dtype` and `torch.finfo(h.dtype)` while it is exported.

An export runs in float32, and all float32 tensors share one dtype object. So `h.dtype` gives an
object that acts as that dtype but remembers `h`. Where it ends in a tensor, as in `.to(h.dtype)`,
the import follows `h`. Where it steers Python, the line is noted for a warning.
"""

from __future__ import annotations

import dis
import functools
import operator
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

from amptutor.formats.dtypes import DType, float32
from amptutor.ir.decisions import is_castable
from amptutor.pytorch.importing.exported import CAST_LIKE, FINFO, READ_DTYPE
from amptutor.pytorch.importing.notes import (
    IGNORED,
    Notes,
    is_torch,
    model_frames,
    our_dtype,
    their_dtype,
)

_FINFO = torch.finfo
_FLOATS = [dtype for dtype in DType if is_castable(dtype)]


def map_arguments(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: map_arguments(item, convert) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arguments(item, convert) for item in value)
    return convert(value)


def plain(value: Any) -> Any:
    """What the model would have had in place of one of this module's objects."""
    if type(value) is DtypeOf:
        return value.dtype
    return float.__float__(value) if type(value) is Limit else value


@functools.lru_cache(maxsize=1024)
def _tests_identity(code: CodeType) -> bool:
    """No other object can pass for a dtype in `h.dtype is torch.float32`."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return any(name == "IS_OP" and names[i - 1] != "LOAD_CONST" for i, name in enumerate(names))


class DtypeReads:
    """Writes the steps for one export. With `follows` off, every read is only noted."""

    def __init__(self, notes: Notes, follows: bool) -> None:
        self.notes, self.follows = notes, follows
        self.is_used = False
        self.is_open = True  # The model may keep one of our objects beyond the export.

    def may_change(self, tensor: Any) -> bool:
        """Whether autocast could give this tensor another dtype."""
        with self.notes.setting("is_writing", True):
            is_castable = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return is_castable and not isinstance(tensor, torch.nn.Parameter)

    def read(self, tensor: Any, dtype: Any) -> Any:
        frame = next(model_frames())
        if is_torch(frame) or not self.may_change(tensor):
            return dtype
        if not self.follows or _tests_identity(frame.f_code) or "finfo" in frame.f_globals:
            self.freeze(tensor)
            return dtype
        self.is_used = True
        return DtypeOf(self, tensor, dtype)

    def freeze(self, *tensors: Any, equals: DType | None = None) -> None:
        """Notes that Python has seen a tensor's dtype, or whether it equals another."""
        if self.is_open and not self.notes.is_writing:
            with self.notes.step(READ_DTYPE, tensors, equals=equals):
                torch.ops.aten.alias(tensors[0])

    def cast_like(self, tensor: Any, like: Any) -> Any:
        with self.notes.step(CAST_LIKE, [tensor, like]):
            if tensor.dtype == like.dtype:
                return torch.ops.aten.alias(tensor)
            return torch.ops.aten._to_copy(tensor, dtype=like.dtype)

    def as_tensor(self, limit: Limit) -> Any:
        limit.spend()
        with self.notes.step(FINFO, [limit.origin.tensor], values=tuple(limit.values.items())):
            return torch.ops.aten.new_zeros(limit.origin.tensor, (), dtype=torch.float32)

    def finfo(self, *args: Any, **kwargs: Any) -> Any:
        given = next(iter((*args, *kwargs.values())), None)
        if type(given) is DtypeOf and given.reads is self:
            return _FinfoOf(given)
        return _FINFO(*map_arguments(args, plain), **map_arguments(kwargs, plain))


class DtypeOf:
    __slots__ = ("dtype", "reads", "tensor")

    def __init__(self, reads: DtypeReads, tensor: Any, dtype: Any) -> None:
        self.reads, self.tensor, self.dtype = reads, tensor, dtype

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this method, PyTorch's functions take the object for any argument."""
        return func(*map_arguments(args, plain), **map_arguments(kwargs or {}, plain))

    def frozen(self) -> Any:
        self.reads.freeze(self.tensor)
        return self.dtype

    def __eq__(self, other: object) -> bool:
        if not self.reads.is_open or is_torch(next(model_frames())):
            pass  # PyTorch's own code checks its arguments.
        elif type(other) is DtypeOf and other.reads is self.reads:
            self.reads.freeze(self.tensor, other.tensor)
        elif isinstance(other, torch.dtype) and (dtype := our_dtype(plain(other))):
            self.reads.freeze(self.tensor, equals=dtype)
        return self.dtype is plain(other)

    def __hash__(self) -> int:
        return hash(self.frozen())

    def __repr__(self) -> str:
        return repr(self.frozen())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.frozen()], 0)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.dtype, name)
        if not name.startswith("is_"):  # Those are the same for all floating dtypes.
            self.frozen()
        return value


class _FinfoOf:
    def __init__(self, origin: DtypeOf) -> None:
        self._origin = origin

    def __getattr__(self, name: str) -> Any:
        values = {dtype: getattr(_FINFO(their_dtype(dtype)), name) for dtype in _FLOATS}
        if isinstance(values[float32], float):
            return Limit(self._origin, values)
        return getattr(_FINFO(self._origin.frozen()), name)


def _in_each_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Limit, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (self, *others)
        limits = [operand for operand in operands if type(operand) is Limit]
        values = {
            dtype: function(*(o.values[dtype] if type(o) is Limit else o for o in operands))
            for dtype in _FLOATS
        }
        for limit in limits:
            limit.spend()
            if limit.origin.tensor is not self.origin.tensor:
                self.origin.reads.freeze(self.origin.tensor, limit.origin.tensor)
        answer = values[our_dtype(self.origin.dtype) or float32]
        if isinstance(answer, float):
            return Limit(self.origin, values)
        if len(set(values.values())) > 1:
            self.origin.frozen()
        return answer

    return method


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return _in_each_dtype(lambda x, other: function(other, x))


class Limit(float):
    """A number from `finfo`, or one that was computed from it, with its value for each dtype."""

    origin: DtypeOf
    values: Mapping[DType, float]
    _note: int | None

    def __new__(cls, origin: DtypeOf, values: Mapping[DType, float]) -> Limit:
        self = super().__new__(cls, values[our_dtype(origin.dtype) or float32])
        self.origin, self.values = origin, values
        # `math.sqrt` takes a float unseen. So each counts as frozen until its use is seen.
        notes = origin.reads.notes.notes
        count = len(notes)
        origin.frozen()
        self._note = len(notes) - 1 if len(notes) > count else None
        return self

    def spend(self) -> None:
        if self._note is not None:
            notes = self.origin.reads.notes.notes
            notes[self._note] = notes[self._note]._replace(op=IGNORED)

    def __float__(self) -> float:
        self.origin.frozen()
        return float.__float__(self)

    __hash__ = float.__hash__
    __neg__, __abs__ = _in_each_dtype(operator.neg), _in_each_dtype(abs)
    __add__ = __radd__ = _in_each_dtype(operator.add)
    __mul__ = __rmul__ = _in_each_dtype(operator.mul)
    __sub__, __rsub__ = _in_each_dtype(operator.sub), _swapped(operator.sub)
    __truediv__, __rtruediv__ = _in_each_dtype(operator.truediv), _swapped(operator.truediv)
    __pow__ = _in_each_dtype(operator.pow)
    __lt__, __le__ = _in_each_dtype(operator.lt), _in_each_dtype(operator.le)
    __gt__, __ge__ = _in_each_dtype(operator.gt), _in_each_dtype(operator.ge)
