"""Each module's headroom over a run, in bounded memory.

Headroom is the half format's largest number over a module's largest magnitude. At 1 the module
overflows, and 0 stands for one that has.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

_MOST_SAMPLES = 256


class HeadroomLog:
    """Samples by step. When there are many, neighbors merge into their minimum: no dip is lost."""

    def __init__(self) -> None:
        self.modules: dict[str, int] = {}  # Each one's place in a row.
        self._rows: dict[int, NDArray[np.float64]] = {}  # By step, in order.

    def add(self, step: int, headrooms: Mapping[str, float]) -> None:
        """A step that is not the latest means that the run has gone back to it."""
        self.forget_from(step)
        places = [self.modules.setdefault(module, len(self.modules)) for module in headrooms]
        row = np.full(len(self.modules), math.nan)
        row[places] = [*headrooms.values()]
        if len(self._rows) >= _MOST_SAMPLES:
            self._thin()
        self._rows[step] = row

    def forget_from(self, step: int) -> None:
        """Drops the samples of this step and all later ones."""
        while self._rows and next(reversed(self._rows)) >= step:
            self._rows.popitem()

    def table(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps, and the headrooms by step and module: NaN where a module did not run."""
        values = np.full((len(self._rows), len(self.modules)), math.nan)
        for whole, row in zip(values, self._rows.values(), strict=True):
            whole[: len(row)] = row
        return np.array([*self._rows], dtype=np.int64), values

    def __iter__(self) -> Iterator[tuple[int, dict[str, float]]]:
        for step, row in self._rows.items():
            pairs = zip(self.modules, row.tolist(), strict=False)
            yield step, {module: value for module, value in pairs if not math.isnan(value)}

    def __len__(self) -> int:
        return len(self._rows)

    def _thin(self) -> None:
        steps, values = self.table()
        stretches = (steps - steps[0]) * (_MOST_SAMPLES // 2) // (steps[-1] - steps[0] + 1)
        starts = np.flatnonzero(np.diff(stretches, prepend=-1))
        # A minimum takes its stretch's last step: it was not known any earlier.
        ends = steps[np.append(starts[1:], len(steps)) - 1].tolist()
        self._rows = dict(zip(ends, np.fmin.reduceat(values, starts), strict=True))
