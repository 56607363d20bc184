"""Which ops each fused kernel computes. Fusion keeps no names, but it keeps the buffers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from amptutor.compiler.compilation import Compilation
from amptutor.ir.program import Node, Program
from amptutor.kernels.primitives import Buffer, LaunchPlan, read, written


def ops_by_kernel(lowered: Compilation, fused: LaunchPlan) -> list[list[str]]:
    """For each kernel of `fused`, its ops in program order. `lowered` is the step before fusion."""
    program, unfused = lowered.program, lowered.launch_plan
    sources: dict[Buffer, set[Buffer]] = defaultdict(set)
    for kernel in unfused.kernels:
        for buffer in written(kernel):
            sources[buffer].update(read(kernel))

    # An op owns its result, and the scratch buffers on the way to it that no earlier op has.
    owners: dict[Buffer, int] = {}
    for position, node in enumerate(program.nodes):
        home = lowered.homes.get(node.name)
        if home is not None and home not in owners:
            owners.update(dict.fromkeys(_behind([home], sources, stops=owners), position))

    # An update in place writes the state itself, where it wrote a buffer to commit from.
    committed = {commit.state: commit.source for commit in unfused.commits}
    results = [[committed.get(b, b) for b in written(kernel)] for kernel in fused.kernels]
    in_memory = {*unfused.inputs, *unfused.state, *(b for buffers in results for b in buffers)}
    names = []
    for buffers in results:
        inside = _behind(buffers, sources, stops=in_memory)
        positions = sorted({owners[buffer] for buffer in inside if buffer in owners})
        labels = [_label(program.nodes[position], program) for position in positions]
        if fused.report in buffers:
            labels.append("the step's report")
        names.append(list(dict.fromkeys(labels)) or ["a copy"])
    return names


def _behind(
    results: Iterable[Buffer], sources: Mapping[Buffer, set[Buffer]], stops: Collection[Buffer]
) -> set[Buffer]:
    """The results, and all that they are computed from, back to but without `stops`."""
    found = set(results)
    waiting = list(found)
    while waiting:
        new = [b for b in sources.get(waiting.pop(), ()) if b not in found and b not in stops]
        found.update(new)
        waiting += new
    return found


def _label(node: Node, program: Program) -> str:
    """As in the picture of the step: an op, the gradient of one, or a part of the update."""
    if node.phase == "update" and node.op not in ("inject_overflow", "cast"):
        return node.module.rpartition(".")[2].replace("graph", "counters")
    if node.phase == "backward" and node.op != "cast":
        return f"∂ {program.by_name[node.origin].op}" if node.origin else "loss scale"
    return node.op
