"""Changes that a learner tries in the explorer: their effect, and the code that makes them real.

Each is a change to the policy or to the recipe, so the explorer and the pasted code go the same way
through the compiler. The step's source colors it again. The graph is never touched.
"""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, field

from amptutor.amp.markers import Marked, Place, insert_markers
from amptutor.amp.policy import Policy
from amptutor.amp.policy_code import UserNames, amp_code, recipe_code
from amptutor.amp.recipes.recipe import Recipe
from amptutor.formats.dtypes import DType, float16
from amptutor.ir.program import drop_dead_nodes
from amptutor.observe.steps import ObservedStep

NO_RECIPE = "none"
RESULT = -1  # In place of the number of an input, in the browser's messages.


@dataclass(frozen=True)
class WhatIf:
    preset: str | None = None  # None is the graph's own policy.
    classes: Mapping[str, str] = field(default_factory=dict)  # By op type.
    kept: Mapping[str, bool] = field(default_factory=dict)  # By op name or module path.
    markers: Mapping[Place, str | None] = field(default_factory=dict)  # None takes one away.
    recipe_name: str | None = None  # A preset or NO_RECIPE. None is the graph's own recipe.
    excluded: Mapping[str, bool] = field(default_factory=dict)  # By op name or module path.

    def __bool__(self) -> bool:
        return self.changes_policy or self.changes_recipe

    @property
    def changes_policy(self) -> bool:
        return bool(self.preset or self.classes or self.kept or self.markers)

    @property
    def changes_recipe(self) -> bool:
        return bool(self.recipe_name or self.excluded)

    def recipe(self, base: ObservedStep) -> Recipe | None:
        """Another preset is for the same layers: those that the graph leaves out stay out."""
        if self.recipe_name == NO_RECIPE:
            return None
        recipe = Recipe.preset(self.recipe_name) if self.recipe_name else base.recipe
        entries = dict.fromkeys(base.recipe.exclude if base.recipe else (), True)
        entries |= {glob.escape(name): on for name, on in self.excluded.items()}
        return recipe and recipe.replace(exclude=[entry for entry, on in entries.items() if on])

    def policy(self, base: ObservedStep) -> Policy:
        if base.policy is None:
            raise ValueError("This step was observed as it ran, and has no policy to change.")
        policy = Policy.preset(self.preset) if self.preset else base.policy
        for op, op_class in self.classes.items():
            policy = policy.with_class(op, op_class)
        entries = dict.fromkeys(policy.keep_fp32, True)
        entries |= {glob.escape(name): on for name, on in self.kept.items()}
        markers = {**dict(base.policy.markers), **self.markers}
        return policy.replace(
            keep_fp32=[entry for entry, on in entries.items() if on],
            markers={place: color for place, color in markers.items() if color},
        )

    def dtype(self, base: ObservedStep) -> DType | None:
        """A change to the policy turns AMP on, or it could show nothing. A recipe needs no AMP."""
        return base.coloring.dtype or (float16 if self.changes_policy else None)

    def marked(self, base: ObservedStep) -> Marked:
        return insert_markers(drop_dead_nodes(base.stages["traced"]), self.policy(base).markers)

    def apply(self, base: ObservedStep) -> ObservedStep:
        if not self:
            return base
        return base.recolored(
            self.policy(base), self.dtype(base), self.marked(base).program, self.recipe(base)
        )

    def code(self, base: ObservedStep, names: UserNames, *, policy: bool, recipe: bool) -> str:
        """Python that gives a graph this `policy`, this `recipe` or both, whatever it has now."""
        lines = [*names.preamble]
        if policy and (dtype := self.dtype(base)):
            lines += amp_code(self.policy(base), dtype, names)
        elif policy:
            lines.append(f"{names.graph}.config.enable_amp(False)")
        if recipe:
            lines.append(recipe_code(self.recipe(base), names))
        return "\n".join(lines)
