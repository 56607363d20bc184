"""What a coloring decided for each op, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from amptutor.formats.dtypes import DType, float64
from amptutor.ir.op import OpClass
from amptutor.ir.program import Node, Program


class Sweep(NamedTuple):
    """One sweep over a graph: what it is for, and the ops that it added to its set."""

    title: str
    description: str
    added: tuple[str, ...]


class Decision(NamedTuple):
    op_class: OpClass  # from the policy, or a region's custom lists
    treated_as: OpClass  # differs for an op that is forced to float32, or that AMP cannot touch
    is_half: bool
    reason: str
    sweep: int | None = None  # the sweep that made the op half or black
    cause: str | None = None  # the neighbor that the color came from


@dataclass(frozen=True)
class Coloring:
    dtype: DType | None  # None with AMP off
    algorithm: str
    decisions: Mapping[str, Decision]  # for each op that the user called
    sweeps: tuple[Sweep, ...] = ()
    warnings: tuple[str, ...] = ()


def is_castable(dtype: DType) -> bool:
    return dtype.is_floating_point and dtype is not float64


def colored_inputs(node: Node, program: Program) -> list[str]:
    """Color flows only along edges that AMP could cast."""
    assert node.definition is not None
    return [
        name
        for role, name in zip(node.roles, node.inputs, strict=True)
        if role not in node.definition.never_cast and is_castable(program.by_name[name].dtype)
    ]
