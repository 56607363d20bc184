"""Allocations and copies of the CUDA runtime, under the names of CuPy's bindings.

When a copy blocks the host follows "API synchronization behavior" in the runtime's manual.
"""

import ctypes

from .device import Device
from .emulator import KernelError
from .errors import Status, runtime_error
from .memory import Allocation, Region

_UNREGISTERED, _HOST, _DEVICE = range(3)  # cudaMemoryType


class MemoryApi:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._timeline = device.timeline
        self._memory = device.memory

    def memGetInfo(self):
        limit = self._device.settings.memory_limit
        return max(limit - self._memory.device_bytes, 0), limit

    def malloc(self, size):
        if size > self.memGetInfo()[0]:
            raise runtime_error(Status.MEMORY_ALLOCATION)
        return self._allocate(size, pinned=False)

    def hostAlloc(self, size, flags):
        """With unified addressing all pinned memory is mapped, at its host address."""
        return self._allocate(size, pinned=True)

    def hostRegister(self, pointer, size, flags):
        self._memory.add(Region(address=pointer, size=size, pinned=True))

    def free(self, pointer):
        self._release(pointer, pinned=False)

    def freeHost(self, pointer):
        self._release(pointer, pinned=True)

    def hostUnregister(self, pointer):
        self._release(pointer, pinned=True)

    def pointerGetMemoryType(self, pointer):
        region = self._memory.find(pointer)
        if region is None or pointer == region.address + region.size:
            return _UNREGISTERED
        return _HOST if region.pinned else _DEVICE

    def pointerGetAttributes(self, pointer):
        from cupy_backends.cuda.api.runtime import PointerAttributes

        memory_type = self.pointerGetMemoryType(pointer)
        if memory_type == _UNREGISTERED:
            return PointerAttributes(-2, 0, pointer, memory_type)  # -2 is cudaInvalidDeviceId.
        return PointerAttributes(0, pointer, pointer if memory_type == _HOST else 0, memory_type)

    def memcpy(self, target, source, size, kind):
        self._copy(target, source, size, stream=0, asynchronous=False)

    def memcpyAsync(self, target, source, size, kind, stream):
        self._copy(target, source, size, stream=stream, asynchronous=True)

    def memset(self, pointer, value, size):
        self.memsetAsync(pointer, value, size, 0)

    def memsetAsync(self, pointer, value, size, stream):
        queue = self._device.lookup(stream)
        region = self._region_of(pointer, size)
        if size and region is None:
            raise runtime_error(Status.INVALID_VALUE)

        def fill():
            self._require_alive(region)
            ctypes.memset(pointer, value, size)

        self._timeline.submit(queue, action=fill)
        self._device.counts.memsets += queue.capture is None

    def _allocate(self, size, *, pinned):
        self._timeline.forbid_in_any_capture(unless_relaxed=True)
        if size == 0:
            return 0
        allocation = Allocation(size)
        self._memory.add(
            Region(address=allocation.address, size=size, pinned=pinned, allocation=allocation)
        )
        self._device.counts.allocations += 1
        return allocation.address

    def _release(self, pointer, *, pinned):
        if pointer == 0:
            return
        self._timeline.forbid_in_any_capture(unless_relaxed=True)
        region = self._memory.find(pointer)
        if region is None or (region.address, region.pinned) != (pointer, pinned):
            raise runtime_error(Status.INVALID_VALUE)
        self._device.counts.frees += 1
        self._device.counts.synchronizations += 1
        self._timeline.finish_all()
        self._memory.remove(region)

    def _region_of(self, pointer, size):
        """The region of these bytes, or None for pageable host memory."""
        if self.pointerGetMemoryType(pointer) == _UNREGISTERED:
            return None
        region = self._memory.find(pointer)
        if pointer + size > region.address + region.size:
            raise runtime_error(Status.INVALID_VALUE)
        return region

    def _require_alive(self, *regions):
        if any(region and self._memory.find(region.address) is not region for region in regions):
            raise KernelError("A graph copies or fills memory that has been freed.")

    def _copy(self, target, source, size, *, stream, asynchronous):
        if size == 0:
            return
        queue = self._device.lookup(stream)
        target_region, source_region = self._region_of(target, size), self._region_of(source, size)
        if not (target_region and source_region):
            # Stricter than CUDA: nothing would keep pageable memory alive for a replay.
            self._timeline.forbid_in_capture(queue)
        to_device = target_region is not None and not target_region.pinned
        from_device = source_region is not None and not source_region.pinned

        if to_device and source_region is None:
            # Pageable memory is staged at once, and reaches the device later.
            if not asynchronous:
                self._device.wait_for(self._timeline.submit(queue))
            source = ctypes.string_at(source, size)
            blocks = False
        elif asynchronous:
            blocks = target_region is None or not (to_device or from_device)
        else:
            blocks = not (to_device and from_device)

        def copy():
            self._require_alive(target_region, source_region)
            ctypes.memmove(target, source, size)

        work = self._timeline.submit(queue, action=copy)
        if queue.capture is None:
            self._device.counts.copies += 1
            if blocks:
                self._device.wait_for(work)
