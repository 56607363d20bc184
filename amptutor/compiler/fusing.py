"""Fewer and longer kernels: one list of passes over a `LaunchPlan`, for all back ends.

Fusion keeps every rounding point. A half value that no longer passes through memory is rounded
in a register, so an overflow happens exactly where it would have. Views and tensor hooks read
the program, not the launch plan, and still show each op.
"""

from typing import NamedTuple

from amptutor.backends.base import Target
from amptutor.ir.program import Program
from amptutor.kernels.fusion.attention import recompute_scores
from amptutor.kernels.fusion.batching import batch_independent_kernels
from amptutor.kernels.fusion.epilogues import fuse_epilogues, fuse_relu_gradients
from amptutor.kernels.fusion.in_place import commit_in_place
from amptutor.kernels.fusion.inlining import inline_maps
from amptutor.kernels.fusion.merging import merge_maps
from amptutor.kernels.primitives import Buffer, LaunchPlan


class Switches(NamedTuple):
    """The graph's `allow_fuse_*` settings."""

    model_update_ops: bool = True
    add_to_output: bool = True
    cast_scale: bool = True


def kept_apart(program: Program, switches: Switches) -> list[str]:
    """The nodes whose results must go through memory."""
    names: list[str] = []
    for node in program.nodes:
        if node.phase == "update" and not switches.model_update_ops and node.op != "cast":
            names.append(node.name)
        if node.op == "add" and node.phase != "update" and not switches.add_to_output:
            names += node.inputs
        if node.op in ("mul", "div") and not switches.cast_scale:
            names += [name for name in node.inputs if program.by_name[name].op == "cast"]
    return names


def fuse(launch_plan: LaunchPlan, sealed: set[Buffer], target: Target) -> LaunchPlan:
    """`sealed` buffers stay in memory."""
    if target.recomputes_scores:
        launch_plan = recompute_scores(launch_plan)
    if target.fuses_relu_gradients:
        launch_plan = fuse_relu_gradients(launch_plan, sealed)
    launch_plan = inline_maps(launch_plan, sealed)
    launch_plan = fuse_epilogues(launch_plan, sealed)
    launch_plan = merge_maps(launch_plan, sealed)
    if target.updates_in_place:
        launch_plan = commit_in_place(launch_plan, sealed)
    return batch_independent_kernels(launch_plan, sealed)
