"""A diagnosis's fix, as code for the PyTorch model that was imported."""

import math
from collections.abc import Callable, Collection, Iterable

from amptutor.amp.policy import Policy, matches
from amptutor.diagnosis.wording import counted
from amptutor.formats.dtypes import DType, float32
from amptutor.ir.program import Node, Program
from amptutor.pytorch.importing.exported import CallSource
from amptutor.pytorch.patch_code import OpKey, definitions, op_dtypes_calls

_OUTSIDE = 'Outside the model, use .float() and torch.autocast("cuda", enabled=False) for the'


def _root_of(node: Node, roots: Iterable[str]) -> str | None:
    return next((path for path in roots if f"{node.module}.".startswith(f"{path}.")), None)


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
    if policy.replace(keep_fp32=()) != Policy.preset("pytorch"):
        return {}, ""
    # To keep a cast or a limit changes nothing here, so it must change nothing there.
    nodes = [n for p in programs for n in p.nodes if n.is_user_op and n.op not in ("cast", "finfo")]
    kept = [node for node in nodes if any(matches(entry, node) for entry in policy.keep_fp32)]
    changes = {root: ops for root in roots if (ops := _keeping(root, kept))}
    lines = [definitions()] if changes else ["import torch", ""]
    for root, ops in changes.items():
        lines += op_dtypes_calls(ops, "model" if len(roots) == 1 else root.replace(".", "_"))
    lines += dict.fromkeys(
        " ".join(f"# {_OUTSIDE} {node.op} in: {node.source.code or node.source}".split())
        for node in kept
        if node.source and _root_of(node, roots) is None
    )
    if dtype is not None:
        lines.append(f'autocast = torch.autocast("cuda", dtype=torch.{dtype})')
    if scale is not None:
        lines.append(
            f'scaler = torch.amp.GradScaler("cuda", init_scale=2.0**{math.log2(scale):.0f})'
        )

    reached = {n.name for n in nodes if any(_is_reached(n, *each) for each in changes.items())}
    note = ""
    others = sorted(reached - {node.name for node in kept})
    if others and (share := half_flops(others)) != half_flops([]):
        note = (
            "The PyTorch code knows an op only by its module, function and line, so it keeps "
            f"{counted(len(others), 'more op')} and runs {share:.1%} of the FLOPs in half."
        )
    return {"PyTorch": "\n".join(lines)}, note
