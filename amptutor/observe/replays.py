"""A step that is run again, under any settings, beside its float32 reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.amp.scaler import Rule
from amptutor.formats.dtypes import DType
from amptutor.ir.program import Node, Program
from amptutor.observe.measurements import Comparison
from amptutor.observe.operands import LayerOperands
from amptutor.observe.steps import ObservedStep


class Settings(NamedTuple):
    """What a fix may change. `dtype` is None with AMP off."""

    dtype: DType | None
    scale: float
    kept: tuple[str, ...] = ()  # the ops that run in float32, besides those that do anyway
    widened: tuple[str, ...] = ()  # the half parameters and buffers that are stored in float32
    resets_state: bool = False  # whether state that holds inf or NaN starts afresh
    recipe: Recipe | None = None
    overrides_recipes: bool = False  # whether `recipe` also replaces those of `use_recipe`

    def without_recipes(self) -> "Settings":
        return self._replace(recipe=None, overrides_recipes=True)


class Batch(NamedTuple):
    number: int  # 0 for the first one given
    part: int = 0  # With gradient accumulation, each micro-batch is replayed by itself.


class Choices(NamedTuple):
    """How an integer result, such as that of `topk`, differs from the reference's."""

    changed: int
    total: int
    is_implied: bool = False  # No op chooses: these are the best entries of an output.


class StateFault(NamedTuple):
    """Harm to what outlives the step. Only "poisoned" state was harmed before it."""

    problem: Literal["poisoned", "refused", "overflows", "vanishes", "lost"]
    name: str  # of the buffer, or of the parameter that the state belongs to
    subject: str  # in words
    dtype: DType
    amount: float  # a count of elements; for "lost", a share of the update's norm
    to_widen: tuple[str, ...] = ()


class Detour(NamedTuple):
    """Harm that went past the reference, through an index, a branch or a number in Python."""

    causes: tuple[str, ...]
    result: str
    error: float  # from the result of a separate run in float32


@dataclass(frozen=True, eq=False)
class Replay:
    """One batch under one choice of settings, with each tensor compared to its reference."""

    batch: Batch
    settings: Settings
    step: ObservedStep
    program: Program  # forward and backward
    tensors: Mapping[str, Comparison]
    nonfinite_in_leaf: Callable[[str], int]  # for an input, a parameter, a buffer or a constant
    raised: Mapping[str, str] = field(default_factory=dict)  # the error, by node
    choices: Mapping[str, Choices] = field(default_factory=dict)
    state_faults: Sequence[StateFault] = ()

    def blamed_op(self, node: Node, *, past_views: bool = False) -> str | None:
        """As the step's. What a recipe adds works for its layer."""
        if node.phase == "forward" and node.origin and node.name not in self.step.forward.by_name:
            return node.origin
        return self.step.blamed_op(node, past_views=past_views)

    def compared_inputs(self, name: str) -> list[str]:
        inputs = dict.fromkeys(self.program.by_name[name].inputs)
        return [source for source in inputs if source in self.tensors]


class Remedy(NamedTuple):
    """Tested settings in the terms of their source. `Fix` describes the fields."""

    code: str
    policy: Policy | None
    other_code: Mapping[str, str]
    note: str = ""  # the last sentence of the text


class Replayer(ABC):
    """All that a diagnosis asks of a source. No replay changes the user's state."""

    settings: Settings  # the user's own
    batches: Sequence[Batch]
    is_training: bool = False
    can_scale: bool = False  # whether other loss scales may be tried
    has_scaler: bool = False
    scaler_rule: Rule | None = None  # None for no scaler, or a static one
    scaler_has_floor: bool = True  # If not, the rule's `min_scale` only bounds the search.
    half_weights: tuple[str, ...] = ()  # what a fix may store in float32, if it can
    # Whether a replay under other settings is cheap, with nothing to compile. The search then
    # tries more, and learns which op's rounding does the harm.
    explores: bool = False

    def can_scale_with(self, settings: Settings) -> bool:
        return self.can_scale

    @abstractmethod
    def replay(self, batch: Batch, settings: Settings) -> Replay:
        """The same settings are asked for many times, so remember the answers."""

    def replays(self, settings: Settings) -> list[Replay]:
        return [self.replay(batch, settings) for batch in self.batches]

    def step(self, batch: Batch, settings: Settings) -> ObservedStep:
        """The precisions under these settings. A source may know them without running."""
        return self.replay(batch, settings).step

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Those that some layer runs under."""
        return []

    def operands(self, batch: Batch, settings: Settings) -> list[LayerOperands]:
        """What each linear layer is given, from a source that has recipes."""
        return []

    def detour(self, replay: Replay) -> Detour | None:
        """For a source whose reference can follow the real run astray."""
        return None

    def unseen_error(self, replay: Replay) -> float:
        """For such a source, how far the gradients are from those of a separate float32 run."""
        return 0.0

    @abstractmethod
    def half_flops(self, batch: Batch, settings: Settings) -> float:
        """The share of the forward pass's arithmetic that is done in half."""

    @abstractmethod
    def remedy(self, settings: Settings, close: Sequence[str]) -> Remedy:
        """`close` are those of `settings.kept` that only come near an overflow."""
