"""When to warn. These rules read plain numbers."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from amptutor.diagnosis.wording import number
from amptutor.observe.events import StepEvent
from amptutor.pytorch.watching.ranges import Peak

Kind = Literal["headroom", "not_finite", "scale", "update_lost", "state_poisoned", "output", "loop"]

_LOW_HEADROOM = 8
_SHRUNK = 3  # times, since the start of the trend; one batch differs from the next by less
_TREND_SAMPLES = 24


@dataclass(frozen=True)
class Alert:
    """One sign of trouble in a watched run."""

    step: int  # from 0
    module: str  # its path in `named_modules()`; "" for the root, or where it is not known
    kind: Kind
    text: str

    def __str__(self) -> str:
        return f"Step {self.step}: {self.text}"


def called(module: str) -> str:
    return f"module {module!r}" if module else "the root module"


def located(peak: Peak) -> str:
    code = f": {peak.source.code}" if peak.source.code else ""
    return f"the {peak.op} in {called(peak.module)} ({peak.source}{code})"


class HeadroomTrend:
    """Little headroom is no trouble by itself: many trained models have it. Losing it is."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_TREND_SAMPLES)
        )
        self._most: dict[str, tuple[float, int]] = {}  # the most that lasted, and its step
        self.steps_left = math.inf

    def add(self, step: int, peaks: Mapping[str, Peak]) -> Iterator[Alert]:
        self.steps_left = math.inf
        for module, peak in sorted(peaks.items(), key=lambda item: item[1].headroom):
            samples, headroom = self._samples[module], peak.headroom
            if not headroom and samples and samples[-1][1] < _LOW_HEADROOM:
                self.steps_left = 0  # It has overflowed, perhaps with no harm yet.
            if not 0 < headroom < math.inf:
                continue
            if samples:
                lasted = min((samples[-1][1], samples[-1][0]), (headroom, step))
                self._most[module] = max(lasted, self._most.get(module, lasted))
            samples.append((step, headroom))
            most, then = self._most.get(module, (headroom, step))
            if headroom * _SHRUNK > most:
                continue
            if headroom < 4 * _LOW_HEADROOM:
                self.steps_left = min(self.steps_left, _steps_left(samples))
            # One odd batch is no trend: the sample before must have been on the way too.
            if headroom < _LOW_HEADROOM and samples[-2][1] * 2 <= most:
                text = (
                    f"Headroom is down to {headroom:.2g}x, from {number(most)}x at step {then}: "
                    f"{located(peak)} reaches {number(peak.value)}. At 1x, {peak.dtype} overflows. "
                    "A loss scale cannot help the forward pass: keep that op in float32, use "
                    "bfloat16, or stop the values from growing."
                )
                yield Alert(step, module, "headroom", text)


def _steps_left(samples: deque[tuple[int, float]]) -> float:
    """If headroom goes on halving as fast as it has lately."""
    step, headroom = samples[-1]
    for then, earlier in reversed(samples):
        if earlier >= 2 * headroom:
            return math.log(headroom) * (step - then) / math.log(earlier / headroom)
    return math.inf


class ScaleTrend:
    """A scale falls while it calibrates and after it probes. Trouble is a fall with no floor."""

    def __init__(self) -> None:
        self._highest = 0.0  # at which an update was applied
        self._skips = 0  # in a row, that did not lower the scale

    def add(self, event: StepEvent) -> str | None:
        scale = event.next_loss_scale
        if not event.skipped:
            self._highest, self._skips = max(self._highest, event.loss_scale), 0
            return None
        self._skips += scale >= event.loss_scale
        if self._skips >= 20:
            return f"{self._skips} steps in a row were skipped, at a loss scale of {scale:g}."
        if not self._highest:
            if scale < 2**-6:
                return f"The loss scale has fallen to {scale:g}, and no step has been applied yet."
        elif scale <= min(self._highest / 256, 64) or scale <= min(self._highest / 16, 0.5):
            return f"The loss scale has collapsed from {self._highest:g} to {scale:g}."
        return None
