"""Counts the bytes of a GPU's live arrays."""

import weakref
from collections import deque

from amptutor.backends.base import MemoryUsage


class Ledger:
    """Call it under the GPU's lock."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[object], int] = {}
        # Filled from C. A finalizer in Python would swallow an interrupt that landed in it.
        self._freed: deque[weakref.ref[object]] = deque()
        self._usage = MemoryUsage()

    def add(self, array: object, nbytes: int, reserved: int) -> None:
        self._sizes[weakref.ref(array, self._freed.append)] = nbytes
        self._usage = self._usage._replace(allocated=self._usage.allocated + nbytes)
        self.read(reserved)

    def read(self, reserved: int, *, reset_peaks: bool = False) -> MemoryUsage:
        """`reserved` is what the pool holds now. Without a pool, that is what is allocated."""
        allocated, peak, _, peak_reserved = self._usage
        while self._freed:
            allocated -= self._sizes.pop(self._freed.popleft())
        if reset_peaks:
            peak = peak_reserved = 0
        reserved = max(reserved, allocated)
        self._usage = MemoryUsage(
            allocated, max(peak, allocated), reserved, max(peak_reserved, reserved)
        )
        return self._usage
