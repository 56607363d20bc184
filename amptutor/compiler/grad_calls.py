"""Replaces the placeholders of `autograd.grad` by gradient ops, once the casts are in.

So each gradient op has the precision of its forward op, as in the backward pass. Yet they belong
to the forward pass: the loss may depend on them, and is differentiated through them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from amptutor.amp.scaler import SCALE_NODE
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.replaying import FunctionTaping, replay, uncast
from amptutor.compiler.setup import Setup
from amptutor.frontend import Tensor, autodiff, tracing
from amptutor.frontend.backward import GRAD_PLACEHOLDER
from amptutor.frontend.creation import zeros
from amptutor.frontend.dispatch import apply
from amptutor.frontend.function_tracing import traced_backward
from amptutor.frontend.tracing import NodeMetadata, Trace
from amptutor.ir.op import Op, Trait
from amptutor.ir.program import Node, Program, drop_dead_nodes
from amptutor.support.errors import GraphError

SCOPE = "autograd"  # Before the module path of each gradient op.
# What is left of a placeholder. It keeps the name by which the coloring knows it, and it keeps the
# outputs, which their gradient need not read, from being pruned.
_RESULT = Op(
    GRAD_PLACEHOLDER.name,
    lambda x, tensors: x,
    {"x": lambda grad: grad},
    dtype=GRAD_PLACEHOLDER.dtype,
    never_cast=("tensors",),
    traits=Trait.ALIAS,
)
_REASON = (
    "autograd.grad is not colored. Each of its gradient ops has the precision of the forward op "
    "that it belongs to."
)


def without_idle_casts(program: Program) -> Program:
    """Gradients read values as they were colored, not copies made for a placeholder's sake."""

    def rewired(node: Node) -> Node:
        first, *others = node.inputs
        return node._replace(inputs=(first, *(uncast(program, name).name for name in others)))

    changed = {
        node.name: rewired(node)
        for node in program.nodes
        if node.definition is GRAD_PLACEHOLDER or traced_backward(node)
    }
    nodes = (changed.get(node.name, node) for node in program.nodes)
    return drop_dead_nodes(program.with_nodes(nodes)) if changed else program


def expand_grad_calls(compilation: Compilation) -> Compilation:
    _check_scaler(compilation)
    program = compilation.program
    names = [node.name for node in program.nodes if node.definition is GRAD_PLACEHOLDER]
    if not names:
        return compilation
    trace = Trace(compilation.bindings)
    with tracing.active(trace):
        values = replay(trace, program, {}, run=_Expansion(trace, program, compilation.setup))
        expanded = trace.program(
            outputs=[values[name] for name in program.outputs],
            losses=[values[name] for name in program.losses],
            updates={name: values[new] for name, new in program.updates.items()},
        )
    # As for any cast of AMP's, the origin is what it converts.
    expanded = expanded.with_nodes(
        node._replace(origin=node.inputs[0]) if node.is_inserted_cast else node
        for node in expanded.nodes
    )
    decisions = dict(compilation.coloring.decisions)
    decisions |= {name: decisions[name]._replace(reason=_REASON) for name in names}
    return replace(
        compilation.retraced(trace, expanded),
        coloring=replace(compilation.coloring, decisions=decisions),
        warnings=(*compilation.warnings, *dict.fromkeys(trace.warnings)),
    )


def _check_scaler(compilation: Compilation) -> None:
    scaling = compilation.setup.scaling
    for tensor, (name, _) in compilation.bindings.known.items():
        is_foreign = name == SCALE_NODE and (scaling is None or tensor is not scaling.scale)
        if is_foreign and compilation.setup.optimizers:
            raise GraphError(
                "build uses a scaler that is not this graph's, so its scale would never change and "
                "no overflow would be skipped. Pass it to set_grad_scaler in __init__."
            )


class _Expansion:
    """Runs nodes. The first placeholder of a call walks back for all of them."""

    def __init__(self, trace: Trace, program: Program, setup: Setup) -> None:
        self._trace, self._program = trace, program
        self._run = FunctionTaping(trace, program, setup)
        self._requests: dict[object, list[Node]] = defaultdict(list)
        self._found: dict[str, Tensor] = {}
        for node in program.nodes:
            if node.definition is GRAD_PLACEHOLDER:
                self._requests[node.attributes].append(node)

    def __call__(self, node: Node, values: Mapping[str, Tensor]) -> Tensor:
        if node.definition is not GRAD_PLACEHOLDER:
            return self._run(node, values)
        given = [values[name] for name in node.inputs[1:]]
        roots, seeds = given[: len(given) // 2], given[len(given) // 2 :]
        with self._trace.inside(SCOPE, NodeMetadata("forward", roots[0]._name, node.source)):
            if node.name not in self._found:
                self._walk(self._requests[node.attributes], roots, seeds, values)
            gradient = self._found[node.name].to(node.dtype)
        return apply(_RESULT, x=gradient, tensors=roots)

    def _walk(
        self,
        placeholders: list[Node],
        roots: list[Tensor],
        seeds: list[Tensor],
        values: Mapping[str, Tensor],
    ) -> None:
        wanted = {n.name: values[uncast(self._program, n.inputs[0]).name] for n in placeholders}
        found = autodiff.walk(
            [(root, seed.to(root.dtype)) for root, seed in zip(roots, seeds, strict=True)],
            wanted.values(),
            keep=True,
            create_graph=placeholders[0].requires_grad,
            scope=SCOPE,
        )
        for name, tensor in wanted.items():
            gradient = found.get(tensor._entry or tensor)
            # A function's backward may have returned None.
            self._found[name] = zeros(tensor.shape) if gradient is None else gradient
