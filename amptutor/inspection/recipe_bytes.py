"""What a recipe's operands would take on hardware that stores them in their own formats."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from amptutor.amp.recipes.recipe import OPERANDS, Recipe
from amptutor.formats.quantizer import depends_on_axis, stored_bytes
from amptutor.ir.program import Node, Program


class Copy(NamedTuple):
    """One quantized copy of a tensor."""

    operand: str
    source: Node  # for a gradient, the layer's output, which has its shape
    elements: int
    scales: int


def quantized_copies(
    program: Program, recipes: Mapping[str, Recipe], *, trains: bool
) -> list[Copy]:
    """Of a forward graph. Matmuls that quantize a tensor alike share one copy."""
    copies: dict[object, Copy] = {}
    for name, recipe in recipes.items():
        layer = program.by_name[name]
        x, weight = (program.by_name[each] for each in layer.inputs[:2])
        runs = {"output": True, "grad_input": x.requires_grad, "grad_weight": weight.requires_grad}
        for operand, (matmul, tensor, axis) in OPERANDS.items():
            quantizer = getattr(recipe, operand)
            is_reached = matmul == "output" or (trains and layer.requires_grad)
            if quantizer is None or not (runs[matmul] and is_reached):
                continue
            source = {"input": x, "weight": weight, "grad_output": layer}[tensor]
            matrix = (math.prod(source.shape[:-1]), source.shape[-1])
            is_rotated = recipe.hadamard and matmul == "grad_weight"
            layout = axis if depends_on_axis(quantizer) else None
            key = (source.name, tensor, quantizer, layout, is_rotated)
            # The later operand names a shared copy, since the backward pass keeps it.
            copies[key] = Copy(
                operand, source, *stored_bytes(quantizer, *matrix[:: 1 if axis else -1])
            )
    return list(copies.values())


def history_bytes(recipes: Mapping[str, Recipe], *, trains: bool) -> int:
    return sum(
        4
        * recipe.history_length
        * len(
            {
                tensor
                for operand, (matmul, tensor, _) in OPERANDS.items()
                if getattr(getattr(recipe, operand), "scale", None) == "delayed"
                if trains or matmul == "output"
            }
        )
        for recipe in recipes.values()
    )
