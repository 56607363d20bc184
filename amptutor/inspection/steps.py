"""A compilation as an observed step, which can also be colored again and costed."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.recipe import layer_recipes
from amptutor.formats.dtypes import DType
from amptutor.inspection.cost import estimate_cost
from amptutor.inspection.static_warnings import static_warnings
from amptutor.ir.program import Program
from amptutor.observe.cost import Cost
from amptutor.observe.steps import ObservedStep


class GraphStep(ObservedStep):
    def __init__(self, compilation: Compilation) -> None:
        setup = compilation.setup
        super().__init__(
            compilation.stages,
            compilation.coloring,
            setup.policy,
            bool(setup.optimizers),
            setup.recipe,
            layer_recipes(compilation.stages["cast"], setup.recipe),
        )
        self.compilation = compilation

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        return (*self.compilation.warnings, *static_warnings(self.compilation))

    def whole(self) -> GraphStep:
        compilation = resume(self.compilation, "update")
        return self if compilation is self.compilation else GraphStep(compilation)

    def recolored(
        self, policy: Policy, dtype: DType | None, uncast: Program, recipe: Recipe | None
    ) -> GraphStep:
        pruned = replace(
            self.compilation.at("prune", policy=policy, amp_dtype=dtype, recipe=recipe),
            program=uncast,
        )
        return GraphStep(resume(pruned, "remove_markers"))

    def cost(self) -> Cost:
        return estimate_cost(self.compilation)
