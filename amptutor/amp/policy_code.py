"""A policy or a recipe as the lines that build it and give it to a graph.

The lines start from a preset, never from the graph's present policy. So they give the same result
however often they are run, and whatever was pasted before.
"""

import re
import textwrap
from collections.abc import Callable, Mapping
from typing import NamedTuple

from amptutor.amp.policy import Policy
from amptutor.amp.presets import PRESETS
from amptutor.amp.recipes.recipe import Recipe
from amptutor.formats.dtypes import DType
from amptutor.ir.op import OP_CLASSES
from amptutor.support.names import Namespaces, find_name, free_name, package_name

_MOST_MOVES = 12  # A policy further from every preset is shorter when it is spelled out.


class UserNames(NamedTuple):
    """What pasted code calls things, and the lines that it must start with."""

    graph: str = "graph"
    flow: str = "flow"
    policy: str = "policy"
    preamble: tuple[str, ...] = ()

    @staticmethod
    def around(is_graph: Callable[[object], bool], namespaces: Namespaces) -> "UserNames":
        name, (flow, importing) = find_name(is_graph, namespaces), package_name(namespaces)
        preamble = [importing] if importing else []
        if name is None:
            name = free_name("graph", namespaces)
            preamble.append(f"# No variable holds this graph. Assign it to `{name}` first.")
        return UserNames(
            name, flow, free_name("policy", namespaces, may_replace=Policy), tuple(preamble)
        )


def _moves(start: Policy, goal: Policy) -> Mapping[str, str] | None:
    """The op types that must change their class, or None if `with_class` cannot get there."""
    before, after = (
        {op: name for name in OP_CLASSES for op in getattr(policy, name)}
        for policy in (start, goal)
    )
    moves = {
        op: after.get(op, "unlisted")
        for op in sorted(before | after)
        if before.get(op) != after.get(op)
    }
    return moves if start.algorithm == goal.algorithm and len(moves) <= _MOST_MOVES else None


def _class_lines(policy: Policy, names: UserNames) -> list[str]:
    routes = {name: _moves(Policy.preset(name), policy) for name in PRESETS}
    near = {name: moves for name, moves in routes.items() if moves is not None}
    variable = names.policy
    if near:
        preset = min(near, key=lambda name: len(near[name]))
        moves = [f"with_class(op={op!r}, op_class={to!r})" for op, to in near[preset].items()]
        start = f"{variable} = {names.flow}.amp.Policy.preset({preset!r})"
        return [start, *(f"{variable} = {variable}.{move}" for move in moves)]
    lines = [f"{variable} = {names.flow}.amp.Policy("]
    for name in OP_CLASSES:
        if ops := sorted(getattr(policy, name)):
            text = f"{name}={ops},"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return [*lines, f"    algorithm={policy.algorithm!r},", ")"]


def amp_code(
    policy: Policy, dtype: DType, names: UserNames, notes: Mapping[object, str] | None = None
) -> list[str]:
    """`notes` are comments for entries of `keep_fp32`. A marker's says what it stands for."""

    def entry(key: object, text: str) -> str:
        return f"    {text}," + (f"  # {notes[key]}" if notes and key in notes else "")

    lines, replacing = _class_lines(policy, names), f"{names.policy} = {names.policy}.replace"
    if policy.keep_fp32:
        lines += [f"{replacing}(keep_fp32=[", *(entry(e, repr(e)) for e in policy.keep_fp32), "])"]
    if markers := dict(policy.markers):
        lines.append(f"{replacing}(markers={{")
        for place, color in markers.items():
            value = "its result" if isinstance(place, str) else f"its input {place[1]}"
            note = f"as {names.flow}.amp.{color}_identity(...) around {value}"
            lines.append(f"    {place!r}: {color!r},  # {note}")
        lines.append("})")
    arguments = f"True, dtype={names.flow}.{dtype}, policy={names.policy}"
    return [*lines, f"{names.graph}.config.enable_amp({arguments})"]


def recipe_code(recipe: Recipe | None, names: UserNames) -> str:
    """A recipe prints as the code that makes it. The user's names are kept from the rewriting."""
    text = "None"
    if recipe is not None and recipe.name != "custom" and recipe == Recipe.preset(recipe.name):
        text = repr(recipe.name)
    elif recipe is not None:
        text = repr(recipe.replace(exclude=()))
        text = re.sub(r"\b(?=Recipe|Quantizer)", f"{names.flow}.amp.", text)
        text += f".replace(exclude={list(recipe.exclude)})" * bool(recipe.exclude)
    return f"{names.graph}.config.set_recipe({text})"
