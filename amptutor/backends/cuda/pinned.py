"""Rings of pinned host memory, through which data crosses to and from a GPU without a wait.

A slot is in use until the event recorded after its copy has happened. The host waits only when
it comes round to such a slot: when it is a whole ring ahead of the GPU.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from amptutor.backends.cuda.gpu import CUDA_ERRORS, Gpu, explain
from amptutor.formats.dtypes import DType, HostArray
from amptutor.formats.rounding import check_fits
from amptutor.kernels.memory import ALIGNMENT
from amptutor.kernels.strides import ceil_divide

MOST_SLOTS = 64
_RING_BYTES = 64 << 20


def aligned(nbytes: int) -> int:
    return ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT


def write_converted(target: HostArray, source: HostArray, dtype: DType) -> None:
    """Fills the bytes `target` with `source`. As on the CPU, half is reached through float32."""
    check_fits(source, dtype)
    with np.errstate(all="ignore"):
        if dtype.is_half and source.dtype != dtype.numpy:
            source = source.astype(np.float32, copy=False)
        np.copyto(target.view(dtype.numpy).reshape(source.shape), source, casting="unsafe")


class PinnedSlot:
    def __init__(self, gpu: Gpu, data: HostArray) -> None:
        self.data = data
        self.address: int = data.ctypes.data
        self.event = cupy.cuda.Event(disable_timing=True)
        # To be called, atomically, with the copies that use the slot.
        self.release: Callable[[], object] = partial(self.event.record, gpu.stream)
        self.report: weakref.ref[RingReport] | None = None

    def wait(self) -> None:
        if not self.event.done:
            self.event.synchronize()


class Ring:
    def __init__(self, gpu: Gpu, slot_bytes: int) -> None:
        stride = aligned(max(1, slot_bytes))
        count = min(MOST_SLOTS, max(2, _RING_BYTES // stride))
        # Not from CuPy's pinned pool, which would hand it out again with copies under way.
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(count * stride), 0)
        rows = np.frombuffer(memory, np.uint8, count * stride).reshape(count, stride)
        self._slots = [PinnedSlot(gpu, row[:slot_bytes]) for row in rows]
        self._turn = 0
        weakref.finalize(self, _free_when_idle, gpu.stream, memory).atexit = False

    def acquire(self) -> PinnedSlot:
        slot = self._slots[self._turn]
        slot.wait()
        if slot.report is not None and (report := slot.report()) is not None:
            report.read()  # It keeps its values from now on.
        self._turn = (self._turn + 1) % len(self._slots)
        return slot


def _free_when_idle(stream: Any, memory: object) -> None:
    """Holds the last reference to `memory` until no copy can be using it."""
    stream.synchronize()


class RingReport:
    """A report that is on its way into a slot. Any thread may read it."""

    def __init__(self, gpu: Gpu, slot: PinnedSlot) -> None:
        self._gpu, self._slot = gpu, slot
        self._values: HostArray | None = None
        slot.report = weakref.ref(self)

    def is_ready(self) -> bool:
        try:
            return self._values is not None or bool(self._slot.event.done)
        except CUDA_ERRORS as error:
            raise explain(error, self._gpu.name) from error

    def read(self) -> HostArray:
        if self._values is None:
            try:
                self._slot.wait()
            except CUDA_ERRORS as error:
                raise explain(error, self._gpu.name) from error
            values = self._slot.data.view(np.float64).copy()
            # If another thread has reused the slot meanwhile, it saved the values first.
            if self._values is None:
                self._values = values
        return self._values
