"""A launch plan as one CUDA graph; or as two, around an all-reduce.

A graph replays its kernels with the addresses that they were captured with. So every buffer has
a fixed place in one arena, and a call copies its inputs in and its outputs out.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from amptutor.backends.base import Executable, Readback, call_atomically
from amptutor.backends.cuda.batches import batch_table, table_of
from amptutor.backends.cuda.collectives import collectives_of, import_nccl
from amptutor.backends.cuda.gpu import CudaArray, Gpu, on_gpu
from amptutor.backends.cuda.launches import Launch
from amptutor.backends.cuda.pinned import Ring, RingReport, aligned, write_converted
from amptutor.backends.cuda.planning import commit_table, plan_commit, plan_kernel, size_in_bytes
from amptutor.backends.cuda.products import UsesTensorCores
from amptutor.formats.dtypes import HostArray
from amptutor.kernels.memory import plan_memory
from amptutor.kernels.primitives import Buffer, LaunchPlan
from amptutor.support.errors import DeviceError


def _append(offsets: dict[Buffer, int], buffers: Sequence[Buffer], start: int) -> int:
    """Places the buffers one after another, and returns where the last one ends."""
    for buffer in buffers:
        offsets[buffer] = start
        start += aligned(size_in_bytes(buffer))
    return start


def _require_memory(gpu: Gpu, needed: int) -> None:
    if needed > (total := runtime.memGetInfo()[1]):
        raise DeviceError(
            f"One call needs {needed / 2**30:.3g} GiB of memory, but the {gpu.name} has "
            f"{total / 2**30:.3g} GiB. Use a smaller batch or model."
        )


def _capture(gpu: Gpu, launches: Sequence[Launch], addresses: Mapping[Buffer, int]) -> Any:
    # On a stream of its own, so that no other work is recorded. The stricter modes would make
    # it an error for another thread, or for the garbage collector, to allocate or free meanwhile.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        try:
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
            for launch in launches:
                gpu.launcher(launch, addresses)()
            return stream.end_capture()
        except BaseException:
            # A capture left open would make every later wait for the device fail.
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise


class CudaExecutable(Executable):
    def __init__(
        self,
        gpu: Gpu,
        launch_plan: LaunchPlan,
        state: Sequence[CudaArray],
        uses_tensor_cores: UsesTensorCores,
    ) -> None:
        self.gpu, self._launch_plan = gpu, launch_plan
        self._state = tuple(state)  # A graph does not keep its memory alive.
        addresses = {
            buffer: gpu.address_of(array, size_in_bytes(buffer))
            for buffer, array in zip(launch_plan.state, state, strict=True)
        }
        state_bytes = sum(array.nbytes for array in state)
        memory = launch_plan.memory or plan_memory(launch_plan, lambda dtype: dtype.itemsize)
        offsets, end = dict(memory.offsets), memory.size
        _require_memory(gpu, end + state_bytes)  # Before planning, which has limits of its own.
        commit, table = plan_commit(launch_plan)
        groups = [plan_kernel(kernel, uses_tensor_cores) for kernel in launch_plan.kernels]
        launches = [*itertools.chain(*groups), *commit]
        batches = {table_of(launch): launch for launch in launches if launch.members}
        end = scratch = _append(offsets, [*launch_plan.inputs, table, *batches], end)
        for group in groups:
            parts = (part for launch in group for part in launch.members or [launch])
            used = dict.fromkeys(pointer.buffer for part in parts for pointer in part.pointers)
            own = [buffer for buffer in used if buffer not in offsets and buffer not in addresses]
            end = max(end, _append(offsets, own, scratch))
        _require_memory(gpu, end + state_bytes)

        self._arena = gpu.allocate(end)
        addresses |= {buffer: self._arena.address + offset for buffer, offset in offsets.items()}
        self._addresses = addresses
        gpu.compile(launch.function for launch in launches)
        tables = {buffer: batch_table(launch, addresses) for buffer, launch in batches.items()}
        tables[table] = commit_table(launch_plan, addresses)
        copies = [gpu.copier(addresses[b], t.ctypes.data, t.nbytes) for b, t in tables.items()]
        call_atomically([*copies, gpu.stream.synchronize])
        self._all_reduce = launch_plan.all_reduce
        if self._all_reduce is not None:
            import_nccl()
        stretches = launch_plan.stretches([*groups, commit])
        graphs = (_capture(gpu, stretch, addresses) for stretch in stretches)
        self._replays = [partial(graph.launch, gpu.stream) for graph in graphs]

        sizes = (aligned(size_in_bytes(buffer)) for buffer in launch_plan.inputs)
        self._staging_offsets = list(itertools.accumulate(sizes, initial=0))
        self._staging: Ring | None = None  # Inputs that are on the device need none.
        self._reports = Ring(gpu, size_in_bytes(launch_plan.report)) if launch_plan.report else None

    @on_gpu
    def launch(
        self,
        inputs: Sequence[CudaArray | HostArray],
        reports: deque[tuple[Any, Readback]],
        tag: Any,
    ) -> list[CudaArray]:
        gpu, launch_plan, addresses = self.gpu, self._launch_plan, self._addresses
        between = self._all_reduce_calls()
        calls = [*self._input_copies(inputs), self._replays[0], *between, *self._replays[1:]]
        if launch_plan.report is not None and self._reports is not None:
            slot = self._reports.acquire()
            calls += [
                gpu.copier(slot.address, addresses[launch_plan.report], slot.data.nbytes),
                slot.release,
                partial(reports.append, (tag, RingReport(gpu, slot))),
            ]
        outputs = [gpu.allocate(size_in_bytes(buffer)) for buffer in launch_plan.outputs]
        for buffer, output in zip(launch_plan.outputs, outputs, strict=True):
            calls.append(gpu.copier(output.address, addresses[buffer], output.nbytes))
        # Up to here the device has been told nothing, so an error leaves the state as it was.
        call_atomically(calls)
        return outputs

    def _all_reduce_calls(self) -> list[Any]:
        if self._all_reduce is None:
            return []
        source, target = (self._addresses[buffer] for buffer in self._all_reduce)
        # Not before the first launch: only after a meeting are all ranks known to take part.
        return collectives_of(self.gpu).summing(source, target, self._all_reduce.source)

    def _input_copies(self, inputs: Sequence[CudaArray | HostArray]) -> list[Any]:
        copies, slot = [], None
        for i, (buffer, given) in enumerate(zip(self._launch_plan.inputs, inputs, strict=True)):
            nbytes = size_in_bytes(buffer)
            if isinstance(given, CudaArray):
                source = self.gpu.address_of(given, nbytes)
            else:
                self._staging = self._staging or Ring(self.gpu, self._staging_offsets[-1])
                slot = slot or self._staging.acquire()
                start = self._staging_offsets[i]
                write_converted(slot.data[start : start + nbytes], np.asarray(given), buffer.dtype)
                source = slot.address + start
            copies.append(self.gpu.copier(self._addresses[buffer], source, nbytes))
        return copies if slot is None else [*copies, slot.release]
