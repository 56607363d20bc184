"""What the explorer says about one card: its facts, its reason, and the path to its cause."""

from collections import Counter
from pathlib import PurePath
from typing import Any

from amptutor.ir.decisions import colored_inputs
from amptutor.ir.program import Node
from amptutor.observe.steps import ObservedStep
from amptutor.support.source import Source, cell_name
from amptutor.support.tables import counted
from amptutor.viz.hierarchy import Hierarchy
from amptutor.viz.scene import Card, conversion, forward_name, printable, shape_text

_CANDIDATES, _HALF = 3, 4  # The numbers of two sweeps.


def place_of(source: Source) -> str:
    return f"{cell_name(source.file) or PurePath(source.file).name}, line {source.line}"


def path_to_cause(name: str, step: ObservedStep) -> list[str]:
    """The ops through which an op got its color, itself included, in the order of the program.

    An op between two white ops owes its color to both, so the path leads to either side.
    """
    coloring, program = step.coloring, step.uncast
    decisions, path = coloring.decisions, [name]
    while path[-1] in decisions and (cause := decisions[path[-1]].cause):
        path.append(cause)
    if coloring.sweeps and decisions[name].sweep in (_HALF, None):
        candidates, current = set(coloring.sweeps[_CANDIDATES - 1].added), name
        while current in candidates and decisions[current].treated_as != "white":
            current = next(
                consumer
                for consumer in program.consumers[current]
                if consumer in candidates
                and current in colored_inputs(program.by_name[consumer], program)
            )
            path.append(current)
    members = set(path)
    return [node.name for node in program.nodes if node.name in members]


def _inputs(node: Node, hierarchy: Hierarchy) -> list[tuple[str, str]]:
    facts = []
    for role, name in zip(node.roles, node.inputs, strict=True):
        value, casts = hierarchy.trace_back(name)
        facts.append((role, f"{conversion(value, casts)}, {shape_text(value.shape)}"))
    return facts


def _result(node: Node) -> str:
    return f"{node.dtype}, {shape_text(node.shape)}"


def describe(card: Card, hierarchy: Hierarchy, step: ObservedStep) -> dict[str, Any]:
    """`op` is the forward op that decides this card's precision, if there is one."""
    details: dict[str, Any] = {"title": card.item.label, "facts": [], "reason": "", "op": None}
    coloring = step.coloring
    if card.kind == "folded":
        dtypes = Counter(str(node.dtype) for node in card.nodes)
        details["facts"] = [(dtype, counted(n, "op")) for dtype, n in dtypes.most_common()]
        details["facts"].append(("casts inside", f"{len(card.hidden_casts):,}"))
    elif card.kind == "value":
        details["facts"] = [("value", _result(node)) for node in card.nodes]
        if card.item.phase == "forward":
            details["reason"] = "Inputs and outputs keep the dtype that they have without AMP."
    elif card.kind == "gradient":
        origin = hierarchy.program.by_name[card.nodes[0].origin or ""]
        details |= {
            "title": f"The gradient of {origin.name}",
            "facts": [(node.op, _result(node)) for node in card.nodes],
            "reason": "Gradients are not colored. Each has the dtype of the value that it belongs "
            "to, and the gradient of a cast is the opposite cast.",
            "op": forward_name(origin, coloring),
        }
    else:
        node = card.nodes[0]
        facts = [*_inputs(node, hierarchy), ("result", _result(node))]
        details |= {"title": node.name, "facts": facts, "op": forward_name(node, coloring)}
        details["reason"] = "The engine added this op, and AMP does not color it."
        if card.note:
            details["reason"] += f" It stands for {len(card.nodes):,} ops, {card.note}."

    details["quantizations"] = [(each.operand, each.explanation) for each in card.quantizations]
    if details["op"] not in coloring.decisions:
        return details | {"op": None, "path": []}
    decision = coloring.decisions[details["op"]]
    source = step.uncast.by_name[details["op"]].source
    treated = f", treated as {decision.treated_as}" * (decision.treated_as != decision.op_class)
    if card.kind == "op":
        details["facts"].insert(0, ("class", decision.op_class + treated))
        details["reason"] = decision.reason
    if source is not None:
        place, code = place_of(source), printable(source.code)
        details["source"] = {"place": place, "file": str(source), "code": code}
    return details | {"path": path_to_cause(details["op"], step)}
