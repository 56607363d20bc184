"""`graph.explain` returns a `Plan`: each op's precision with its reason, the casts, the stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from amptutor.formats.dtypes import DType, Shape
from amptutor.ir.decisions import Sweep
from amptutor.observe import display
from amptutor.observe.cost import Cost
from amptutor.observe.stage import Stage
from amptutor.observe.steps import ObservedStep
from amptutor.support.source import Source
from amptutor.support.tables import format_table

if TYPE_CHECKING:
    from amptutor.viz.drawing import Drawing


@dataclass(frozen=True)
class PlannedOp:
    """One op that the user's code called."""

    name: str  # module path, type, and count within that module: "model.fc1/linear_0"
    op: str
    module: str
    source: Source
    op_class: str  # by the policy and the region's lists, even if the op is forced to float32
    dtype: DType
    shape: Shape
    should_auto_cast: bool
    reason: str


@dataclass(frozen=True)
class PlannedCast:
    """A cast that AMP inserted into the forward pass."""

    source: str
    to: DType
    consumers: tuple[str, ...]


class Plan:
    """How a graph runs one kind of input. `print` gives a table, and a notebook a picture."""

    def __init__(self, step: ObservedStep) -> None:
        self._step = step

    @cached_property
    def ops(self) -> tuple[PlannedOp, ...]:
        """The forward ops in trace order, markers included."""
        coloring, nodes = self._step.coloring, self._step.stages["colored"].by_name
        planned = []
        for name, decision in coloring.decisions.items():
            node = nodes[name]
            assert node.source is not None
            planned.append(
                PlannedOp(
                    name=name,
                    op=node.op,
                    module=node.module,
                    source=node.source,
                    op_class=decision.op_class,
                    dtype=node.dtype,
                    shape=node.shape,
                    should_auto_cast=node.region.enable if node.region else bool(coloring.dtype),
                    reason=decision.reason,
                )
            )
        return tuple(planned)

    @cached_property
    def casts(self) -> tuple[PlannedCast, ...]:
        program = self._step.stages["colored"]
        return tuple(
            PlannedCast(node.inputs[0], node.dtype, tuple(program.consumers[node.name]))
            for node in program.nodes
            if node.is_inserted_cast
        )

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        """The six sweeps; none with AMP off or under a "per_op" policy."""
        return self._step.coloring.sweeps

    @cached_property
    def stages(self) -> Mapping[str, Stage]:
        """The program after each pass. "traced", "cast" and "train_step" are stable names."""
        return MappingProxyType({name: Stage(p) for name, p in self._step.stages.items()})

    @property
    def warnings(self) -> tuple[str, ...]:
        """What can be seen to be wrong before running."""
        return self._step.warnings

    def cost(self) -> Cost:
        """Logical bytes by kind, with and without AMP. Printing the result gives a table."""
        return self._step.cost()

    def draw(self, stage: str = "colored", depth: int | None = None) -> Drawing:
        """A picture of one of `stages`, for a notebook or for `.save("graph.svg")`.

        "colored" is the forward graph with its markers and casts, and "train_step" the whole step.
        `depth` is the number of levels of modules to unfold; by default, as many as read well.
        """
        return display.draw(self._step, stage, depth)

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        table = repr(self)
        return self.draw()._bundle(table, table)

    def __repr__(self) -> str:
        half = self._step.coloring.dtype
        in_half = sum(op.dtype is half for op in self.ops)
        summary = f"{in_half} in {half}, {len(self.casts)} casts" if half else "AMP is off"
        if recipes := self._step.layer_recipes:
            names = " and ".join(dict.fromkeys(recipe.name for recipe in recipes.values()))
            summary += f"; {len(recipes)} under the recipe {names}"
        parts = [f"{len(self.ops)} ops: {summary}", self._step.coloring_table()]
        if self.casts:
            rows = [(cast.source, cast.to, ", ".join(cast.consumers)) for cast in self.casts]
            parts.append(format_table(("cast of", "to", "for"), rows))
        return "\n\n".join([*parts, *(f"Warning: {warning}" for warning in self.warnings)])
