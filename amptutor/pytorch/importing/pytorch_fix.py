"""A diagnosis's fix, as code for the PyTorch model that was imported."""

import math
from collections.abc import Mapping

from amptutor.amp.policy import Policy, matches
from amptutor.formats.dtypes import DType
from amptutor.ir.program import Node, Program
from amptutor.layers.module import Module

# With autocast off PyTorch casts nothing, not even upward, so the inputs are widened by hand.
_KEEP_IN_FLOAT32 = """\
def keep_in_float32(module):
    forward = module.forward

    def widen(x):
        if type(x) in (tuple, list):
            return type(x)(map(widen, x))
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

    def in_float32(*args, **kwargs):
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return forward(*widen(args), **{name: widen(x) for name, x in kwargs.items()})

    module.forward = in_float32
"""


def _comment(text: str) -> str:
    return "# " + " ".join(text.split())


def _keeping(nodes: list[Node], models: Mapping[str, Module]) -> list[str]:
    """PyTorch has no handle on a single op, so its whole module is kept."""
    by_module: dict[str, list[Node]] = {}
    for node in nodes:
        by_module.setdefault(node.module, []).append(node)
    lines = []
    for module, kept in by_module.items():
        notes = dict.fromkeys(f"{n.op} in: {n.source.code or n.source}" for n in kept if n.source)
        root = next((path for path in models if f"{module}.".startswith(f"{path}.")), None)
        if root is None:
            fix = 'Outside the model, use .float() and torch.autocast("cuda", enabled=False) for'
            lines += [_comment(f"{fix} the {note}") for note in notes]
            continue
        variable = "model" if len(models) == 1 else "_".join(root.split("."))
        path = module[len(root) + 1 :]
        part = models[root].get_submodule(path)
        if any(part.children()) or not any(True for _ in part.parameters()):
            lines += [_comment(f"Of this module, it is enough to keep the {n}") for n in notes]
        target = f"{variable}.get_submodule({path!r})" if path else variable
        lines.append(f"keep_in_float32({target})")
    return lines


def pytorch_code(
    models: Mapping[str, Module],
    programs: list[Program],
    policy: Policy,
    dtype: DType | None,
    scale: float | None,
) -> dict[str, str]:
    """The entry for `Fix.other_code`. `dtype` and `scale` are None if they stay as they are.

    There is none unless the graph follows PyTorch's rules: a fix that was tested under other rules
    says nothing about PyTorch.
    """
    if policy.replace(keep_fp32=()) != Policy.preset("pytorch"):
        return {}
    kept = {
        node.name: node
        for program in programs
        for node in program.nodes
        if node.is_user_op and any(matches(entry, node) for entry in policy.keep_fp32)
    }
    lines = ["import torch", ""]
    if kept:
        lines += [_KEEP_IN_FLOAT32, *_keeping(list(kept.values()), models)]
    if dtype is not None:
        lines.append(f'autocast = torch.autocast("cuda", dtype=torch.{dtype})')
    if scale is not None:
        lines.append(
            f'scaler = torch.amp.GradScaler("cuda", init_scale=2.0**{math.log2(scale):.0f})'
        )
    return {"PyTorch": "\n".join(lines)}
