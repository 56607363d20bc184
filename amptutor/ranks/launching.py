"""Starts ranks on this machine, for the benchmark and the tutorials."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence

from amptutor.ranks.world import INSTALL_MPI
from amptutor.support.errors import DeviceError

# Open MPI refuses by default to run as root, as in a container, or on fewer cores than ranks.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def find_mpiexec() -> str | None:
    """None also without mpi4py. An MPI in this environment comes first, as it does for mpi4py."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("mpiexec", path=folders) if importlib.util.find_spec("mpi4py") else None


def python_on_ranks(ranks: int) -> list[str]:
    """Add Python's arguments, and run it with `ENVIRONMENT`."""
    if (mpiexec := find_mpiexec()) is None:
        raise DeviceError(f"Several ranks need mpi4py and mpiexec. {INSTALL_MPI}")
    return [mpiexec, "-n", str(ranks), sys.executable]


def run_job(
    command: Sequence[str],
    *,
    folder: str | os.PathLike[str],
    variables: Mapping[str, str],
    timeout: float | None = None,
) -> tuple[int, str]:
    """The exit status and all output. Each rank has one thread, or BLAS gives each every core."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **ENVIRONMENT, **dict.fromkeys(THREAD_LIMITS, "1"), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        finally:
            job.terminate()  # mpiexec passes this on to its ranks, which a kill would orphan.
    return job.returncode, output
