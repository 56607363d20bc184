"""Counts the bytes of a compiled step, with and without AMP."""

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.formats.dtypes import float16
from amptutor.ir.op import Trait
from amptutor.ir.program import PARAMETER, Node, Program
from amptutor.observe.cost import Bytes, Cost


def _size(node: Node) -> int:
    return node.type.size * node.dtype.itemsize


def _owners(program: Program) -> dict[str, Node]:
    owners: dict[str, Node] = {}
    for node in program.nodes:
        owners[node.name] = owners[node.inputs[0]] if node.has(Trait.VIEW | Trait.ALIAS) else node
    return owners


def _kept_for_backward(program: Program, owners: dict[str, Node]) -> set[str]:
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


def _count(program: Program, compilation: Compilation) -> Bytes:
    setup, owners = compilation.setup, _owners(program)
    casts = [node for node in program.nodes if node.is_inserted_cast]
    copies = {node.name for node in casts if owners[node.inputs[0]].op == PARAMETER}
    computed = {n.name for n in owners.values() if n.op == "input" or n.definition} - copies
    trained = resume(compilation, "differentiate").program.gradients
    if setup.optimizers:
        activations = sum(_size(owners[n]) for n in _kept_for_backward(program, owners) & computed)
    else:
        activations = _most_alive(program, owners, computed)
    tensors = {compilation.bindings.tensors[name] for name in trained}
    return Bytes(
        masters=sum(_size(node) for node in program.nodes if node.op == PARAMETER),
        half_copies=sum(_size(owners[name]) for name in copies),
        activations=activations,
        gradients=sum(_size(program.by_name[name]) for name in trained),
        optimizer_state=sum(
            parameter.numel() * parameter.dtype.compute.itemsize
            for optimizer in setup.optimizers
            for group in optimizer.groups
            for slot in group.slots
            for parameter in group.params
            if slot != "step" and parameter in tensors
        ),
        cast=sum(
            (_size(node) + _size(program.by_name[node.inputs[0]]))
            * (2 if trained and node.requires_grad else 1)
            * (setup.accumulation_steps if trained and node.name not in copies else 1)
            for node in casts
        ),
    )


def estimate_cost(compilation: Compilation) -> Cost:
    plain, setup = compilation.stages["pruned"], compilation.setup
    asked = (node.region.dtype for node in plain.nodes if node.region and node.region.dtype)
    dtype = setup.amp_dtype or next(asked, float16)
    variants = (compilation.at("prune", amp_dtype=half) for half in (None, dtype))
    forward = (resume(variant, "remove_markers").program for variant in variants)
    without_amp, with_amp = (_count(program, compilation) for program in forward)
    return Cost(without_amp, with_amp, dtype)
