"""A recording whose memory is bounded, however long the run."""

import contextlib
import itertools
import math
import pickle
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from amptutor.formats.dtypes import HostArray
from amptutor.observe.events import StepEvent
from amptutor.observe.recording import Recording

MOST_ROWS = 1_000_000  # of about 65 bytes
_OPENING = 20  # The curves judge a loss against those of the first steps.


def _rows_to_keep(columns: Mapping[str, Any], alerted: list[int]) -> HostArray:
    """Up to a quarter of `MOST_ROWS` each of recent, eventful and evenly spaced steps."""
    steps, skipped = np.array(columns["step"]), np.array(columns["skipped"], bool)
    quarter = MOST_ROWS // 4
    stride = 1 << int(steps[-1] // quarter).bit_length()  # Each is a multiple of the one before.
    keep: HostArray = (steps % stride == 0) | np.isin(steps, alerted)
    # What a skip means is read from the step after it, and from when the scale grew.
    is_eventful = skipped | np.roll(skipped, 1) | (steps < _OPENING)
    is_eventful |= np.not_equal(columns["loss_scale"], columns["next_loss_scale"])
    keep[np.flatnonzero(is_eventful)[:quarter]] = keep[-quarter:] = True
    return keep


def _kept(column: Any, keep: HostArray) -> Any:
    return array(column.typecode, np.array(column)[keep].tobytes())


class ThinnedRecording(Recording, ABC):
    # If there is such a file, rows go there before any is dropped, and `to_csv` has them all.
    _archive: IO[bytes] | None = None
    _archived = (0, 0)  # its length, and how many of the rows in memory it has too
    _dropped = (0, 0)  # steps, and skips

    @abstractmethod
    def _alerted_steps(self) -> list[int]: ...

    @abstractmethod
    def _note(self, text: str) -> None: ...

    def _totals(self) -> tuple[int, int]:
        """The steps and the skips so far, with those that were dropped."""
        columns, (steps, skips) = self._columns, self._dropped
        return steps + len(columns["step"]), skips + columns["skipped"].count(1)

    def _append(self, event: StepEvent) -> None:
        super()._append(event)
        if len(self._columns["step"]) > MOST_ROWS:
            self._thin()

    def _thin(self) -> None:
        keep, length = _rows_to_keep(self._columns, self._alerted_steps()), self._write_archive()
        columns = {name: _kept(column, keep) for name, column in self._columns.items()}
        lrs = [_kept(column, keep) for column in self._lrs]
        count, (steps, skips) = len(columns["step"]), self._totals()
        # In one statement, so that an interrupt leaves them in step.
        self._columns, self._lrs, self._finished, self._archived, self._dropped = (
            columns,
            lrs,
            (count, self._finished[1]),
            (length, count),
            (steps - count, skips - columns["skipped"].count(1)),
        )
        self._note(
            f"The run has passed {MOST_ROWS:,} steps, so its arrays and curves now leave out some "
            "of the older steps. The array `step` says which are there."
        )

    def _write_archive(self) -> int:
        """Returns its new length."""
        if self._archive is None:
            return 0
        length, start = self._archived
        try:
            self._archive.seek(length)
            pickle.dump([c[start:] for c in (*self._columns.values(), *self._lrs)], self._archive)
            self._archive.flush()
            return self._archive.tell()
        except OSError as error:  # A full disk must not end the training.
            with contextlib.suppress(OSError):  # Closing tries the same write again.
                self._archive.close()
            self._archive = None
            self._note(f"The older steps could not be saved, so the CSV is thinned too. {error}")
            return 0

    def _csv_rows(self, columns: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
        length, start = 0, 0
        if self._archive is not None:
            length, start = self._archived
            self._archive.seek(0)
        while self._archive is not None and self._archive.tell() < length:
            part = pickle.load(self._archive)[: len(columns)]
            later_groups = [itertools.repeat(math.nan)] * (len(columns) - len(part))
            yield from zip(*part, *later_groups, strict=False)
        yield from itertools.islice(super()._csv_rows(columns), start, None)
