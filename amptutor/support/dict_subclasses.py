"""Takes a subclass of dict or a `UserDict` apart, and makes another of its class.

Its `__init__` and `__setitem__` do not run, since they may check or convert what they are given.
"""

import functools
from collections import OrderedDict, UserDict
from contextlib import suppress
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any


@dataclass(frozen=True)
class AttributeKey:
    """Sets the name of an attribute apart from the keys of items."""

    name: str
    repeats_item: bool = False  # EasyDict stores each value in both ways.

    def __str__(self) -> str:
        return self.name


class Opaque:
    """An attribute's value that is put back as it is, whatever it holds."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


_ITEMS_ARE_ATTRIBUTES = AttributeKey("__dict__")  # as after `self.__dict__ = self`
_STANDARD = {dict, OrderedDict, *UserDict.__mro__}


def is_dict_subclass(kind: type) -> bool:
    return kind is not dict and issubclass(kind, (dict, UserDict))


def _base(kind: type) -> Any:
    return next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    """A defaultdict's factory is in one too."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _only_converts(kind: type) -> bool:
    """Whether all that it adds to a dict is its own way to get or set an item."""
    own = {name for base in kind.__mro__ if base not in _STANDARD for name in vars(base)}
    adds_members = any(not name.startswith("_") for name in own - vars(dict).keys())
    return (
        bool(own & {"__getitem__", "__setitem__"}) and not adds_members and "__getattr__" not in own
    )


def take_apart(mapping: Any) -> tuple[type, dict[Any, Any]]:
    """The class to put it together as, and its items followed by its attributes."""
    kind: type = type(mapping)
    attributes = vars(mapping) if kind.__dictoffset__ else {}
    if attributes is mapping:
        return kind, dict(dict.items(mapping)) | {_ITEMS_ARE_ATTRIBUTES: None}
    attributes = dict(attributes)
    if isinstance(mapping, dict):
        fields = dict(_base(kind).items(mapping))
    else:
        fields, stored = dict(mapping.items()), attributes.pop("data", {})
        if not all(key in stored and stored[key] is value for key, value in fields.items()):
            return dict, fields  # It loads or converts each item, which needs real values.
    if not attributes and not _slots(kind) and _only_converts(kind):
        return dict, {key: mapping[key] for key in fields}  # That may need real values too.
    for name in _slots(kind):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(mapping, name)
    for name, value in attributes.items():
        repeats_item = name in fields and fields[name] is value
        fields[AttributeKey(name, repeats_item)] = None if repeats_item else value
    return kind, fields


def put_together(kind: type, fields: dict[Any, Any]) -> Any:
    base = _base(kind)
    mapping = base.__new__(kind)
    items = {key: value for key, value in fields.items() if type(key) is not AttributeKey}
    if base is object:
        vars(mapping)["data"] = items
    else:
        for key, value in items.items():
            base.__setitem__(mapping, key, value)
    for key, value in fields.items():
        if key == _ITEMS_ARE_ATTRIBUTES:
            object.__setattr__(mapping, key.name, mapping)
        elif type(key) is AttributeKey:
            value = value.value if type(value) is Opaque else value
            object.__setattr__(mapping, key.name, items[key.name] if key.repeats_item else value)
    return mapping
