"""Memory and execution on the CPU."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from amptutor.backends.base import Backend, Executable, Report, call_atomically
from amptutor.backends.numpy.kernels import bind
from amptutor.backends.numpy.storage import FinishedReport, Storage, allocate, copier
from amptutor.core import dtypes
from amptutor.core.config import config, has_numba
from amptutor.core.dtypes import DType, HostArray, Shape
from amptutor.core.formulas import unfused
from amptutor.core.primitives import Schedule, raise_failed_check, written
from amptutor.core.rounding import convert

# From this many elements in a training step on, Numba repays its compile time within a short run.
NUMBA_PAYS_FROM = 2_500_000


class NumpyExecutable(Executable):
    def __init__(self, schedule: Schedule, state: Sequence[HostArray]) -> None:
        self._checks = schedule.checks
        self._storage = Storage(schedule, state)
        arrays = self._storage.arrays
        self._launches = [bind(p, arrays) for kernel in schedule.kernels for p in unfused(kernel)]
        self._commits = [copier(arrays[state], arrays[new]) for state, new in schedule.commits]

    def launch(
        self, inputs: Sequence[HostArray], reports: deque[tuple[Any, Report]], tag: Any
    ) -> list[HostArray]:
        storage = self._storage
        storage.take_inputs(inputs)
        # Infinities and NaNs are the subject here, not accidents to warn about.
        with np.errstate(all="ignore"):
            for launch in self._launches:
                launch()
        outputs = [output.copy() for output in storage.outputs]
        commits = self._commits
        if storage.report is not None:
            values = storage.report.copy()
            raise_failed_check(self._checks, values)
            commits = [*commits, partial(reports.append, (tag, FinishedReport(values)))]
        call_atomically(commits)
        return outputs


class NumpyBackend(Backend):
    device = "cpu"

    def describe(self) -> str:
        return "CPU"

    def for_workload(self, training_work: int, *, is_long_run: bool = False) -> Backend:
        """Never by a clock or a cache: a seed, and a checkpoint, must give the same bits."""
        choice, pays = config.cpu_kernels, is_long_run or training_work >= NUMBA_PAYS_FROM
        if choice == "numba" or (choice == "auto" and pays and has_numba()):
            from amptutor.backends.numba.executable import NumbaBackend

            return NumbaBackend()
        return self

    def upload(self, array: HostArray, dtype: DType) -> HostArray:
        return convert(array, dtype).reshape(-1)

    def download(self, array: HostArray, dtype: DType) -> HostArray:
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy)

    def copy(self, array: HostArray) -> HostArray:
        return array.copy()

    def assign(self, pairs: Sequence[tuple[HostArray, HostArray]]) -> None:
        call_atomically(copier(target, source) for target, source in pairs)

    def run(self, schedule: Schedule, inputs: Sequence[HostArray]) -> list[HostArray]:
        arrays = dict(zip(schedule.inputs, inputs, strict=True))
        arrays.update((buffer, allocate(buffer)) for buffer in schedule.outputs)
        with np.errstate(all="ignore"):
            for kernel in (part for whole in schedule.kernels for part in unfused(whole)):
                arrays.update({b: allocate(b) for b in written(kernel) if b not in arrays})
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
