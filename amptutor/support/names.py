"""What the user's code calls an object, so that code to paste can call it that too."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from amptutor.support.source import user_frame

_MOST_ITEMS = 100  # of one container, which may be a data set
_HISTORIES = ("In", "Out")  # IPython's

Namespaces = Sequence[Mapping[str, Any]]


def user_namespaces() -> Namespaces:
    """Those of the code that called us. Its globals come first, since a cell is pasted there."""
    frame = user_frame()
    return [frame.f_globals, frame.f_locals]


def stored_attributes(value: object) -> Mapping[str, Any]:
    """Without asking the object, whose properties could run any code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _members(name: str, value: object) -> Iterator[tuple[str, object]]:
    if type(value) is dict:
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif type(value) is list or type(value) is tuple:
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value[:_MOST_ITEMS]))
    elif not issubclass(type(value), ModuleType | type):
        yield from ((f"{name}.{key}", item) for key, item in _public(stored_attributes(value)))


def _public(namespace: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in list(namespace.items())
        if isinstance(name, str) and name.isidentifier() and not name.startswith("_")
    ]


def find_name(is_target: Callable[[object], bool], namespaces: Namespaces) -> str | None:
    """Such as `training`, `graphs['amp']` or `trainer.graph`.

    The oldest name wins, because a loop's variable soon means another object.
    """
    for namespace in namespaces:
        for name, value in _public(namespace):
            if is_target(value):
                return name
            if name not in _HISTORIES:
                for path, member in _members(name, value):
                    if is_target(member):
                        return path
    return None


def free_name(wanted: str, namespaces: Namespaces, may_replace: type | tuple[()] = ()) -> str:
    """`wanted`, or a longer name if the user has a value under it that is no `may_replace`."""
    while any(wanted in each and not isinstance(each[wanted], may_replace) for each in namespaces):
        wanted = f"my_{wanted}"
    return wanted


def package_name(namespaces: Namespaces) -> tuple[str, str]:
    """The user's name for amptutor, and the line that imports it if they have not."""
    package = sys.modules["amptutor"]
    for namespace in namespaces:
        for name, value in _public(namespace):
            if value is package:
                return name, ""
    name = free_name("flow", namespaces)
    return name, f"import amptutor as {name}"
