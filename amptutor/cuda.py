"""Whether there is a GPU to run on."""

import warnings

from amptutor.backends import get_backend
from amptutor.backends.cuda.discovery import NoGpuError
from amptutor.support.errors import DeviceError

__all__ = ["default_device", "is_available"]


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
