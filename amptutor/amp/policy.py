"""A `Policy` sorts op types into the AMP classes, and says which algorithm reads them."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from amptutor import ops
from amptutor.amp.markers import Markers, checked_markers
from amptutor.amp.presets import PRESETS
from amptutor.ir.op import OP_CLASSES, Op, OpClass
from amptutor.ir.program import Node
from amptutor.support.checks import check_choice


def _names(what: str, names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{what} takes names as text, such as 'matmul', but got {name!r}.")
    return listed


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def sort_into_classes(**lists: Iterable[str]) -> dict[str, Any]:
    """Each op type's class, from lists by class. An unknown or twice-listed type is an error."""
    known = sorted([*ops.BUILT_IN, *ops.CUSTOM])
    classes: dict[str, str] = {}
    for op_class, names in lists.items():
        for name in _names(f"The {op_class} list", names):
            if name not in known:
                fix = suggestion(name, known) or f" The op types are: {', '.join(known)}."
                raise ValueError(
                    f"The {op_class} list names {name!r}, which is no op type.{fix} "
                    "To single out one op or module, use policy.replace(keep_fp32=[...])."
                )
            if classes.setdefault(name, op_class) != op_class:
                raise ValueError(
                    f"{name!r} is listed as both {classes[name]} and {op_class}. Keep one; "
                    "policy.with_class moves an op type from its class to another."
                )
    return classes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """Which ops run in half precision. The lists start empty: to change a few, use `preset`.

    - `white` ops always do, and `black` ops never. A black op also taints gray ops after it.
    - `gray` ops do between white ops, and `clear` ops next to any half op.
    - An op type in no list is unlisted: float32, and it stops both colors. A custom op has the
      class that it was defined with, unless a list (`unlisted` too) names it.
    - `keep_fp32` holds op names or module paths, with globs, that are treated as black.
    - `markers` puts a "white" or "black" marker on an op's result, by the op's name, or on an
      input, by the name and the input's number: `{"model/tanh_0": "black"}`.
    - `algorithm` is "sweep" (OneFlow's) or "per_op" (PyTorch's and Paddle's).
    """

    white: Collection[str] = ()
    black: Collection[str] = ()
    gray: Collection[str] = ()
    clear: Collection[str] = ()
    unlisted: Collection[str] = ()
    keep_fp32: Collection[str] = ()
    algorithm: str = "sweep"
    markers: Markers = ()

    def __post_init__(self) -> None:
        check_choice("algorithm", self.algorithm, ("sweep", "per_op"))
        classes = sort_into_classes(**{name: getattr(self, name) for name in OP_CLASSES})
        for op_class in OP_CLASSES:
            members = {name for name in classes if classes[name] == op_class}
            if op_class == "unlisted":
                members -= ops.BUILT_IN.keys()  # They are unlisted without being named.
            object.__setattr__(self, op_class, frozenset(members))
        object.__setattr__(self, "keep_fp32", tuple(_names("keep_fp32", self.keep_fp32)))
        object.__setattr__(self, "markers", checked_markers(self.markers))

    @classmethod
    def preset(cls, name: str) -> Policy:
        """One of "default", "oneflow", "pytorch", "paddle" and "all_half"."""
        return cls(**PRESETS[check_choice("The policy's name", name, tuple(PRESETS))]())

    def replace(self, **changes: Any) -> Policy:
        """A copy with some fields replaced."""
        return dataclasses.replace(self, **changes)

    def with_class(self, op: str, op_class: str) -> Policy:
        """A copy in which the op type `op` has moved to `op_class`."""
        check_choice("op_class", op_class, OP_CLASSES)
        lists: dict[str, list[str]]
        lists = {name: [n for n in getattr(self, name) if n != op] for name in OP_CLASSES}
        lists[op_class].append(op)
        return self.replace(**lists)

    def __repr__(self) -> str:
        fields = [f"{name}={sorted(ops)}" for name in OP_CLASSES if (ops := getattr(self, name))]
        if self.keep_fp32:
            fields.append(f"keep_fp32={list(self.keep_fp32)}")
        if self.markers:
            fields.append(f"markers={dict(self.markers)}")
        return f"Policy({', '.join([*fields, f'algorithm={self.algorithm!r}'])})"


def class_of(policy: Policy, op: Op) -> OpClass:
    for op_class in OP_CLASSES:
        if op.name in getattr(policy, op_class):
            return op_class
    return "unlisted" if op.name in ops.BUILT_IN else op.op_class


def enclosing_paths(module: str) -> list[str]:
    """For "a.b", that is "a.b" and "a"."""
    parts = module.split(".") if module else []
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def paths_of(node: Node) -> list[str]:
    """What a `keep_fp32` entry can match: the op's name, its module, and those around that."""
    return [node.name, *enclosing_paths(node.module)]


def matches(entry: str, node: Node) -> bool:
    return any(path == entry or fnmatchcase(path, entry) for path in paths_of(node))


def idle_policy_warning(policy: Policy) -> str:
    """For a policy with no white list, under which nothing has come out half."""
    kept = f"keep_fp32={list(policy.keep_fp32)}" if policy.keep_fp32 else "..."
    return (
        "AMP is on, but no op runs in half precision, because the policy's white list is empty. "
        "Policy(...) starts from empty lists. To change the default ones, write "
        f'Policy.preset("default").replace({kept}).'
    )


def as_policy(policy: Policy | str) -> Policy:
    if not isinstance(policy, Policy | str):
        raise TypeError(f"policy must be an amp.Policy or a preset's name, but got {policy!r}.")
    return Policy.preset(policy) if isinstance(policy, str) else policy
