"""Changes that a learner tries in the explorer: their effect, and the code that makes them real.

Each is a change to the policy, so the explorer and the pasted code go the same way through the
compiler. The step's source colors it again. The graph is never touched.
"""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, field

from amptutor.amp.markers import Marked, Place, insert_markers
from amptutor.amp.policy import Policy
from amptutor.amp.policy_code import Names, amp_code
from amptutor.formats.dtypes import DType, float16
from amptutor.ir.program import drop_dead_nodes
from amptutor.observe.steps import ObservedStep

RESULT = -1  # In place of the number of an input, in the browser's messages.


@dataclass(frozen=True)
class WhatIf:
    preset: str | None = None  # None is the graph's own policy.
    classes: Mapping[str, str] = field(default_factory=dict)  # By op type.
    kept: Mapping[str, bool] = field(default_factory=dict)  # By op name or module path.
    markers: Mapping[Place, str | None] = field(default_factory=dict)  # None takes one away.

    def __bool__(self) -> bool:
        return bool(self.preset or self.classes or self.kept or self.markers)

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

    def dtype(self, base: ObservedStep) -> DType:
        """Any change turns AMP on, or it could show nothing."""
        return base.coloring.dtype or float16

    def marked(self, base: ObservedStep) -> Marked:
        return insert_markers(drop_dead_nodes(base.stages["traced"]), self.policy(base).markers)

    def apply(self, base: ObservedStep) -> ObservedStep:
        if not self:
            return base
        return base.recolored(self.policy(base), self.dtype(base), self.marked(base).program)

    def code(self, base: ObservedStep, names: Names) -> str:
        """Python that gives a graph these settings, whatever it has now."""
        if not self and base.coloring.dtype is None:
            return "\n".join([*names.preamble, f"{names.graph}.config.enable_amp(False)"])
        return "\n".join([*names.preamble, *amp_code(self.policy(base), self.dtype(base), names)])
