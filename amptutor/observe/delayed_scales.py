"""What delayed scaling saw and did in one step, and over a run in bounded memory."""

from typing import NamedTuple

import numpy as np

from amptutor.formats.dtypes import HostArray, float32

# An amax times largest / amax may come out a float32 step above the largest number.
CLIPS_ABOVE = 1 + 4 * float32.format.epsilon
_MOST_SAMPLES = 512


class DelayedScales(NamedTuple):
    """For each tensor. With accumulation, they are of the micro-batch with the highest `fills`."""

    tensors: tuple[str, ...]
    amaxes: HostArray
    scales: HostArray  # what this step multiplied by, which earlier amaxes decided
    fills: HostArray  # amax * scale over the format's largest number: above 1, values are clipped


class ScaleLine(NamedTuple):
    """One tensor's samples."""

    steps: HostArray
    amaxes: HostArray
    scales: HostArray
    fills: HostArray
    clips: HostArray  # in how many of the steps that a sample stands for it was clipped


class ScaleLog:
    """When there are many samples, each stretch keeps a tensor's fullest step: no spike is lost."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}  # by tensor
        self._rows: dict[int, HostArray] = {}  # by step, in order: the fields of `ScaleLine`
        self._places: tuple[tuple[str, ...], list[int]] = ((), [])  # for the latest `tensors`

    def add(self, step: int, sample: DelayedScales) -> None:
        self.forget_from(step)
        if sample.tensors is not self._places[0]:
            places = [self._columns.setdefault(name, len(self._columns)) for name in sample.tensors]
            self._places = sample.tensors, places
        row = np.full((len(ScaleLine._fields), len(self._columns)), np.nan)
        row[0], row[1:4, self._places[1]] = step, sample[1:]
        row[4] = row[3] > CLIPS_ABOVE
        if len(self._rows) >= _MOST_SAMPLES:
            self._thin()
        self._rows[step] = row

    def forget_from(self, step: int) -> None:
        while self._rows and next(reversed(self._rows)) >= step:
            self._rows.popitem()

    def lines(self) -> dict[str, ScaleLine]:
        table = self._table()
        found = {name: table[:, :, place] for name, place in self._columns.items()}
        found = {name: rows[~np.isnan(rows[:, 1])] for name, rows in found.items()}
        return {name: ScaleLine(*rows.T) for name, rows in found.items() if len(rows)}

    def _table(self) -> HostArray:
        """By sample, field and tensor. A tensor has NaN where it did not run."""
        table = np.full((len(self._rows), len(ScaleLine._fields), len(self._columns)), np.nan)
        for whole, row in zip(table, self._rows.values(), strict=True):
            whole[:, : row.shape[1]] = row
        return table

    def _thin(self) -> None:
        steps, table = np.array([*self._rows]), self._table()
        stretches = (steps - steps[0]) * (_MOST_SAMPLES // 2) // (steps[-1] - steps[0] + 1)
        starts = np.flatnonzero(np.diff(stretches, prepend=-1))
        fills, columns = np.nan_to_num(table[:, 3], nan=-1), np.arange(len(self._columns))
        rows = {}
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=True):
            row = table[start + fills[start:stop].argmax(axis=0), :, columns].T
            row[4] = np.nansum(table[start:stop, 4], axis=0)
            rows[int(steps[stop - 1])] = row
        self._rows = rows
