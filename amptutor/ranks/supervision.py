"""However one rank ends, the job ends, and a message names the rank."""

import atexit
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from types import TracebackType

from mpi4py import MPI

from amptutor.ranks import writing
from amptutor.ranks.world import MeetingError, world

# A killed process cannot speak, and MPICH names only its process id. So a shell waits on a pipe,
# and speaks if that closes with no word. When mpiexec kills the other ranks, their shells go too.
_WITNESS = 'read -r farewell || echo "$0" >&2'


def _disconnect(descriptors: list[int]) -> None:
    with open(os.devnull, "wb") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)


class _Supervisor:
    def __init__(self) -> None:
        self.name = f"rank {world.place.rank} of {world.place.size}"
        self._process = os.getpid()
        self._print_traceback = sys.excepthook
        self._witness = None
        if shell := shutil.which("sh"):
            message = f"amptutor: {self.name} died: it was killed, crashed or ran out of memory."
            # MPICH's mpiexec learns of a death when this socket closes. It must not be first.
            held = [int(number) for number in [os.environ.get("PMI_FD")] if number]
            command = [shell, "-c", _WITNESS, message]
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=held)
            assert self._witness.stdin is not None
            # A forked worker that held these open would hide its parent's death.
            hidden = [*held, self._witness.stdin.fileno()]
            os.register_at_fork(after_in_child=partial(_disconnect, hidden))

    def _dismiss_witness(self) -> None:
        if self._witness is not None:
            self._witness.communicate(b"\n")

    def report(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        # An abort would cost a rank that has ended well what it has not yet flushed.
        if isinstance(error, MeetingError) or os.getpid() != self._process:
            self._print_traceback(kind, error, traceback)
        else:
            self.abort(kind, error, traceback)

    def abort(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            self._print_traceback(kind, error, traceback)
            summary = f"{kind.__name__}: {error}".partition("\n")[0].removesuffix(": ")
            sys.stderr.write(f"amptutor: {self.name} ends the job with {summary}\n")
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            self._dismiss_witness()
            time.sleep(0.2)  # After an abort, mpiexec drops the output that it has not passed on.
        finally:
            MPI.COMM_WORLD.Abort(1)

    def leave(self) -> None:
        if os.getpid() != self._process:  # A forked child is no rank.
            return
        if not MPI.Is_finalized():
            world.leave()
            writing.finish()
        self._dismiss_witness()


def supervise() -> None:
    supervisor = _Supervisor()
    sys.excepthook = supervisor.report
    atexit.register(supervisor.leave)
    world.abort, world.when_kept_waiting = supervisor.abort, writing.move_on
