"""What a module's call begins with, beside its arguments and the values of its weights.

A forward pass may carry a state in an attribute, and a loop may set a temperature or freeze a
layer. A snapshot is taken at every call, so it holds references, and copies no tensor.
"""

import contextlib
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from amptutor.pytorch import internals

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}
_MOST_ITEMS = 1024  # A longer list or dict is a log or a vocabulary, and is not copied.
_MUTABLE = {list, dict, torch.Tensor}  # Most values are numbers, and are spared a call.
_UNKNOWN = object()


def _held(value: Any) -> Any:
    if type(value) in (list, dict):
        return value.copy() if len(value) <= _MOST_ITEMS else value
    # An activation that was put aside would keep its whole graph alive.
    return _UNKNOWN if type(value) is torch.Tensor and value.grad_fn else value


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

    def restore(self, undo: contextlib.ExitStack) -> None:
        """The caller puts the attributes back, and `undo` the weights."""
        for (module, store, name), value in zip(self.places.names, self.values, strict=True):
            if value is not _UNKNOWN:
                store(module)[name] = _held(value)
        for weight, (is_trained, *kind) in zip(self.places.weights, self.weight_kinds, strict=True):
            if [weight.device, weight.dtype] != kind:
                swap(undo, weight, weight.detach().to(*kind))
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
