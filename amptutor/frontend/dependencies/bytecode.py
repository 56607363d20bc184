"""Reads from a function's bytecode which names it uses, and how.

A pattern that is not known here counts as reading all of a value, which is always safe.
"""

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from amptutor.support.source import Source

# How much of a container is read: these keys, or with None all of it.
Keys = frozenset[object] | None
NOTHING: Keys = frozenset()

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_LOADS = {*_ATTRIBUTE_LOADS, *_GLOBAL_LOADS, "LOAD_DEREF"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_FILLERS = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL"}
_READ_NO_ELEMENT = {"append", "extend", "clear", "shape", "ndim", "dtype"}
_REFLECTION = {"getattr", "vars", "globals", "__dict__", "asdict", "astuple", "attrgetter"}
_SEEDED_BY_THE_SYSTEM = {"default_rng", "RandomState", "Random", "SystemRandom"}


@dataclass
class Names:
    loads: dict[str, Keys] = field(default_factory=dict)
    stores: set[str] = field(default_factory=set)
    lines: dict[str, Source] = field(default_factory=dict)  # where each is first loaded
    globals: dict[str, None] = field(default_factory=dict)  # loaded or stored, in order
    imports: dict[str, None] = field(default_factory=dict)
    unseeded: Source | None = None  # where a generator is made with no seed

    @property
    def reflects(self) -> bool:
        """Whether it may reach an attribute without naming it."""
        return not _REFLECTION.isdisjoint(self.loads)

    def load(self, name: str, keys: Keys, line: Source) -> None:
        known = self.loads.get(name, NOTHING)
        self.loads[name] = None if known is None or keys is None else known | keys
        self.lines.setdefault(name, line)

    def include(self, other: "Names") -> None:
        for name, keys in other.loads.items():
            self.load(name, keys, other.lines[name])
        self.stores |= other.stores
        self.unseeded = self.unseeded or other.unseeded


def _keys_read(following: Sequence[dis.Instruction]) -> Keys:
    """What the two instructions after a load do with the value."""
    if following and following[0].opname in _ATTRIBUTE_LOADS:
        return NOTHING if following[0].argval in _READ_NO_ELEMENT else None
    if len(following) == 2 and following[0].opname in (*_CONSTANTS, "LOAD_FAST"):
        key, use = following
        if use.opname == "STORE_SUBSCR":
            return NOTHING
        is_subscript = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
        if is_subscript and key.opname in _CONSTANTS and isinstance(key.argval, str):
            return frozenset([key.argval])
    return None


def _only_updates(line: Sequence[dis.Instruction]) -> str | None:
    """The name in a line such as `self.calls += 1`, whose value goes nowhere but into itself."""
    stored = [step.argval for step in line if step.opname.startswith("STORE_")]
    has_effects = any(step.opname.startswith(("CALL", "POP_JUMP", "YIELD")) for step in line)
    after = itertools.dropwhile(lambda step: not step.opname.startswith("STORE_"), line)
    goes_on = any(step.opname in _LOADS for step in after)
    return stored[0] if len(stored) == 1 and not has_effects and not goes_on else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    waiting = [code]
    while waiting:
        yield (code := waiting.pop())
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=4096)
def names_in(function_code: CodeType, file: str) -> Names:
    """`file` is a part of the key, since equal code from two cells compares equal."""
    names = Names()
    for code in _nested(function_code):
        steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
        for number, group in itertools.groupby(steps, lambda s: s.positions and s.positions.lineno):
            line, source = list(group), Source(file, number or code.co_firstlineno)
            updated = _only_updates(line)
            for at, step in enumerate(line):
                name, following = step.argval, line[at + 1 : at + 3]
                if step.opname in (*_GLOBAL_LOADS, "STORE_GLOBAL"):
                    names.globals[name] = None
                if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                    names.stores.add(name)
                elif step.opname == "IMPORT_NAME":
                    names.imports[name] = None
                elif step.opname in _LOADS and name != updated:
                    names.load(name, _keys_read(following), source)
                    is_bare_call = following and following[0].opname == "CALL"
                    if is_bare_call and name in _SEEDED_BY_THE_SYSTEM:
                        names.unseeded = source
                elif (
                    isinstance(name, str)
                    and "hasattr" in code.co_names
                    and step.opname in _CONSTANTS
                ):
                    names.load(name, None, source)
    return names
