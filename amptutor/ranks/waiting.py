"""Waiting for other ranks."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

BUSY_SECONDS = 0.05


def wait_until(is_done: Callable[[], object], seconds: float = math.inf) -> bool:
    """MPI's own waits spin, which takes the core from the very rank that is awaited."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if waited < BUSY_SECONDS and hasattr(os, "sched_yield"):
            os.sched_yield()
        else:
            time.sleep(0.001)
    return True


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Ctrl+C takes effect after the block, as a collective cannot be left half done."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[tuple[int, FrameType | None]] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
