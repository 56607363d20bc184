"""Each contender has a process of its own, so that its memory and its threads are its own."""

import ctypes
import gc
import importlib
import platform
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from amptutor.bench import contenders
from amptutor.bench.workloads import WORKLOADS
from amptutor.formats.dtypes import DType
from amptutor.support.config import config, has_numba

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Contestant(NamedTuple):
    library: str  # "amptutor" or "PyTorch"
    dtype: str
    kernels: str = "auto"  # ours on the CPU
    captured: bool = False  # PyTorch's step as a CUDA graph
    first_call: int = 0  # ours, as if resumed at this call
    compiled: bool = False  # PyTorch's forward and backward passes, by `torch.compile`
    recipe: str | None = None  # ours, below 16 bits

    @property
    def note(self) -> str:
        notes = ["compiled"] * self.compiled + ["CUDA graph"] * self.captured
        notes += [self.recipe] if self.recipe else []
        notes += [f"cpu_kernels={self.kernels}"] * (self.kernels != "auto")
        notes += [f"from call {self.first_call:,}"] * bool(self.first_call)
        return ", ".join(notes)

    @property
    def label(self) -> str:
        return f"{self.library} {self.dtype}" + f" ({self.note})" * bool(self.note)


class FirstStep(NamedTuple):
    seconds: float
    result: float
    description: str


def _resident_peak() -> int | None:
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # There, getrusage counts the parent process's peak too.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _forget_resident_peak() -> None:
    """Only Linux can. Elsewhere the peak includes the compilation."""
    if sys.platform == "linux":
        gc.collect()
        with suppress(AttributeError):  # glibc keeps the pages that a compiler has freed.
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _keep_freed_memory() -> None:
    """Else glibc returns large activations to the system, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def serve(connection: Connection, name: str, entry: Contestant, device: str) -> None:
    """Sends its first step, then the time of each number of steps asked for, then its memory."""
    try:
        if entry.library == "PyTorch":
            from amptutor.bench import pytorch

            importlib.import_module("torch._dynamo")  # as its optimizers would, later
        elif device == "cpu" and has_numba():
            importlib.import_module("amptutor.backends.numba.executable")
        after_imports = _resident_peak()
        config.cpu_kernels = entry.kernels
        if name == "maxout":
            contender = contenders.maxout(DType[entry.dtype], device)
        elif entry.library == "PyTorch":
            half = None if entry.dtype == "float32" else entry.dtype
            contender = pytorch.training(
                WORKLOADS[name],
                half=half,
                captured=entry.captured,
                compiled=entry.compiled,
                device=device,
            )
        else:
            dtype = DType[entry.dtype]
            contender = contenders.training(
                WORKLOADS[name], dtype, device, entry.first_call, entry.recipe
            )
        start = time.perf_counter()
        result = float(contender.step().item())
        first = FirstStep(time.perf_counter() - start, result, contender.describe())
        contender.forget_peak()
        _forget_resident_peak()
        if entry.library == "PyTorch":  # Our step keeps its arena anyway.
            _keep_freed_memory()
        connection.send(first)
        while count := connection.recv():
            start = time.perf_counter()
            for _ in range(count):
                last = contender.step()
            last.item()
            connection.send((time.perf_counter() - start) / count)
        peak = _resident_peak()
        connection.send(
            contender.device_bytes() or (peak and after_imports and peak - after_imports)
        )
    except KeyboardInterrupt:
        pass  # The parent has had it too, and says so.
    except Exception as error:
        connection.send(RuntimeError(f"{type(error).__name__}: {error}"))
