"""Follows the names in traced code to every value that it can reach, without running it.

The walk gives two things. `facts` describe the values, so that two moments can be compared.
`is_unchanged` tells in microseconds that nothing has even been assigned since.
"""

import functools
import operator
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from amptutor.frontend.dependencies.bytecode import NOTHING, Keys, Names, names_in
from amptutor.frontend.dependencies.journal import MISSING, Journal, attribute_of
from amptutor.frontend.dependencies.randomness import is_generator
from amptutor.frontend.tensor import Tensor
from amptutor.frontend.tensor_base import is_tensor
from amptutor.support.source import Source

LARGEST_WATCHED_ARRAY = 2**24  # In bytes. Comparing this much takes a few milliseconds.
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ATOMS = (int, float, complex, str, bytes, np.generic, type(None))
_SEQUENCES = (tuple, list, set, frozenset, deque)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_WRAPPERS = (
    MethodType,
    BuiltinFunctionType,
    functools.partial,
    property,
    classmethod,
    staticmethod,
)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget", "fset", "__wrapped__")
_END = object()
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


class Place(NamedTuple):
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


class Dependencies:
    """What code that starts at `roots` may read, as it is now."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.names = Names()
        self._model_packages: set[str] = set()  # Installed or not, these are the user's code.
        while True:  # A name in a function that is found late may matter in an object seen early.
            known = dict(self.names.loads), len(self.names.stores), len(self._model_packages)
            self._walk(roots)
            if known == (self.names.loads, len(self.names.stores), len(self._model_packages)):
                break
        self._looked = list(self._look())

    def _look(self) -> Iterator[object]:
        """It ends in a mark, which a collection that has grown or shrunk moves."""
        values = map(operator.call, self._getters, self._arguments)
        return chain(*self._views, values, (_END,))

    def is_unchanged(self) -> bool:
        if not all(map(operator.is_, self._look(), self._looked)):
            return False
        for tensor, array, requires_grad in self._tensors:
            if tensor._array is not array or tensor._requires_grad is not requires_grad:
                return False
        arrays = self.journal.arrays
        return not arrays or all(array.tobytes() == contents for array, contents in arrays)

    def watch(
        self, views: Iterable[Collection[object]], fields: Iterable[tuple[object, str]]
    ) -> None:
        """Lets `is_unchanged` look at these live collections and attributes, too."""
        self._views += views
        for owner, name in fields:
            self._watch_call(operator.attrgetter(name), owner)
        self._looked = list(self._look())

    def watch_tensor(self, tensor: Tensor) -> None:
        self._tensors.append((tensor, tensor._array, tensor._requires_grad))

    def has_seen(self, value: object) -> bool:
        return (id(value), None) in self._seen

    def line_of(self, place: Place) -> Source | None:
        return self.names.lines.get(place.name)

    def _walk(self, roots: Mapping[str, object]) -> None:
        self.facts: list[tuple[str, object]] = []
        self.journal = Journal()
        self.tracers: list[Place] = []  # that an earlier trace has left
        self.generators: list[Place] = []
        self.iterators: list[Place] = []
        self.unwatched: list[Place] = []  # arrays that are too large to compare
        self._views: list[Collection[object]] = []
        self._getters: list[Callable[[Any], object]] = []
        self._arguments: list[object] = []
        self._seen: dict[tuple[int, object], str] = {}
        self._tensors: list[tuple[Tensor, object, bool]] = []
        self._kept: list[object] = []
        self._waiting = deque(Place(path, value) for path, value in roots.items())
        while self._waiting:
            place = self._waiting.popleft()
            if (key := (id(place.value), place.keys)) not in self._seen:
                self._seen[key] = place.path
                self._visit(place)
            elif isinstance(place.value, (*_SEQUENCES, dict)) and place.value:
                self.facts.append((place.path, ("as", self._seen[key])))

    def _watch_call(self, getter: Callable[[Any], object], argument: object) -> None:
        self._getters.append(getter)
        self._arguments.append(argument)

    def _reach(self, place: Place) -> None:
        """Notes what lies here. Containers count by their contents, the rest by identity."""
        value = place.value
        if isinstance(value, _ATOMS):
            self.facts.append((place.path, repr(value)))
            return
        if is_tensor(value):
            fact: object = value._trace is None and (
                Same(value._array),
                value._type,
                value.requires_grad,
            )
        else:
            fact = type(value) if isinstance(value, (*_SEQUENCES, dict)) else Same(value)
        self.facts.append((place.path, fact))
        self._waiting.append(place)

    def _reach_name(self, owner: Place, name: str, value: object, keys: Keys = None) -> None:
        path, keys = f"{owner.path}.{name}".lstrip("."), self.names.loads.get(name, keys)
        self._reach(Place(path, value, name, keys, owner.in_model, max(owner.depth - 1, 0)))

    def _is_user_code(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package != "amptutor" and (
            package in self._model_packages or not _is_installed(module)
        )

    def _visit(self, place: Place) -> None:
        value = place.value
        if is_tensor(value):
            self.tracers += [place] * (value._trace is not None)
            self.watch_tensor(value)
            self.journal.note_attribute(value, "_requires_grad")
        elif isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__"):
            self._visit_array(place)
        elif is_generator(value):
            self.generators.append(place)
        elif isinstance(value, FunctionType):
            self._visit_function(place)
        elif isinstance(value, ModuleType):
            self._visit_module(place)
        elif isinstance(value, type):
            self._visit_class(value, is_called=True)
        elif isinstance(value, _WRAPPERS) or type(value).__module__ == "functools":
            for name in _WRAPPED:
                self._follow(place, getattr(value, name, None))
        else:
            if isinstance(value, (*_SEQUENCES, dict)):
                self._visit_container(place)
            self.iterators += [place] * hasattr(type(value), "__next__")
            if type(value).__module__ != "builtins":
                self._visit_object(place)

    def _follow(self, place: Place, value: object) -> None:
        """For a link that never changes."""
        if not isinstance(value, _ATOMS):
            self._kept.append(value)
            self._waiting.append(place._replace(value=value))

    def _visit_array(self, place: Place) -> None:
        array = place.value
        if place.keys == NOTHING:
            return
        if not isinstance(array, np.ndarray):
            with suppress(BufferError, RuntimeError, TypeError):  # on a GPU, or in bfloat16
                array = np.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        if isinstance(array, np.ndarray) and array.nbytes <= LARGEST_WATCHED_ARRAY:
            self.journal.arrays.append((array, contents := array.tobytes()))
            self.facts.append((place.path, contents))
        elif not isinstance(array, np.ndarray) or array.flags.writeable:
            self.unwatched.append(place)

    def _visit_container(self, place: Place) -> None:
        container, keys = place.value, place.keys
        if keys != NOTHING or place.in_model:
            if isinstance(container, dict):
                self.journal.note_mapping(container)
            elif isinstance(container, list | set | deque):
                self.journal.note_elements(container)
        if keys == NOTHING:
            return
        if not isinstance(container, dict):
            items: list[tuple[object, object]] = list(enumerate(container))
            self._views += [container] * (not isinstance(container, tuple))
        elif keys is None:
            items = list(container.items())
            self._views += [container, container.values()]
        else:
            items = [(key, container.get(key, MISSING)) for key in sorted(keys, key=str)]
            for key, _ in items:
                self._watch_call(container.get, key)
        # Plain values are one fact together, so that a long list costs little.
        plain = [(key, repr(v) if isinstance(v, _ATOMS) else None) for key, v in items]
        self.facts.append((place.path, [(repr(key), text) for key, text in plain]))
        for key, value in items:
            if not isinstance(value, _ATOMS):
                self._reach(place._replace(path=f"{place.path}[{key!r}]", value=value, keys=None))

    def _visit_function(self, place: Place) -> None:
        function = place.value
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        # By its globals, since `functools.wraps` gives a wrapper the module of what it wraps.
        if not self._is_user_code(str(function.__globals__.get("__name__"))):
            # A decorator or a custom op holds the user's functions in its closure.
            for value in (attribute_of(cell, "cell_contents") for cell in cells.values()):
                self._follow(place, value if callable(value) else None)
            return
        names, scope = names_in(function.__code__, function.__code__.co_filename), Place("", None)
        self.names.include(names)
        self.facts.append((place.path, function.__code__))
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch_call(operator.attrgetter(name), function)
        defaults = (function.__defaults__ or (), function.__kwdefaults__ or ())
        self._kept.append(defaults)
        self._reach(Place(f"a default of {function.__qualname__}", defaults))
        self._visit_attributes(place, vars(function))
        for name, cell in cells.items():
            if name in names.loads:
                self.journal.note_attribute(cell, "cell_contents")
                self._watch_call(functools.partial(attribute_of, cell), "cell_contents")
                self._reach_name(scope, name, attribute_of(cell, "cell_contents"))
        for name in names.globals:
            if name in self.names.loads:
                self.journal.note_item(function.__globals__, name)
                self._watch_call(function.__globals__.get, name)
                self._reach_name(scope, name, function.__globals__.get(name, MISSING))
        for name in names.imports:
            self._follow(Place(name, None, name), sys.modules.get(name))

    def _visit_module(self, place: Place) -> None:
        module, members = place.value, vars(place.value)
        if module.__name__ == "torch":
            self._follow(place, module.default_generator)
        if self._is_user_code(module.__name__):
            self._visit_attributes(place, members)
            return
        for name in filter(members.__contains__, self.names.loads):
            if (
                callable(value := members[name])
                or isinstance(value, ModuleType)
                or value is os.environ
            ):
                self._watch_call(members.get, name)
                self._reach_name(place, name, value)

    def _visit_attributes(self, place: Place, attributes: dict[str, Any]) -> None:
        if place.in_model:
            self.journal.note_mapping(attributes)
        takes_all = place.depth or (self.names.reflects and not isinstance(place.value, ModuleType))
        self._views.append(attributes)  # A new attribute may hide one of the class.
        for name, value in list(attributes.items()):
            if takes_all or name in self.names.loads:
                self.journal.note_item(attributes, name)
                self._watch_call(attributes.get, name)
                self._reach_name(place, name, value)

    def _visit_class(self, kind: type, *, is_called: bool = False) -> None:
        for base in kind.__mro__:
            is_users = self._is_user_code(base.__module__)
            if (id(base), is_called) in self._seen or not (is_users or "forward" in vars(base)):
                continue
            self._seen[id(base), is_called] = base.__name__
            if is_users:
                self._views.append(vars(base).values())
            else:
                self._watch_call(vars(base).get, "forward")
            for name, value in vars(base).items():
                is_method = name.startswith("__") and isinstance(value, FunctionType)
                is_implied = is_method and (is_called or name not in _CONSTRUCTORS)
                is_named = name in self.names.loads or (
                    self.names.reflects and not name.startswith("__")
                )
                if name in ("forward", "backward", "build") or (
                    is_users and (is_implied or is_named)
                ):
                    self.journal.note_attribute(base, name)
                    self._reach_name(Place(base.__name__, base), name, value)

    def _visit_object(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if hasattr(kind, "_guarded_attributes"):
            self._model_packages.add(_package(kind))
            self._visit_holder(place)
        elif _package(kind) == "amptutor":
            return
        else:
            is_config = hasattr(kind, "__getattr__") or isinstance(value, Mapping)
            if is_config and not self._is_user_code(kind.__module__) and not place.depth:
                place = place._replace(depth=_CONFIG_DEPTH)
            self._visit_attributes(place, getattr(value, "__dict__", {}))
            for name in self.names.loads:
                if isinstance(getattr(kind, name, None), MemberDescriptorType):  # in __slots__
                    self._watch_call(functools.partial(attribute_of, value), name)
                    self.journal.note_attribute(value, name)
                    self._reach_name(place, name, attribute_of(value, name))
        self._visit_class(kind)

    def _visit_holder(self, place: Place) -> None:
        """A module or a graph. Our own layers read attributes too, so each of them is guarded."""
        holder, names = place.value, self.names
        ours = (base for base in type(holder).__mro__[:-2] if _package(base) == "amptutor")
        reads_all = names.reflects or any("forward" in vars(base) for base in ours)
        place = place._replace(in_model=hasattr(type(holder), "forward"))
        self._views.append(vars(holder).values())
        self.journal.note_mapping(vars(holder))
        for name, value in holder._guarded_attributes().items():
            is_read = reads_all or name in names.loads or name == "training"
            is_read = is_read and name != "_buffers"  # Each buffer is an attribute too.
            if is_read or name not in names.stores or getattr(value, "_is_state", False):
                is_container = isinstance(value, (*_SEQUENCES, dict, np.ndarray))
                self._reach_name(
                    place, name, value, NOTHING if is_container and not is_read else None
                )
