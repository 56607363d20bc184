"""Finds the ops of an update that do the same for different parameters.

An optimizer repeats one short formula for each parameter. A picture shows it once.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from amptutor.ir.program import BUFFER, CONSTANT, Node, Program


class Likeness(NamedTuple):
    first: str  # The node that stands for all those like it.
    noun: str  # What there is one of them for; "" for the steps of a sum over all parameters.


def _owners(program: Program) -> dict[str, tuple[str, str]]:
    """For what enters the update: its parameter or layer, and what it is to that."""
    owners = {}
    for node in program.nodes:
        parameter, _, slot = node.name.rpartition("/")
        if node.name in program.gradients:
            owners[node.name] = node.name, "parameter"
        elif node.definition is None and parameter in program.gradients:
            owners[node.name] = parameter, slot
        elif node.op == BUFFER:
            owners[node.name] = node.module, node.name.rpartition(".")[2]
        elif node.op == "record_amax":
            history = node.inputs[node.roles.index("history")]
            owners.setdefault(history, (node.module, history.rpartition("/")[2]))
    for parameter, gradient in program.gradients.items():
        stack = [program.by_name[gradient]]
        while stack:  # Back through accumulation and averaging, to the backward pass.
            node = stack.pop()
            owners[node.name] = parameter, "gradient"
            if node.phase == "update":
                names = [node.origin] if node.op == "unpack_mean" and node.origin else node.inputs
                stack += [program.by_name[n] for n in names if program.by_name[n].definition]
    return owners


def find_alike(program: Program, nodes: list[Node]) -> dict[str, Likeness]:
    """Two ops are alike if their types are, and their inputs are alike or the very same."""
    entering = _owners(program)
    owner_of = {name: owner for name, (owner, _) in entering.items()}
    kind_of: dict[str, Hashable] = {name: role for name, (_, role) in entering.items()}
    firsts: dict[Hashable, str] = {}
    repeats: Counter[Hashable] = Counter()
    found: dict[str, Likeness] = {}

    def kind(name: str) -> Hashable:
        node = program.by_name[name]
        is_local = node.op == CONSTANT or (node.definition and node.phase != "update")
        return kind_of.get(name, "a value" if is_local else name)

    for node in nodes:
        if node.op == "unpack_mean":
            owners = {owner_of[node.origin]} if node.origin in owner_of else set()
        elif node.origin and node.source:  # A layer's running statistics.
            owners = {node.module}
        else:
            owners = {owner_of[name] for name in node.inputs if name in owner_of}
        sums = [
            found[name]
            for name in node.inputs
            if name in found and not found[name].noun and program.by_name[name].op == node.op
        ]
        if len(owners) > 1 or (owners and sums):
            found[node.name] = sums[0] if sums else Likeness(node.name, "")
        elif owners:
            owner = owner_of[node.name] = owners.pop()
            if node.op == "inject_overflow":  # Only one gradient passes through it.
                kind_of[node.name] = kind(node.inputs[0])
                continue
            is_parameter = owner in program.gradients
            key = is_parameter and node.module, node.op, *map(kind, node.inputs)
            repeats[owner, key] += 1
            first = kind_of[node.name] = firsts.setdefault((key, repeats[owner, key]), node.name)
            found[node.name] = Likeness(first, "parameter" if is_parameter else "layer")
        else:  # Such as the clipping factor, which is cast anew for each gradient.
            same = node.module, node.op, node.type, node.attributes, node.inputs
            first = kind_of[node.name] = firsts.setdefault(same, node.name)
            found[node.name] = Likeness(first, "use")
    return found
