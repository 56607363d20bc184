"""What the user's code calls an object, so that code to paste can call it that too."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from amptutor.support.source import user_frame

_MOST_ITEMS = 100  # of one container, which may be a data set
_HISTORIES = ("In", "Out")  # IPython's


def user_namespaces() -> list[Mapping[str, Any]]:
    """Those of the code that called us. Its globals come first, since a cell is pasted there."""
    frame = user_frame()
    return [frame.f_globals, frame.f_locals]


def _members(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Reads stored values only, since a property could run any code."""
    if type(value) is dict:
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif type(value) is list or type(value) is tuple:
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value[:_MOST_ITEMS]))
    elif not issubclass(type(value), ModuleType | type):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        yield from ((f"{name}.{key}", item) for key, item in _public(attributes))


def _public(namespace: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in list(namespace.items())
        if isinstance(name, str) and name.isidentifier() and not name.startswith("_")
    ]


def find_name(target: object) -> str | None:
    """Such as `training`, `graphs['amp']` or `trainer.graph`.

    The oldest name wins, because a loop's variable soon means another object.
    """
    for namespace in user_namespaces():
        for name, value in _public(namespace):
            if value is target:
                return name
            if name not in _HISTORIES:
                for path, member in _members(name, value):
                    if member is target:
                        return path
    return None


def free_name(wanted: str, may_replace: type | tuple[()] = ()) -> str:
    """`wanted`, or a longer name if the user has a value under it that is no `may_replace`."""
    namespaces = user_namespaces()
    while any(wanted in each and not isinstance(each[wanted], may_replace) for each in namespaces):
        wanted = f"my_{wanted}"
    return wanted


def variable_name(target: object, usual: str) -> str:
    """For an object with no name, one that is not taken: pasted code must not change another."""
    return find_name(target) or free_name(usual)


def package_name() -> tuple[str, str]:
    """The user's name for amptutor, and the line that imports it if they have not."""
    package = sys.modules["amptutor"]
    for namespace in user_namespaces():
        for name, value in _public(namespace):
            if value is package:
                return name, ""
    name = free_name("flow")
    return name, f"import amptutor as {name}"
