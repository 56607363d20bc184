"""The operands of each linear layer's three matmuls, as a graph's next step would compute them."""

from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.compiler.recipe import layer_recipes
from amptutor.inspection.replay import GraphReplayer
from amptutor.observe.blocks import LayerOperand
from amptutor.observe.sources import Arguments
from amptutor.runtime.members import Members


def capture_operands(members: Members, seed: int, call: Arguments) -> list[LayerOperand]:
    """Replays the step with AMP off and no recipe. It changes no state.

    With gradient accumulation, this is the first micro-batch.
    """
    replayer = GraphReplayer(members, seed, [call])
    batch, own = replayer.batches[0], replayer.settings
    recipes = layer_recipes(replayer.step(batch, own).forward, own.recipe)
    found = []
    for layer in replayer.operands(batch, own.without_recipes()._replace(dtype=None)):
        op = layer.paths[0]
        for name, (matmul, tensor, _) in OPERANDS.items():
            if matmul in layer.matmuls and layer.tensors[tensor].size:
                kept = members.histories.get(f"{op}/{tensor}")
                history = None if kept is None else kept.numpy().copy()
                scale = own.scale if tensor == "grad_output" else 1.0
                matrix = layer.tensors[tensor]
                found.append(LayerOperand(matrix, name, op, recipes.get(op), history, scale))
    return found
