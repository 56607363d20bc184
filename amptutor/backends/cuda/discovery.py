"""Finds out whether a GPU can be used and, if not, what the cause and the fix are.

The driver is asked first, and directly: importing CuPy takes a second, and on a machine with
no driver CuPy blames the driver's version.
"""

import ctypes
import functools
import importlib.util
import re
import sys
from typing import Any

from amptutor.support.errors import DeviceError
from amptutor.support.interrupts import deferred_interrupts

Capability = tuple[int, int]

OLDEST_CAPABILITY = (7, 5)
OLDEST_CUPY = (14, 0, 1)

# Statuses that the driver and the runtime share.
_STUB_LIBRARY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 34, 35, 100


class NoGpuError(DeviceError):
    """There is no GPU at all, as opposed to one that cannot be used."""


def _driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 12040 for 12.4. 0 means no driver."""
    if (runtime := sys.modules.get("cupy_backends.cuda.api.runtime")) is not None:
        return int(runtime.driverGetVersion())
    version = ctypes.c_int(0)
    if (library := _driver_library()) is not None:
        library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def format_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def cuda_major(driver: int) -> int:
    """Whose packages suit this driver."""
    return 13 if driver >= 13000 else 12


def install_command(driver: int) -> str:
    return f'pip install "amptutor[cuda{cuda_major(driver)}]"'


def _no_device() -> NoGpuError:
    return NoGpuError(
        "The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
        'or use device="cpu".'
    )


def require_driver() -> int:
    version = driver_version()
    if version == 0:
        has_cupy = sys.modules.get("cupy") or importlib.util.find_spec("cupy")
        raise NoGpuError(
            "There is no NVIDIA driver on this machine. Install one (in Colab, choose a GPU "
            'under Runtime > Change runtime type), or use device="cpu".'
            + ("" if has_cupy else f" CuPy is missing too: {install_command(version)}")
        )
    if version < 12000:
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {format_version(version)}, but 12.0 or newer is "
            "needed. Update the driver."
        )
    return version


def import_cupy(driver: int) -> Any:
    try:
        with deferred_interrupts():
            import cupy
    except ImportError as error:
        library = _driver_library()
        if library is not None and library.cuInit(0) in (_NO_DEVICE, _STUB_LIBRARY):
            raise _no_device() from None
        cause = "is not installed" if error.name == "cupy" else f"fails to load ({error})"
        raise DeviceError(f"CuPy {cause}. Run: {install_command(driver)}") from error
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:3])) < OLDEST_CUPY:
        raise DeviceError(
            f"CuPy is version {cupy.__version__}, but {'.'.join(map(str, OLDEST_CUPY))} or newer "
            f"is needed. Run: {install_command(driver)}"
        )
    return cupy


def count_gpus() -> int:
    """At least 1, or a `DeviceError`."""
    driver = require_driver()
    runtime = import_cupy(driver).cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status in (_NO_DEVICE, _STUB_LIBRARY):
            raise _no_device() from None
        if error.status == _INSUFFICIENT_DRIVER:
            raise DeviceError(
                f"This build of CuPy needs a newer driver than this one, which supports CUDA "
                f"{format_version(driver)}. Update the driver, or uninstall CuPy and run: "
                f"{install_command(driver)}"
            ) from error
        raise DeviceError(
            f"The NVIDIA driver does not start ({error}). Check `nvidia-smi`. After a driver "
            "update, restart the machine; in a forked process, use the 'spawn' start method."
        ) from error
    if count == 0:
        raise _no_device()
    return count


@functools.cache
def own_index(local_rank: int) -> int:
    """The GPU that "cuda" means. A launcher may show each rank only its own GPU, as the first."""
    return local_rank and local_rank % count_gpus()


def find_gpu(index: int) -> tuple[str, Capability]:
    """The name and compute capability of a GPU that we can use, or a `DeviceError`."""
    if index >= (count := count_gpus()):
        raise DeviceError(
            f"There is no device 'cuda:{index}': the last GPU here is 'cuda:{count - 1}'. "
            "Use that, or check CUDA_VISIBLE_DEVICES."
        )
    properties = import_cupy(driver_version()).cuda.runtime.getDeviceProperties(index)
    name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(
            f"The {name} is sm_{capability[0]}{capability[1]}, but the kernels need sm_75 (a T4 "
            'or an RTX 20) or newer. Use a newer GPU, or device="cpu".'
        )
    return name, capability
