"""What a model's Python keeps from call to call: its attributes, and the random generators.

An import runs that Python only to export and check it. It must leave no trace, and must say so if
a later call would have gone another way.
"""

import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from amptutor.pytorch.importing.exported import Caution

_CONTAINERS = (dict, OrderedDict, list, set)


@contextmanager
def same_draws() -> Iterator[list[Caution]]:
    """Rewinds the generators that an export cannot see. The list then says which were used."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    cautions: list[Caution] = []
    try:
        yield cautions
    finally:
        now = np.random.get_state()
        drew = {
            "Python's": random.getstate() != of_python,
            "NumPy's": not all(map(np.array_equal, now, of_numpy)),
        }
        text = "It draws {} random numbers, and the import repeats one draw. Draw with torch."
        cautions += [Caution(None, text.format(whose)) for whose in drew if drew[whose]]
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad


@contextmanager
def same_attributes(model: Any) -> Iterator[None]:
    """With the contents of their dicts and lists: a hook must go with the flag that records it."""
    attributes = [vars(module) for module in model.modules()]
    values = [value for each in attributes for value in each.values()]
    containers = [*attributes, *(value for value in values if type(value) in _CONTAINERS)]
    contents = [(container, container.copy()) for container in containers]
    tensors = [(value, value.clone()) for value in values if _is_plain_tensor(value)]
    try:
        yield
    finally:
        for tensor, before in tensors:
            if not torch.equal(tensor, before):
                tensor.copy_(before)
        for container, before in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def numbers_of(model: Any) -> dict[str, Any]:
    """The attributes that may be counters, by their paths."""
    return {
        ".".join(filter(None, (path, name))): float(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) or (_is_plain_tensor(value) and value.numel() == 1)
        if value == value
    }


def carried_state(names: list[str]) -> Caution:
    where = f" in {', '.join(names)}" if names else ""
    return Caution(
        None,
        f"Its Python carries state from call to call{where}, and the import repeats the first "
        "call. Keep that state in a buffer, or pass it in and out.",
    )
