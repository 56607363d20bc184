"""Turns a coloring into casts: one for each value and target dtype, shared by its consumers."""

from amptutor.amp.coloring import per_op_dtypes, with_dtypes
from amptutor.formats.dtypes import DType, TensorType, float32
from amptutor.ir.decisions import Coloring
from amptutor.ir.lowering import lower_alone
from amptutor.ir.op import Call, Trait, dtype_mismatch
from amptutor.ir.program import Node, Program
from amptutor.ops import casts, views
from amptutor.support.errors import GraphError
from amptutor.support.source import locate


def insert_casts(program: Program, coloring: Coloring) -> Program:
    """Casts on each edge whose ends differ, and gives every op the type that follows."""
    nodes: dict[str, Node] = {}
    made: dict[tuple[str, DType], str] = {}

    def version(name: str, dtype: DType, consumer: Node) -> str:
        if nodes[name].dtype is dtype:
            return name
        if (name, dtype) not in made:
            label = f"{name}:{dtype}"
            while label in program.by_name:
                label += "'"
            made[name, dtype] = label
            nodes[label] = _cast_node(label, nodes[name], dtype, consumer)
        return made[name, dtype]

    for node in program.nodes:
        if node.definition is casts.cast_like:
            source, like = (nodes[name] for name in node.inputs)
            node = node._replace(
                type=TensorType(source.shape, like.dtype),
                inputs=(source.name,),
                definition=casts.cast,
                roles=("x",),
                attributes=(("dtype", like.dtype),),
            )
        elif node.definition not in (None, casts.finfo):
            call = node.call(nodes)
            wanted = _input_dtypes(node, call, program, coloring, nodes)
            call = with_dtypes(call, wanted)
            if mismatch := dtype_mismatch(call):
                raise GraphError(f"{node.name}: {mismatch}{locate(node.source)}")
            inputs = tuple(version(n, d, node) for n, d in zip(node.inputs, wanted, strict=True))
            node = node._replace(inputs=inputs, type=lower_alone(call).type)
        nodes[node.name] = node
    return program.with_nodes(nodes.values())


def _input_dtypes(
    node: Node, call: Call, traced: Program, coloring: Coloring, nodes: dict[str, Node]
) -> list[DType]:
    without_amp = [traced.by_name[name].dtype for name in node.inputs]
    if node.origin is not None:
        # A layer's bookkeeping reads the very values that its op was given.
        given = zip(traced.by_name[node.origin].inputs, nodes[node.origin].inputs, strict=True)
        seen = {name: nodes[version].dtype for name, version in given}
        return [seen.get(name, dtype) for name, dtype in zip(node.inputs, without_amp, strict=True)]
    decision = coloring.decisions.get(node.name)
    if decision is None or coloring.dtype is None:
        return without_amp
    if coloring.algorithm == "per_op":
        return per_op_dtypes(call, decision.treated_as, coloring.dtype)
    return [
        coloring.dtype
        if decision.is_half and dtype is float32 and role not in call.op.never_cast
        else dtype
        for role, dtype in zip(node.roles, without_amp, strict=True)
    ]


def _cast_node(name: str, source: Node, dtype: DType, consumer: Node) -> Node:
    return Node(
        name=name,
        op=casts.cast.name,
        type=TensorType(source.shape, dtype),
        inputs=(source.name,),
        definition=casts.cast,
        roles=("x",),
        attributes=(("dtype", dtype),),
        requires_grad=source.requires_grad,
        module=consumer.module,
        source=consumer.source,
        origin=source.name,
    )


def remove_markers(program: Program) -> Program:
    """The markers have done their work once the casts are in. The casts stay."""
    stands_for: dict[str, str] = {}
    nodes = []
    for node in program.nodes:
        node = node._replace(inputs=tuple(stands_for.get(name, name) for name in node.inputs))
        if not node.has(Trait.MARKER):
            nodes.append(node._replace(origin=node.inputs[0]) if node.is_inserted_cast else node)
        elif node.requires_grad or not program.by_name[node.inputs[0]].requires_grad:
            stands_for[node.name] = node.inputs[0]
        else:  # Under no_grad the marker also stopped a gradient.
            nodes.append(node._replace(op=views.detach.name, definition=views.detach))
    return program.with_nodes(nodes)
