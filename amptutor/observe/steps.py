"""An observed step: nodes, edges, and the decision and reason for each precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.formats.dtypes import DType
from amptutor.ir.decisions import Coloring
from amptutor.ir.op import Trait
from amptutor.ir.program import Node, Program
from amptutor.observe.cost import Cost
from amptutor.support.tables import format_table


@dataclass(frozen=True, eq=False)
class ObservedStep:
    """A source that can do more than show a step overrides the last four members."""

    # "colored" is the forward graph with its casts. The others are optional, such as "pruned"
    # (before the casts), "cast" (without the markers) and "train_step".
    stages: Mapping[str, Program]
    coloring: Coloring
    policy: Policy | None = None  # None if the step cannot be colored again
    trains: bool = False  # whether `whole()` has the stage "train_step"
    recipe: Recipe | None = None  # the graph's; `use_recipe` may give a layer another
    layer_recipes: Mapping[str, Recipe] = field(default_factory=dict)  # by quantized op
    module_classes: Mapping[str, str] = field(default_factory=dict)  # by path, if they are known

    @property
    def uncast(self) -> Program:
        return self.stages.get("pruned") or self.stages["colored"]

    @property
    def forward(self) -> Program:
        return self.stages.get("cast") or self.stages["colored"]

    def blamed_op(self, node: Node, *, past_views: bool = False) -> str | None:
        """The op, among those that the user called, that a forward or backward node works for.

        With `past_views`, the op that computes is preferred to a reshape between it and a cast.
        """

        def is_candidate(node: Node) -> bool:
            return node.is_user_op and not (
                past_views and node.has(Trait.VIEW) and node.dtype.is_half
            )

        nodes, consumers = self.forward.by_name, self.forward.consumers
        if node.phase == "backward":
            node = nodes.get(node.origin or "") or nodes[self.forward.losses[0]]
        # A cast works for the op on its half side. Each walk goes one way, and so it ends.
        after, before = node, node
        while not is_candidate(after) and consumers[after.name]:
            after = nodes[consumers[after.name][0]]
        while not is_candidate(before) and before.inputs:
            before = nodes[before.inputs[0]]
        sides = (after, before) if node.dtype.is_half or not node.inputs else (before, after)
        found = next((side.name for side in sides if is_candidate(side)), None)
        return self.blamed_op(node) if past_views and found is None else found

    def coloring_table(self) -> str:
        nodes = self.stages["colored"].by_name
        rows = [
            (name, decision.op_class, nodes[name].type, decision.reason)
            for name, decision in self.coloring.decisions.items()
        ]
        return format_table(("op", "class", "result", "reason"), rows)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.coloring.warnings

    def whole(self) -> ObservedStep:
        """With the backward pass and the update, which a source may add only when asked."""
        return self

    def recolored(
        self, policy: Policy, dtype: DType | None, uncast: Program, recipe: Recipe | None
    ) -> ObservedStep:
        raise ValueError("This step was observed as it ran, and cannot be colored again.")

    def cost(self) -> Cost:
        raise ValueError("This step was observed as it ran. Only an nn.Graph's plan has a cost.")
