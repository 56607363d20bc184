"""Modules that only hold other modules or parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from amptutor.frontend.state import Parameter
from amptutor.layers.module import Module


class _Numbered(Module):
    """A list whose items are attributes named "0", "1" and so on."""

    def _items(self) -> list[tuple[str, Any]]:
        return list(self.named_children())

    def _add(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def append(self, item: Any) -> Self:
        return self.extend([item])

    def extend(self, items: Iterable[Any]) -> Self:
        # A number may be taken, if items were given by name or one was deleted.
        free = (name for name in map(str, itertools.count(len(self))) if name not in vars(self))
        for item in items:
            self._add(next(free), item)
        return self

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._items())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._items()[index][1]
        kind = next(k for k in (Sequential, ModuleList, ParameterList) if isinstance(self, k))
        return kind().extend(item for _, item in self._items()[index])

    def __setitem__(self, index: int, item: Any) -> None:
        self._add(self._items()[index][0], item)


class Sequential(_Numbered):
    """Calls its modules in order. Takes the modules, or one dict of them by name."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Numbered):
    """A list of modules. Those in a plain list would not be found by `parameters`."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_Numbered):
    """A list of parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _items(self) -> list[tuple[str, Any]]:
        return self._own_parameters()

    def _add(self, name: str, item: Any) -> None:
        self.register_parameter(name, item if isinstance(item, Parameter) else Parameter(item))


class ModuleDict(Module):
    """Modules by name."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        super().__init__()
        for name, module in dict(modules or {}).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return dict(self.named_children())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def values(self) -> list[Module]:
        return list(self.children())

    def items(self) -> list[tuple[str, Module]]:
        return list(self.named_children())
