"""The steps of one graph, kept at the least cost to the loop that trains it."""

import operator

import numpy as np

from amptutor.observe.delayed_scales import ScaleLog
from amptutor.observe.events import StepEvent
from amptutor.observe.headroom import HeadroomLog
from amptutor.viz.series import FIELDS, Curve

_row_of = operator.attrgetter(*FIELDS)


class History:
    """Step events in columns. Adding one only appends to a list; arrays are filled when read.

    It shows the run as it now stands: when the graph goes back to an earlier state, the steps after
    that state are forgotten.
    """

    def __init__(self) -> None:
        self.headroom = HeadroomLog()
        self.scales = ScaleLog()
        self._table = np.empty((len(FIELDS), 0))
        self._length = 0
        self._waiting: list[tuple[float, ...]] = []
        self._injected: list[int] = []
        self.next_step = 0

    def add(self, event: StepEvent) -> None:
        """Note one step."""
        if event.step < self.next_step:
            self.forget_from(event.step)
        if event.injected:
            self._injected.append(event.step)
        self.next_step = event.step + 1
        self._waiting.append(_row_of(event))

    def forget_from(self, step: int) -> None:
        """Drop this step and all later ones."""
        self._length = int(np.searchsorted(self.curve()["step"], step))
        self._injected = [earlier for earlier in self._injected if earlier < step]
        self.headroom.forget_from(step)
        self.scales.forget_from(step)
        self.next_step = step

    def curve(self, name: str = "") -> Curve:
        """All the steps so far. The columns are views, good until the next change."""
        end = self._length + len(self._waiting)
        if end > self._table.shape[1]:
            grown = np.empty((len(FIELDS), 2 * end))
            grown[:, : self._length] = self._table[:, : self._length]
            self._table = grown
        if self._waiting:
            self._table[:, self._length : end] = np.array(self._waiting, dtype=np.float64).T
            self._length, self._waiting = end, []
        columns = dict(zip(FIELDS, self._table[:, :end], strict=True))
        return Curve(name, columns, tuple(self._injected))
