"""The check that runs on every call of a graph, and so must take only microseconds.

It compares identities, in loops that run inside the interpreter's C code. If it fails, the slower
walk decides whether the change matters.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any

from amptutor.frontend.tensor import Tensor

_END = object()  # A collection that has grown or shrunk moves this mark.


class Watchlist:
    def __init__(self) -> None:
        self._collections: list[Collection[object]] = []
        self._getters: list[Callable[[Any], object]] = []
        self._arguments: list[object] = []
        self._tensors: list[tuple[Tensor, object, bool]] = []
        self._contents: list[tuple[Callable[[], object], object]] = []
        self._expected: list[object] = []

    def add_collections(self, *collections: Collection[object]) -> None:
        """Live ones, such as a list or a dict's `values()`: their elements must stay the same."""
        self._collections += collections

    def add_lookup(self, getter: Callable[[Any], object], argument: object) -> None:
        """`getter(argument)` must keep giving the very same object."""
        self._getters.append(getter)
        self._arguments.append(argument)

    def add_attributes(self, owner: object, *names: str) -> None:
        for name in names:
            self.add_lookup(operator.attrgetter(name), owner)

    def add_tensor(self, tensor: Tensor) -> None:
        self._tensors.append((tensor, tensor._array, tensor._requires_grad))

    def add_contents(self, read: Callable[[], object], contents: object) -> None:
        """`read()` must keep giving an equal value, such as an array's bytes."""
        self._contents.append((read, contents))

    def start(self) -> None:
        """Call it after the last addition."""
        self._expected = list(self._look())

    def _look(self) -> Iterator[object]:
        looked_up = map(operator.call, self._getters, self._arguments)
        return chain(*self._collections, looked_up, (_END,))

    def is_unchanged(self) -> bool:
        if not all(map(operator.is_, self._look(), self._expected)):
            return False
        for tensor, array, requires_grad in self._tensors:
            if tensor._array is not array or tensor._requires_grad is not requires_grad:
                return False
        return not self._contents or all(read() == contents for read, contents in self._contents)
