"""When every rank saves to one path, only rank 0 writes.

Scripts also save under `if rank == 0`, or to a path for each rank. So rank 0 never waits: it
writes, and then sends a note. Any other rank waits for a note of the same path since the same
meeting, and writes the file itself if rank 0 moves on with none. Writes are atomic, so one too
many does no harm.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from amptutor.ranks.waiting import wait_until
from amptutor.ranks.world import world

PATIENCE_SECONDS = 20.0
_MOVED_ON, _LAST = "", None  # in the place of a path

_sending: list[Any] = []  # A request keeps its message alive.
_received: list[tuple[int, str | None]] = []


def write_once(path: str | os.PathLike[str], write: Callable[[], None]) -> None:
    """Returns when the file is complete."""
    if world.place.size == 1:
        return write()
    name = str(Path(path).expanduser().resolve())
    if world.place.rank == 0:
        write()
        _send(name)
        return
    wait_until(lambda: {name, _MOVED_ON} & _receive(), PATIENCE_SECONDS)
    if (world.meetings, name) in _received:
        _received.remove((world.meetings, name))
    else:
        write()


def _send(name: str | None) -> None:
    _sending[:] = [request for request in _sending if not request.Test()]
    note, others = (world.meetings, name), range(1, world.place.size)
    _sending.extend(world.communicator.isend(note, dest=rank) for rank in others)


def _receive() -> set[str | None]:
    """What rank 0 has said since the last meeting."""
    while world.communicator.iprobe(source=0):
        _received.append(world.communicator.recv(source=0))
    _received[:] = [note for note in _received if note[0] >= world.meetings]
    return {name for meetings, name in _received if meetings == world.meetings}


def move_on() -> None:
    """For when a meeting is slow to start: another rank may be waiting for a note."""
    if world.place.rank == 0:
        _send(_MOVED_ON)


def discard_old_notes() -> None:
    if world.place.rank:
        _receive()


def finish() -> None:
    """MPI may complain at its end of a message that was never received."""
    if world.place.rank == 0:
        _send(_LAST)
        wait_until(lambda: all(request.Test() for request in _sending))
    else:
        wait_until(lambda: _LAST in _receive())
