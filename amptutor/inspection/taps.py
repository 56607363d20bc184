"""Makes a replay hand back what each linear layer was given, in place of its comparisons."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from amptutor.amp.policy import paths_of
from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.recipe import layer_recipes, linear_layers, operands_by_role
from amptutor.compiler.setup import SCALE, SEED, STEP
from amptutor.formats.dtypes import HostArray
from amptutor.ir.program import INPUT, Program, drop_dead_nodes
from amptutor.observe.operands import LayerOperands, layer_names
from amptutor.ops import quantizing

_INSERTED = (quantizing.quantize, quantizing.rotate)


class Taps(NamedTuple):
    """The nodes that hold one layer's tensors and histories."""

    layer: LayerOperands  # with no values yet
    tensors: dict[str, str]
    histories: dict[str, str]

    def filled(self, values: Mapping[str, HostArray]) -> LayerOperands:
        return replace(
            self.layer,
            tensors={tensor: values[name] for tensor, name in self.tensors.items()},
            histories={operand: values[name].ravel() for operand, name in self.histories.items()},
        )


def overriding_recipes(program: Program) -> Program:
    """With each layer under the graph's recipe, even where `use_recipe` asks for another."""
    layers = {layer.name for layer in linear_layers(program)}
    nodes = (
        node._replace(attributes=tuple(a for a in node.attributes if a[0] != "recipe" or not a[1]))
        if node.name in layers
        else node
        for node in program.nodes
    )
    return replace(program, nodes=tuple(nodes))


def _taps(step: Compilation) -> list[Taps]:
    forward, nodes = step.at("remove_markers").program, step.program.by_name
    recipes = layer_recipes(forward, step.setup.recipe)
    layers = linear_layers(forward)
    paths = [paths_of(layer) for layer in layers]
    taps = {
        layer.name: Taps(LayerOperands(name, each, {}, (), recipes.get(layer.name)), {}, {})
        for layer, name, each in zip(layers, layer_names(paths), paths, strict=True)
    }
    for node in step.program.nodes:
        owner = node.origin or node.name
        if owner not in taps or not (operands := operands_by_role(node)):
            continue
        layer, tensors, histories = taps[owner]
        for role, operand in operands.items():
            source = nodes[node.inputs[node.roles.index(role)]]
            while source.origin == owner and source.definition in _INSERTED:
                if "history" in source.roles:
                    histories[operand] = source.inputs[source.roles.index("history")]
                source = nodes[source.inputs[0]]
            tensors[OPERANDS[operand].tensor] = source.name
        matmuls = tuple(dict.fromkeys([*layer.matmuls, OPERANDS[operand].matmul]))
        taps[owner] = Taps(replace(layer, matmuls=matmuls), tensors, histories)
    return [each for each in taps.values() if each.tensors]


def tapped(step: Compilation) -> tuple[Compilation, list[Taps]]:
    """`step` is a replay at the stage "drop_updates". The result's outputs are the taps' nodes."""
    taps = _taps(step)
    names = (name for each in taps for name in (*each.tensors.values(), *each.histories.values()))
    fed = (SEED, STEP, SCALE)
    nodes = tuple(n._replace(op=INPUT) if n.name in fed else n for n in step.program.nodes)
    program = drop_dead_nodes(Program(nodes, outputs=tuple(dict.fromkeys(names))))
    return resume(replace(step, program=program, stage="add_reference", earlier=step)), taps
