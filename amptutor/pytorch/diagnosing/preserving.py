"""Lets a step run on the user's own model, and then puts back all that it changed."""

import collections
import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from amptutor.pytorch import internals

_CONTAINERS = (list, set, dict, collections.OrderedDict)  # Hooks are held in the last.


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
        if callable(value) or not hasattr(value, "__dict__"):
            return value
        try:
            return copy.deepcopy(value)
        except (TypeError, RuntimeError):  # It holds a file, say, or a tensor with a history.
            return value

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


@contextlib.contextmanager
def preserved(model: Any, device: Any) -> Iterator[None]:
    """Restores attributes, gradients and generators. `Shadows` undoes writes to memory."""
    tables = [table for module in model.modules() for table in internals.module_tables(module)]
    held = [value for table in tables for value in table.values()]
    containers = [*tables, *(value for value in held if type(value) in _CONTAINERS)]
    contents = [(container, container.copy()) for container in containers]
    state = [(tensor, tensor.data) for tensor in named_state(model).values() if tensor.is_leaf]
    gradients = [(p, p.grad, p.requires_grad) for p in model.parameters()]
    for parameter, _, _ in gradients:
        parameter.grad = None
    try:
        with _same_random_numbers(device):
            yield
    finally:
        for container, content in contents:
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)
        for parameter, _, _ in gradients:
            parameter.grad = None
        for tensor, data in state:
            tensor.data = data
        for parameter, gradient, requires_grad in gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
