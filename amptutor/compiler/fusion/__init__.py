"""Fewer and longer kernels: one list of passes over a `Schedule`, for every back end.

Fusion keeps every rounding point. A half value that no longer passes through memory is rounded
in a register, so an overflow happens exactly where it would have. Views and tensor hooks read
the program, not the schedule, and still show each op.
"""

from typing import NamedTuple

from amptutor.compiler.fusion.batching import batch_independent_kernels
from amptutor.compiler.fusion.epilogues import fuse_epilogues
from amptutor.compiler.fusion.in_place import commit_in_place
from amptutor.compiler.fusion.inlining import inline_maps
from amptutor.compiler.fusion.merging import merge_maps
from amptutor.core.lowering import lower_nodes
from amptutor.core.primitives import Schedule
from amptutor.core.program import Program


class Switches(NamedTuple):
    """The graph's `allow_fuse_*` settings."""

    model_update_ops: bool = True
    add_to_output: bool = True
    cast_scale: bool = True


def _kept_apart(program: Program, switches: Switches) -> list[str]:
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


def lower_and_fuse(
    program: Program, switches: Switches | None = None, *, in_place: bool = False
) -> Schedule:
    """With `in_place`, kernels write new weights straight over the old ones."""
    schedule, homes = lower_nodes(program)
    sealed = {homes[name] for name in _kept_apart(program, switches or Switches())}
    schedule = inline_maps(schedule, sealed)
    schedule = fuse_epilogues(schedule, sealed)
    schedule = merge_maps(schedule, sealed)
    if in_place:
        schedule = commit_in_place(schedule, sealed)
    return batch_independent_kernels(schedule, sealed)
