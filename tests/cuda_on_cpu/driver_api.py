"""Modules and launches of the CUDA driver, under the names of CuPy's bindings.

The emulator needs source, and the driver is given a cubin. So each cubin carries its source and
options after its last byte, where they survive any disk cache.
"""

import ctypes
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .compiler import BuildError
from .device import Device
from .emulator import KernelError, Module
from .errors import Status, driver_error

_MARKER = b"\0source for the CPU emulator\0"


def attach_source(cubin: bytes, *, source: str, options: Sequence[str]) -> bytes:
    return cubin + _MARKER + json.dumps([source, list(options)]).encode()


class DriverApi:
    def __init__(self, device: Device) -> None:
        self._device = device

    def ctxGetCurrent(self):
        return 1  # Any handle but null.

    def ctxGetDevice(self):
        return self._device.current

    def moduleLoad(self, filename):
        return self.moduleLoadData(Path(filename).read_bytes())

    def moduleLoadData(self, image):
        _, marker, attachment = image.rpartition(_MARKER)
        try:
            source, options = json.loads(attachment.rstrip(b"\0") if marker else b"")
        except ValueError:
            detail = "the emulator loads only whole cubins that CuPy compiled on the emulated GPU"
            raise driver_error(Status.INVALID_IMAGE, detail=detail) from None
        arch = cache.option_values(options, short="-arch=", long="--gpu-architecture")[-1]
        if arch != self._device.arch:
            detail = f"a cubin for {arch} on {self._device.arch}"
            raise driver_error(Status.NO_BINARY_FOR_GPU, detail=detail)
        if "#include <cupy/carray.cuh>" in source:
            raise BuildError(
                "CuPy's own kernels (arithmetic, astype, fill, ndarray.copy) don't run on the "
                "emulator. Keep to allocation, views, get, set, data.copy_from_* and RawModule."
            )
        return self._device.register(Module(source, arch=arch, options=options))

    def moduleUnload(self, module):
        self._device.forget(module)

    def moduleGetFunction(self, module, name):
        try:
            return self._device.register(self._device.lookup(module).kernel(name))
        except LookupError as error:
            raise driver_error(Status.NOT_FOUND, detail=str(error)) from None

    def launchKernel(self, function, *arguments):
        grid, block = arguments[:3], arguments[3:6]
        _shared_bytes, stream, parameters, _extra = arguments[6:]
        device = self._device
        kernel, queue = device.lookup(function), device.lookup(stream)
        if not kernel.accepts(grid=grid, block=block):
            detail = f"{kernel.name} with grid {grid} and block {block}"
            raise driver_error(Status.INVALID_VALUE, detail=detail)
        # The driver copies the arguments now, which is why a graph freezes them.
        pointers = (ctypes.c_void_p * len(kernel.sizes)).from_address(parameters)
        values = list(map(ctypes.string_at, pointers, kernel.sizes))
        addresses = {
            position: int.from_bytes(value, sys.byteorder)
            for position, value in enumerate(values)
            if kernel.kinds[position] == "P" and any(value)
        }

        def run():
            for position, address in addresses.items():
                if device.memory.find(address) is None:
                    raise KernelError(
                        f"Kernel {kernel.name}: argument {position} points to memory that is "
                        "freed, or that the device can't reach."
                    )
            reverse, wrong_mma = device.settings.reverse, device.settings.wrong_mma
            kernel.run(values, grid=grid, block=block, reverse=reverse, wrong_mma=wrong_mma)

        if queue.capture is None:
            device.counts.launches += 1
            device.timeline.launches += 1
        device.timeline.submit(queue, action=run)
