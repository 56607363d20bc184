"""All that the passes know of a graph. It holds tensors and settings, and nothing live."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.amp.scaler import Scaling
from amptutor.backends.base import Target
from amptutor.compiler.fusing import Switches
from amptutor.formats.dtypes import DType, boolean, int64
from amptutor.frontend import Tensor
from amptutor.frontend.state import variable
from amptutor.optim.schedule import LRScheduler
from amptutor.optim.update_rule import UpdateRule
from amptutor.ranks.world import Place

# The nodes that a replay feeds as inputs.
SEED, STEP, SCALE = "graph/seed", "graph/calls", "scaler/scale"


class Counters(NamedTuple):
    """A graph's own state. It lives on the device, so that a step needs nothing from the host."""

    calls: Tensor
    updates: Tensor
    seed: Tensor  # with `calls`, it decides the dropout masks
    inject: Tensor  # whether the next step's gradients get an inf

    @staticmethod
    def start() -> "Counters":
        calls, updates, seed = (variable(0, int64) for _ in range(3))
        return Counters(calls, updates, seed, inject=variable(False, boolean))


class FrozenOptimizer(NamedTuple):
    groups: tuple[UpdateRule, ...]
    schedule: LRScheduler | None  # a copy, which knows no optimizer
    advances_schedule: bool


@dataclass(frozen=True)
class Setup:
    counters: Counters
    amp_dtype: DType | None
    policy: Policy
    recipe: Recipe | None = None
    optimizers: tuple[FrozenOptimizer, ...] = ()
    scaling: Scaling | None = None  # None also for a scaler that is not enabled
    accumulation_steps: int = 1
    place: Place | None = None  # None unless the graph is data-parallel
    with_statistics: bool = False  # for tensor hooks
    with_peaks: bool = False  # for headroom hooks
    # A replay changes no state. It compares each tensor with the float32 reference, or it counts
    # the reference's magnitudes.
    replay: Literal["compare", "count"] | None = None
    fusion: Switches = Switches()  # noqa: RUF009
    target: Target = Target()  # noqa: RUF009

    @property
    def trained(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.groups)
        return [parameter for group in groups for parameter in group.params]
