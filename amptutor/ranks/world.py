"""This process's place among the ranks, and the few things that they do together.

A collective returns only once every rank has called it, and ranks that call different ones hang.
So each step opens with a *meeting*, to which a rank that is ending comes too. All learn there
whether the others are about to take the same step.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.formats.dtypes import HostArray
from amptutor.ranks.waiting import BUSY_SECONDS, interrupts_held, wait_until
from amptutor.support.errors import DeviceError, GraphError

# What MPICH's and Open MPI's mpiexec, and Slurm's srun, tell the processes that they start.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK")
_STEP, _BARRIER, _LEAVING = range(3)
_DOING = {_STEP: "starting a step", _BARRIER: "in distributed.barrier()"}

INSTALL_MPI = (
    "Run `pip install mpi4py`, and install an MPI: `apt install openmpi-bin`, "
    "`brew install open-mpi` or `pip install mpich`."
)


def launched_ranks() -> int | None:
    """How many processes a launcher has started with this one, if it says so."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), None)


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1


class Ticket(NamedTuple):
    """What a rank brings to a meeting. The last five matter only before a step."""

    purpose: int = _STEP
    graph: int = 0  # digests of: what must be equal on all ranks,
    inputs: int = 0  # the types of the inputs,
    ops: int = 0  # and what must be equal wherever those are
    has_edits: int = False
    uses_numba: int = False


class MeetingError(GraphError):
    """Every rank that is still running raises it at once, so all can end in good order."""


class World:
    def __init__(self) -> None:
        self.place = Place()
        self.is_joined = False
        self.communicator: Any = None
        self.meetings = 0
        # From a meeting until this rank's part of the all-reduce, the others cannot go on.
        self.is_awaited = False
        self.uses_compute_stream = False
        # `supervise` sets these two.
        self.abort: Callable[..., object] = sys.__excepthook__
        self.when_kept_waiting: Callable[[], object] = tuple

    def known_place(self) -> Place:
        """Refuses to let each of several ranks believe that it is alone."""
        if not self.is_joined and (launched_ranks() or 1) > 1:
            raise GraphError(
                f"mpiexec started {launched_ranks()} ranks, but they have not been joined. Call "
                "amptutor.distributed.init() at the start of the script."
            )
        return self.place

    def join(self) -> None:
        """Without a launcher this is a world of one rank, which needs no MPI."""
        is_launched = any(name in os.environ for name in (*_SIZE_VARIABLES, *_RANK_VARIABLES))
        if is_launched or "mpi4py.MPI" in sys.modules:
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:  # The second: it finds no MPI library.
                raise DeviceError(f"MPI cannot be loaded ({error}). {INSTALL_MPI}") from None
            if (launched := launched_ranks()) not in (None, MPI.COMM_WORLD.size):
                raise DeviceError(
                    f"mpiexec started {launched} ranks, but they do not find each other. Use the "
                    f"mpiexec of the MPI that mpi4py loads, which is {MPI.get_vendor()[0]}."
                )
            # A copy, so that our messages never match those of the user's own MPI code.
            self.communicator = everyone = MPI.COMM_WORLD.Dup()
            local = everyone.Split_type(MPI.COMM_TYPE_SHARED)
            self.place = Place(everyone.rank, everyone.size, local.rank, local.size)
            local.Free()
        self.is_joined = True

    def _exchange(self, ticket: Ticket) -> list[Ticket]:
        own, rows = np.array(ticket, np.int64), np.empty((self.place.size, len(ticket)), np.int64)
        self.is_awaited = True
        request = self.communicator.Iallgather(own, rows)
        if not wait_until(request.Test, BUSY_SECONDS):
            self.when_kept_waiting()
            wait_until(request.Test)
        self.meetings += 1
        return [Ticket(*row) for row in rows.tolist()]

    def meet(self, ticket: Ticket) -> list[Ticket]:
        """Every rank's ticket, if all have come for the same purpose."""
        tickets = self._exchange(ticket)
        purposes = [each.purpose for each in tickets]
        if len(set(purposes)) == 1:
            return tickets
        self.is_awaited = False
        if _LEAVING in purposes:
            other = f"Rank {purposes.index(_LEAVING)} has ended"
        else:
            rank = next(rank for rank, purpose in enumerate(purposes) if purpose != ticket.purpose)
            other = f"Rank {rank} is {_DOING[purposes[rank]]}"
        raise MeetingError(
            f"{other}, but rank {self.place.rank} is {_DOING[ticket.purpose]}. All ranks must take "
            "the same steps: give them as many batches, and leave the loop on all ranks at once."
        )

    def barrier(self) -> None:
        if self.known_place().size > 1:
            with interrupts_held():
                self.meet(Ticket(_BARRIER))
                self.is_awaited = False

    def leave(self) -> None:
        """Attends every meeting until all ranks are leaving."""
        while any(ticket.purpose != _LEAVING for ticket in self._exchange(Ticket(_LEAVING))):
            pass

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank."""
        return list(self.communicator.allgather(value))

    def broadcast(self, array: HostArray) -> None:
        """Overwrites a flat array with rank 0's."""
        self.communicator.Bcast(array.view(np.uint8), root=0)

    def summing(self, source: HostArray, target: HostArray) -> list[Callable[[], object]]:
        """The calls of an all-reduce on the CPU."""
        return [partial(self.communicator.Allreduce, source, target), self.releasing()]

    def releasing(self) -> Callable[[], object]:
        """Notes, when called, that this rank has done its part. It is in C, so it can be atomic."""
        return partial(setattr, self, "is_awaited", False)


world = World()
