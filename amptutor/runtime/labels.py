"""Keeps a batch's labels, such as file names, out of its signature until `build` uses them.

Otherwise every batch would be of a new kind, and be traced anew. `build` gets a placeholder for
each label. If it touches one, the trace is thrown away and made again with the real value.
What a dict's subclass holds beside its items, such as a tokenizer's offsets, counts as a label too.
"""

import datetime
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, NoReturn

from amptutor.runtime.inputs import Signature, with_text_as_lists
from amptutor.support.dict_subclasses import AttributeKey
from amptutor.support.pytree import map_static, static_values

_TEXT = (str, bytes, os.PathLike, datetime.date, uuid.UUID)
_TESTED_BY_IDENTITY = (type(None), bool, Enum)  # No placeholder can notice `is`.


def _is_label(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, _TEXT) or _is_label(item) for item in value)
    return isinstance(value, _TEXT) and not isinstance(value, Enum)


class _LeftOut:
    """A label in a signature. It is no dataclass, which would be flattened."""

    __slots__ = ("identity",)

    def __init__(self, key: object, kind: type) -> None:
        self.identity = key, kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LeftOut) and other.identity == self.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"<label {self.identity[0]!r}>"


def _placeholder(key: object, kind: type, touched: set[object]) -> object:
    def touch(self: object, *arguments: object) -> NoReturn:
        touched.add(key)
        raise LookupError(key)

    uses = "getattr getitem len iter contains str repr format add radd eq ne lt gt hash bool"
    if type(key) is AttributeKey:  # It may be more than text.
        uses += " call float index le ge neg sub rsub mul rmul truediv rtruediv pow rpow"
    methods: dict[str, object] = {f"__{name}__": touch for name in uses.split()}
    return type("Label", (), methods | {"__class__": kind})()  # `isinstance` goes by __class__.


class Labels:
    def __init__(self) -> None:
        self._read: set[object] = set()  # the keys that `build` has used
        self._touched: set[object] = set()

    def leave_out_unread(self, key: object, value: Any) -> Any:
        value = with_text_as_lists(key, value)
        if type(key) is AttributeKey:
            is_label = not isinstance(value, _TESTED_BY_IDENTITY)
        else:
            is_label = _is_label(value)
        return _LeftOut(key, type(value)) if is_label and key not in self._read else value

    @contextmanager
    def placeholders(self, signature: Signature) -> Iterator[Signature]:
        """The signature to trace with. Raises afterwards if `build` has swallowed a touch."""
        touched = self._touched = set()

        def replaced(value: object) -> object:
            return _placeholder(*value.identity, touched) if isinstance(value, _LeftOut) else value

        yield signature._replace(spec=map_static(signature.spec, replaced))
        if touched:
            raise LookupError(touched)

    def learn_from_failure(self, signature: Signature) -> bool:
        """Whether to try again. An error with no touch may come from any placeholder."""
        left_out = {v.identity[0] for v in static_values(signature.spec) if isinstance(v, _LeftOut)}
        self._read |= (self._touched & left_out) or left_out
        return bool(left_out)
