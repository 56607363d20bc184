"""Mistakes in the loop itself. They spoil a run with no NaN, and no single step shows them."""

import math
from collections import deque

from amptutor.observe.events import StepEvent

UNSCALED_STEP = (
    "The optimizer stepped on gradients that are still multiplied by the loss scale. Call "
    "scaler.step(optimizer) and scaler.update() in place of optimizer.step()."
)
_STEPS_TO_BE_SURE = 3
_LARGEST_CLIP = 100  # Real scaled norms are far larger.
_VANISHING = 1e-6  # Under this, a float16 has at most four bits left.


class ClippedWhileScaled:
    """Clipping before `unscale_` leaves the same scaled norm in every step, whatever the loss."""

    def __init__(self) -> None:
        self._recent: deque[StepEvent] = deque(maxlen=_STEPS_TO_BE_SURE)

    def add(self, event: StepEvent) -> str | None:
        if event.skipped or event.loss_scale < 16:
            return None
        self._recent.append(event)
        norm, *others = (each.grad_norm * each.loss_scale for each in self._recent)
        is_fixed = all(math.isclose(other, norm, rel_tol=1e-4) for other in others)
        is_learning = len({each.loss for each in self._recent}) == _STEPS_TO_BE_SURE
        if not (is_fixed and is_learning and 0 < norm <= _LARGEST_CLIP):
            return None
        return (
            f"The scaled gradients have a norm of {norm:.3g} in every step, so they are clipped "
            f"before they are unscaled, and end at {event.grad_norm:.3g}. Call "
            "scaler.unscale_(optimizer) before clipping."
        )


class StaleCasts:
    """Autocast keeps its half copy of each weight until the outermost block ends."""

    def __init__(self) -> None:
        self._has_cast = False

    def add(self, weight_casts: int, *, updates_in_autocast: bool) -> str | None:
        """For a sampled step."""
        self._has_cast |= weight_casts > 0
        if weight_casts or not (self._has_cast and updates_in_autocast):
            return None
        return (
            "The forward pass reads half copies of the weights from an earlier step, so it sees "
            "no update. Autocast keeps them until its block ends, and that block is around the "
            "whole loop. Put it around the forward pass and the loss only."
        )


class VanishingGradients:
    """For float16 with no scaler. Late in a run, small gradients may only mean that it is done."""

    def __init__(self) -> None:
        self._sizes: list[float] = []

    @property
    def wants_more(self) -> bool:
        return len(self._sizes) < _STEPS_TO_BE_SURE

    def add(self, size: float) -> str | None:
        """`size` is the root mean square of the largest gradient."""
        self._sizes.append(size)
        if self.wants_more or not all(each < _VANISHING for each in self._sizes):
            return None
        return (
            f"Even the largest gradient is only about {size:.1g}, and float16 rounds what is under "
            "3e-08 to 0. There is no loss scale: use a GradScaler, or bfloat16."
        )
