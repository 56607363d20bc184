"""A step that is run again, under any settings, beside its float32 reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from amptutor.amp.policy import Policy
from amptutor.amp.scaler import Rule
from amptutor.formats.dtypes import DType
from amptutor.ir.program import Program
from amptutor.observe.measurements import Comparison
from amptutor.observe.steps import ObservedStep


class Settings(NamedTuple):
    """What a fix may change. `dtype` is None with AMP off."""

    dtype: DType | None
    scale: float
    kept: tuple[str, ...] = ()  # the ops that run in float32, besides those that do anyway


class Batch(NamedTuple):
    number: int  # 0 for the first one given
    part: int = 0  # With gradient accumulation, each micro-batch is replayed by itself.


@dataclass(frozen=True, eq=False)
class Replay:
    """One batch under one choice of settings, with each tensor compared to its reference."""

    batch: Batch
    settings: Settings
    step: ObservedStep
    program: Program  # forward and backward
    tensors: Mapping[str, Comparison]
    nonfinite_in_leaf: Callable[[str], int]  # for an input, a parameter, a buffer or a constant

    def compared_inputs(self, name: str) -> list[str]:
        inputs = dict.fromkeys(self.program.by_name[name].inputs)
        return [source for source in inputs if source in self.tensors]


class Remedy(NamedTuple):
    """Tested settings in the terms of their source. `Fix` describes the fields."""

    code: str
    policy: Policy | None
    other_code: Mapping[str, str]


class Replayer(ABC):
    """All that a diagnosis asks of a source. No replay changes the user's state."""

    settings: Settings  # the user's own
    batches: Sequence[Batch]
    is_training: bool = False
    can_scale: bool = False  # whether other loss scales may be tried
    has_scaler: bool = False
    scaler_rule: Rule | None = None  # None for no scaler, or a static one

    @abstractmethod
    def replay(self, batch: Batch, settings: Settings) -> Replay:
        """The same settings are asked for many times, so remember the answers."""

    def replays(self, settings: Settings) -> list[Replay]:
        return [self.replay(batch, settings) for batch in self.batches]

    def step(self, batch: Batch, settings: Settings) -> ObservedStep:
        """The precisions under these settings. A source may know them without running."""
        return self.replay(batch, settings).step

    @abstractmethod
    def half_flops(self, batch: Batch, settings: Settings) -> float:
        """The share of the forward pass's arithmetic that is done in half."""

    @abstractmethod
    def remedy(self, settings: Settings, close: Sequence[str]) -> Remedy:
        """`close` are those of `settings.kept` that only come near an overflow."""
