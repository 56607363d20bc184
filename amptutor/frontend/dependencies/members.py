"""Which members of a user's class traced code may use.

Python calls special methods with no name in the code. To follow them all would watch too much: a
dataclass's `__eq__` reads every field, also the `step` that the training loop counts up.
"""

from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType
from typing import Any, Literal

from amptutor.frontend.dependencies.bytecode import Attribute, Keys, Names, names_in

# What code does with an object: only `run.gain`, or also `run[0]` and `f(run)`, or `Run()`.
Use = Literal["attributes", "whole", "creation"]

_ON_CREATION = ("__init__", "__new__", "__post_init__")
_ON_ATTRIBUTE_ACCESS = ("__getattr__", "__getattribute__", "__setattr__", "__get__", "__set__")
_ON_REQUEST = {  # by the function that calls them
    "__repr__": "repr",
    "__str__": "str",
    "__getstate__": "deepcopy",
    "__setstate__": "deepcopy",
    "__deepcopy__": "deepcopy",
}


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    return (item for base in kind.__mro__[:-1] for item in vars(base).items())


def slots(kind: type) -> list[str]:
    found = (name for name, member in _members(kind) if isinstance(member, MemberDescriptorType))
    return [name for name in found if not name.startswith("__")]


def may_use(names: Names, name: str, member: object, use: Use) -> bool:
    if name in names.loads or (name in names.stores and isinstance(member, property)):
        return True
    if not name.startswith("__"):
        return names.reads(name)
    if not isinstance(member, FunctionType):
        return False
    if name in _ON_REQUEST:
        return _ON_REQUEST[name] in names.loads
    if name in _ON_CREATION:
        return use == "creation"
    return use != "attributes" or name in _ON_ATTRIBUTE_ACCESS


def use_of(names: Names, kind: type, keys: Keys) -> Use:
    """Of an instance of `kind`, from which the code reads `keys`."""
    named = {key.name for key in keys or () if isinstance(key, Attribute)}
    if not keys or len(named) < len(keys) or any(name.startswith("__") for name in named):
        return "whole"
    used = (m for n, m in _members(kind) if n in named or may_use(names, n, m, "attributes"))
    return "whole" if any(map(_may_use_all_of_self, used)) else "attributes"


def _may_use_all_of_self(member: object) -> bool:
    method = member.fget if isinstance(member, property) else member
    if not isinstance(method, FunctionType):
        return hasattr(method, "__get__")  # a decorated method, perhaps
    code = method.__code__
    return not code.co_argcount or names_in(code, code.co_filename).uses_all_of_self
