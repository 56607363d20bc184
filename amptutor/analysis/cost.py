"""What a step holds and casts, in logical bytes: two for a half value, as on a GPU."""

from dataclasses import dataclass

from amptutor.amp.casts import insert_casts, remove_markers
from amptutor.amp.coloring import color
from amptutor.compiler.pipeline import Compilation
from amptutor.compiler.stage import format_table
from amptutor.core.dtypes import DType, float16
from amptutor.core.program import OUTPUT, PARAMETER, Node, Program

# Their results are other ways to look at their input's memory.
_VIEWS = {"reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "expand", "slice"}
_VIEWS |= {"detach", OUTPUT}


@dataclass(frozen=True)
class Bytes:
    masters: int  # the parameters themselves
    half_copies: int  # of parameters
    activations: int  # kept for the backward pass; for inference, the most that are alive at once
    gradients: int  # of parameters
    optimizer_state: int
    cast: int  # read and written by AMP's casts in one step, both ways. It is traffic, not memory.

    @property
    def total(self) -> int:
        held = (self.masters, self.half_copies, self.activations, self.gradients)
        return sum(held) + self.optimizer_state


@dataclass(frozen=True)
class Cost:
    """Printing it gives a table. For a graph with AMP off, `dtype` is what it might use."""

    without_amp: Bytes
    with_amp: Bytes
    dtype: DType

    def __repr__(self) -> str:
        fields = ("masters", "half_copies", "activations", "gradients", "optimizer_state", "total")
        labels = {name: name.replace("_", " ") for name in fields} | {"cast": "cast in each step"}
        largest = max(self.without_amp.total, self.with_amp.total)
        unit, size = ("MiB", 2**20) if largest >= 2**23 else ("KiB", 2**10)
        rows = [
            (
                label,
                *(
                    f"{getattr(side, name) / size:11,.1f}"
                    for side in (self.without_amp, self.with_amp)
                ),
            )
            for name, label in labels.items()
        ]
        return format_table((unit, "without AMP", f"with {self.dtype}"), rows)


def _size(node: Node) -> int:
    return node.type.size * node.dtype.itemsize


def _owners(program: Program) -> dict[str, Node]:
    owners: dict[str, Node] = {}
    for node in program.nodes:
        owners[node.name] = owners[node.inputs[0]] if node.op in _VIEWS else node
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
    trained = compilation.stages["train_step"].gradients if setup.optimizations else {}
    if setup.optimizations:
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
            for optimizer, _ in setup.optimizations
            for group in optimizer.param_groups
            for slot in optimizer._slots(group.settings)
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
    mixed = insert_casts(plain, color(plain, setup.policy, dtype))
    without_amp, with_amp = (_count(remove_markers(p), compilation) for p in (plain, mixed))
    return Cost(without_amp, with_amp, dtype)
