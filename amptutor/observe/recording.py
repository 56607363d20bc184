"""Keeps a graph's step events as arrays."""

from __future__ import annotations

import csv
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from amptutor.formats.dtypes import HostArray
from amptutor.observe import display
from amptutor.observe.delayed_scales import DelayedScales, ScaleLog
from amptutor.observe.events import HookHandle, InjectedStepEvent, Repeatable, StepEvent
from amptutor.observe.sources import StepSource
from amptutor.support.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TYPE_CODES = {"step": "q", "updates": "q", "skipped": "b"}
_SCALARS = tuple(name for name in StepEvent._fields if name != "lrs")


class Recordable(Protocol):
    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle: ...

    def flush(self) -> None: ...


def _column(name: str) -> Any:
    def read(recording: Recording) -> HostArray:
        recording._graph.flush()
        return np.array(recording._columns[name], dtype=bool if name == "skipped" else None)

    return property(read, doc=f"`StepEvent.{name}` of each recorded step, as a NumPy array.")


class Recording:
    """One NumPy array for each field of `StepEvent`, with an entry for each training call.

    Steps that the dashboard's Reset takes back are dropped. Those that a graph takes again after
    loading an earlier state stay in the arrays, and the plot leaves them out as the dashboard does.
    """

    def __init__(self, graph: Recordable) -> None:
        if not hasattr(graph, "register_step_hook"):
            raise TypeError(f"record takes an nn.Graph, but got {type(graph).__name__}.")
        self._graph = graph
        self._columns: dict[str, array[Any]] = {n: array(_TYPE_CODES.get(n, "d")) for n in _SCALARS}
        self._lrs: list[array[float]] = []
        self._injected: set[int] = set()  # rows
        self._delayed: dict[int, DelayedScales] = {}  # by row
        self._finished: tuple[int, StepEvent | None] = (0, None)  # whole rows, and the last one
        self._handles = [graph.register_step_hook(Repeatable(self._append))]
        if isinstance(source := getattr(graph, "_step_source", graph), StepSource):
            self._handles.append(source.register_reset_hook(self._forget_from))
            self._handles.append(source.register_delayed_scale_hook(Repeatable(self._add_scales)))

    step, updates, loss = _column("step"), _column("updates"), _column("loss")
    loss_scale, next_loss_scale = _column("loss_scale"), _column("next_loss_scale")
    lr, skipped, grad_norm = _column("lr"), _column("skipped"), _column("grad_norm")

    @property
    def lrs(self) -> HostArray:
        """The learning rates by step and group. A group has NaN before it was added."""
        return np.array(self._lrs if len(self) else [], float).T.reshape(len(self), len(self._lrs))

    @property
    def injected(self) -> HostArray:
        """`StepEvent.injected` of each recorded step, as a NumPy array."""
        return np.isin(np.arange(len(self)), [*self._injected])

    @property
    def amaxes(self) -> dict[str, HostArray]:
        """Under delayed scaling, each tensor's largest magnitude in each step; NaN on a skip."""
        return self._by_tensor("amaxes")

    @property
    def delayed_scales(self) -> dict[str, HostArray]:
        """The scale that each step gave each tensor of `amaxes`."""
        return self._by_tensor("scales")

    def _by_tensor(self, field: str) -> dict[str, HostArray]:
        count = len(self)
        columns: defaultdict[str, HostArray] = defaultdict(lambda: np.full(count, np.nan))
        for row, sample in self._delayed.items():
            for tensor, value in zip(sample.tensors, getattr(sample, field).tolist(), strict=True):
                columns[tensor][row] = value
        return dict(columns)

    def _add_scales(self, step: int, sample: DelayedScales) -> None:
        self._delayed[self._finished[0] - 1] = sample

    def _scale_log(self) -> ScaleLog:
        log, standing = ScaleLog(), self._standing()
        for row, sample in self._delayed.items():
            if standing[row]:
                log.add(self._columns["step"][row], sample)
        return log

    def events(self) -> Iterator[StepEvent]:
        """The recorded steps, as a step hook got them."""
        injected, lrs = self.injected, self.lrs
        for row in range(len(injected)):
            fields = {name: column[row] for name, column in self._columns.items()}
            fields |= {"skipped": bool(fields["skipped"]), "lrs": tuple(lrs[row].tolist())}
            yield (InjectedStepEvent if injected[row] else StepEvent)(**fields)

    def _append(self, event: StepEvent) -> None:
        """After an interrupt the event comes again, and fills what its row still lacks."""
        count, last = self._finished
        if event is last:
            return
        while len(self._lrs) < len(event.lrs):
            self._lrs.append(array("d", [np.nan]) * count)
        for column, lr in zip(self._lrs, event.lrs, strict=True):
            if len(column) == count:
                column.append(lr)
        for name, column in self._columns.items():
            if len(column) == count:
                column.append(getattr(event, name))
        if event.injected:
            self._injected.add(count)
        self._finished = (count + 1, event)

    def _forget_from(self, step: int) -> None:
        earlier = np.flatnonzero(self.step < step)
        count = int(earlier[-1]) + 1 if earlier.size else 0
        for column in (*self._columns.values(), *self._lrs):
            del column[count:]
        self._injected = {row for row in self._injected if row < count}
        self._delayed = {row: sample for row, sample in self._delayed.items() if row < count}
        self._finished = (count, None)

    def _standing(self) -> HostArray:
        """Whether each row is still part of the run: it is not if the graph later went back."""
        steps = self.step
        least_later = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:]
        standing: HostArray = steps < least_later
        return standing

    def __len__(self) -> int:
        self._graph.flush()
        return len(self._columns["step"])

    def stop(self) -> None:
        """Keeps what has been recorded, and records no more."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def plot(self) -> Figure:
        """The loss, the loss scale with its skips, the learning rate, and any delayed scales."""
        return display.plot(self)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """One row for each step. With several groups, the columns lr_0, lr_1, ... follow."""
        self._graph.flush()
        lrs = {f"lr_{number}": column for number, column in enumerate(self._lrs)}
        columns = self._columns | (lrs if len(lrs) > 1 else {})
        with replacing(path) as temporary, open(temporary, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows(self._csv_rows(columns))

    def _csv_rows(self, columns: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
        return zip(*columns.values(), strict=True)

    def __repr__(self) -> str:
        standing = self._standing()
        story = f"{standing.sum()} steps, {self.skipped[standing].sum()} skipped"
        if not standing.all():
            story += f", and {(~standing).sum()} more that a loaded state undid"
        return f"<Recording of {story}>"


def record(graph: Recordable) -> Recording:
    """Records every training call of `graph` from now on."""
    return Recording(graph)
