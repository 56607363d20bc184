"""Data-parallel training: `mpiexec -n 2 python train.py`. See docs/data_parallel.md."""

from amptutor.ranks.world import world
from amptutor.support.config import config

__all__ = ["barrier", "init", "rank", "world_size"]


def init() -> None:
    """Joins the ranks that `mpiexec` started. Without `mpiexec`, this process is the only rank.

    Call it first. From then on "cuda" is this rank's own GPU, datasets give it its own share of
    each batch, and an exception that nothing catches ends all ranks. Further calls do nothing.
    """
    if world.is_joined:
        return
    world.join()
    if world.place.size > 1:
        from amptutor.ranks.supervision import supervise

        supervise()
        config._share_cores(world.place.local_size)


def rank() -> int:
    """This process's number, from 0."""
    return world.known_place().rank


def world_size() -> int:
    """The number of ranks."""
    return world.known_place().size


def barrier() -> None:
    """Waits until every rank has called it. Raises if one has ended, or is taking a step."""
    world.barrier()
