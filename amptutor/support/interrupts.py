"""Holds Ctrl+C back while code runs that cannot start again from the middle."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """A SIGINT that arrives inside takes effect on the way out.

    An interrupted import leaves a package's submodules loaded and the package itself not. For
    Numba and others with native state, every later import then fails until Python restarts.
    """
    handler = signal.getsignal(signal.SIGINT)
    # Python runs handlers only in the main thread.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda number, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
