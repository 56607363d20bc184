"""When a live view may have its next frame, so that frames take little of training's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.01  # Of the processor time. Sending a frame also costs some on other threads.
_SHORTEST_GAP = 0.125
_LONGEST_GAP = 1.0
_POLLING_GAP = 0.005  # Reading the processor time is a system call, too slow for every small step.


class FrameBudget:
    """A frame is paid for by the processor time that training has had since the one before.

    The clock alone would not do: on a crowded machine, a second on it may hold a tenth of a
    second's training. A loop that mostly waits earns little, so it gets a frame a second anyway.
    """

    def __init__(self) -> None:
        self._earliest = self._latest = self._paid_at = 0.0

    def is_due(self) -> bool:
        """Whether to send a frame now. Cheap enough to ask at every step."""
        now = time.perf_counter()
        if now < self._earliest:
            return False
        if now >= self._latest or time.process_time() >= self._paid_at:
            return True
        self._earliest = now + _POLLING_GAP
        return False

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Make and send a frame inside this block."""
        start = time.thread_time()
        yield
        cost = time.thread_time() - start
        now = time.perf_counter()
        self._earliest, self._latest = now + _SHORTEST_GAP, now + _LONGEST_GAP
        self._paid_at = time.process_time() + cost / _SHARE
