"""The stages of a replay: the step changes nothing, and runs beside its float32 reference.

The reference is the same nodes with every half dtype widened, the user's own casts included, and
with no recipe. So each tensor has a partner, and both draw the same dropout masks. The loss scale
and the key of those masks become inputs, so that no state need be written to try one.
"""

from dataclasses import replace

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.probe import probe
from amptutor.compiler.setup import SCALE, SEED, STEP
from amptutor.formats.dtypes import DType, TensorType, float32
from amptutor.ir.op import Trait
from amptutor.ir.program import INPUT, PARAMETER, STATE, Node, Program, drop_dead_nodes
from amptutor.observe.measurements import EDGES
from amptutor.observe.ranges import holders
from amptutor.ops import casts

# The input that starts the reference's backward pass. It is 1, so that nothing overflows there.
REFERENCE_SCALE = "\0reference's scale"


def drop_updates(step: Compilation) -> Compilation:
    program = replace(step.program, losses=step.stages["cast"].losses, updates={})
    return replace(step, program=drop_dead_nodes(program))


def _widened(node: Node) -> Node:
    """The same op with float32 for each half dtype, in its result and in its arguments."""
    attributes = tuple(
        (name, value.compute if isinstance(value, DType) else value)
        for name, value in node.attributes
    )
    return node._replace(type=TensorType(node.shape, node.dtype.compute), attributes=attributes)


def _partner(node: Node, partners: dict[str, Node]) -> Node:
    """The node itself if the reference can share it: it is float32, as was all that led to it."""
    if node.name == SCALE:
        return node._replace(name=REFERENCE_SCALE)
    if node.is_inserted_quantization:
        return partners[node.inputs[0]]
    # A forward pass that reads the scale, as a gradient penalty does, also divides by it again.
    shared = SCALE if node.phase == "forward" else None
    inputs = tuple(name if name == shared else partners[name].name for name in node.inputs)
    if inputs == node.inputs and not node.dtype.is_half:
        return node
    name, wide = f"{node.name}\0reference", _widened(node)
    if node.definition is None:
        attributes = (("dtype", float32),)
        return Node(name, "cast", wide.type, (node.name,), casts.cast, ("x",), attributes)
    return wide._replace(name=name, inputs=inputs)


def weight_copies(program: Program) -> dict[str, Node]:
    """The casts of master weights. No batch or scale changes them, so replays share them."""
    return {
        node.name: node
        for node in program.nodes
        if node.is_inserted_cast and node.dtype.is_half and node.type.size
        if program.by_name[node.inputs[0]].op == PARAMETER
        if program.by_name[node.inputs[0]].dtype is float32
    }


def repeats_its_input(node: Node, program: Program) -> bool:
    if node.op == "cast":
        source = program.by_name[node.inputs[0]].dtype
        return node.dtype in (source, source.compute)
    return node.has(Trait.REARRANGES)


def _comparison(node: Node, partner: Node, is_gradient: bool, scale: Node | None) -> Node:
    inputs = {"x": node, "reference": partner} | ({"scale": scale} if is_gradient and scale else {})
    flush = node.dtype.format.smallest if is_gradient and node.dtype.is_half else 0.0
    return probe(node.name, inputs, is_gradient=is_gradient, flush=flush)


def add_reference(step: Compilation) -> Compilation:
    """The report gets a row for each probed node, but for one that only repeats a compared one."""
    program, compares = step.program, step.setup.replay == "compare"
    copies = weight_copies(program) if compares else {}
    counted = set() if compares else {n.name for nodes in holders(program).values() for n in nodes}
    gradients, compared = set(program.gradients.values()), set[str]()
    nodes: list[Node] = []
    partners: dict[str, Node] = {}
    report: dict[str, str] = {}
    scaled = {SCALE}
    for node in program.nodes:
        if node.name in copies:
            partners[node.name] = program.by_name[node.inputs[0]]
            nodes.append(Node(node.name, STATE, node.type))
            continue
        node = node._replace(op=INPUT) if node.name in (SEED, STEP, SCALE) else node
        partner = partners[node.name] = _partner(node, partners)
        nodes += [node] if partner is node or node.is_inserted_quantization else [node, partner]
        if node.phase == "backward" and not scaled.isdisjoint(node.inputs):
            scaled.add(node.name)
        elif node.phase == "backward" and SCALE in program.by_name and node.name not in gradients:
            continue  # A function's backward may also compute values that are no gradients.
        is_gradient = node.phase == "backward" or node.name in gradients
        is_telling = node.dtype.is_floating_point or partner is not node
        if node.name in counted:
            nodes.append(probe(node.name, {"x": partner}, smallest_normal=0.0, edges=EDGES))
        elif compares and node.type.size and is_telling and (node.definition or is_gradient):
            compared.add(node.name)
            if repeats_its_input(node, program) and node.inputs[0] in compared:
                continue
            nodes.append(_comparison(node, partner, is_gradient, program.by_name.get(SCALE)))
        else:
            continue
        report[node.name] = nodes[-1].name
    return replace(step, program=drop_dead_nodes(Program(tuple(nodes), report=report)))
