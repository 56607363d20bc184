"""Each contender has a process of its own, so that its memory and its threads are its own."""

import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from amptutor.bench import contenders
from amptutor.bench.workloads import WORKLOADS
from amptutor.formats.dtypes import DType
from amptutor.support.config import config


class Contestant(NamedTuple):
    library: str  # "amptutor" or "PyTorch"
    dtype: str
    kernels: str = "auto"  # ours on the CPU
    captured: bool = False  # PyTorch's step as a CUDA graph
    first_call: int = 0  # ours, as if resumed at this call

    @property
    def label(self) -> str:
        notes = ["CUDA graph"] * self.captured
        notes += [f"cpu_kernels={self.kernels}"] * (self.kernels != "auto")
        notes += [f"from call {self.first_call:,}"] * bool(self.first_call)
        return f"{self.library} {self.dtype}" + (f" ({', '.join(notes)})" if notes else "")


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


def serve(connection: Connection, name: str, entry: Contestant, device: str) -> None:
    """Sends its first step, then the time of each number of steps asked for, then its memory."""
    try:
        if entry.library == "PyTorch":
            from amptutor.bench import pytorch
        after_imports = _resident_peak()
        config.cpu_kernels = entry.kernels
        if name == "maxout":
            contender = contenders.maxout(DType[entry.dtype], device)
        elif entry.library == "PyTorch":
            half = None if entry.dtype == "float32" else entry.dtype
            contender = pytorch.training(
                WORKLOADS[name], half=half, captured=entry.captured, device=device
            )
        else:
            dtype = DType[entry.dtype]
            contender = contenders.training(WORKLOADS[name], dtype, device, entry.first_call)
        start = time.perf_counter()
        result = float(contender.step().item())
        connection.send(FirstStep(time.perf_counter() - start, result, contender.describe()))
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
