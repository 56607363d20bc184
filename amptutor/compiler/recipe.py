"""Applies a recipe: puts a quantization on both operands of each linear layer's three matmuls.

It comes after differentiation, since the backward pass has quantizers of its own. The narrow
formats take no part in the coloring: a layer's results keep the dtype that they were given.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from amptutor.amp.policy import paths_of
from amptutor.amp.recipes.operands import WIDE_LINEAR, LayerCall, second_order_message
from amptutor.amp.recipes.recipe import (
    Recipe,
    excluding_entries,
    no_effect_message,
    unmatched_message,
)
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.replaying import replay, run_node
from amptutor.formats.dtypes import TensorType, float32
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.dispatch import apply, dispatch
from amptutor.frontend.tracing import NodeMetadata, Trace
from amptutor.ir.program import STATE, Node, Program
from amptutor.ops import quantizing
from amptutor.ops.linear_algebra import linear
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

_FIRST_STREAM = 1 << 31  # Of a rank's random streams, those below are the forward pass's.
_GRADIENTS = {role: gradient.op for role, gradient in linear.gradient_ops.items()}
# For each of the three matmuls, the recipe's name for the operand in each role.
_OPERANDS = {
    linear: {"x": "input", "weight": "weight"},
    _GRADIENTS["x"]: {"grad": "grad_output", "weight": "weight_for_grad_input"},
    _GRADIENTS["weight"]: {"grad": "grad_output_for_grad_weight", "x": "input_for_grad_weight"},
}
_SECOND_ORDER = {op.gradient_ops["grad"].op for op in _GRADIENTS.values()}


class HistorySlot(Tensor):
    """Stands for the amax history of delayed scaling, which is made when a step is loaded."""

    __slots__ = ("key",)

    def __init__(self, key: str, length: int, trace: Trace) -> None:
        self._set_up(TensorType((length,), float32), trace.bindings.backend, None)
        self._is_state, self.key = True, key


def linear_layers(program: Program) -> list[Node]:
    return [node for node in program.nodes if node.definition is linear and node.is_user_op]


def _recipe_asked_for(layer: Node, recipe: Recipe | None) -> Recipe | None:
    asked: Recipe | None = dict(layer.attributes).get("recipe", recipe)
    return asked


def layer_recipes(program: Program, recipe: Recipe | None) -> dict[str, Recipe]:
    """By the name of each layer that is quantized. `use_recipe` overrides the graph's `recipe`."""
    return {
        layer.name: asked
        for layer in linear_layers(program)
        if (asked := _recipe_asked_for(layer, recipe))
        if not excluding_entries(asked, paths_of(layer))
    }


def recipe_warnings(program: Program, recipe: Recipe | None) -> list[str]:
    """For settings that have no effect on this forward graph."""
    layers, recipes = linear_layers(program), layer_recipes(program, recipe)
    unmatched = (
        entry
        for asked in dict.fromkeys(_recipe_asked_for(layer, recipe) for layer in layers)
        for entry in (asked.exclude if asked else ())
        if not any(entry in excluding_entries(asked, paths_of(n)) for n in layers if asked)
    )
    warnings = [unmatched_message(entry, (n.module for n in layers)) for entry in unmatched]
    quantized = [(each, program.by_name[name].dtype) for name, each in recipes.items()]
    if (recipe or recipes) and (message := no_effect_message(quantized)):
        warnings.append(message)
    return warnings


def operands_by_role(node: Node) -> Mapping[str, str]:
    """The recipe's names for a matmul's inputs, before this pass or after it. Empty for others."""
    op = linear if node.definition is WIDE_LINEAR else node.definition
    return _OPERANDS.get(op, {}) if op else {}


def apply_recipe(compilation: Compilation) -> Compilation:
    program, bindings = compilation.program, compilation.bindings
    trace = Trace(replace(bindings, first_stream=bindings.first_stream + _FIRST_STREAM))

    def history_of(layer: str, length: int, tensor: str, x: Tensor) -> Tensor:
        slot = HistorySlot(f"{layer}/{tensor}", length, trace)
        trace.known[slot] = (f"{slot.key}_history", STATE)
        return slot

    layers = {
        name: LayerCall(recipe, partial(history_of, name, recipe.history_length))
        for name, recipe in layer_recipes(program, compilation.setup.recipe).items()
    }

    def run(node: Node, values: Mapping[str, Tensor]) -> Tensor:
        owner = node.origin or node.name
        if node.definition in _SECOND_ORDER and (first := program.by_name[owner].origin) in layers:
            raise GraphError(second_order_message(first or owner) + locate(node.source))
        if owner not in layers or node.definition not in _OPERANDS:
            return run_node(node, values)
        inputs = [values[name] for name in node.inputs]
        for position, role in enumerate(node.roles):
            if operand := _OPERANDS[node.definition].get(role):
                names = NodeMetadata(node.phase, owner, node.source, node.region)
                with trace.inside(node.module, names):
                    inputs[position] = layers[owner].operand(operand, inputs[position])
        if node.definition is linear:
            attributes = tuple(pair for pair in node.attributes if pair[0] != "recipe")
            return dispatch(WIDE_LINEAR, node.roles, inputs, (*attributes, ("dtype", node.dtype)))
        return dispatch(node.definition, node.roles, inputs, node.attributes)

    with tracing.active(trace):
        values = replay(trace, program, {}, run=run)
        for name, layer in layers.items():
            with trace.on_behalf_of(program.by_name[name], "update"):
                for history, x in layer.measured.values():
                    trace.write(history, apply(quantizing.record_amax, x=x, history=history))
        result = trace.program(
            outputs=[values[name] for name in program.outputs],
            losses=[values[name] for name in program.losses],
            gradients={name: values[value] for name, value in program.gradients.items()},
            updates={name: values[new] for name, new in program.updates.items()} | trace.updates,
        )
    return compilation.retraced(trace, result)
