"""The back end for NVIDIA GPUs. CuPy supplies memory, the compiler, streams and graphs.

`planning` turns each primitive into launches of generated kernels (`maps`, `reductions`) or of
the templates in kernels/ (`products`, `scatter`). `backend` runs them one by one for eager ops,
and `executable` captures a whole step as one CUDA graph. Only opening a GPU imports CuPy.
"""

import threading

from amptutor.backends.base import Backend
from amptutor.backends.cuda.discovery import find_gpu
from amptutor.backends.cuda.planning import describe_launches

__all__ = ["describe_launches", "open_backend"]

# A GPU has one back end, and so one stream, even if two threads ask for it at once.
_opened: dict[int, Backend] = {}
_opening = threading.Lock()


def open_backend(index: int) -> Backend:
    """Raises a `DeviceError` that names cause and fix if the GPU cannot be used."""
    with _opening:
        if index not in _opened:
            name, capability = find_gpu(index)

            from amptutor.backends.cuda.backend import CudaBackend
            from amptutor.backends.cuda.gpu import Gpu

            _opened[index] = CudaBackend(Gpu(index, name, capability))
        return _opened[index]
