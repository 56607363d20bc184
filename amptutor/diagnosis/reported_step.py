"""The step that a report describes, as a source for the explorers."""

from collections.abc import Callable

from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.ranges import Ranges
from amptutor.observe.sources import Arguments, StepSource
from amptutor.observe.steps import ObservedStep

_NO_EVENTS = "A report is about one step. Pass the graph, or the run that you are watching."


def _check_no_inputs(call: Arguments) -> None:
    if any(call):
        raise TypeError("A report has its own batch, so pass it with no inputs.")


class ReportedStep(StepSource):
    device = precision = "a report"

    def __init__(self, step: ObservedStep, ranges: Callable[[], Ranges]) -> None:
        self._step, self._ranges = step, ranges

    def observe(self, call: Arguments) -> ObservedStep:
        _check_no_inputs(call)
        return self._step

    def ranges(self, call: Arguments) -> Ranges:
        _check_no_inputs(call)
        return self._ranges()

    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle:
        raise TypeError(_NO_EVENTS)

    def check_trains(self) -> None:
        raise TypeError(_NO_EVENTS)

    def flush(self) -> None:
        pass
