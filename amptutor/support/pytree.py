"""Takes tensors out of nested containers and dataclasses, and puts others in their places."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

from amptutor.support.dict_subclasses import is_dict_subclass, put_together, take_apart

# Hashable, so that it can key a cache: (LEAF,), (STATIC, value, text) or (type, keys, children).
TreeSpec = tuple[Any, ...]
LEAF: TreeSpec = ("leaf",)
_STATIC = "static"
_TOLD_APART_BY_TEXT = (int, float, Enum)


def _fields_of(value: Any, keeps_class: bool) -> tuple[type, Mapping[Any, Any]] | None:
    """With the class that they are put back into."""
    if (kind := type(value)) is dict:
        return dict, value
    if isinstance(value, Mapping):
        return take_apart(value) if keeps_class and is_dict_subclass(kind) else (dict, value)
    if isinstance(value, SimpleNamespace):
        return kind, vars(value)
    if dataclasses.is_dataclass(value) and not callable(value):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return kind, declared | getattr(value, "__dict__", {})
    return None


def flatten(
    value: Any,
    as_leaf: Callable[[Any], Any],
    leaves: list[Any],
    as_field: Callable[[Any, Any], Any] | None = None,
) -> TreeSpec:
    """Appends to `leaves` what `as_leaf` makes of each tensor; it gives None for anything else.

    `as_field(key, value)` may replace the values of dicts and dataclasses first. It also gets the
    attributes of a dict's subclass. Without it, every mapping comes back as a plain dict.
    """
    if (leaf := as_leaf(value)) is not None:
        leaves.append(leaf)
        return LEAF
    if isinstance(value, tuple | list):
        return (
            type(value),
            None,
            tuple([flatten(item, as_leaf, leaves, as_field) for item in value]),
        )
    if (record := _fields_of(value, as_field is not None)) is not None:
        kind, fields = record
        items = map(as_field, fields, fields.values()) if as_field else fields.values()
        children = tuple([flatten(item, as_leaf, leaves, as_field) for item in items])
        return (kind, tuple(fields), children)
    # 1, 1.0 and True are equal but trace differently, as may an enum's member and its text.
    # NaN is not equal to itself.
    text = repr(value) if isinstance(value, _TOLD_APART_BY_TEXT) else ""
    return (_STATIC, None if text == "nan" else value, text)


def unflatten(spec: TreeSpec, leaves: Iterator[Any]) -> Any:
    if spec == LEAF:
        return next(leaves)
    if spec[0] is _STATIC:
        return float("nan") if spec[2] == "nan" else spec[1]
    kind, keys, children = spec
    items = [unflatten(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    if keys is not None and is_dict_subclass(kind):
        return put_together(kind, dict(zip(keys, items, strict=True)))
    if keys is not None:  # Not by __init__, which may check or convert what it is given.
        record = kind.__new__(kind)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(record, key, item)
        return record
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def static_values(spec: TreeSpec) -> Iterator[Any]:
    if spec[0] is _STATIC:
        yield spec[1]
    elif spec != LEAF:
        for child in spec[2]:
            yield from static_values(child)


def branches(spec: TreeSpec) -> Iterator[tuple[type, tuple[Any, ...]]]:
    """The class and the keys of each container."""
    if spec != LEAF and spec[0] is not _STATIC:
        yield spec[0], spec[1] or ()
        for child in spec[2]:
            yield from branches(child)


def leaf_paths(spec: TreeSpec, path: str) -> Iterator[str]:
    """Names for the leaves, such as `batch[image]`."""
    if spec == LEAF:
        yield path
    elif spec[0] is not _STATIC:
        _, keys, children = spec
        for key, child in zip(keys or range(len(children)), children, strict=True):
            yield from leaf_paths(child, f"{path}[{key}]")


def map_static(spec: TreeSpec, function: Callable[[Any], Any]) -> TreeSpec:
    if spec[0] is _STATIC:
        return (_STATIC, function(spec[1]), spec[2])
    return spec if spec == LEAF else (*spec[:2], tuple(map_static(c, function) for c in spec[2]))
