"""The cell that installs what a lesson needs and amptutor does not depend on."""

import importlib
import importlib.util
import shlex
import shutil
import subprocess
import sys

from amptutor.ranks.launching import find_mpiexec


class NotInstalled(Exception):
    """Stops Run All. A notebook shows its text alone, since a traceback would add nothing."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def install_missing(*packages: str) -> None:
    """Installs into this kernel's environment those of the packages that it cannot import."""
    if missing := [name for name in packages if not _can_import(name)]:
        _install(missing)
        if still_missing := [name for name in missing if not _can_import(name)]:
            raise NotInstalled(
                f"This kernel does not see {' and '.join(still_missing)} yet. "
                "Restart the kernel, and run the notebook again."
            )
    print(f"Ready: {', '.join(packages)}.")


def install_mpi() -> None:
    """Installs mpi4py if it is missing, and MPICH if this machine has no MPI of its own."""
    install_missing("mpi4py")
    if find_mpiexec() is None:
        _install(["mpich"])
    if find_mpiexec() is None:
        raise NotInstalled("There is still no `mpiexec` on the PATH. Install Open MPI or MPICH.")


def _can_import(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _installer() -> list[str]:
    if not _can_import("pip") and (uv := shutil.which("uv")):  # uv's environments have no pip.
        return [uv, "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def _install(packages: list[str]) -> None:
    command, names = [*_installer(), *packages], " and ".join(packages)
    print(f"Installing {names}. This happens once, and can take a few minutes.", flush=True)
    job = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if job.returncode:
        last_lines = "\n".join((job.stderr or job.stdout).strip().splitlines()[-3:])
        raise NotInstalled(
            f"This notebook needs {names}, and the installation failed:\n\n{last_lines}\n\n"
            f"When that is put right, run this cell again, or run this in a terminal:\n\n"
            f"    {shlex.join(command)}"
        )
    importlib.invalidate_caches()
