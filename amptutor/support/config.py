"""`amptutor.config`: settings for the whole process."""

import importlib.util
import os
from pathlib import Path

from amptutor.support.checks import check_choice, check_integer


def has_numba() -> bool:
    try:
        return importlib.util.find_spec("numba") is not None
    except (ImportError, ValueError):
        return False


def _default_threads(processes: int = 1) -> int:
    share = (os.cpu_count() or 1) // processes
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else share
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(wanted) if wanted.isdecimal() else min(share, allowed, 16))


def cache_folder() -> Path:
    """Where compiled kernels are kept. It may be deleted at any time."""
    if chosen := os.environ.get("AMPTUTOR_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "amptutor"


class Config:
    """Assign to an attribute to change it. Graphs follow at their next call."""

    __slots__ = ("_cpu_kernels", "_cpu_threads")

    def __init__(self) -> None:
        self._cpu_kernels = "auto"
        self._cpu_threads = _default_threads()

    @property
    def cpu_kernels(self) -> str:
        """What runs graphs on the CPU: "numpy", "numba", or "auto" (Numba where it pays)."""
        return self._cpu_kernels

    @cpu_kernels.setter
    def cpu_kernels(self, value: str) -> None:
        check_choice("cpu_kernels", value, ("auto", "numpy", "numba"))
        if value == "numba" and not has_numba():
            raise ValueError("Numba is not installed. Run `pip install numba`, or keep to 'auto'.")
        self._cpu_kernels = value

    @property
    def cpu_threads(self) -> int:
        """The threads for Numba kernels; at first OMP_NUM_THREADS. No result depends on it."""
        return self._cpu_threads

    @cpu_threads.setter
    def cpu_threads(self, value: int) -> None:
        self._cpu_threads = check_integer("cpu_threads", value, at_least=1)

    def _share_cores(self, processes: int) -> None:
        if self._cpu_threads == _default_threads():
            self._cpu_threads = _default_threads(processes)

    def __repr__(self) -> str:
        return f"config(cpu_kernels={self._cpu_kernels!r}, cpu_threads={self._cpu_threads})"


config = Config()
