"""However one rank ends, the job ends, and a message names the rank."""

import atexit
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from types import TracebackType

from mpi4py import MPI

from amptutor.ranks import writing
from amptutor.ranks.world import world

# A killed process cannot speak, and MPICH names only its process id. So a shell waits on a pipe,
# and speaks if that closes with no word. When mpiexec kills the other ranks, their shells go too.
_WITNESS = 'read -r farewell || echo "$0" >&2'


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

    def _dismiss_witness(self) -> None:
        if self._witness is not None:
            self._witness.communicate(b"\n")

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
            writing.drain_notes()
        self._dismiss_witness()


def supervise() -> None:
    supervisor = _Supervisor()
    sys.excepthook = supervisor.abort
    atexit.register(supervisor.leave)
    world.abort = supervisor.abort
