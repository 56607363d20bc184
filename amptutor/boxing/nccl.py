"""Settings of the all-reduce on GPUs."""

from amptutor.ranks.world import world
from amptutor.support.checks import check_flag

__all__ = ["enable_use_compute_stream"]


def enable_use_compute_stream(mode: bool = True) -> None:
    """Whether NCCL runs on the stream of the kernels, rather than on one of its own.

    It holds from the next step on. With no argument it turns that on; OneFlow's turns it off.
    """
    world.uses_compute_stream = check_flag("mode", mode)
