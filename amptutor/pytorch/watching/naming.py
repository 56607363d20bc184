"""Which modules are being trained, and what to call them and their tensors."""

import gc
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

import amptutor
from amptutor.pytorch import internals
from amptutor.pytorch.watching.snapshot import Places, Snapshot
from amptutor.support.source import Source

_NOT_THE_USERS = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, amptutor))
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def unwrapped(module: Any) -> Any:
    """The model inside the wrappers of DistributedDataParallel and `torch.compile`."""
    while True:
        inner = module.module if isinstance(module, _PARALLEL) else internals.uncompiled(module)
        if inner is module:
            return module
        module = inner


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> Source:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def outermost_owner(module: Any) -> Any:
    """The module whose method is calling `module`, as Lightning's `training_step` does."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module) and module in set(owner.modules()):
                module = unwrapped(owner)
    return module


def joined(models: Sequence[Any]) -> Any:
    """One model as it is; several under the names of their classes."""
    if len(models) == 1:
        return models[0]
    named: dict[str, Any] = {}
    for model in models:
        name = type(model).__name__
        named[f"{name}_{len(named)}" if name in named else name] = model
    return torch.nn.ModuleDict(named)


class Subject:
    """What is being trained: the user's model or, with none given, what the loop calls."""

    def __init__(self, model: Any) -> None:
        self.is_given = model is not None
        self._owners: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self._called: list[Any] = []  # in this step
        self._roots = [unwrapped(model)] if self.is_given else []
        self.refresh()

    def refresh(self) -> None:
        """Walking a large model takes too long for every step."""
        inner = {m for root in self._roots for m in root.modules() if m is not root}
        self.model = joined([root for root in self._roots if root not in inner])
        self.paths = Paths(self.model)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.has_float16_weights = any(weight.dtype == torch.float16 for weight in self.weights)
        self._places: dict[Any, Places] = {}

    def snapshot(self, module: Any) -> Snapshot:
        if module not in self._places:
            self._places[module] = Places(module)
        return self._places[module].snapshot()

    def claims(self, module: Any) -> bool:
        """Whether an outermost call of this unwrapped module is one into the model."""
        if self.is_given:
            return module in self.paths or self.model in set(module.modules())
        if module not in self._owners:
            if next(module.parameters(), None) is None:
                return False
            self._owners[module] = weakref.ref(outermost_owner(module))
        root = self._owners[module]()
        root = module if root is None else root
        if root not in self._called:
            self._called.append(root)
        if root not in self._roots:
            self._roots.append(root)
            self.refresh()
        return True

    def end_step(self) -> None:
        """A script may train one model after another."""
        if self._called and len(self._called) < len(self._roots):
            self._roots = self._called
            self.refresh()
        self._called = []


class Paths:
    """Names modules as `named_modules()` does."""

    def __init__(self, model: Any) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    def __contains__(self, module: Any) -> bool:
        return id(module) in self._paths

    def innermost(self, modules: Sequence[Any]) -> str:
        """What is outside the model, such as its loss, counts as the root's."""
        known = (self._paths[id(m)] for m in reversed(modules) if id(m) in self._paths)
        return next(known, "")


def named_tensors(model: Any) -> dict[str, Any]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def find_tensor(storage: Any, model: Any) -> tuple[str, bool] | None:
    """The name of the parameter or buffer in `storage`, and whether it is in `model`.

    An average of the weights lives in a copy of the model that nobody has told us of. Searching
    all objects is slow, and is done only for an alert.
    """

    def names(module: Any) -> list[str]:
        tensors = named_tensors(module).items()
        dense = ((name, t) for name, t in tensors if t.layout == torch.strided)
        return [name for name, tensor in dense if tensor.untyped_storage() is storage]

    if found := names(model):
        return found[0], True
    for module in gc.get_objects():
        if issubclass(type(module), torch.nn.Module):
            try:
                found += names(module)
            except (AttributeError, RuntimeError):  # half built, or with tensors that have no data
                continue
    return (max(found, key=len), False) if found else None
