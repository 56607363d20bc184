"""A contender that is several ranks. They answer the race as one process does."""

import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from amptutor import distributed
from amptutor.bench.worker import Contestant, FirstStep, serve
from amptutor.ranks.launching import ENVIRONMENT, THREAD_LIMITS, python_on_ranks


class Ranks:
    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections

    def send(self, message: Any) -> None:
        for connection in self._connections:
            connection.send(message)

    def recv(self) -> Any:
        """The longest time or the highest peak; of the first step, also the mean loss."""
        answers, waiting = [], list(self._connections)
        while waiting:  # In the order of arrival: after one's failure, the others may never answer.
            ready = multiprocessing.connection.wait(waiting)[0]
            answers.append(waiting.pop(waiting.index(ready)).recv())  # type: ignore[arg-type]
            if isinstance(answers[-1], Exception):
                return answers[-1]
        if isinstance(answers[0], FirstStep):
            return max(answers)._replace(result=sum(a.result for a in answers) / len(answers))
        return None if None in answers else max(answers)


def _accept(listener: socket.socket, job: subprocess.Popen[bytes]) -> Connection:
    while job.poll() is None:
        with suppress(TimeoutError):
            return Connection(listener.accept()[0].detach())
    raise OSError(f"mpiexec ended with status {job.returncode} before its ranks had started.")


@contextmanager
def started(name: str, entry: Contestant, ranks: int) -> Iterator[Ranks]:
    """The ranks share the threads that one process would have."""
    threads = max(1, int(os.environ.get(THREAD_LIMITS[0], ranks)) // ranks)
    environment = os.environ | ENVIRONMENT | dict.fromkeys(THREAD_LIMITS, str(threads))
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "race"))
        listener.listen()
        listener.settimeout(0.2)
        command = [*python_on_ranks(ranks), "-m", __name__, folder]
        job = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        try:
            with ExitStack() as stack:
                group = Ranks([stack.enter_context(_accept(listener, job)) for _ in range(ranks)])
                group.send((name, entry))
                yield group
            job.wait(timeout=30)
        finally:
            job.terminate()
            job.wait()


def _serve_as_a_rank(folder: str) -> None:
    distributed.init()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(os.path.join(folder, "race"))
        connection = Connection(client.detach())
    name, entry = connection.recv()
    if entry.library == "PyTorch":
        from amptutor.bench import pytorch

        pytorch.join_ranks(os.path.join(folder, "store"))
    serve(connection, name, entry, "cpu")


if __name__ == "__main__":
    _serve_as_a_rank(sys.argv[1])
