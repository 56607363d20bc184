"""Adds delayed scaling's amaxes and scales to a training step's report.

The step computes both anyway. So they are reported on every call, and no spike is missed.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.compiler.compilation import Compilation
from amptutor.formats.dtypes import TensorType, float32
from amptutor.ir.op import Op
from amptutor.ir.program import Node, Program
from amptutor.ops import quantizing
from amptutor.ops.scaling import delayed_multiplier

AMAX, SCALE = "amax/", "delayed_scale/"  # In a program's report, before a quantization's name.

_AMAX = Op("amax", quantizing.amax_of, dtype=lambda call: float32, never_cast=("x",))
_SCALE = Op("delayed_scale", delayed_multiplier)


class DelayedOperand(NamedTuple):
    node: Node
    tensor: str  # such as "model.fc1/linear_0/input"; all its micro-batches have one name
    largest: float  # of its format


def delayed_operands(program: Program) -> list[DelayedOperand]:
    """A tensor that is quantized alike for both of its matmuls counts once."""
    found: dict[object, DelayedOperand] = {}
    for node in program.nodes:
        if node.is_inserted_quantization and "history" in node.roles and node.type.size:
            attributes: dict[str, Any] = dict(node.attributes)
            layer, elements = (
                re.sub(r"#\d+$", "", node.origin or ""),
                attributes["quantizer"].elements,
            )
            tensor = f"{layer}/{OPERANDS[attributes['operand']].tensor}"
            found.setdefault(
                (node.inputs, elements), DelayedOperand(node, tensor, elements.largest)
            )
    return list(found.values())


def _reporting(op: Op, quantization: Node, role: str, **attributes: Any) -> Node:
    return Node(
        name=f"{quantization.name}:{op.name}",
        op=op.name,
        type=TensorType((), float32),
        inputs=(quantization.inputs[quantization.roles.index(role)],),
        definition=op,
        roles=(role,),
        attributes=tuple(attributes.items()),
        module="histories",
        phase="update",
    )


def report_amaxes(step: Compilation) -> Compilation:
    chosen = {operand.node.name for operand in delayed_operands(step.program)}
    nodes, report = [], dict(step.program.report)
    for node in step.program.nodes:
        nodes.append(node)
        if node.name in chosen:
            given: dict[str, Any] = dict(node.attributes)
            rule = {"elements": given["quantizer"].elements, "margin": given["margin"]}
            amax, scale = _reporting(_AMAX, node, "x"), _reporting(_SCALE, node, "history", **rule)
            nodes += [amax, scale]
            report |= {AMAX + node.name: amax.name, SCALE + node.name: scale.name}
    return replace(step, program=replace(step.program, nodes=tuple(nodes), report=report))
