"""Shallow copies of what a trace can reach, to find its writes and to take them back."""

import operator
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()
LARGEST_WATCHED_ARRAY = 2**24  # In bytes. Comparing this much takes a few milliseconds.


class Write(NamedTuple):
    put: Callable[[Any], object]
    old: Any
    new: Any


def _put_item(mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _put_attribute(owner: object, name: str, value: object) -> None:
    kind: Any = type if isinstance(owner, type) else object  # Past the owner's own __setattr__.
    if value is MISSING:
        with suppress(AttributeError):  # It may have been noted twice.
            kind.__delattr__(owner, name)
    else:
        kind.__setattr__(owner, name, value)


def _put_elements(container: Any, elements: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(elements)


def attribute_of(owner: object, name: str) -> Any:
    """With no descriptor of a class run, and with `MISSING` for an empty slot or closure cell."""
    try:
        return vars(owner).get(name, MISSING) if isinstance(owner, type) else getattr(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def _can_be_restored(array: np.ndarray[Any, Any]) -> bool:
    is_small = array.nbytes <= LARGEST_WATCHED_ARRAY
    return is_small and array.flags.writeable and not array.dtype.hasobject


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Journal:
    def __init__(self) -> None:
        self._mappings: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._items: list[tuple[dict[Any, Any], object, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []

    def note_mapping(self, mapping: dict[Any, Any]) -> None:
        self._mappings.append((mapping, dict(mapping)))

    def note_item(self, mapping: dict[Any, Any], key: object) -> None:
        self._items.append((mapping, key, mapping.get(key, MISSING)))

    def note_attribute(self, owner: object, name: str) -> None:
        self._attributes.append((owner, name, attribute_of(owner, name)))

    def note_contents(self, value: object) -> None:
        """What may change in place, if `value` is a container or an array."""
        if isinstance(value, dict):
            self.note_mapping(value)
        elif isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
        elif isinstance(value, np.ndarray) and _can_be_restored(value):
            self.arrays.append((value, value.tobytes()))

    def _candidates(self) -> Iterator[Write]:
        items = [
            (now, key, old.get(key, MISSING)) for now, old in self._mappings for key in old | now
        ]
        for mapping, key, value in (*items, *self._items):
            yield Write(partial(_put_item, mapping, key), value, mapping.get(key, MISSING))
        for owner, name, value in self._attributes:
            yield Write(partial(_put_attribute, owner, name), value, attribute_of(owner, name))
        for container, elements in self._containers:
            if not are_identical(elements, now := list(container)):
                yield Write(partial(_put_elements, container), elements, now)
        for array, contents in self.arrays:
            if array.tobytes() != contents:
                old = np.frombuffer(contents, array.dtype).reshape(array.shape)
                yield Write(partial(np.copyto, array), old, array.copy())

    def writes(self) -> list[Write]:
        return [write for write in self._candidates() if write.old is not write.new]

    def undo(self) -> None:
        for write in self.writes():
            write.put(write.old)
