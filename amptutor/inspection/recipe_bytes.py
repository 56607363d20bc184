"""What a recipe's operands would take on hardware that stores them in their own formats."""

import math
from typing import NamedTuple

from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.formats.quantizer import depends_on_axis, stored_bytes
from amptutor.ir.op import Trait
from amptutor.ir.program import Node, Program
from amptutor.ops import quantizing


class Copy(NamedTuple):
    """One quantized copy of a tensor, and its bytes."""

    operand: str
    source: Node
    elements: int
    scales: int

    @property
    def is_weight(self) -> bool:
        return OPERANDS[self.operand].tensor == "weight"


def quantized_copies(program: Program) -> list[Copy]:
    """Of the stage "quantized". Matmuls that quantize a tensor alike share one copy."""
    copies: dict[object, Copy] = {}
    for node in program.nodes:
        settings = dict(node.attributes)
        if not node.has(Trait.QUANTIZES) or "operand" not in settings:
            continue
        quantizer, axis = settings["quantizer"], settings["axis"]
        source = program.by_name[node.inputs[0]]
        if is_rotated := source.definition is quantizing.rotate:
            source = program.by_name[source.inputs[0]]
        rows, columns = math.prod(node.shape[:-1]), node.shape[-1]
        across, summed = (rows, columns) if axis == 1 else (columns, rows)
        key = (source.name, quantizer, axis if depends_on_axis(quantizer) else None, is_rotated)
        # The later operand names a shared copy, since the backward pass keeps it.
        copies[key] = Copy(settings["operand"], source, *stored_bytes(quantizer, across, summed))
    return list(copies.values())


def amax_histories(program: Program) -> list[Node]:
    return [node for node in program.nodes if node.definition is quantizing.record_amax]
