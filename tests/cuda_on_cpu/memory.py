"""The emulated device's memory: host memory that starts as NaN and ends where it should."""

import bisect
import ctypes
import mmap
from dataclasses import dataclass

from .processes import is_sanitized

_ALIGNMENT = 256  # What cudaMalloc promises.

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Allocation:
    """Bytes of all ones, which is NaN in every float format, until `release`.

    Under ASan the size is exact. Otherwise it is rounded up to `alignment`, and an inaccessible
    page follows.
    """

    def __init__(self, size: int, *, alignment: int = _ALIGNMENT) -> None:
        self._pages = None
        if is_sanitized():
            pointer = ctypes.c_void_p()
            if _libc.posix_memalign(ctypes.byref(pointer), _ALIGNMENT, size):
                raise MemoryError(f"The host has no {size} bytes for the emulated device.")
            self.address = pointer.value
            ctypes.memset(self.address, 0xFF, size)
            return
        page = mmap.PAGESIZE
        body = _round_up(size, page)
        self._pages = mmap.mmap(-1, body + 2 * page, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + page
        ctypes.memset(start, 0xFF, body)
        _libc.mprotect(start - page, page, 0)
        _libc.mprotect(start + body, page, 0)
        self.address = start + body - _round_up(size, alignment)

    def release(self) -> None:
        if self._pages is None:
            _libc.free(self.address)
        else:
            self._pages.close()


@dataclass
class Region:
    """Memory that the device can reach. Registered host memory has no allocation of ours."""

    address: int
    size: int
    pinned: bool
    allocation: Allocation | None = None


class AddressSpace:
    """Tells device memory, pinned memory and ordinary host memory apart by address."""

    def __init__(self) -> None:
        self.device_bytes = 0
        self._addresses: list[int] = []
        self._regions: dict[int, Region] = {}

    def add(self, region: Region) -> None:
        self._regions[region.address] = region
        bisect.insort(self._addresses, region.address)
        self.device_bytes += 0 if region.pinned else region.size

    def remove(self, region: Region) -> None:
        self._addresses.remove(region.address)
        del self._regions[region.address]
        self.device_bytes -= 0 if region.pinned else region.size
        if region.allocation:
            region.allocation.release()

    def find(self, address: int) -> Region | None:
        """The region that holds `address`, or that ends there, as an empty view may."""
        position = bisect.bisect_right(self._addresses, address)
        region = self._regions[self._addresses[position - 1]] if position else None
        return region if region and address <= region.address + region.size else None
