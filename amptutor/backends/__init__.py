"""Back ends own memory and run launch plans. `get_backend` finds the one for a device's name."""

import functools

from amptutor.backends.base import Backend, Runner
from amptutor.backends.numpy import NumpyBackend
from amptutor.ranks.world import world
from amptutor.support.config import config, has_numba
from amptutor.support.errors import DeviceError
from amptutor.support.interrupts import deferred_interrupts

CPU: Backend = NumpyBackend()
# From this many elements in a training step on, Numba repays its compile time within a short run.
NUMBA_PAYS_FROM = 2_500_000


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


def runner_for(backend: Backend, training_work: int, *, is_long_run: bool = False) -> Runner:
    """Chosen by no clock or cache: a seed, and a checkpoint, must give the same bits."""
    choice, pays = config.cpu_kernels, is_long_run or training_work >= NUMBA_PAYS_FROM
    if backend is CPU and (choice == "numba" or (choice == "auto" and pays and has_numba())):
        with deferred_interrupts():
            from amptutor.backends.numba.executable import NumbaRunner

        return NumbaRunner()
    return backend
