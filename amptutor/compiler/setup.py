"""All that a graph hands to the compiler, besides the types of a call's inputs."""

from dataclasses import dataclass
from typing import NamedTuple

from amptutor.amp.policy import Policy
from amptutor.amp.scaler import Scaler
from amptutor.compiler.fusion import Switches
from amptutor.core.dtypes import DType, boolean, int64
from amptutor.frontend import Tensor
from amptutor.frontend.state import variable
from amptutor.layers.module import Module
from amptutor.optim.optimizer import Optimizer
from amptutor.ranks.world import Place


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


class Optimization(NamedTuple):
    optimizer: Optimizer
    advances_schedule: bool


@dataclass(frozen=True)
class Setup:
    attributes: dict[str, Module | Tensor]  # the graph's modules and tensors, by name
    optimizations: tuple[Optimization, ...]
    scaler: Scaler | None  # None also for one that is not enabled
    counters: Counters
    amp_dtype: DType | None
    policy: Policy
    accumulation_steps: int
    with_statistics: bool = False
    fusion: Switches = Switches()  # noqa: RUF009
    place: Place | None = None  # None unless the graph is data-parallel

    @property
    def trained(self) -> list[Tensor]:
        return [p for optimizer, _ in self.optimizations for p in optimizer._parameters()]
