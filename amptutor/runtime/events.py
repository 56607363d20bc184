"""Turns the reports that come back from the device into events, and hands them to hooks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from amptutor.backends.base import Report, call_atomically
from amptutor.compiler import statistics
from amptutor.compiler.pipeline import Compilation
from amptutor.core.dtypes import HostArray
from amptutor.core.primitives import raise_failed_check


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


class Hook(NamedTuple):
    function: Callable[..., object]
    every: int = 1


class Repeatable(partial[object]):
    """A hook that is called again if it was interrupted. Any other loses that one event."""


class ReportLayout:
    """Where each value lies in the reports of one compiled step."""

    def __init__(self, compilation: Compilation, checks: tuple[str, ...]) -> None:
        program = compilation.program
        self.checks = checks
        self.scaler = compilation.setup.scaler
        self.is_training = bool(compilation.setup.optimizations)
        places, end = {}, len(checks)
        for label, name in program.report.items():
            places[label] = slice(end, end := end + program.by_name[name].type.size)
        self.scalars_end = max(
            p.stop for k, p in places.items() if not k.startswith(statistics.LABEL)
        )
        self.at = {label: place.start for label, place in places.items()}
        self.rates = [place.start for label, place in places.items() if label.startswith("lr/")]
        self.observed = [
            (program.by_name[label.removeprefix(statistics.LABEL)], place)
            for label, place in places.items()
            if label.startswith(statistics.LABEL)
        ]

    def event(self, report: HostArray) -> StepEvent:
        values, at = report[: self.scalars_end].tolist(), self.at
        rates = tuple([values[position] for position in self.rates])
        return StepEvent(
            step=int(values[at["step"]]),
            updates=int(values[at["updates"]]),
            loss=values[at["loss"]],
            loss_scale=values[at["loss_scale"]],
            next_loss_scale=values[at["next_loss_scale"]],
            lr=rates[0],
            lrs=rates,
            skipped=bool(values[at["skipped"]]),
            grad_norm=values[at["grad_norm"]],
        )


class EventQueue:
    """Delivers in order, and never waits for the device unless it is told to."""

    def __init__(self) -> None:
        self.reports: deque[tuple[ReportLayout, Report]] = deque()
        self.step_hooks: dict[object, Hook] = {}
        self.tensor_hooks: dict[object, Hook] = {}
        self.calls_seen = 0
        # If one hook raises, the others still get the event, on the next delivery.
        self._owed: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_delivering = False

    @property
    def next_call(self) -> int:
        return self.calls_seen + len(self.reports)

    def wants_statistics(self) -> bool:
        return any(self.next_call % hook.every == 0 for hook in self.tensor_hooks.values())

    def deliver(self, *, wait: bool) -> None:
        if self._is_delivering:  # A hook has called the graph, or read a recording.
            return
        try:
            self._is_delivering = True
            while self._owed or (self.reports and (wait or self.reports[0][1].is_ready())):
                if self._owed:
                    self._call_next()
                else:
                    self._open_next()
        finally:
            self._is_delivering = False

    def _call_next(self) -> None:
        function, arguments = self._owed[0]
        if isinstance(function, Repeatable):
            function(*arguments)
            self._owed.popleft()
        else:
            self._owed.popleft()
            function(*arguments)

    def _open_next(self) -> None:
        layout, report = self.reports[0]
        values = report.read()
        try:
            raise_failed_check(layout.checks, values)
        except ValueError:
            self.reports.popleft()
            raise
        step = int(values[layout.at["step"]])
        owed: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        if layout.observed:
            entries = tuple(statistics.read_statistics(n, values[at]) for n, at in layout.observed)
            due = [hook for hook in self.tensor_hooks.values() if step % hook.every == 0]
            owed += [(hook.function, (step, entries)) for hook in due]
        if layout.is_training:
            event = layout.event(values)
            owed += [(hook.function, (event,)) for hook in self.step_hooks.values()]
            if layout.scaler is not None:
                owed.append((layout.scaler._observe, (event.loss_scale, event.skipped)))
        count = partial(setattr, self, "calls_seen", step + 1)
        call_atomically([count, partial(self._owed.extend, owed), self.reports.popleft])
