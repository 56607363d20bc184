"""Runs a function of a test module on real MPI processes."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from amptutor.ranks.launching import find_mpiexec, python_on_ranks, run_job

ROOT = Path(__file__).parents[2]
needs_mpi = pytest.mark.skipif(find_mpiexec() is None, reason="needs `mpiexec` and mpi4py")
# Only a job that hangs comes near this.
LIMIT_SECONDS = 240

_RANK = """
import importlib, pickle, sys
import amptutor as flow
flow.distributed.init()
function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
with open("settings.pickle", "rb") as file:
    result = function(**pickle.load(file))
with open(f"result_{flow.distributed.rank()}.pickle", "wb") as file:
    pickle.dump(result, file)
"""


@dataclass
class Job:
    status: int
    output: str
    results: list  # by rank, of those that returned


def run_python(folder, *arguments, ranks):
    """With `ranks=None` there is no mpiexec."""
    command = [sys.executable] if ranks is None else python_on_ranks(ranks)
    status, output = run_job(
        [*command, *arguments],
        folder=folder,
        variables={"PYTHONPATH": str(ROOT)},
        timeout=LIMIT_SECONDS,
    )
    files = sorted(folder.glob("result_*.pickle"))
    results = [pickle.loads(file.read_bytes()) for file in files]
    for file in files:
        file.unlink()
    return Job(status, output, results)


def attempt(folder, function, *, ranks=2, emulated_gpu=(), **settings):
    """Calls `function(**settings)` on each rank. `emulated_gpu` has the emulator's options."""
    (folder / "settings.pickle").write_bytes(pickle.dumps(settings))
    emulator = ["-m", "tests.cuda_on_cpu", *emulated_gpu] if emulated_gpu else []
    arguments = [*emulator, "-c", _RANK, function.__module__, function.__name__]
    return run_python(folder, *arguments, ranks=ranks)


def run(folder, function, *, ranks=2, **settings):
    """What each rank returns. The job must end well, and in silence."""
    job = attempt(folder, function, ranks=ranks, **settings)
    assert (job.status, job.output) == (0, ""), job.output
    assert len(job.results) == (ranks or 1)
    return job.results
