"""What a step source tells its hooks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self


class StepEvent(NamedTuple):
    """What one training call did."""

    step: int  # calls before this one
    updates: int  # applied so far, this one included
    loss: float  # unscaled; the mean over micro-batches
    loss_scale: float  # used by this step; 1 without a scaler
    next_loss_scale: float
    lr: float  # of the first group
    lrs: tuple[float, ...]
    skipped: bool
    grad_norm: float  # unscaled, before clipping

    @property
    def injected(self) -> bool:
        """Whether `inject_overflow` put an inf into this step's gradients."""
        return isinstance(self, InjectedStepEvent)


class InjectedStepEvent(StepEvent):
    """A type and not a field, so that code which unpacks an event need not know of it."""

    __slots__ = ()


class HookHandle:
    """Removes its hook on `remove()`, or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove: Callable[[], object] | None = remove

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Repeatable(partial[object]):
    """A hook that is called again if it was interrupted. Any other loses that one event."""
