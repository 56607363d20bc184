"""A diagnosis's fix, as code for the PyTorch model that was imported."""

import math
from collections.abc import Callable, Collection, Iterable

from amptutor.amp.policy import Policy, matches
from amptutor.formats.dtypes import DType, float32
from amptutor.inspection.imported import follows_pytorch
from amptutor.ir.op import Trait
from amptutor.ir.program import Node, Program
from amptutor.pytorch.importing.exported import CallSource
from amptutor.pytorch.patch_code import OpKey, definitions, op_dtypes_calls
from amptutor.support.tables import counted

_OUTSIDE = 'Outside the model, use .float() and torch.autocast("cuda", enabled=False) for the'


def _root_of(node: Node, roots: Iterable[str]) -> str | None:
    return next((path for path in roots if f"{node.module}.".startswith(f"{path}.")), None)


def _to_keep_for(node: Node, program: Program) -> Node:
    """An op in place has the dtype of its target, so the op that made the target is kept."""

    def writes(each: Node) -> bool:
        return isinstance(each.source, CallSource) and each.source.site.writes

    if writes(node):
        while node.inputs and (writes(node) or node.has(Trait.VIEW)):
            node = program.by_name[node.inputs[0]]
    return node


def _keeping(root: str, kept: list[Node]) -> dict[str, dict[OpKey, DType]]:
    ops: dict[str, dict[OpKey, DType]] = {}
    for node in kept:
        if isinstance(node.source, CallSource) and _root_of(node, [root]):
            ops.setdefault(node.source.site.modules[0], {})[node.source.site.key] = float32
    return ops


def _is_reached(node: Node, root: str, ops: dict[str, dict[OpKey, DType]]) -> bool:
    if not isinstance(node.source, CallSource) or not _root_of(node, [root]):
        return False
    site = node.source.site
    return any(site.is_named_by(path, key) for path in site.modules for key in ops.get(path, ()))


def pytorch_code(
    roots: Collection[str],
    programs: list[Program],
    policy: Policy,
    dtype: DType | None,
    scale: float | None,
    half_flops: Callable[[list[str]], float],
) -> tuple[dict[str, str], str]:
    """The entry for `Fix.other_code`, and a sentence on its cost if that is not the policy's.

    `roots` are the paths of the imported models. `dtype` and `scale` are None if they stay as they
    are. `half_flops` gives the share that is left in half if these ops are kept too. There is no
    code unless the graph follows PyTorch's rules: a fix that was tested under other rules says
    nothing about PyTorch.
    """
    if not follows_pytorch(policy):
        return {}, ""
    # To keep a cast or a limit changes nothing here, so it must change nothing there.
    nodes = [
        (node, program)
        for program in programs
        for node in program.nodes
        if node.is_user_op and node.op not in ("cast", "finfo")
    ]
    kept = [(n, p) for n, p in nodes if any(matches(entry, n) for entry in policy.keep_fp32)]
    named = [node for each in kept if (node := _to_keep_for(*each)).is_user_op]
    changes = {root: ops for root in roots if (ops := _keeping(root, named))}
    lines = [definitions()] if changes else ["import torch", ""]
    for root, ops in changes.items():
        lines += op_dtypes_calls(ops, "model" if len(roots) == 1 else root.replace(".", "_"))
    lines += dict.fromkeys(
        " ".join(f"# {_OUTSIDE} {node.op} in: {node.source.code or node.source}".split())
        for node in named
        if node.source and _root_of(node, roots) is None
    )
    if dtype is not None:
        lines.append(f'autocast = torch.autocast("cuda", dtype=torch.{dtype})')
    if scale is not None:
        lines.append(
            f'scaler = torch.amp.GradScaler("cuda", init_scale=2.0**{math.log2(scale):.0f})'
        )

    reached = {n.name for n, _ in nodes if any(_is_reached(n, *each) for each in changes.items())}
    note = ""
    others = sorted(reached - {node.name for node, _ in kept})
    if others and (share := half_flops(others)) != half_flops([]):
        note = (
            "The PyTorch code cannot single out every op, so it keeps "
            f"{counted(len(others), 'more op')} and runs {share:.1%} of the FLOPs in half."
        )
    return {"PyTorch": "\n".join(lines)}, note
