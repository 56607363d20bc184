"""NCCL imitated over MPI, under CuPy's real binding.

It is a library that takes libnccl's place, so every call goes through CuPy's own signatures and
conversions. It knows just the all-reduce, and shows nothing of NCCL's transports or speed.
"""

import ctypes
import re
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import cache
from .compiler import package_directories, run_compiler
from .device import Device

_INVALID_USAGE = 5
_TYPES = {7: np.float32, 8: np.float64}  # ncclFloat32 and ncclFloat64
_SUM = 0
_IDENTITY = b"imitated\0with a zero and \xff inside".ljust(128, b".")

_SOURCE = """
#include <stddef.h>
struct Id { char bytes[128]; };
extern "C" {
int (*identify)(Id*);
int (*join)(int, Id*, int);
int (*reduce)(void*, void*, size_t, int, int, void*);
const char* ncclGetErrorString(int) { return "refused by the imitation of NCCL"; }
int ncclGetVersion(int* version) { *version = 22707; return 0; }
int ncclGetUniqueId(Id* id) { return identify(id); }
int ncclCommInitRankConfig(void** comm, int ranks, Id id, int rank, void*) {
  *comm = &join;
  return join(ranks, &id, rank);
}
int ncclAllReduce(void* from, void* to, size_t count, int type, int op, void* comm, void* stream) {
  return comm == &join ? reduce(from, to, count, type, op, stream) : 4;
}
int ncclCommDestroy(void*) { return 0; }
"""


class Imitation:
    """`streams` has the handle of the stream of each all-reduce so far."""

    def __init__(self, device: Device) -> None:
        self.streams: list[int] = []
        self._device = device
        self._ranks = None
        self._gpu = None
        self._callbacks = []
        self._library = ctypes.CDLL(str(_build()), mode=ctypes.RTLD_GLOBAL)
        number, pointer = ctypes.c_int, ctypes.c_void_p
        self._provide(self.identify, pointer)
        self._provide(self.join, number, pointer, number)
        self._provide(self.reduce, pointer, pointer, ctypes.c_size_t, number, number, pointer)

    def _provide(self, method: Callable, *types: type) -> None:
        def call(*arguments):
            try:
                method(*arguments)
            except Exception:
                traceback.print_exc()
                return _INVALID_USAGE
            return 0

        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(call))
        address = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._library, method.__name__).value = address

    def identify(self, identity):
        from mpi4py import MPI

        ctypes.memmove(identity, bytes([MPI.COMM_WORLD.rank]) + _IDENTITY[1:], 128)

    def join(self, count, identity, rank):
        from mpi4py import MPI

        self._ranks, self._gpu = MPI.COMM_WORLD.Dup(), self._device.current
        calls = self._ranks.allgather((count, ctypes.string_at(identity, 128), rank, self._gpu))
        counts, identities, ranks, gpus = zip(*calls, strict=True)
        assert set(counts) == {len(calls)} and sorted(ranks) == list(range(len(calls)))
        assert len(set(identities)) == 1 and identities[0][1:] == _IDENTITY[1:]
        assert len(set(gpus)) == len(gpus), "Duplicate GPU detected"

    def reduce(self, source, target, count, kind, operation, handle):
        device, timeline = self._device, self._device.timeline
        stream = device.lookup(handle or 0)
        assert operation == _SUM and device.current == self._gpu and stream.capture is None
        assert len(set(self._ranks.allgather((count, kind)))) == 1, "The ranks' calls differ."
        own, total = np.empty((2, count), _TYPES[kind])
        for address in (source, target):
            region = device.memory.find(address)
            assert region and not region.pinned, "NCCL takes device memory."
            assert address + own.nbytes <= region.address + region.size
        self.streams.append(handle)
        # The other ranks need this one's share now, so what the stream has waited for runs, and no
        # more. The result lands as late as any work. A missing wait on either side shows.
        read = timeline.submit(
            stream, action=lambda: ctypes.memmove(own.ctypes, source, own.nbytes)
        )
        timeline.finish(read)
        self._ranks.Allreduce(own, total)
        timeline.submit(stream, action=lambda: ctypes.memmove(target, total.ctypes, total.nbytes))


def _build() -> Path:
    """Each other function that the binding links to refuses."""
    (root,) = package_directories("cupy_backends")
    (binding,) = root.glob("cuda/libs/nccl.*.so")
    linked = {
        name.decode() for name in re.findall(rb"\0(nccl[A-Z]\w+)(?=\0)", binding.read_bytes())
    }
    rest = sorted(name for name in linked if f"{name}(" not in _SOURCE)
    unit = (
        _SOURCE + "".join(f"int {name}() {{ return {_INVALID_USAGE}; }}\n" for name in rest) + "}"
    )
    flags = ("-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libnccl.so.2", "-xc++", "-")
    return cache.cached_file(
        f"nccl/{cache.digest(unit, flags)}.so",
        write=lambda path: run_compiler(*flags, "-o", path, source=unit),
    )
