"""Puts the emulated device under the real CuPy wheel."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator

from . import cache, hooks, nvrtc
from .device import Device
from .driver_api import DriverApi, attach_source
from .errors import Status, runtime_error
from .memory_api import MemoryApi
from .nccl import Imitation
from .processes import is_sanitized
from .runtime_api import DeviceApi, StreamApi

# These work without a driver, and stay real.
_REAL = {"check_status", "get_build_version", "runtimeGetVersion", "_getCUDAMajorVersion"}
# These answer whatever the settings say. Destructors call most of them, at any time.
_ALWAYS = {"driverGetVersion", "free", "freeHost", "moduleUnload"}
# The variables that name kernel caches, and the folders of ours that they are pointed to.
_KERNEL_CACHES = {"CUPY_CACHE_DIR": "cupy", "AMPTUTOR_CACHE_DIR": "amptutor"}

_device: Device | None = None
_lock = threading.RLock()


def installed_device() -> Device | None:
    """The emulated device, or None if this process is not on the emulated GPU."""
    return _device


def install(*, arch: str = "sm_80", nccl: bool = False) -> Device:
    """Make CuPy see one emulated device. Call it before anything imports CuPy."""
    global _device
    if _device is not None:
        if _device.arch != arch:
            raise RuntimeError(
                f"This process is on an emulated {_device.arch}, and CuPy remembers that. "
                f"Use run(..., arch={arch!r}) to start another process."
            )
        return _device
    if "cupy" in sys.modules:
        raise RuntimeError("CuPy is already imported. Install the emulated GPU before that.")

    from cupy_backends.cuda.api import driver, runtime

    device = Device(arch=arch)
    for variable, folder in _KERNEL_CACHES.items():
        os.environ[variable] = str(cache.directory() / folder)
    apis = [DeviceApi(device), StreamApi(device), MemoryApi(device), DriverApi(device)]
    for module in (runtime, driver):
        hooks.redirect(module, replacement_for=functools.partial(_binding, device, apis))
    device.nccl = Imitation(device) if nccl else None
    _intercept_nvrtc(device)
    if is_sanitized():
        import cupy

        # ASan can't see the bounds of an array inside a pool's block.
        cupy.cuda.set_allocator(None)
        cupy.cuda.set_pinned_memory_allocator(None)
    _device = device
    return device


def _binding(device: Device, apis: list[object], name: str) -> Callable | None:
    if name in _REAL:
        return None
    method = next((getattr(api, name) for api in apis if hasattr(api, name)), None)
    needs_device = name not in _ALWAYS and not name.endswith("Destroy")

    def call(*args, **kwargs):
        if needs_device and not device.settings.driver:
            raise runtime_error(Status.INSUFFICIENT_DRIVER)
        if needs_device and not device.settings.visible:
            raise runtime_error(Status.NO_DEVICE)
        if method is None:
            raise NotImplementedError(
                f"The CUDA emulated GPU has no {name}. Add it to its API class."
            )
        with _lock, _collector_paused():
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could free an array, and so run queued work, in the middle of other work."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _intercept_nvrtc(device: Device) -> None:
    """NVRTC still compiles every module, so source that a GPU would refuse fails here too."""
    from cupy.cuda.compiler import _NVRTCProgram

    real_compile = _NVRTCProgram.compile

    @functools.wraps(real_compile)
    def compile_program(program, options=(), log_stream=None):
        code, mapping, log = nvrtc.compile_cached(
            program, compile_program=real_compile, options=options
        )
        if log_stream is not None:
            log_stream.write(log)
        if program.method == "cubin":
            device.counts.compilations += 1
            code = attach_source(code, source=program.src, options=options)
        return code, mapping

    _NVRTCProgram.compile = compile_program
