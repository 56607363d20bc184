"""Whether there is a GPU to run on, waiting for it, and how much of its memory is in use."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, cast

from amptutor.backends import get_backend
from amptutor.backends.base import MemoryUsage
from amptutor.backends.cuda.discovery import NoGpuError
from amptutor.cuda import amp
from amptutor.support.errors import DeviceError

if TYPE_CHECKING:
    from amptutor.backends.cuda.backend import CudaBackend

__all__ = [
    "amp",
    "default_device",
    "empty_cache",
    "is_available",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "synchronize",
]


def is_available() -> bool:
    """Whether `.to("cuda")` works. `amptutor doctor` says why not."""
    try:
        get_backend("cuda")
    except DeviceError:
        return False
    return True


def default_device() -> str:
    """Returns "cuda" where it works, else "cpu". Warns if there is a GPU that cannot be used."""
    try:
        return get_backend("cuda").device
    except NoGpuError:
        return "cpu"
    except DeviceError as error:
        warnings.warn(f"Using the CPU, although there is a GPU. {error}", RuntimeWarning, 2)
        return "cpu"


def _gpu(device: object) -> CudaBackend | None:
    """None if no device is named and there is no GPU: then nothing is queued or allocated."""
    if device is None:
        return _gpu("cuda") if is_available() else None
    name = f"cuda:{device}" if type(device) is int else str(device)
    if name == "cpu":
        raise ValueError(
            "Expected a GPU, such as 'cuda' or 0, but got 'cpu'. Leave the device out."
        )
    return cast("CudaBackend", get_backend(name))


def _usage(device: object, *, reset_peaks: bool = False) -> MemoryUsage:
    gpu = _gpu(device)
    return MemoryUsage() if gpu is None else gpu.memory_usage(reset_peaks=reset_peaks)


def synchronize(device: object = None) -> None:
    """Waits for all that amptutor has queued on the GPU. Without a GPU it returns at once."""
    if (gpu := _gpu(device)) is not None:
        gpu.synchronize()


def memory_allocated(device: object = None) -> int:
    """The bytes that tensors and compiled graphs hold on the GPU. Without a GPU that is 0."""
    return _usage(device).allocated


def max_memory_allocated(device: object = None) -> int:
    """The peak of `memory_allocated`, an op's temporary arrays included."""
    return _usage(device).peak_allocated


def memory_reserved(device: object = None) -> int:
    """The bytes that CuPy's pool has taken from the driver, in use or not."""
    return _usage(device).reserved


def max_memory_reserved(device: object = None) -> int:
    """The peak of `memory_reserved`."""
    return _usage(device).peak_reserved


def reset_peak_memory_stats(device: object = None) -> None:
    """Makes both peaks start again from what is held now."""
    _usage(device, reset_peaks=True)


reset_max_memory_allocated = reset_peak_memory_stats


def empty_cache() -> None:
    """Gives the pool's unused blocks back to the driver."""
    if (gpu := _gpu(None)) is not None:
        gpu.empty_cache()
