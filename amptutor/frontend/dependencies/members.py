"""Which members of a class traced code may use.

Python calls special methods with no name in the code. To follow them all would watch too much: a
dataclass's `__eq__` reads every field, also the `step` that the training loop counts up.
"""

from collections.abc import Iterable, Iterator
from types import FunctionType, MemberDescriptorType
from typing import Any, Literal

from amptutor.frontend.dependencies.bytecode import Attribute, Keys, Names, names_in

# What code does with an object: only `run.gain`, or also `run[0]` and `f(run)`, or `Run()`.
# A "batch" is used whole, and its fields are in the call's signature.
Use = Literal["attributes", "whole", "creation", "batch"]

_ON_CREATION = ("__init__", "__new__", "__post_init__")
_MAKE_ANOTHER = {"replace", "type", "__class__"}  # with no name of the class in the code
_ON_ITEM_ACCESS = ("__getitem__", "__iter__", "__len__")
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
        return use == "creation" or (use == "batch" and not _MAKE_ANOTHER.isdisjoint(names.loads))
    if use == "batch" and member.__code__.co_qualname.startswith("__create_fn__"):
        return False  # `dataclass` wrote it, and it reads only fields.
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


def read_from_ours(names: Names, kind: type, keys: Keys, held: Iterable[str]) -> dict[str, Keys]:
    """What the code reads of an object such as an optimizer, which has the attributes `held`.

    The walk does not enter amptutor's code, so this looks one step into the methods that are named.
    """
    if keys is None:
        public = (name for name in (*held, *dir(kind)) if not name.startswith("_"))
        named = [*filter(names.reads, public), *_ON_ITEM_ACCESS]
    else:
        named = sorted(key.name if isinstance(key, Attribute) else "__getitem__" for key in keys)
    read = Names(loads={name: names.loads.get(name) for name in named})
    for name, member in _members(kind):
        method = member.fget if isinstance(member, property) else member
        if name in named and isinstance(method, FunctionType):
            read.include(names_in(method.__code__, method.__code__.co_filename))
    return {name: read.loads[name] for name in held if name in read.loads}
