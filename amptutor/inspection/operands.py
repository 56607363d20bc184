"""The operands of each linear layer's three matmuls, as a graph's next step would compute them."""

from dataclasses import replace

from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.compiler.pipeline import resume
from amptutor.compiler.recipe import layer_operands, layer_recipes
from amptutor.compiler.replaying import run_node
from amptutor.compiler.setup import SEED, STEP
from amptutor.frontend import Tensor, conversion, creation, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.ir.program import INPUT, Program, drop_dead_nodes
from amptutor.observe.blocks import LayerOperand, as_matrix
from amptutor.observe.sources import Arguments
from amptutor.runtime.inputs import read_arguments
from amptutor.runtime.members import Members, backend_of


def capture_operands(members: Members, seed: int, call: Arguments) -> list[LayerOperand]:
    """Runs the step op by op, in its own dtypes and with no recipe. It changes no state.

    With gradient accumulation, this is the first micro-batch.
    """
    signature, data = read_arguments(*call)
    setup, backend = members.setup, members.backend() or backend_of(data)
    step = resume(members.trace(signature, backend)[0], "differentiate")
    operands = layer_operands(step.program)
    wanted = tuple(dict.fromkeys(operands.values()))
    program = drop_dead_nodes(Program(step.program.nodes, outputs=wanted))

    parts = setup.accumulation_steps if setup.optimizers else 1
    leaves = dict(step.bindings.tensors)
    leaves |= {SEED: creation.tensor(seed), STEP: setup.counters.calls * parts}
    inputs = [node for node in program.nodes if node.op == INPUT]
    for node, given in zip(inputs, map(conversion.as_tensor, data), strict=True):
        leaves[node.name] = given[: node.shape[0]] if node.shape else given
    values: dict[str, Tensor] = {}
    with no_grad(), tracing.outside_regions():
        for node in program.nodes:
            is_leaf = node.definition is None
            value = leaves[node.name].to(backend.device) if is_leaf else run_node(node, values)
            values[node.name] = value.detach()
        matrices = {name: as_matrix(values[name].float().numpy()) for name in wanted}

    recipes, found = layer_recipes(step.program, setup.recipe), []
    for (layer, name), node_name in operands.items():
        tensor = OPERANDS[name].tensor
        operand = LayerOperand(matrices[node_name], name, layer, recipes.get(layer))
        if (history := members.histories.get(f"{layer}/{tensor}")) is not None:
            operand = replace(operand, history=history.numpy().copy())
        if tensor == "grad_output" and members.scaler is not None:
            operand = replace(operand, loss_scale=members.scaler.get_scale())
        found.append(operand)
    return [operand for operand in found if operand.matrix.size]
