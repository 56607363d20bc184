"""The public, read-only view of a program after one pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from amptutor.formats.dtypes import DType, Shape
from amptutor.ir.program import Program
from amptutor.support.tables import format_table


class StageNode(NamedTuple):
    name: str
    op: str
    dtype: DType
    shape: Shape
    inputs: tuple[str, ...]
    phase: str  # "forward", "backward" or "update"


class Stage(Sequence[StageNode]):
    """The nodes in topological order. Printing it gives a table."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def _nodes(self) -> tuple[StageNode, ...]:
        return tuple(
            StageNode(n.name, n.op, n.dtype, n.shape, n.inputs, n.phase)
            for n in self._program.nodes
        )

    @property
    def nodes(self) -> tuple[StageNode, ...]:
        return self._nodes

    def __len__(self) -> int:
        return len(self._program.nodes)

    def __getitem__(self, index: Any) -> Any:
        return self._nodes[index]

    def __repr__(self) -> str:
        rows = [(n.phase, n.name, n.op, n.type, ", ".join(n.inputs)) for n in self._program.nodes]
        return format_table(("phase", "name", "op", "type", "inputs"), rows)
