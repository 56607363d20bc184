"""The back end for NVIDIA GPUs. CuPy supplies memory, the compiler, streams and graphs."""

from amptutor.backends.base import Backend
from amptutor.backends.cuda.discovery import find_gpu
from amptutor.core.errors import DeviceError


def open_backend(index: int) -> Backend:
    name, _ = find_gpu(index)
    raise DeviceError(f"There are no kernels for the {name} yet.")
