"""What a module's call begins with, beside its arguments and the values of its weights.

A forward pass may carry a state in an attribute, and a loop may set a temperature or freeze a
layer. A snapshot is taken at every call, so it holds references, and copies no tensor.
"""

import contextlib
import random
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch

from amptutor.pytorch import internals

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}
_MOST_ITEMS = 1024  # A longer list or dict is a log or a vocabulary, and is not copied.
_CONTAINERS = (list, dict, OrderedDict)
_SETTINGS = (bool, int, float, str, type(None))
_MUTABLE = {*_CONTAINERS, torch.Tensor}  # Most values are numbers, and are spared a call.
_UNKNOWN = object()


class Contents(NamedTuple):
    """What a list or dict held. It goes back into the same one, which others may share."""

    container: Any
    items: Any

    def restore(self, undo: contextlib.ExitStack) -> None:
        undo.callback(Contents(self.container, self.container.copy())._refill)
        self._refill()

    def _refill(self) -> None:
        self.container.clear()
        (self.container.extend if type(self.items) is list else self.container.update)(self.items)


def contents_of(module: Any) -> list[Contents]:
    """Its attributes, and what is in those that are lists and dicts, such as its buffers."""
    containers = [value for value in vars(module).values() if type(value) in _CONTAINERS]
    return [Contents(each, each.copy()) for each in (vars(module), *containers)]


def _held(value: Any) -> Any:
    if type(value) is torch.Tensor:  # An activation that was put aside would keep its graph alive.
        return _UNKNOWN if value.requires_grad else value
    return Contents(value, value.copy()) if len(value) <= _MOST_ITEMS else value


def _buffers(module: Any) -> dict[str, Any]:
    return internals.registries(module)[1]


class Places:
    """Where a module and its children keep their state. Finding that is too slow for each call."""

    def __init__(self, root: Any) -> None:
        modules = [m for m in root.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self.names = [
            (module, store, name)
            for module in modules
            for store in (vars, _buffers)
            for name in store(module).keys() - _OF_EVERY_MODULE
        ]
        self._stores = [(store(module), name) for module, store, name in self.names]
        self.weights = list(root.parameters())

    def snapshot(self) -> "Snapshot":
        values = [store.get(name, _UNKNOWN) for store, name in self._stores]
        values = [_held(value) if type(value) in _MUTABLE else value for value in values]
        kinds = [(weight.requires_grad, weight.device, weight.dtype) for weight in self.weights]
        return Snapshot(self, values, kinds)


class Snapshot(NamedTuple):
    places: Places
    values: list[Any]
    weight_kinds: list[tuple[bool, Any, Any]]

    def restore_attributes(self, undo: contextlib.ExitStack) -> None:
        """`undo` must already hold the modules' attributes."""
        for (module, store, name), value in zip(self.places.names, self.values, strict=True):
            if type(value) is Contents:
                value.restore(undo)
                store(module)[name] = value.container
            elif value is not _UNKNOWN:
                store(module)[name] = value

    def repeat_changes(self, earlier: "Snapshot") -> None:
        """Sets what the loop set between two calls in one pass, such as the training mode."""
        if earlier.places is self.places:
            changes = zip(self.places.names, earlier.values, self.values, strict=True)
            for (module, store, name), old, new in changes:
                if type(new) in _SETTINGS and old is not new:
                    store(module)[name] = new


def restore(snapshots: list[Snapshot], undo: contextlib.ExitStack) -> None:
    """Goes back to the start of a pass. A weight is trained if any of its calls trained it."""
    trained: dict[Any, bool] = {}
    for snapshot in reversed(snapshots):
        snapshot.restore_attributes(undo)
        pairs = zip(snapshot.places.weights, snapshot.weight_kinds, strict=True)
        for weight, (is_trained, *kind) in pairs:
            trained[weight] = is_trained or trained.get(weight, False)
            if [weight.device, weight.dtype] != kind:
                swap(undo, weight, weight.detach().to(*kind))
    for weight, is_trained in trained.items():
        if weight.requires_grad != is_trained:
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(is_trained)


def swap(undo: contextlib.ExitStack, tensor: Any, value: Any) -> None:
    """Through `.data`, which autograd does not count as a write: a backward pass may be due."""
    if (tensor.device, tensor.dtype) != (value.device, value.dtype):
        undo.callback(setattr, tensor, "grad", tensor.grad)
        tensor.grad = None
    undo.callback(setattr, tensor, "data", tensor.data)
    tensor.data = value


class RandomStates(NamedTuple):
    """Those of the global generators. Layers are often dropped by NumPy's or Python's."""

    device: Any
    cpu: Any
    gpu: Any
    python: Any
    numpy: Any

    @classmethod
    def now(cls, device: Any) -> "RandomStates":
        gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        numpy = np.random.get_state(legacy=False)
        return cls(device, torch.get_rng_state(), gpu, random.getstate(), numpy)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu, self.device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
