"""What a model gets for `h.dtype` while it is exported.

An export runs in float32, and all float32 tensors share one dtype object. So `h.dtype` gives an
object that acts as that dtype but remembers `h`. Where it ends in a tensor, as in `.to(h.dtype)`,
the import follows `h`. Where it steers Python, the line is noted for a warning.
"""

from __future__ import annotations

import ast
import dis
import functools
import operator
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from amptutor.formats.dtypes import DType
from amptutor.pytorch import internals
from amptutor.pytorch.importing.branches import statements_of
from amptutor.pytorch.importing.exported import CAST_LIKE, READ_DTYPE
from amptutor.pytorch.importing.notes import Notes, is_in_fix, is_torch, model_frames, our_dtype


def map_arguments(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: map_arguments(item, convert) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arguments(item, convert) for item in value)
    return convert(value)


def plain(value: Any) -> Any:
    """What the model would have had in place of one of our objects."""
    if type(value) is DtypeOf:
        return value.dtype
    return float.__float__(value) if hasattr(type(value), "origins") else value


@functools.lru_cache(maxsize=1024)
def _tests_identity(code: CodeType) -> bool:
    """No other object can pass for a dtype in `h.dtype is torch.float32`."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return any(name == "IS_OP" and names[i - 1] != "LOAD_CONST" for i, name in enumerate(names))


def _only_guards_a_cast(statement: ast.AST, line: int) -> bool:
    """Whether this is `if h.dtype != wanted: h = h.to(wanted)`, with the comparison on `line`."""
    if not isinstance(statement, ast.If) or statement.orelse or len(statement.body) != 1:
        return False
    is_and = isinstance(statement.test, ast.BoolOp) and isinstance(statement.test.op, ast.And)
    tests = getattr(statement.test, "values", []) if is_and else [statement.test]
    on_line = [ast.unparse(test) for test in tests if test.lineno == line]
    cast = re.fullmatch(r"(\w+) = \1\.to\((?:dtype=)?(.+)\)", ast.unparse(statement.body[0]))
    return cast is not None and [t for t in on_line if " != " in t] in (
        [f"{cast[1]}.dtype != {cast[2]}"],
        [f"{cast[2]} != {cast[1]}.dtype"],
    )


@functools.lru_cache(maxsize=1024)
def _is_guard_of_cast(code: CodeType, line: int) -> bool:
    return any(_only_guards_a_cast(node, line) for node in statements_of(code))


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
        if is_torch(frame) or is_in_fix() or not self.may_change(tensor):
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
            return internals.aten_op("_to_copy")(tensor, dtype=like.dtype)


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
        if not self.reads.is_open or is_torch(next(model_frames())) or is_in_fix():
            pass  # PyTorch's own code checks its arguments.
        elif type(other) is DtypeOf and other.reads is self.reads:
            self.reads.freeze(self.tensor, other.tensor)
        elif isinstance(other, torch.dtype) and (dtype := our_dtype(plain(other))):
            self.reads.freeze(self.tensor, equals=dtype)
        return self.dtype is plain(other)

    def __ne__(self, other: object) -> bool:
        """A cast that is skipped only because it has nothing to do in float32 must be exported."""
        frame = next(model_frames()) if self.reads.is_open else None
        if frame is not None and _is_guard_of_cast(frame.f_code, frame.f_lineno):
            return True
        return not self == other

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
