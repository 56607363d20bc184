"""Takes tensors out of nested tuples, lists and dicts, and puts others back in their places."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Hashable, so that it can key a cache: (LEAF,), (STATIC, value, text) or (type, keys, children).
TreeSpec = tuple[Any, ...]
LEAF: TreeSpec = ("leaf",)
_STATIC = "static"


def flatten(value: Any, as_leaf: Callable[[Any], Any], leaves: list[Any]) -> TreeSpec:
    """Appends to `leaves` what `as_leaf` makes of each tensor; it gives None for anything else."""
    if (leaf := as_leaf(value)) is not None:
        leaves.append(leaf)
        return LEAF
    if isinstance(value, tuple | list):
        return (type(value), None, tuple([flatten(item, as_leaf, leaves) for item in value]))
    if isinstance(value, Mapping):
        children = tuple([flatten(item, as_leaf, leaves) for item in value.values()])
        return (dict, tuple(value), children)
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
    if keys is not None:
        return dict(zip(keys, items, strict=True))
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
