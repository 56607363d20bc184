"""The native loop that runs a step's tasks, and the threads that help it.

The calling thread opens one wave of tasks after another. Every thread starts at a place of its own
in the wave, so it tends to meet the data that it wrote, and then claims what others have not.
Nobody waits for a helper that has claimed nothing, so a busy machine costs no more than the help.
"""

import ctypes
import functools
import queue
import sys
import threading
from collections.abc import Callable

from amptutor.backends.numba.jobs import TASK_FIELDS
from amptutor.backends.numba.native import KernelSource, address_of

# A task's row: its kernel, its arguments, then its fields.
TASK_ROW = 2 + TASK_FIELDS

# A wave's row is its first task, its number of tasks, and whether it is worth sharing.
# `counters` has the waves opened, then each wave's finished tasks, then each task's claims.
_SOURCE = f"""\
def kernel(step, counters, thread):
    waves, wave_count, tasks = integer(step), integer(step + 8), integer(step + 16)
    scratch = integer(step + 24) + thread * integer(step + 32)
    threads, relax = integer(step + 40), integer(step + 48)
    for wave in range(wave_count):
        first, count = integer(waves + 24 * wave), integer(waves + 24 * wave + 8)
        is_shared = threads > 1 and integer(waves + 24 * wave + 16) != 0
        finished = counters + 8 * (1 + wave)
        if thread == 0 and threads > 1:
            atomic_add(counters, 1)
        if thread > 0 and not is_shared:
            continue
        spins = 0
        while thread > 0 and atomic_read(counters) <= wave:
            spins += 1
            if relax and spins > 20000:
                call_address(relax)
        for turn in range(count):
            number = first + (turn + quotient(thread * count, threads)) % count
            claim = counters + 8 * (1 + wave_count + number)
            if not is_shared or (atomic_read(claim) == 0 and atomic_add(claim, 1) == 0):
                task = tasks + {8 * TASK_ROW} * number
                call_address(integer(task), integer(task + 8), task + 16, scratch)
                if is_shared:
                    atomic_add(finished, 1)
        while thread == 0 and is_shared and atomic_read(finished) < count:
            spins += 1
            if relax and spins > 20000:
                call_address(relax)
"""


@functools.cache
def driver() -> Callable[[int, int, int], None]:
    """`driver()(step, counters, thread)`. It runs without the GIL, and cannot be interrupted."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    return signature(address_of(KernelSource(_SOURCE, 1)))


@functools.cache
def relax_address() -> int:
    """The system's function by which a waiting thread gives way, or 0."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    elif (function := getattr(ctypes.CDLL(None), "sched_yield", None)) is None:
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Helpers:
    """Threads that sleep between steps. A job is a call, and the arrays that it keeps alive."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], None], object]] = queue.SimpleQueue()
        self._count = 0

    def grow_to(self, count: int) -> None:
        while self._count < count:
            self._count += 1
            threading.Thread(target=self._serve, name="amptutor kernels", daemon=True).start()

    def _serve(self) -> None:
        while True:
            job = self.jobs.get()
            job[0]()
            del job


@functools.lru_cache(maxsize=1)
def helpers_of(process: int) -> Helpers:
    """By process, since a forked child has none of its parent's threads."""
    return Helpers()
