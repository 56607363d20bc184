"""Takes tensors out of nested containers and dataclasses, and puts others in their places."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

# Hashable, so that it can key a cache: (LEAF,), (STATIC, value, text) or (type, keys, children).
TreeSpec = tuple[Any, ...]
LEAF: TreeSpec = ("leaf",)
_STATIC = "static"


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not callable(value):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return declared | getattr(value, "__dict__", {})
    return None


def flatten(
    value: Any,
    as_leaf: Callable[[Any], Any],
    leaves: list[Any],
    as_field: Callable[[Any, Any], Any] | None = None,
) -> TreeSpec:
    """Appends to `leaves` what `as_leaf` makes of each tensor; it gives None for anything else.

    `as_field(key, value)` may replace the values of dicts and dataclasses first.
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
    if (fields := _fields_of(value)) is not None:
        items = map(as_field, fields, fields.values()) if as_field else fields.values()
        children = tuple([flatten(item, as_leaf, leaves, as_field) for item in items])
        return (dict if fields is value else type(value), tuple(fields), children)
    # 1, 1.0 and True are equal but trace differently, and NaN is not equal to itself.
    text = repr(value) if isinstance(value, int | float) else ""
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
