"""A compilation is an immutable value, which remembers each stage that it has been through."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from amptutor.compiler.setup import Setup
from amptutor.frontend.tracing import Bindings, Trace
from amptutor.ir.decisions import Coloring
from amptutor.ir.program import Program, drop_dead_nodes
from amptutor.kernels.primitives import Buffer, LaunchPlan
from amptutor.support.pytree import LEAF, TreeSpec


@dataclass(frozen=True, eq=False)
class Compilation:
    setup: Setup
    bindings: Bindings
    program: Program
    result: TreeSpec = LEAF  # how the outputs are packed for the caller
    warnings: tuple[str, ...] = ()
    coloring: Coloring = Coloring(None, "sweep", {})  # noqa: RUF009
    launch_plan: LaunchPlan = LaunchPlan((), (), (), ())  # noqa: RUF009
    homes: Mapping[str, Buffer] = field(default_factory=dict)  # of the nodes, before fusion
    stage: str = "trace"  # the latest that it has been through
    shown_as: str | None = "traced"  # the name of this program in `plan.stages`
    earlier: Compilation | None = None

    def history(self) -> Iterator[Compilation]:
        """This one, and then back to the trace."""
        compilation: Compilation | None = self
        while compilation is not None:
            yield compilation
            compilation = compilation.earlier

    @cached_property
    def stages(self) -> Mapping[str, Program]:
        """The programs that users see, in order."""
        return {c.shown_as: c.program for c in [*self.history()][::-1] if c.shown_as}

    def at(self, stage: str, **changes: Any) -> Compilation:
        """As it was after `stage`, with changes to the setup for the stages that follow."""
        earlier = next(c for c in self.history() if c.stage == stage)
        return replace(earlier, setup=replace(earlier.setup, **changes))

    def retraced(self, trace: Trace, program: Program) -> Compilation:
        """With a program that a pass has written as tensor code."""
        return replace(self, bindings=trace.bindings, program=drop_dead_nodes(program))

    @property
    def training_work(self) -> int:
        """The elements that a training step computes, whether or not a hook is watching it."""
        nodes = self.stages["train_step"].nodes if "train_step" in self.stages else ()
        return sum(node.type.size for node in nodes if node.definition is not None)
