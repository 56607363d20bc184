"""A step source is where views and verdicts get their data. The engine is one such source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from amptutor.observe.blocks import LayerOperand
from amptutor.observe.delayed_scales import DelayedScales
from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.headroom import HeadroomLog
from amptutor.observe.ranges import Ranges
from amptutor.observe.replays import Replayer
from amptutor.observe.steps import ObservedStep

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of one call: positional, and by keyword
DelayedScaleHook = Callable[[int, DelayedScales], object]
HeadroomHook = Callable[[int, Mapping[str, float]], object]


class Trainable(Protocol):
    """What the dashboard's buttons drive."""

    @property
    def skips_overflows(self) -> bool:
        """Whether a step with an inf in its gradients leaves the weights alone."""

    def __call__(self, *inputs: Any) -> Any: ...

    def flush(self) -> None: ...

    def inject_overflow(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def reset(self, state_dict: dict[str, Any]) -> None:
        """Goes back to this state as if the steps since had not been, and tells the reset hooks."""


class StepSource(ABC):
    """Every source gives events and observed steps. One that can do more overrides the rest."""

    @property
    def diagnose_call(self) -> str:
        """What views advise when a step goes wrong."""
        return "flow.diagnose(graph, *batch)"

    @property
    @abstractmethod
    def device(self) -> str: ...

    @property
    @abstractmethod
    def precision(self) -> str:
        """A label for its curves, such as "float16, scaled"."""

    @abstractmethod
    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle: ...

    @abstractmethod
    def flush(self) -> None:
        """Delivers the events that are still on their way."""

    @abstractmethod
    def observe(self, call: Arguments) -> ObservedStep:
        """The step for these inputs; with none, the latest one."""

    def register_headroom_hook(self, fn: HeadroomHook) -> HookHandle:
        """Calls `fn(step, {module_path: headroom})` for the steps that the source samples.

        A module's headroom is the half format's largest number over the largest magnitude in its
        forward pass: 0 if that holds inf or NaN. Modules with no half tensor are left out, and a
        source that measures no ranges never calls the hook.
        """
        return HookHandle(lambda: None)

    def register_delayed_scale_hook(self, fn: DelayedScaleHook) -> HookHandle:
        """Under delayed scaling, calls `fn(step, scales)` after each applied step's event."""
        return HookHandle(lambda: None)

    def register_reset_hook(self, fn: Callable[[int], object]) -> HookHandle:
        """Calls `fn(step)` when that step and all later ones are taken back."""
        return HookHandle(lambda: None)

    def history(self) -> tuple[Iterable[StepEvent], HeadroomLog | None]:
        """What the source has kept of the steps so far, for a view that joins late."""
        return (), None

    def replayer(self, calls: Sequence[Arguments]) -> AbstractContextManager[Replayer]:
        raise TypeError(f"A {type(self).__name__} cannot run a step again.")

    def ranges(self, call: Arguments) -> Ranges:
        raise TypeError(f"A {type(self).__name__} cannot run a step again in float32.")

    def operands(self, call: Arguments) -> list[LayerOperand]:
        """Those of the linear layers' matmuls, in the order in which the step uses them."""
        raise TypeError(
            "Only an nn.Graph gives the tensors of its layers. Pass a graph and a batch, or the "
            "tensor itself, such as model.fc1.weight."
        )

    def trainable(self) -> Trainable:
        raise TypeError(f"A {type(self).__name__} is trained by your own loop, not by a view.")

    def check_trains(self) -> None:  # noqa: B027
        """Raises if there will never be an event."""


def source_of(subject: object, refusal: str) -> StepSource:
    """`refusal` is the error for anything else, with {} in the place of its type."""
    source = getattr(subject, "_step_source", subject)
    if not isinstance(source, StepSource):
        raise TypeError(refusal.format(type(subject).__name__))
    return source
