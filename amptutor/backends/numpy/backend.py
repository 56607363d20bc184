"""Memory and execution on the CPU."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from amptutor.backends.base import Backend, Executable, Readback, call_atomically
from amptutor.backends.host_memory import HostReadback, Storage, allocate, copier
from amptutor.backends.numpy.kernels import bind
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, HostArray, Shape
from amptutor.formats.rounding import convert
from amptutor.kernels.formulas import unfused
from amptutor.kernels.primitives import LaunchPlan, raise_failed_check, written


class NumpyExecutable(Executable):
    def __init__(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> None:
        self._checks = launch_plan.checks
        self._storage = Storage(launch_plan, state, NumpyBackend.target)
        arrays = self._storage.arrays
        self._launches = [
            bind(p, arrays) for kernel in launch_plan.kernels for p in unfused(kernel)
        ]
        self._commits = [copier(arrays[state], arrays[new]) for state, new in launch_plan.commits]

    def launch(
        self, inputs: Sequence[HostArray], reports: deque[tuple[Any, Readback]], tag: Any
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
            commits = [*commits, partial(reports.append, (tag, HostReadback(values)))]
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
        call_atomically(copier(target, source) for target, source in pairs)

    def run(self, launch_plan: LaunchPlan, inputs: Sequence[HostArray]) -> list[HostArray]:
        arrays = dict(zip(launch_plan.inputs, inputs, strict=True))
        arrays.update((buffer, allocate(buffer)) for buffer in launch_plan.outputs)
        with np.errstate(all="ignore"):
            for kernel in (part for whole in launch_plan.kernels for part in unfused(whole)):
                arrays.update({b: allocate(b) for b in written(kernel) if b not in arrays})
                bind(kernel, arrays)()
        if launch_plan.report is not None:
            raise_failed_check(launch_plan.checks, arrays[launch_plan.report])
        return [arrays[buffer] for buffer in launch_plan.outputs]

    def load(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> Executable:
        return NumpyExecutable(launch_plan, state)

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
