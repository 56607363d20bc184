"""Counts the bytes of a compiled step, with and without AMP."""

from amptutor.amp.recipes.recipe import Recipe
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.recipe import layer_recipes
from amptutor.formats.dtypes import float16, float32
from amptutor.inspection.recipe_bytes import amax_histories, quantized_copies
from amptutor.ir.op import Trait
from amptutor.ir.program import PARAMETER, Node, Program
from amptutor.observe.cost import Bytes, Cost
from amptutor.optim.update_rule import slot_type

# What a linear layer keeps for the gradient of each of its inputs.
_KEPT_OPERANDS = {"x": "weight_for_grad_input", "weight": "input_for_grad_weight"}


def _size(node: Node) -> int:
    return node.type.size * node.dtype.itemsize


def _owners(program: Program) -> dict[str, Node]:
    owners: dict[str, Node] = {}
    for node in program.nodes:
        owners[node.name] = owners[node.inputs[0]] if node.has(Trait.VIEW | Trait.ALIAS) else node
    return owners


def _kept_for_backward(
    program: Program, owners: dict[str, Node], recipes: dict[str, Recipe]
) -> set[str]:
    """In their own dtypes. A recipe keeps quantized copies in their place."""
    kept = set()
    has_gradient = set(program.losses)
    for node in reversed(program.nodes):
        if node.name not in has_gradient or node.definition is None or not node.requires_grad:
            continue
        values = [*zip(node.roles, node.inputs, strict=True), ("result", node.name)]
        for role, name in values[:-1]:
            if program.by_name[name].requires_grad and role in node.definition.gradients:
                has_gradient.add(name)
                needs = node.definition.gradient_ops[role].needs
                recipe = recipes.get(node.name)
                if recipe and role in _KEPT_OPERANDS and getattr(recipe, _KEPT_OPERANDS[role]):
                    continue
                kept |= {owners[value].name for key, value in values if key in needs}
    return kept


def _most_alive(program: Program, owners: dict[str, Node], counted: set[str]) -> int:
    last_use = {owners[name].name: node.name for node in program.nodes for name in node.inputs}
    for name in program.outputs:
        last_use.pop(owners[name].name, None)  # Several outputs may view one value.
    alive = most = 0
    for node in program.nodes:
        alive += _size(node) * (node.name in counted)
        most = max(most, alive)
        sources = {owners[name].name for name in node.inputs} & counted
        alive -= sum(_size(owners[name]) for name in sources if last_use.get(name) == node.name)
    return most


def _count(program: Program, compilation: Compilation, recipes: dict[str, Recipe]) -> Bytes:
    setup, owners = compilation.setup, _owners(program)
    casts = [node for node in program.nodes if node.is_inserted_cast]
    copies = {node.name for node in casts if owners[node.inputs[0]].op == PARAMETER}
    computed = {n.name for n in owners.values() if n.op == "input" or n.definition} - copies
    trained = resume(compilation, "differentiate").program.gradients
    kept = _kept_for_backward(program, owners, recipes) if setup.optimizers else set()
    step = resume(compilation, "quantize").stages["quantized"] if recipes else program
    quantized = quantized_copies(step)
    weights = [copy for copy in quantized if copy.is_weight]
    inputs = [copy for copy in quantized if copy.operand == "input_for_grad_weight"]
    # A half weight that only a quantizer reads is never stored.
    passing = {
        name
        for name in copies - kept
        if all(
            getattr(recipes.get(c), "weight", None) and program.by_name[c].inputs[1] == name
            for c in program.consumers[name]
        )
    }
    if setup.optimizers:
        activations = sum(_size(owners[n]) for n in kept & computed)
        activations += sum(copy.elements for copy in inputs)
    else:
        activations = _most_alive(program, owners, computed)
    # Weights are cast once in a step, and all else once for each micro-batch.
    micro_batches = setup.accumulation_steps if trained else 1
    cast_traffic = sum(
        (_size(node) + _size(program.by_name[node.inputs[0]]))
        * (2 if trained and node.requires_grad else 1)  # Its gradient is cast back.
        * (1 if node.name in copies else micro_batches)
        for node in casts
    )
    quantizer_traffic = sum(
        (_size(copy.source) + copy.elements + copy.scales)
        * (1 if copy.is_weight else micro_batches)
        for copy in quantized
    )
    tensors = {compilation.bindings.tensors[name] for name in trained}
    return Bytes(
        masters=sum(_size(node) for node in program.nodes if node.op == PARAMETER),
        half_copies=sum(_size(owners[name]) for name in copies - passing)
        + sum(copy.elements for copy in weights),
        activations=activations,
        gradients=sum(_size(program.by_name[name]) for name in trained),
        optimizer_state=sum(
            parameter.numel() * slot_type(parameter, slot).dtype.itemsize
            for optimizer in setup.optimizers
            for group in optimizer.groups
            for slot in group.slots
            for parameter in group.params
            if slot != "step" and parameter in tensors
        ),
        cast=cast_traffic + quantizer_traffic,
        scales=sum(copy.scales for copy in weights + inputs)
        + sum(map(_size, amax_histories(step))),
    )


def estimate_cost(compilation: Compilation) -> Cost:
    plain, setup = compilation.stages["pruned"], compilation.setup
    asked = (node.region.dtype for node in plain.nodes if node.region and node.region.dtype)
    dtype = setup.amp_dtype or next(asked, float16)
    recipes = layer_recipes(plain, setup.recipe)
    half = setup.amp_dtype if recipes else dtype
    variants = (compilation.at("prune", amp_dtype=each) for each in (None, half))
    wide, narrow = (resume(variant, "remove_markers").program for variant in variants)
    names = " and ".join(dict.fromkeys(recipe.name for recipe in recipes.values()))
    sides = _count(wide, compilation, {}), _count(narrow, compilation, recipes)
    return Cost(*sides, half or float32, names or None)
