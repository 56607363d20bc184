"""When every rank saves to one path, only rank 0 writes.

Scripts also save under `if rank == 0`, or to a path for each rank. So rank 0 never waits: it
writes, and then sends word. Any other rank waits for word of the same path since the same step,
and without that writes the file itself. Writes are atomic, so one too many does no harm.
"""

import os
from collections.abc import Callable
from pathlib import Path

from amptutor.ranks.world import wait_until, world

PATIENCE_SECONDS = 20.0


def write_once(path: str | os.PathLike[str], write: Callable[[], None]) -> None:
    """Returns when the file is complete."""
    if world.place.size == 1:
        return write()
    note = (world.meetings, str(Path(path).expanduser().resolve()))
    if world.place.rank == 0:
        write()
        _tell_the_others(note)
    elif _next_note() != note:
        write()


def _tell_the_others(note: object) -> None:
    for rank in range(1, world.place.size):
        # A message this short is sent at once, whether or not anyone asks for it.
        world.communicator.isend(note, dest=rank).Free()


def _next_note() -> object:
    while wait_until(lambda: world.communicator.iprobe(source=0), PATIENCE_SECONDS):
        note = world.communicator.recv(source=0)
        if note[0] >= world.meetings:  # Older ones are of files that rank 0 saved alone.
            return note
    return None


def drain_notes() -> None:
    """MPI may complain at its end of a message that was never received."""
    if world.place.rank == 0:
        _tell_the_others(None)
    else:
        while world.communicator.recv(source=0) is not None:
            pass
