"""The memory of one compiled step on the CPU, for both of its back ends."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.base import Target
from amptutor.formats.dtypes import DType, HostArray
from amptutor.formats.rounding import convert
from amptutor.kernels.memory import ALIGNMENT, plan_memory
from amptutor.kernels.primitives import Buffer, LaunchPlan
from amptutor.support.errors import DeviceError


def allocate(buffer: Buffer) -> HostArray:
    return np.empty(buffer.size, buffer.dtype.compute.numpy)


def _element(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.uint16) if dtype.is_half else dtype.numpy  # Only kernels read those.


def aligned_bytes(size: int) -> HostArray:
    """So that no SIMD load straddles two cache lines."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def copier(target: HostArray, source: HostArray) -> Callable[[], None]:
    return partial(operator.setitem, target, ..., source)


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows refuses an oversized allocation by itself.
        return None


class HostReadback(NamedTuple):
    values: HostArray

    def is_ready(self) -> bool:
        return True

    def read(self) -> HostArray:
        return self.values


class Storage:
    """An array for each buffer of a launch plan: the state as given, and the rest in one arena.

    Inputs, outputs and state are tensors' arrays, so they hold half values as float32 in any case.
    """

    def __init__(self, launch_plan: LaunchPlan, state: Sequence[HostArray], target: Target) -> None:
        plan = launch_plan.memory or plan_memory(launch_plan, target.itemsize)
        needed = plan.size + sum(array.nbytes for array in state)
        if (available := physical_memory()) is not None and needed > available:
            raise DeviceError(
                f"One call needs {needed / 2**30:.1f} GiB of memory, but this machine has "
                f"{available / 2**30:.1f} GiB. Use a smaller batch or model."
            )
        arena = aligned_bytes(plan.size)
        self.arrays: dict[Buffer, HostArray] = {
            buffer: np.ndarray(buffer.size, _element(target.storage(buffer.dtype)), arena, offset)
            for buffer, offset in plan.offsets.items()
        }
        self.arrays.update(zip(launch_plan.state, state, strict=True))
        self.arrays.update((buffer, allocate(buffer)) for buffer in launch_plan.inputs)
        for buffer in launch_plan.outputs:
            if target.storage(buffer.dtype).is_half:
                self.arrays[buffer] = aligned_bytes(4 * buffer.size).view(np.float32)
        self.outputs = [self.arrays[buffer] for buffer in launch_plan.outputs]
        self.report = self.arrays[launch_plan.report] if launch_plan.report else None
        self._inputs = [(self.arrays[buffer], buffer.dtype) for buffer in launch_plan.inputs]

    def take_inputs(self, inputs: Sequence[HostArray]) -> None:
        for (array, dtype), given in zip(self._inputs, inputs, strict=True):
            is_ready = given.dtype == array.dtype and not dtype.is_half
            array.reshape(given.shape)[...] = given if is_ready else convert(given, dtype)
