"""Finds out whether a GPU can be used and, if not, what the cause and the fix are.

The driver is asked first, and directly: importing CuPy takes a second, and on a machine with
no driver CuPy blames the driver's version.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import re
import sys
from typing import Any

from amptutor.support.errors import DeviceError
from amptutor.support.interrupts import deferred_interrupts

Capability = tuple[int, int]

OLDEST_CAPABILITY = (7, 5)
OLDEST_CUPY = (14, 0, 1)
# The first NVRTC that builds for these. With an older one, CuPy builds for another GPU instead.
_FIRST_NVRTC = {
    (10, 0): (12, 8),
    (10, 3): (12, 9),
    (11, 0): (13, 0),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}
_NVRTC_PACKAGES = {
    12: "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12",
    13: '"nvidia-cuda-nvrtc==13.*" "nvidia-cuda-runtime==13.*" "nvidia-cuda-crt==13.*"',
}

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


def installed_cupys() -> list[str]:
    """All builds of CuPy are the one package `cupy`, so a second overwrites half of the first."""
    names = (str(each.metadata["Name"]) for each in importlib.metadata.distributions())
    return sorted({name for name in names if re.fullmatch(r"cupy([-_](cuda|rocm).*)?", name)})


def cupy_command(driver: int) -> str:
    """What leaves one CuPy that this driver can run. A driver runs those for older CUDAs too."""
    install, builds = f'pip install "amptutor[cuda{cuda_major(driver)}]"', installed_cupys()
    if builds == ["cupy-cuda12x"] or (builds == ["cupy-cuda13x"] and not 0 < driver < 13000):
        return f"pip install --upgrade --force-reinstall --no-deps {builds[0]}"
    return f"pip uninstall -y {' '.join(builds)} && {install}" if builds else install


def cupy_major() -> int:
    """The CUDA that the imported CuPy was built for, which may be older than the driver's."""
    return cuda_major(importlib.import_module("cupy").cuda.driver.get_build_version())


def nvrtc_command() -> str:
    return f"pip install --upgrade {_NVRTC_PACKAGES[cupy_major()]}"


def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = importlib.import_module("cupy").cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"CuPy cannot load NVRTC, its compiler ({error}). Run: {nvrtc_command()}"
        ) from error
    return major, minor


def _require_nvrtc(name: str, capability: Capability) -> None:
    needed = _FIRST_NVRTC.get(capability, (12, 0))
    if (found := nvrtc_version()) >= needed:
        return
    command = nvrtc_command()
    if needed[0] > cupy_major():
        command = (
            f'pip uninstall -y {" ".join(installed_cupys())} && pip install "amptutor[cuda13]"'
        )
    raise DeviceError(
        f"The {name} is sm_{capability[0]}{capability[1]}, which needs NVRTC {needed[0]}."
        f"{needed[1]} or newer, but CuPy has loaded {found[0]}.{found[1]}. Run: {command}"
    )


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
            + ("" if has_cupy else f" CuPy is missing too: {cupy_command(version)}")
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
        raise DeviceError(f"CuPy {cause}. Run: {cupy_command(driver)}") from error
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:3])) < OLDEST_CUPY:
        raise DeviceError(
            f"CuPy is version {cupy.__version__}, but {'.'.join(map(str, OLDEST_CUPY))} or newer "
            f"is needed. Run: {cupy_command(driver)}"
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
                f"{format_version(driver)}. Update the driver, or run: "
                f"{cupy_command(driver)}"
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
    _require_nvrtc(name, capability)
    return name, capability
