"""Maps over the tensors of a batch, whether it keeps them in containers or in objects."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from amptutor.pytorch import internals

_DEEPEST_OBJECT = 2  # A graph's batch keeps its tensors in a store, which is an object too.
_MOST_ITEMS = 1024  # An object's longer list or dict is a data set, and is not searched.
_NO_BATCHES = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.Tensor, type),
    *(torch.utils.data.Dataset, torch.utils.data.DataLoader),
)
Function = Callable[[Any, bool], Any]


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
    """An object that holds tensors is copied, since a model may assign to its attributes."""
    if isinstance(value, leaves):
        return function(value, depth > 0)
    is_code = inspect.isroutine(value) or inspect.ismodule(value)
    is_batch = hasattr(value, "__dict__") and not (is_code or isinstance(value, _NO_BATCHES))
    if not is_batch or depth >= _DEEPEST_OBJECT:
        return value
    found = []

    def noting(leaf: Any, is_in_object: bool) -> Any:
        found.append(leaf)
        return function(leaf, is_in_object)

    attributes = mapped(noting, dict(vars(value)), leaves, depth + 1)
    items = mapped(noting, dict(value), leaves, depth + 1) if isinstance(value, dict) else {}
    if not found or (copied := copy.copy(value)) is value:
        return value
    vars(copied).update(attributes)
    for key, item in items.items():
        copied[key] = item
    return copied
