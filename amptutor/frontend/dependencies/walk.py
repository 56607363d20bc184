"""Follows the names in traced code to every value that it can reach, without running it.

It gives `facts`, which describe the values so that two moments can be compared, and fills a
`watchlist` and a `journal`. Start reading at `_visit`, which has one branch for each kind of value.
"""

import array
import functools
import gc
import os
import re
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Mapping, MappingView, Sequence
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from io import IOBase
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from amptutor.frontend.dependencies.bytecode import NOTHING, Attribute, Keys, Names, names_in
from amptutor.frontend.dependencies.journal import (
    LARGEST_WATCHED_ARRAY,
    MISSING,
    Journal,
    attribute_of,
)
from amptutor.frontend.dependencies.members import Use, may_use, read_from_ours, slots, use_of
from amptutor.frontend.dependencies.randomness import is_generator
from amptutor.frontend.dependencies.watchlist import Watchlist
from amptutor.frontend.tensor import Tensor
from amptutor.frontend.tensor_base import is_tensor
from amptutor.support.source import Source

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ATOMS = (int, float, complex, str, bytes, np.generic, type(None))
_SEQUENCES = (tuple, list, set, frozenset, deque)
_READ_NO_ELEMENT = frozenset(
    map(Attribute, ("append", "extend", "clear", "shape", "ndim", "dtype"))
)
_WRAPPERS = (
    MethodType,
    MethodWrapperType,
    BuiltinFunctionType,
    functools.partial,
    property,
    classmethod,
    staticmethod,
)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget", "fset", "__wrapped__")
_LONGEST_NAME = 100  # Longer text is taken for data.
_CONFIG_DEPTH = 5  # How far into another library's config object its values may lie.


class Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


class Rebuilt(NamedTuple):
    """Stands for an argument that is made anew from its fields, so that only its class is left."""

    kind: type


class Route(NamedTuple):
    """A value, and how the code comes to it."""

    path: str  # such as "graph.model.settings['gain']"
    value: Any
    name: str = ""  # the last name on the path
    keys: Keys = None
    in_model: bool = False
    depth: int = 0  # While it is above 0, every attribute counts, named or not.


@functools.cache
def _is_installed(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    is_built_in = module_name.partition(".")[0] in sys.stdlib_module_names
    return file.startswith(_INSTALLED) or "-packages" in file if file else is_built_in


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_frozen(kind: type) -> bool:
    parameters = getattr(kind, "__dataclass_params__", None)
    return issubclass(kind, Enum) or getattr(parameters, "frozen", False)


def _looks_up_globals(names: Names) -> bool:
    return "globals" in names.loads or "eval" in names.loads


def _is_module(dotted: tuple[str, ...], namespace: Mapping[str, Any]) -> bool:
    for name in dotted:
        if not isinstance(module := namespace.get(name), ModuleType):
            return False
        namespace = vars(module)
    return True


class Dependencies:
    """What code that starts at `roots` may read, as it is now."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.names = Names()
        # Installed or not, these are the user's code. A profiler may stand in for `__main__`.
        self._model_packages = {"__main__"}
        while True:
            known = self._learned()
            self._walk(roots)
            if known == self._learned():
                break
        self.watchlist.start()

    def _learned(self) -> object:
        """A name in a function that is found late may matter in an object that was seen early.

        So the walk is repeated until this stays the same.
        """
        names = self.names
        texts = (
            names.texts
            if "getattr" in names.loads or names.reflects or _looks_up_globals(names)
            else ()
        )
        sizes = map(len, (names.stores, names.prefixes, texts, self._model_packages))
        return dict(names.loads), names.reflects, *sizes

    def has_seen(self, value: object) -> bool:
        return id(value) in self._visited

    def line_of(self, route: Route) -> Source | None:
        return self.names.lines.get(route.name)

    def _walk(self, roots: Mapping[str, object]) -> None:
        self.facts: list[tuple[str, object]] = []
        self.journal = Journal()
        self.watchlist = Watchlist()
        self.unseeded: Source | None = None  # where a generator gets a seed that is None
        self.caches: list[Any] = []  # functions under `functools.lru_cache`
        self.tracers: list[Route] = []  # that an earlier trace has left
        self.generators: list[Route] = []
        self.iterators: list[Route] = []
        self.unwatched: list[Route] = []  # arrays that are too large to compare
        self._seen: dict[tuple[int, object], str] = {}
        self._visited: set[int] = set()
        self._kept: list[object] = []  # alive, so that their ids are not used again
        self._waiting = deque(Route(path, value) for path, value in roots.items())
        for name in filter(vars(Tensor).__contains__, list(self.names.loads)):  # Users patch these.
            self.watchlist.add_lookup(vars(Tensor).get, name)
            self._reach_name(Route("Tensor", Tensor), name, vars(Tensor)[name])
        while self._waiting:
            route = self._waiting.popleft()
            if (key := (id(route.value), route.keys)) not in self._seen:
                self._seen[key] = route.path
                self._visited.add(id(route.value))
                self._visit(route)
            elif isinstance(route.value, (*_SEQUENCES, dict)) and route.value:
                self.facts.append((route.path, ("as", self._seen[key])))

    def _reach(self, route: Route) -> None:
        """Notes what lies here. Containers count by their contents, the rest by identity."""
        value = route.value
        if isinstance(value, _ATOMS):
            self.facts.append((route.path, repr(value)))
            self._note_text(value)
            if value is None and route.name in self.names.seeds:
                self.unseeded = self.names.seeds[route.name]
            self._follow(route, value)
            return
        fact: object
        if not is_tensor(value):
            fact = type(value) if isinstance(value, (*_SEQUENCES, dict)) else Same(value)
        elif value._trace is None:
            fact = Same(value._array), value._type, value.requires_grad
        else:
            fact = "a tracer"
        self.facts.append((route.path, fact))
        self._waiting.append(route)

    def _is_plain(self, value: object) -> bool:
        """A number or text. One of the user's class, as in a (str, Enum), has methods to follow."""
        return type(value) in _ATOMS or (
            isinstance(value, _ATOMS) and not self._is_user_code(type(value).__module__)
        )

    def _note_text(self, value: object) -> None:
        if isinstance(value, str) and len(value) <= _LONGEST_NAME:
            self.names.texts.add(value)

    def _spelled_names(self) -> list[str]:
        """What `globals()[text]`, `eval(text)` or `getattr(module, text)` may be looking for."""
        return sorted({word for text in self.names.texts for word in re.findall(r"\w+", text)})

    def _reach_item(self, owner: Route, namespace: dict[str, Any], name: str) -> None:
        """For a global, or for an attribute in a `__dict__`."""
        self.journal.note_item(namespace, name)
        self.watchlist.add_lookup(namespace.get, name)
        self._reach_name(owner, name, namespace.get(name, MISSING))

    def _reach_name(self, owner: Route, name: str, value: object, keys: Keys = None) -> None:
        path, keys = f"{owner.path}.{name}".lstrip("."), self.names.loads.get(name, keys)
        self._reach(Route(path, value, name, keys, owner.in_model, max(owner.depth - 1, 0)))

    def _is_user_code(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package != "amptutor" and (
            package in self._model_packages or not _is_installed(module)
        )

    def _visit(self, route: Route) -> None:
        value = route.value
        if is_tensor(value):
            if value._trace is not None:
                self.tracers.append(route)
            self.watchlist.add_tensor(value)
            self.journal.note_attribute(value, "_requires_grad")
        elif isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__"):
            self._visit_array(route)
        elif isinstance(value, array.array | bytearray):
            self.facts.append((route.path, bytes(value)))
            self.watchlist.add_contents(functools.partial(bytes, value), bytes(value))
        elif isinstance(value, MappingProxyType | MappingView):
            for mapping in gc.get_referents(value):  # They have no attribute for what they show.
                self._follow(route, mapping if isinstance(mapping, Mapping) else None)
        elif isinstance(value, weakref.ref):
            self._waiting.append(route._replace(value=value()))
        elif isinstance(value, ContextVar):
            self.watchlist.add_lookup(value.get, MISSING)
            self._reach(route._replace(value=value.get(MISSING)))
        elif is_generator(value):
            self.generators.append(route)
        elif isinstance(value, FunctionType):
            self._visit_function(route)
        elif isinstance(value, ModuleType):
            self._visit_module(route)
        elif isinstance(value, type):
            self._visit_class(value, "creation")
        elif isinstance(value, Rebuilt):
            self._visit_class(value.kind, "batch")
        elif isinstance(value, _WRAPPERS) or type(value).__module__ == "functools":
            if hasattr(value, "cache_clear"):
                self.caches.append(value)
            if isinstance(value, MethodType):
                method = frozenset([Attribute(getattr(value, "__name__", "__call__"))])
                self._follow(route._replace(keys=None), value.__func__)
                self._follow(route._replace(keys=method), value.__self__)
                return
            for name in _WRAPPED:
                self._follow(route._replace(keys=None), getattr(value, name, None))
        else:
            if isinstance(value, (*_SEQUENCES, dict)):
                self._visit_container(route)
            is_iterator = hasattr(type(value), "__next__") and not isinstance(value, IOBase)
            if is_iterator and self._use_of(route) == "whole":
                self.iterators.append(route)
            if type(value).__module__ != "builtins":
                self._visit_object(route)

    def _follow(self, route: Route, value: object) -> None:
        """For a link that never changes."""
        if not self._is_plain(value):
            self._kept.append(value)
            self._waiting.append(route._replace(value=value))

    def _visit_array(self, route: Route) -> None:
        values = route.value
        if isinstance(values, np.ndarray):  # `table.shape = (2, 3)` changes no byte.
            self.facts.append((route.path, values.shape))
            self.watchlist.add_contents(functools.partial(np.shape, values), values.shape)
        if route.keys is not None and route.keys <= {*_READ_NO_ELEMENT, Attribute("__len__")}:
            if route.in_model and route.name in self.names.loads:  # as in `self.counts[0] += 1`
                self.journal.note_contents(values)
            return
        if not isinstance(values, np.ndarray):
            with suppress(BufferError, RuntimeError, TypeError):  # on a GPU, or in bfloat16
                values = np.from_dlpack(values.detach() if hasattr(values, "detach") else values)
        if isinstance(values, np.ndarray) and values.nbytes <= LARGEST_WATCHED_ARRAY:
            contents = values.tobytes()
            self.facts.append((route.path, contents))
            self.journal.arrays.append((values, contents))
            self.watchlist.add_contents(values.tobytes, contents)
            for element in values.flat if values.dtype == object else ():
                self._reach(route._replace(value=element))
        elif not isinstance(values, np.ndarray) or values.flags.writeable:
            self.unwatched.append(route)

    def _items_read(self, route: Route) -> Keys:
        if route.keys is None:
            return None
        kind, container = type(route.value), route.value
        keys = {key for key in route.keys if isinstance(key, str)}
        attributes = {key.name for key in route.keys if isinstance(key, Attribute)}
        if isinstance(container, dict) and hasattr(
            kind, "__getattr__"
        ):  # `config.gain` is an item.
            if any(hasattr(kind, name) for name in attributes):
                return None
            return frozenset(keys | attributes | (self.names.texts & container.keys()))
        return frozenset(keys) if route.keys - keys <= _READ_NO_ELEMENT else None

    def _visit_container(self, route: Route) -> None:
        container, keys = route.value, self._items_read(route)
        if keys != NOTHING or route.in_model:
            self.journal.note_contents(container)
        is_indexed = route.keys is not None and all(isinstance(key, str) for key in route.keys)
        if is_indexed and route.in_model and route.name in self.names.loads:
            for value in container.values() if isinstance(container, dict) else container:
                self.journal.note_contents(value)  # `self.sums[key] += 1` may write into it.
        if keys == NOTHING:
            return
        if not isinstance(container, dict):
            items: list[tuple[object, object]] = list(enumerate(container))
            if not isinstance(container, tuple):
                self.watchlist.add_collections(container)
        elif keys is None:
            items = list(container.items())
            self.watchlist.add_collections(container, container.values())
            self._reach_keys(route)
        else:
            items = [(key, container.get(key, MISSING)) for key in sorted(keys, key=str)]
            for key, _ in items:
                self.watchlist.add_lookup(container.get, key)
        # Plain values are one fact together, so that a long list costs little.
        labeled = [("a tensor" if is_tensor(key) else repr(key), value) for key, value in items]
        plain = [(label, repr(v) if isinstance(v, _ATOMS) else None) for label, v in labeled]
        self.facts.append((route.path, plain))
        for label, value in labeled:
            if self._is_plain(value):
                self._note_text(value)
            else:
                self._reach(route._replace(path=f"{route.path}[{label}]", value=value, keys=None))

    def _reach_keys(self, route: Route) -> None:
        for key in route.value:
            if not all(map(self._is_plain, key if type(key) is tuple else (key,))):
                self._reach(route._replace(path=f"a key of {route.path}", value=key, keys=None))

    def _visit_function(self, route: Route) -> None:
        function = route.value
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        # By its globals, since `functools.wraps` gives a wrapper the module of what it wraps.
        if not self._is_user_code(str(function.__globals__.get("__name__"))):
            # A decorator or a custom op holds the user's functions in its closure.
            for value in (attribute_of(cell, "cell_contents") for cell in cells.values()):
                self._follow(route, value if callable(value) else None)
            self._follow(route, vars(function).get("registry"))  # of `functools.singledispatch`
            if function is os.getenv:
                self._follow(route, os.environ)
            return
        names, scope = names_in(function.__code__, function.__code__.co_filename), Route("", None)
        self.names.include(names)
        if not all(_is_module(owner, function.__globals__) for owner in names.searched):
            self.names.reflects = True
        self.facts.append((route.path, function.__code__))
        self.watchlist.add_attributes(function, "__code__", "__defaults__", "__kwdefaults__")
        defaults = (function.__defaults__ or (), function.__kwdefaults__ or ())
        self._kept.append(defaults)
        self._reach(Route(f"a default of {function.__qualname__}", defaults))
        self._visit_attributes(route, vars(function))
        for name, cell in cells.items():
            if name in names.loads:
                self.journal.note_attribute(cell, "cell_contents")
                self.watchlist.add_lookup(functools.partial(attribute_of, cell), "cell_contents")
                self._reach_name(scope, name, attribute_of(cell, "cell_contents"))
        for name in names.globals:
            if name in self.names.loads:
                self._reach_item(scope, function.__globals__, name)
        if _looks_up_globals(names):
            for name in filter(function.__globals__.__contains__, self._spelled_names()):
                self._reach_item(scope, function.__globals__, name)
        for name in names.imports:
            self._follow(Route(name, None, name), sys.modules.get(name))

    def _visit_module(self, route: Route) -> None:
        module, members = route.value, vars(route.value)
        if module.__name__ == "torch":
            self._follow(route, module.default_generator)
        if self._is_user_code(module.__name__):
            self._visit_attributes(route, members)
            if "getattr" in self.names.loads or self.names.reflects:
                for name in filter(members.__contains__, self._spelled_names()):
                    self._reach_item(route, members, name)
            return
        # Of a library, only what users patch or set. Its other variables are its own business.
        for name in filter(members.__contains__, list(self.names.loads)):
            value = members[name]
            if callable(value) or isinstance(value, ModuleType) or value is os.environ:
                self.watchlist.add_lookup(members.get, name)
                self._reach_name(route, name, value)

    def _visit_attributes(self, route: Route, attributes: dict[str, Any]) -> None:
        if route.in_model:
            self._note_attributes(attributes)
        # A module has a notebook's worth of variables, so reflection does not count for all.
        is_module = isinstance(route.value, ModuleType)
        self.watchlist.add_collections(attributes)  # A new attribute may hide one of the class.
        for name in list(attributes):
            if route.depth or (name in self.names.loads if is_module else self.names.reads(name)):
                self._reach_item(route, attributes, name)
        for name in self._made_on_first_use(attributes):
            self.journal.note_item(attributes, name)

    def _note_attributes(self, attributes: dict[str, Any]) -> None:
        self.journal.note_mapping(attributes)
        for name in self.names.stores & attributes.keys():  # `+=` may change it in place.
            self.journal.note_contents(attributes[name])

    def _made_on_first_use(self, attributes: Mapping[str, Any]) -> set[str]:
        """Names that the code both sets and reads, and that may turn up among `attributes`."""
        return (self.names.stores & self.names.loads.keys()) - attributes.keys()

    def _use_of(self, route: Route) -> Use:
        kind = type(route.value)
        if all(self._is_user_code(base.__module__) for base in kind.__mro__[:-1]):
            return use_of(self.names, kind, route.keys)
        return "whole"  # A library's methods may do anything with it.

    def _visit_class(self, kind: type, use: Use) -> None:
        for base in kind.__mro__:
            is_users = self._is_user_code(base.__module__)
            if (id(base), use) in self._seen or not (is_users or hasattr(base, "forward")):
                continue
            self._seen[id(base), use] = base.__name__
            if is_users:
                self.watchlist.add_collections(vars(base).values())
                for name in self.names.stores:
                    self.journal.note_attribute(base, name)
                    self.journal.note_contents(vars(base).get(name))
            else:  # Also where it is inherited, since a patch would hide that one.
                self.watchlist.add_lookup(vars(base).get, "forward")
            owner = Route(base.__name__, base, in_model=hasattr(kind, "forward"))
            for name, value in vars(base).items():
                if name in ("forward", "backward", "build") or (
                    is_users and may_use(self.names, name, value, use)
                ):
                    self.journal.note_attribute(base, name)
                    self._reach_name(owner, name, value)

    def _visit_object(self, route: Route) -> None:
        value, kind = route.value, type(route.value)
        if hasattr(kind, "_guarded_attributes"):
            self._model_packages.add(_package(kind))
            self._visit_holder(route)
        elif _package(kind) == "amptutor":
            self._visit_ours(route)
            return
        else:
            is_config = hasattr(kind, "__getattr__") or isinstance(value, Mapping | Sequence)
            if is_config and not self._is_user_code(kind.__module__) and not route.depth:
                route = route._replace(depth=_CONFIG_DEPTH)
            self._visit_attributes(route, getattr(value, "__dict__", {}))
            for name in filter(self.names.reads, slots(kind)):
                self.watchlist.add_lookup(functools.partial(attribute_of, value), name)
                self.journal.note_attribute(value, name)
                self._reach_name(route, name, attribute_of(value, name))
            for name in self.names.stores.intersection(slots(kind)) if route.in_model else ():
                self.journal.note_attribute(value, name)
        self.facts.append((route.path, Same(kind)))  # `model.__class__ = Fixed` keeps the weights.
        if route.path == "graph":  # Its own guards must not keep it alive.
            self.watchlist.add_lookup(lambda graph: type(graph()), weakref.ref(value))
        else:
            self.watchlist.add_lookup(type, value)
        self._visit_class(kind, self._use_of(route))

    def _visit_ours(self, route: Route) -> None:
        """Such as an optimizer or a dataset. The engine's own reads have other guards."""
        kind, attributes = type(route.value), getattr(route.value, "__dict__", None)
        is_named = not route.name or route.name in self.names.loads
        if attributes is None or not is_named or _is_frozen(kind):
            return
        self.watchlist.add_collections(attributes)
        for name, keys in read_from_ours(self.names, kind, route.keys, list(attributes)).items():
            self.journal.note_item(attributes, name)
            self.watchlist.add_lookup(attributes.get, name)
            self._reach(Route(f"{route.path}.{name}", attributes[name], name, keys))

    def _visit_holder(self, route: Route) -> None:
        """A module or a graph. Our own layers read attributes too, so each of them is guarded."""
        holder, names = route.value, self.names
        ours = (base for base in type(holder).__mro__[:-2] if _package(base) == "amptutor")
        reads_all = any("forward" in vars(base) for base in ours)
        route = route._replace(in_model=hasattr(type(holder), "forward"))
        self.watchlist.add_collections(vars(holder).values())
        self._note_attributes(vars(holder))
        for name, value in holder._guarded_attributes().items():
            # Each buffer is an attribute too, so the table of them says nothing new.
            is_read = name != "_buffers" and (reads_all or names.reads(name) or name == "training")
            is_output = name in names.stores and not is_read  # such as `self.last_scores = ...`
            if is_output and not getattr(value, "_is_state", False):
                continue
            is_idle = not is_read and isinstance(value, (*_SEQUENCES, dict, np.ndarray))
            self._reach_name(route, name, value, NOTHING if is_idle else None)
