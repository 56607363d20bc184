"""Memory and execution on the CPU."""

import operator
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.base import Backend, Executable, Report, call_atomically
from amptutor.backends.numpy.kernels import bind
from amptutor.core import dtypes
from amptutor.core.dtypes import DType, HostArray, Shape
from amptutor.core.errors import DeviceError
from amptutor.core.formulas import unfused
from amptutor.core.memory import plan_memory
from amptutor.core.primitives import Buffer, Schedule, raise_failed_check, written
from amptutor.core.rounding import convert


def _allocate(buffer: Buffer) -> HostArray:
    return np.empty(buffer.size, buffer.dtype.compute.numpy)


def _copier(target: HostArray, source: HostArray) -> Callable[[], None]:
    return partial(operator.setitem, target, slice(None), source)


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows refuses an oversized allocation by itself.
        return None


class _FinishedReport(NamedTuple):
    values: HostArray

    def is_ready(self) -> bool:
        return True

    def read(self) -> HostArray:
        return self.values


class NumpyExecutable(Executable):
    def __init__(self, schedule: Schedule, state: Sequence[HostArray]) -> None:
        plan = plan_memory(schedule, lambda dtype: dtype.compute.itemsize)
        needed = plan.size + sum(array.nbytes for array in state)
        if (available := physical_memory()) is not None and needed > available:
            raise DeviceError(
                f"One call needs {needed / 2**30:.1f} GiB of memory, but this machine has "
                f"{available / 2**30:.1f} GiB. Use a smaller batch or model."
            )
        arena = np.empty(plan.size, np.uint8)
        arrays: dict[Buffer, HostArray] = {
            buffer: np.ndarray(buffer.size, buffer.dtype.compute.numpy, arena, offset)
            for buffer, offset in plan.offsets.items()
        }
        arrays.update(zip(schedule.state, state, strict=True))
        arrays.update((buffer, _allocate(buffer)) for buffer in schedule.inputs)
        self._schedule = schedule
        self._arrays = arrays
        self._launches = [bind(p, arrays) for kernel in schedule.kernels for p in unfused(kernel)]
        self._commits = [_copier(arrays[state], arrays[new]) for state, new in schedule.commits]

    def launch(
        self, inputs: Sequence[HostArray], reports: deque[tuple[Any, Report]], tag: Any
    ) -> list[HostArray]:
        schedule, arrays = self._schedule, self._arrays
        # Infinities and NaNs are the subject here, not accidents to warn about.
        with np.errstate(all="ignore"):
            for buffer, given in zip(schedule.inputs, inputs, strict=True):
                value = convert(given, buffer.dtype) if buffer.dtype.is_half else given
                np.copyto(arrays[buffer].reshape(value.shape), value, casting="unsafe")
            for launch in self._launches:
                launch()
        outputs = [arrays[buffer].copy() for buffer in schedule.outputs]
        commits = self._commits
        if schedule.report is not None:
            values = arrays[schedule.report].copy()
            raise_failed_check(schedule.checks, values)
            commits = [*commits, partial(reports.append, (tag, _FinishedReport(values)))]
        call_atomically(commits)
        return outputs


class NumpyBackend(Backend):
    device = "cpu"

    def describe(self) -> str:
        return "CPU"

    def upload(self, array: HostArray, dtype: DType) -> HostArray:
        return convert(array, dtype).reshape(-1)

    def download(self, array: HostArray, dtype: DType) -> HostArray:
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy)

    def copy(self, array: HostArray) -> HostArray:
        return array.copy()

    def assign(self, pairs: Sequence[tuple[HostArray, HostArray]]) -> None:
        call_atomically(_copier(target, source) for target, source in pairs)

    def run(self, schedule: Schedule, inputs: Sequence[HostArray]) -> list[HostArray]:
        arrays = dict(zip(schedule.inputs, inputs, strict=True))
        arrays.update((buffer, _allocate(buffer)) for buffer in schedule.outputs)
        with np.errstate(all="ignore"):
            for kernel in schedule.kernels:
                arrays.update({b: _allocate(b) for b in written(kernel) if b not in arrays})
                bind(kernel, arrays)()
        if schedule.report is not None:
            raise_failed_check(schedule.checks, arrays[schedule.report])
        return [arrays[buffer] for buffer in schedule.outputs]

    def load(self, schedule: Schedule, state: Sequence[HostArray]) -> Executable:
        return NumpyExecutable(schedule, state)

    def export(self, array: HostArray, shape: Shape, dtype: DType, **options: Any) -> Any:
        if dtype is dtypes.bfloat16:
            raise BufferError("NumPy's DLPack has no bfloat16. Export tensor.float(); it is exact.")
        return self.download(array, dtype).reshape(shape).__dlpack__(**options)

    def dlpack_device(self) -> tuple[int, int]:
        return (1, 0)

    def adopt(self, source: Any) -> tuple[HostArray, Shape, DType]:
        try:
            array = np.from_dlpack(source)
        except (BufferError, RuntimeError) as error:
            raise TypeError(
                f"Could not read this {type(source).__name__} through DLPack ({error}). "
                "Detach it, and on the CPU pass bfloat16 as float32."
            ) from error
        dtype = dtypes.from_numpy(array.dtype)
        return self.upload(array, dtype), array.shape, dtype
