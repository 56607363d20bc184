"""The public, read-only view of a program after one pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from amptutor.core.dtypes import DType, Shape
from amptutor.core.program import Program


class StageNode(NamedTuple):
    name: str
    op: str
    dtype: DType
    shape: Shape
    inputs: tuple[str, ...]
    phase: str  # "forward", "backward" or "update"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * len(title) for title in header])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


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
