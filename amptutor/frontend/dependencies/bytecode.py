"""Reads from a function's bytecode which names it uses, and how.

`dis.dis("self.calls += 1")` shows the kind of instructions that are matched here. A pattern that is
not known counts as reading all of a value, which may cost a trace but never misses a change.
"""

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from amptutor.support.source import Source


@dataclass(frozen=True)
class Attribute:
    name: str


# How much of a value is read: these keys and `Attribute`s, or with None all of it.
Keys = frozenset[str | Attribute] | None
NOTHING: Keys = frozenset()
Line = Sequence[dis.Instruction]

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_BORROW"}
_LOADS = {*_ATTRIBUTE_LOADS, *_GLOBAL_LOADS, "LOAD_DEREF"}  # of all but local variables
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_FILLERS = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}

_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_REPORTERS = re.compile(r"print|.*log(ger|ging)?\.(debug|info|warning)", re.IGNORECASE)
_FORMAT_FIELD = re.compile(r"\.(\w+)(?=[^{}]*\})")  # the "kind" of "{0.kind}".format(config)
_SEEDABLE = {"default_rng", "RandomState", "Random"}
_NEVER_SEEDED = {"SystemRandom", "urandom", "secrets"}


@dataclass
class Names:
    loads: dict[str, Keys] = field(default_factory=dict)
    stores: set[str] = field(default_factory=set)
    lines: dict[str, Source] = field(default_factory=dict)  # where each is first loaded
    globals: dict[str, None] = field(default_factory=dict)  # loaded or stored, in order
    imports: dict[str, None] = field(default_factory=dict)
    texts: set[str] = field(default_factory=set)  # string constants
    unseeded: Source | None = None  # where a generator is made with no seed
    seeds: dict[str, Source] = field(default_factory=dict)  # what other generators are made from
    # Attributes may be reached without being named:
    reflects: bool = False  # any, as with `vars(self)`
    prefixes: set[str] = field(default_factory=set)  # the "layer" of `getattr(self, f"layer{i}")`
    searched: set[tuple[str, ...]] = field(default_factory=set)  # the F of `getattr(F, name)`
    uses_all_of_self: bool = False  # as in `self[0]`, but not in `self.size`

    def reads(self, attribute: str) -> bool:
        return (
            self.reflects or attribute in self.loads or attribute.startswith(tuple(self.prefixes))
        )

    def load(self, name: str, keys: Keys, line: Source) -> None:
        known = self.loads.get(name, NOTHING)
        self.loads[name] = None if known is None or keys is None else known | keys
        self.lines.setdefault(name, line)

    def include(self, other: "Names") -> None:
        for name, keys in other.loads.items():
            self.load(name, keys, other.lines[name])
        self.stores |= other.stores
        self.texts |= other.texts
        self.prefixes |= other.prefixes
        self.reflects |= other.reflects
        self.seeds |= other.seeds
        self.unseeded = self.unseeded or other.unseeded


@functools.lru_cache(maxsize=4096)
def names_in(function_code: CodeType, file: str) -> Names:
    """`file` is a part of the key, since equal code from two cells compares equal."""
    names = Names()
    for code in _nested(function_code):
        steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
        by_line = itertools.groupby(steps, lambda step: step.positions and step.positions.lineno)
        for number, group in by_line:
            line = list(group)
            if not _only_reports(line, steps):
                _read_line(names, line, Source(file, number or code.co_firstlineno))
        if function_code.co_argcount:
            names.uses_all_of_self |= _uses_all_of(function_code.co_varnames[0], steps)
        if "hasattr" in code.co_names:
            for text in (constant for constant in code.co_consts if isinstance(constant, str)):
                names.load(text, None, Source(file, code.co_firstlineno))
    return names


def _nested(code: CodeType) -> Iterator[CodeType]:
    waiting = [code]
    while waiting:
        yield (code := waiting.pop())
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _read_line(names: Names, line: Line, source: Source) -> None:
    for at, step in enumerate(line):
        name, rest = step.argval, line[at + 1 :]
        if step.opname in (*_GLOBAL_LOADS, "STORE_GLOBAL"):
            names.globals[name] = None
        if step.opname in _STORES:
            names.stores.add(name)
        elif step.opname == "IMPORT_NAME":
            names.imports[name] = None
        elif step.opname in _CONSTANTS and isinstance(name, str):
            names.texts.add(name)
            for attribute in _FORMAT_FIELD.findall(name):
                names.load(attribute, None, source)
        elif step.opname in _LOADS and not _only_updates_itself(line, at):
            names.load(name, _keys_read(line, at), source)
            names.reflects |= name in _REFLECTION
            if name == "getattr":
                _note_getattr(names, rest, source)
            _note_seed(names, name, rest, source)


def _uses_all_of(variable: str, steps: Line) -> bool:
    for step, following in itertools.pairwise(steps):
        # Newer Pythons load two variables with one instruction.
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        if is_variable and variable in loaded:
            if loaded[0] == variable and len(loaded) > 1:
                return True
            if following.opname not in (*_ATTRIBUTE_LOADS, "STORE_ATTR", "COPY"):
                return True
    return False


def _is_call(step: dis.Instruction) -> bool:
    return step.opname.startswith("CALL")


def _is_value(step: dis.Instruction) -> bool:
    return step.opname in _LOADS | _LOCAL_LOADS | _CONSTANTS


def _text(step: dis.Instruction) -> str | None:
    return step.argval if step.opname in _CONSTANTS and isinstance(step.argval, str) else None


def _plain_arguments(rest: Line) -> list[dis.Instruction]:
    """Where each argument of a call begins, if all are constants or dotted names."""
    values = list(itertools.takewhile(_is_value, rest))
    starts = [step for step in values if step.opname not in _ATTRIBUTE_LOADS]
    after = rest[len(values) : len(values) + 1]
    return starts if after and _is_call(after[0]) and after[0].arg == len(starts) else []


def _keys_read(line: Line, at: int) -> Keys:
    """What the instructions around a load do with the value."""
    rest, start = line[at + 1 :], at + 1 - len(_dotted_name(line, at) or line)
    before = line[start - 1] if start > 0 and not line[start].is_jump_target else None
    if not rest:
        return None
    if rest[0].opname in _ATTRIBUTE_LOADS:
        arguments = _plain_arguments(rest[1:]) if rest[0].argval == "get" else []
        key = _text(arguments[0]) if arguments else None
        return frozenset([key or Attribute(rest[0].argval)])  # `config.get("gain")`, `config.gain`
    if before and rest[0].opname == "CONTAINS_OP" and (key := _text(before)):
        return frozenset([key])  # `"gain" in config`
    if before and _is_call(rest[0]) and (before.opname, before.argval) == ("LOAD_GLOBAL", "len"):
        return frozenset([Attribute("__len__")])
    if len(rest) >= 2 and rest[0].opname in _CONSTANTS | _LOCAL_LOADS:
        use = rest[1]
        if use.opname == "STORE_SUBSCR" or (use.opname, use.arg) == ("COPY", 2):
            return NOTHING  # `counts[key] = 0`, or `counts[key] += 1`
        if (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]") and (key := _text(rest[0])):
            return frozenset([key])
    return None


def _dotted_name(line: Line, at: int) -> list[str] | None:
    """Such as ["self", "stats", "calls"], for the load or the store that ends it."""
    start = at
    while start >= 0 and line[start].opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
        start -= 1
    if start < 0 or line[start].opname not in _LOADS | _LOCAL_LOADS | _STORES:
        return None
    return [step.argval for step in line[start : at + 1]]


def _only_updates_itself(line: Line, at: int) -> bool:
    """Whether this load is the `calls` of `self.calls += 1` or of `self.calls = self.calls + 1`."""
    stores = [index for index, step in enumerate(line) if step.opname.startswith("STORE_")]
    has_effects = any(step.opname.startswith(("CALL", "POP_JUMP", "YIELD")) for step in line)
    if len(stores) != 1 or has_effects or stores[0] < at:
        return False
    store = line[stores[0]]
    if store.opname not in _STORES or store.argval != line[at].argval:
        return False
    if line[stores[0] - 1].opname == "SWAP":  # `+=` copies the owner before it loads from it.
        return line[at - 1].opname == "COPY"
    name = _dotted_name(line, at)
    return name is not None and name == _dotted_name(line, stores[0])


def _is_report(statement: Line) -> bool:
    """`print(...)` or `logger.info(...)`, with no other call among its arguments but `len`."""
    if len(statement) < 3 or not _is_call(statement[-2]) or statement[-1].opname != "POP_TOP":
        return False
    attributes = itertools.takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, statement[1:])
    callee = ".".join(str(step.argval) for step in (statement[0], *attributes))
    lengths = sum(step.opname in _GLOBAL_LOADS and step.argval == "len" for step in statement)
    return (
        _REPORTERS.fullmatch(callee) is not None
        and sum(map(_is_call, statement)) == 1 + lengths
        and not any(step.opname.startswith("STORE_") for step in statement)
    )


def _only_reports(line: Line, steps: Line) -> bool:
    """Whether this is a report, or an `if` around one. What they read never reaches the step."""
    jumps = [at for at, step in enumerate(line) if step.opname.startswith("POP_JUMP")]
    if not jumps:
        return _is_report(line)
    test, jump = line[: jumps[-1]], line[jumps[-1]]
    body = [step for step in steps if jump.offset < step.offset < jump.argval]
    after_test = line[jumps[-1] + 1 :]
    is_plain = not any(step.opname.startswith(("CALL", "STORE_", "FOR_")) for step in test)
    ends_together = all(line[at].argval == jump.argval for at in jumps)
    return is_plain and ends_together and len(after_test) <= len(body) and _is_report(body)


def _opens_a_call(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or "NULL" in step.argrepr


def _starts_a_name(after: Line) -> bool:
    """Whether the text before this is the "layer" of f"layer{i}", "layer" + i or "layer%d" % i."""
    if not after or not _is_value(after[0]):
        return False
    return after[0].opname not in _ATTRIBUTE_LOADS or after[0].argval == "format"


def _note_getattr(names: Names, rest: Line, source: Source) -> None:
    """Narrows down which attributes `getattr(owner, name)` can read."""
    attributes = itertools.takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, rest[1:])
    owner = [*rest[:1], *attributes]
    name = rest[len(owner) :]
    if not (name and _is_value(owner[0]) and _is_value(name[0])) or any(map(_opens_a_call, owner)):
        names.reflects = True
    elif (text := _text(name[0])) and len(_plain_arguments(rest)) >= 2:
        names.load(text, None, source)
    elif text and _starts_a_name(name[1:]):
        names.prefixes.add(re.split("[{%]", text)[0])
    elif owner[0].opname in _GLOBAL_LOADS:
        names.searched.add(tuple(step.argval for step in owner))
    else:
        names.reflects = True


def _note_seed(names: Names, name: str, rest: Line, source: Source) -> None:
    if name in _NEVER_SEEDED:
        names.unseeded = source
    elif name in _SEEDABLE and (call := next(filter(_is_call, rest), None)):
        arguments = [s for s in rest if s.offset < call.offset and s.opname != "KW_NAMES"]
        if len(arguments) < (call.arg or 0):  # It is an argument itself, as of `isinstance`.
            return
        if not arguments or (arguments[-1].opname in _CONSTANTS and arguments[-1].argval is None):
            names.unseeded = source
        elif arguments[-1].opname in _LOADS:
            names.seeds[arguments[-1].argval] = source
