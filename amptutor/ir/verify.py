"""The check that follows every pass."""

from amptutor.ir.lowering import lower_alone
from amptutor.ir.program import Node, Program
from amptutor.kernels.primitives import LaunchPlan, read, written
from amptutor.support.errors import GraphError


def _broken(stage: str, problem: str) -> GraphError:
    return GraphError(f"Pass {stage!r} made a broken program, a bug in amptutor: {problem}.")


def verify(program: Program, stage: str) -> None:
    """Checks that names are unique and defined before use, and that every type follows."""
    seen: dict[str, Node] = {}
    for node in program.nodes:
        if node.name in seen or not all(name in seen for name in node.inputs):
            raise _broken(stage, f"{node.name} is defined twice, or before one of its inputs")
        if node.definition is not None and lower_alone(node.call(seen)).type != node.type:
            raise _broken(stage, f"{node.name} is not of type {node.type}")
        seen[node.name] = node
    if missing := [name for name in program.roots if name not in seen]:
        raise _broken(stage, f"{missing[0]} is needed but not defined")
    for name, new in (*program.updates.items(), *program.gradients.items()):
        if name not in seen or seen[name].type != seen[new].type:
            raise _broken(stage, f"{new} does not have the type of {name}")


def verify_launches(launch_plan: LaunchPlan, stage: str) -> None:
    """Checks that no buffer is read before it is written, and that each has its memory."""
    given = {*launch_plan.inputs, *launch_plan.state}
    filled = set(given)
    for number, kernel in enumerate(launch_plan.kernels):
        if any(buffer.size and buffer not in filled for buffer in read(kernel)):
            raise _broken(stage, f"launch {number} reads a buffer that nothing has written")
        filled.update(written(kernel))
    if any(buffer.size and buffer not in filled for buffer in launch_plan.results):
        raise _broken(stage, "a result is never written")
    if launch_plan.memory and not filled - given <= launch_plan.memory.offsets.keys():
        raise _broken(stage, "a buffer has no place in the arena")
