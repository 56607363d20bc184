"""Back ends own memory and run schedules. `get_backend` finds the one for a device's name."""

import functools

from amptutor.backends.base import Backend
from amptutor.backends.numpy import NumpyBackend
from amptutor.core.errors import DeviceError
from amptutor.ranks.world import world

CPU: Backend = NumpyBackend()


def get_backend(device: object) -> Backend:
    """Takes "cpu", "cuda", "cuda:N", or an object that prints so, such as a `torch.device`."""
    name = str(device)
    if name == "cpu":
        return CPU
    kind, _, index = name.partition(":")
    if kind == "cuda" and index.isdecimal():
        return _cuda_backend(int(index))
    if name == "cuda":
        from amptutor.backends.cuda.discovery import own_index

        return _cuda_backend(own_index(world.place.local_rank))
    raise DeviceError(f"The device must be 'cpu', 'cuda' or 'cuda:N', but got {device!r}.")


@functools.cache
def _cuda_backend(index: int) -> Backend:
    # Imported here, so that a run on the CPU never pays for CuPy.
    from amptutor.backends.cuda import open_backend

    return open_backend(index)
