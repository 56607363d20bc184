"""Markers that a policy puts into a graph by op name, as if they were written in its source."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from amptutor.ir.program import Node, Program
from amptutor.ops import casts

Place = str | tuple[str, int]  # An op's name for its result, or that and the number of an input.
Markers = Mapping[Place, str] | Iterable[tuple[Place, str]]

_DEFINITIONS = {"white": casts.white_identity, "black": casts.black_identity}


class Marked(NamedTuple):
    program: Program
    places: Mapping[str, Place]  # of the new markers, by their names
    warnings: tuple[str, ...]


def _is_place(place: object) -> bool:
    match place:
        case str() | (str(), int()):
            return True
    return False


def checked_markers(markers: Any) -> tuple[tuple[Place, str], ...]:
    """As pairs, which can be hashed."""
    example = "{'model/tanh_0': 'black', ('model/add_0', 1): 'white'}"
    try:
        pairs = tuple(dict(markers).items())
    except (TypeError, ValueError):
        raise TypeError(f"markers takes a dict such as {example}, but got {markers!r}.") from None
    for place, color in pairs:
        if not _is_place(place) or color not in tuple(_DEFINITIONS):
            raise ValueError(
                "markers maps an op's name, or its name and the number of an input, to 'white' or "
                f"'black', as in {example}, but got {place!r}: {color!r}."
            )
    return pairs


def insert_markers(program: Program, markers: Markers) -> Marked:
    colors = dict(markers)
    if not colors:
        return Marked(program, {}, ())
    sizes = Counter(node.module for node in program.nodes if node.is_user_op)
    nodes: dict[str, Node] = {}
    places: dict[str, Place] = {}
    results: dict[str, str] = {}
    given: dict[str | None, dict[str, str]] = {}  # By op: the markers on its inputs.

    def mark(op: Node, place: Place, value: Node) -> str:
        if place not in colors or not op.is_user_op or not value.dtype.is_floating_point:
            return value.name
        definition, module = _DEFINITIONS[colors[place]], op.module
        if sizes[module] == 1 and (value.definition or value.module != module):
            module = module.rpartition(".")[0]  # Around the call of a layer, not inside it.
        stem = f"{module}/{definition.name}" if module else definition.name
        numbered = (f"{stem}_{number}" for number in itertools.count())
        name = next(n for n in numbered if n not in program.by_name and n not in nodes)
        places[name] = place
        nodes[name] = op._replace(
            name=name,
            op=definition.name,
            type=value.type,
            inputs=(value.name,),
            definition=definition,
            roles=("x",),
            attributes=(),
            requires_grad=value.requires_grad,
            module=module,
        )
        return name

    for node in program.nodes:
        inputs = [results.get(name, name) for name in node.inputs]
        for number, name in enumerate(inputs):
            if (marked := mark(node, (node.name, number), nodes[name])) != name:
                inputs[number] = given.setdefault(node.name, {})[name] = marked
            else:  # A layer's bookkeeping reads what its op was given.
                inputs[number] = given.get(node.origin, {}).get(name, name)
        nodes[node.name] = node._replace(inputs=tuple(inputs))
        results[node.name] = mark(node, node.name, node)
    warnings = tuple(
        f"markers entry {place!r} matches no floating-point result or input of an op. "
        "print(graph.explain(...)) lists the names."
        for place in colors
        if place not in places.values()
    )
    return Marked(program.with_nodes(nodes.values()), places, warnings)
