"""Maps over the tensors of a batch, whether it keeps them in containers or in objects."""

from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch

from amptutor.pytorch import internals
from amptutor.support.dict_subclasses import put_together, take_apart

_DEEPEST_OBJECT = 2  # A graph's batch keeps its tensors in a store, which is an object too.
_MOST_ITEMS = 1024  # An object's longer list or dict is a data set, and is not searched.
_NO_BATCHES = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.Tensor, Enum),
    *(torch.utils.data.Dataset, torch.utils.data.DataLoader),
)
Function = Callable[[Any, bool], Any]


class _Plain:
    """A class with slots, or with a base that is written in C, has larger instances."""


def mapped(function: Function, tree: Any, leaves: Any = torch.Tensor, depth: int = 0) -> Any:
    """A copy with `function(leaf, is_in_object)` for each instance of `leaves`.

    PyTorch's own walk of a tree is too slow for every step, so it gets only the rare types.
    """
    if isinstance(tree, leaves):
        return function(tree, depth > 0)
    if isinstance(tree, int | float | str | None):
        return tree
    if depth and isinstance(tree, tuple | list | dict) and len(tree) > _MOST_ITEMS:
        return tree
    if type(tree) in (tuple, list):
        return type(tree)([mapped(function, part, leaves, depth) for part in tree])
    if type(tree) is dict:
        return {key: mapped(function, part, leaves, depth) for key, part in tree.items()}
    return internals.tree_map(lambda leaf: _mapped_leaf(function, leaf, leaves, depth), tree)


def _mapped_leaf(function: Function, value: Any, leaves: Any, depth: int) -> Any:
    """An object that holds tensors is copied, since a model may assign to its attributes.

    Not by `copy.copy`, which runs the class's own code, and recurses in many a `__getattr__`.
    """
    if isinstance(value, leaves):
        return function(value, depth > 0)
    if depth >= _DEEPEST_OBJECT or not _can_be_copied(type(value)):
        return value
    kind, fields = take_apart(value) if isinstance(value, dict) else (type(value), vars(value))
    found = []

    def noting(leaf: Any, is_in_object: bool) -> Any:
        found.append(leaf)
        return function(leaf, is_in_object)

    fields = mapped(noting, dict(fields), leaves, depth + 1)
    if not found or kind is not type(value):
        return value
    if isinstance(value, dict):
        return put_together(kind, fields)
    copied = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(copied).update(fields)
    return copied


def _can_be_copied(kind: type) -> bool:
    """Its attributes and items are all of it, and the end of a copy releases nothing."""
    if issubclass(kind, _NO_BATCHES) or hasattr(kind, "__del__"):
        return False
    if issubclass(kind, dict) or kind is SimpleNamespace:
        return True
    return bool(kind.__dictoffset__) and kind.__basicsize__ == _Plain.__basicsize__
