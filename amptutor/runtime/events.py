"""Turns the reports that come back from the device into events, and hands them to hooks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.base import Readback, call_atomically
from amptutor.compiler import amaxes, peaks, probe
from amptutor.formats.dtypes import HostArray
from amptutor.ir.program import Program
from amptutor.kernels.primitives import raise_failed_check
from amptutor.observe.delayed_scales import DelayedScales
from amptutor.observe.events import InjectedStepEvent, Repeatable, StepEvent
from amptutor.runtime.members import Members


class Hook(NamedTuple):
    function: Callable[..., object]
    every: int = 1


class ReportLayout:
    """Where each value lies in the reports of one compiled step."""

    def __init__(self, program: Program, checks: tuple[str, ...], members: Members) -> None:
        self.checks = checks
        self.scaler = members.scaler
        self.is_training = bool(members.optimizations)
        places = probe.report_places(program, start=len(checks))
        self.scalars_end = max(p.stop for k, p in places.items() if not k.startswith(probe.LABEL))
        self.at = {label: place.start for label, place in places.items()}
        self.lrs = [place.start for label, place in places.items() if label.startswith("lr/")]
        self.observed = [
            (program.by_name[label.removeprefix(probe.LABEL)], place)
            for label, place in places.items()
            if label.startswith(probe.LABEL)
        ]
        self.peaks = [
            (program.by_name[label.removeprefix(peaks.LABEL)], place.start)
            for label, place in places.items()
            if label.startswith(peaks.LABEL)
        ]
        operands = [
            o for o in amaxes.delayed_operands(program) if amaxes.AMAX + o.node.name in self.at
        ]
        self.delayed_tensors = tuple(dict.fromkeys(operand.tensor for operand in operands))
        numbers = {tensor: number for number, tensor in enumerate(self.delayed_tensors)}
        self._delayed_places = np.array(
            [
                [self.at[label + o.node.name] for o in operands]
                for label in (amaxes.AMAX, amaxes.SCALE)
            ],
            int,
        )
        self._largest = np.array([operand.largest for operand in operands])
        self._tensor_numbers = np.array([numbers[operand.tensor] for operand in operands], int)
        self._last_of_each = np.bincount(self._tensor_numbers).cumsum() - 1

    def delayed_scales(self, report: HostArray) -> DelayedScales:
        """A tensor is quantized once for each micro-batch. The fullest stands for them."""
        amax, scale = report[self._delayed_places]
        fills = amax * scale / self._largest
        chosen = np.lexsort((fills, self._tensor_numbers))[self._last_of_each]
        return DelayedScales(self.delayed_tensors, amax[chosen], scale[chosen], fills[chosen])

    def headrooms(self, report: HostArray) -> dict[str, float]:
        """The least of each module's half activations."""
        least: dict[str, float] = {}
        for node, place in self.peaks:
            peak = float(report[place])
            room = node.dtype.format.largest / peak if peak else math.inf
            room = 0.0 if math.isnan(room) else room
            least[node.module] = min(room, least.get(node.module, math.inf))
        return least

    def event(self, report: HostArray) -> StepEvent:
        values, at = report[: self.scalars_end].tolist(), self.at
        lrs = tuple([values[position] for position in self.lrs])
        kind = InjectedStepEvent if values[at["injected"]] else StepEvent
        return kind(
            step=int(values[at["step"]]),
            updates=int(values[at["updates"]]),
            loss=values[at["loss"]],
            loss_scale=values[at["loss_scale"]],
            next_loss_scale=values[at["next_loss_scale"]],
            lr=lrs[0],
            lrs=lrs,
            skipped=bool(values[at["skipped"]]),
            grad_norm=values[at["grad_norm"]],
        )


class EventQueue:
    """Delivers in order, and never waits for the device unless it is told to."""

    def __init__(self) -> None:
        self.reports: deque[tuple[ReportLayout, Readback]] = deque()
        self.step_hooks: dict[object, Hook] = {}
        self.tensor_hooks: dict[object, Hook] = {}
        self.headroom_hooks: dict[object, Hook] = {}
        self.delayed_scale_hooks: dict[object, Hook] = {}
        self.reset_hooks: dict[object, Hook] = {}
        self.calls_seen = 0
        # If one hook raises, the others still get the event, on the next delivery.
        self._owed: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_delivering = False

    @property
    def next_call(self) -> int:
        return self.calls_seen + len(self.reports)

    def wants_statistics(self) -> bool:
        return any(self.next_call % hook.every == 0 for hook in self.tensor_hooks.values())

    def wants_peaks(self) -> bool:
        """A run with no warm-up can diverge in its first steps. Later, headroom changes slowly."""
        call = self.next_call
        return call < 20 or call % (20 if call < 1000 else 100) == 0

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
            entries = tuple(probe.read_statistics(n, values[at]) for n, at in layout.observed)
            due = [hook for hook in self.tensor_hooks.values() if step % hook.every == 0]
            owed += [(hook.function, (step, entries)) for hook in due]
        if layout.is_training:
            event = layout.event(values)
            owed += [(hook.function, (event,)) for hook in self.step_hooks.values()]
            # A skipped step's amaxes enter no history.
            if self.delayed_scale_hooks and layout.delayed_tensors and not event.skipped:
                arguments = (step, layout.delayed_scales(values))
                owed += [(hook.function, arguments) for hook in self.delayed_scale_hooks.values()]
            if layout.scaler is not None:
                owed.append((layout.scaler._observe, (event.loss_scale, event.skipped)))
        if layout.peaks:  # After the event, which tells a view if the run has gone back.
            headrooms = layout.headrooms(values)
            owed += [(hook.function, (step, headrooms)) for hook in self.headroom_hooks.values()]
        count = partial(setattr, self, "calls_seen", step + 1)
        call_atomically([count, partial(self._owed.extend, owed), self.reports.popleft])
