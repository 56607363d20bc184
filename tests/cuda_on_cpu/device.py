"""The emulated device: its switches, its counters, and the state behind CUDA's handles."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from .emulator import capability_of
from .errors import Status, runtime_error
from .memory import AddressSpace
from .streams import Stream, Timeline, Work


@dataclass
class Counts:
    """Calls by the host. What is captured into a graph, or replayed from one, is not counted."""

    launches: int = 0
    graph_launches: int = 0
    copies: int = 0
    memsets: int = 0
    allocations: int = 0  # From the driver, of device or pinned memory; not from CuPy's pools.
    frees: int = 0
    synchronizations: int = 0  # Calls that block on a GPU: waits, frees and some copies.
    queries: int = 0
    compilations: int = 0  # Cubins that were asked of NVRTC.


@dataclass(slots=True)
class Settings:
    """What a test may change at any time. Queued kernels obey the settings of when they run."""

    memory_limit: int = 4 << 30
    driver: bool = True  # False: as on a machine with no NVIDIA driver.
    visible: bool = True  # False: a driver, but no device.
    count: int = 1  # Of devices. They share their memory and streams; only the number differs.
    wrong_mma: bool = False
    reverse: bool = False  # Blocks and threads run last to first.
    lag_polls: int = 3  # A query of queued work says "not ready" this many times,
    lag_launches: int = 4  # unless this many launches, of kernels or graphs, have followed it.


class Device:
    def __init__(self, *, arch: str) -> None:
        self.arch = arch
        self.capability = capability_of(arch)
        self.name = f"CPU emulator of {arch} (not a GPU)"
        self.settings = Settings()
        self.counts = Counts()
        self.current = 0
        self.nccl = None  # The imitation, if one was asked for.
        self.memory = AddressSpace()
        self.timeline = Timeline()
        # The null stream, cudaStreamLegacy and cudaStreamPerThread have fixed handles.
        self._objects = {0: self.timeline.legacy, 1: self.timeline.legacy, 2: Stream()}
        self._handles = itertools.count(0x1000, 16)

    @contextlib.contextmanager
    def configured(self, **changes: object) -> Iterator[None]:
        """Change some `Settings` for the length of a `with` block."""
        before = self.settings
        self.settings = dataclasses.replace(before, **changes)
        try:
            yield
        finally:
            self.settings = before

    @contextlib.contextmanager
    def counting(self) -> Iterator[Counts]:
        """Give `Counts` that, once the `with` block ends, hold what happened in it."""
        before, counts = dataclasses.asdict(self.counts), Counts()
        try:
            yield counts
        finally:
            for name, start in before.items():
                setattr(counts, name, getattr(self.counts, name) - start)

    def register(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def lookup(self, handle: int):
        if handle not in self._objects:
            raise runtime_error(Status.INVALID_HANDLE)
        return self._objects[handle]

    def forget(self, handle: int) -> None:
        self.lookup(handle)
        del self._objects[handle]

    def wait_for(self, work: Work) -> None:
        self.counts.synchronizations += 1
        self.timeline.finish(work)
        self.timeline.raise_fault()

    def poll(self, work: Work) -> int:
        self.counts.queries += 1
        work.polls += 1
        later_launches = self.timeline.launches - work.launches_before
        if work.polls > self.settings.lag_polls or later_launches >= self.settings.lag_launches:
            self.timeline.finish(work)
            self.timeline.raise_fault()
        return int(Status.SUCCESS if work.done else Status.NOT_READY)
