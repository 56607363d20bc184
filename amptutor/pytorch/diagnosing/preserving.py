"""Lets a step run on the user's own model, and then puts back all that it changed."""

import collections
import contextlib
import copy
import operator
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.batches import mapped

_CONTAINERS = (
    *(list, set, dict, collections.deque),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_MOST_ITEMS = 100_000  # A larger container or array is a data set, and is not searched.
_MOST_OBJECTS = 2  # on the way from a module to what is restored


def tensors_in(tree: Any) -> list[Any]:
    """In a call's arguments or its result."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def storage_of(tensor: Any) -> Any:
    """None for sparse and nested tensors, and for subclasses that wrap others."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_plain and is_dense else None


def named_state(model: Any) -> dict[str, Any]:
    """Parameters, buffers, and tensors that are plain attributes."""
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def copied_inputs(inputs: Any, *, widened: bool = False) -> Any:
    """A model may write to its inputs, or grow a cache that it is given."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_half = value.dtype in (torch.float16, torch.bfloat16)
            own = value.detach().to(
                torch.float32 if widened and is_half else value.dtype, copy=True
            )
            return own.requires_grad_(value.requires_grad)
        if not hasattr(value, "__dict__"):
            return value
        # A callable may hold the model, and a dict with attribute access confuses `deepcopy`.
        if not (callable(value) or isinstance(value, dict)):
            # It may hold a file, say, or a tensor with a history.
            with contextlib.suppress(TypeError, RuntimeError):
                return copy.deepcopy(value)
        return mapped(lambda tensor, _: copied(tensor), value)

    return internals.tree_map(copied, inputs)


@contextlib.contextmanager
def _same_random_numbers(device: Any) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _is_users_object(value: Any) -> bool:
    """Such as a cache or a tracker. The standard library's queues may belong to other threads."""
    if isinstance(value, types.SimpleNamespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or isinstance(value, torch.Tensor | type)
    return not is_foreign and isinstance(getattr(value, "__dict__", None), dict)


def _reachable(roots: list[Any]) -> Iterator[Any]:
    """All that modules hold, through any containers and a few other objects."""
    pending, seen = collections.deque((root, 0) for root in roots), set()
    while pending:
        value, depth = pending.popleft()
        if id(value) in seen or isinstance(value, str | int | float | None):
            continue
        seen.add(id(value))
        if isinstance(value, (*_CONTAINERS, tuple)) and len(value) <= _MOST_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            pending.extend((item, depth) for item in list(items))
        elif isinstance(value, torch.nn.Module):
            pending.append((vars(value), depth))
        elif depth < _MOST_OBJECTS and not callable(value) and _is_users_object(value):
            pending.append((vars(value), depth + 1))
        yield value


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    now, count = _items(container), len(before) // 2
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[:count], before[count:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)


def _remember(value: Any, stack: contextlib.ExitStack) -> None:
    if type(value) in _CONTAINERS:
        stack.callback(_refill, value, _items(value))
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _MOST_ITEMS:
        stack.callback(np.copyto, value, value.copy())
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        stack.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())


@contextlib.contextmanager
def preserved(model: Any, device: Any, *others: Any) -> Iterator[None]:
    """Restores attributes, gradients and generators. `Shadows` undoes writes to memory."""
    state = [(tensor, tensor.data) for tensor in named_state(model).values() if tensor.is_leaf]
    gradients = [(p, p.grad, p.requires_grad) for p in model.parameters()]
    try:
        with _same_random_numbers(device), contextlib.ExitStack() as stack:
            for value in _reachable([model, *others]):
                _remember(value, stack)
            for parameter, _, _ in gradients:
                parameter.grad = None
                # Such a hook may step an optimizer, or wait for other ranks.
                if hooks := internals.hooks_after_accumulation(parameter):
                    _remember(hooks, stack)
                    hooks.clear()
            yield
    finally:
        for parameter, _, _ in gradients:
            parameter.grad = None
        for tensor, data in state:
            tensor.data = data
        for parameter, gradient, requires_grad in gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
