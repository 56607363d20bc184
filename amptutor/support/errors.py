"""The errors that amptutor raises besides `ValueError` and `TypeError`."""


class GraphError(RuntimeError):
    """A graph is set up or used in a way that cannot be traced, compiled or run."""


class DeviceError(RuntimeError):
    """A device is missing, unusable or out of memory, or tensors are on different devices."""


class CheckpointError(ValueError):
    """Saved state is damaged, foreign, too new, or does not fit what it is loaded into."""
