"""The all-reduce on GPUs: NCCL, through CuPy's raw binding.

It is queued between two CUDA graphs, and is captured in neither. NCCL requires that all ranks
capture together and replay the same capture, but one rank alone may compile again, as for a
tensor hook or a shorter batch.
"""

import atexit
import functools
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

from amptutor.backends.cuda.discovery import cupy_major
from amptutor.backends.cuda.gpu import Gpu
from amptutor.formats.dtypes import float32
from amptutor.kernels.primitives import Buffer
from amptutor.ranks.world import world
from amptutor.support.errors import DeviceError


def import_nccl() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            "Several GPUs need NCCL, which CuPy cannot load. "
            f"Run: pip install nvidia-nccl-cu{cupy_major()}"
        )
    return nccl


def _refuse_shared_gpus(gpu: Gpu) -> None:
    places = world.gather((socket.gethostname(), gpu.device.pci_bus_id))
    for rank, place in enumerate(places):
        if (first := places.index(place)) != rank:
            raise DeviceError(
                f"Ranks {first} and {rank} are on the same GPU, but NCCL needs one for each. Start "
                'no more ranks on a machine than it has GPUs, and use "cuda" after '
                "distributed.init()."
            )


class Collectives:
    def __init__(self, gpu: Gpu) -> None:
        """All ranks must do this together, with their GPU current."""
        self._nccl = nccl = import_nccl()
        _refuse_shared_gpus(gpu)
        rank, size = world.place[:2]
        identity = world.gather(nccl.get_unique_id() if rank == 0 else None)[0]
        self._communicator = nccl.NcclCommunicator(size, identity, rank)
        self._compute = gpu.stream
        self._own = cupy.cuda.Stream(non_blocking=True)
        self._ready, self._done = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        # The other ranks' GPUs need this one until its last all-reduce has run.
        atexit.register(gpu.stream.synchronize)

    def summing(self, source: int, target: int, buffer: Buffer) -> list[Callable[[], object]]:
        """The calls that queue an all-reduce from one address to another."""
        nccl, compute, own = self._nccl, self._compute, self._own
        kind = nccl.NCCL_FLOAT32 if buffer.dtype is float32 else nccl.NCCL_FLOAT64
        queue = partial(
            self._communicator.allReduce, source, target, buffer.size, kind, nccl.NCCL_SUM
        )
        if world.uses_compute_stream:
            return [partial(queue, compute.ptr), world.releasing()]
        return [
            partial(self._ready.record, compute),
            partial(own.wait_event, self._ready),
            partial(queue, own.ptr),
            partial(self._done.record, own),
            partial(compute.wait_event, self._done),
            world.releasing(),
        ]


@functools.cache
def collectives_of(gpu: Gpu) -> Collectives:
    return Collectives(gpu)
