"""Memory and execution on a GPU."""

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from amptutor.backends.base import Backend, Executable, MemoryUsage, call_atomically
from amptutor.backends.cuda import exchange
from amptutor.backends.cuda.discovery import own_index
from amptutor.backends.cuda.executable import CudaExecutable
from amptutor.backends.cuda.gpu import CudaArray, Gpu, on_gpu
from amptutor.backends.cuda.launches import Launch
from amptutor.backends.cuda.pinned import Ring, write_converted
from amptutor.backends.cuda.planning import TARGET, plan_kernel, size_in_bytes
from amptutor.backends.cuda.products import UsesTensorCores, has_tensor_cores
from amptutor.formats.dtypes import DType, HostArray, Shape, float16, float32
from amptutor.kernels.fusion.attention import recompute_scores
from amptutor.kernels.primitives import (
    Buffer,
    Instruction,
    LaunchPlan,
    Map,
    Matmul,
    Operand,
    Store,
    raise_failed_check,
)
from amptutor.ranks.world import world
from amptutor.support.errors import DeviceError

_LARGEST_STAGED_UPLOAD = 1 << 16


class CudaBackend(Backend):
    target = TARGET

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._plans: weakref.WeakKeyDictionary[LaunchPlan, list[Launch]] = (
            weakref.WeakKeyDictionary()
        )
        self._tensor_cores_work: dict[DType, bool] = {}
        self._start()

    @on_gpu
    def _start(self) -> None:
        """Runs one kernel, so that a missing compiler shows now and not in the first step."""
        self._uploads = Ring(self.gpu, _LARGEST_STAGED_UPLOAD)
        given, result = Buffer(1, float16), Buffer(1, float32)
        load = Instruction("load", float32, operand=Operand(given, ()))
        cast = Map((), (load,), (Store(0, Operand(result, ())),))
        (output,) = self.run(
            LaunchPlan((given,), (), (cast,), (result,)), [self.upload(np.array(1.5), float16)]
        )
        if (value := self.download(output, float32)[0]) != 1.5:
            raise DeviceError(
                f"The {self.gpu.name} turned 1.5 into {value} in a cast. Reinstall CuPy and the "
                "NVIDIA driver."
            )

    @property
    def device(self) -> str:
        # To a later rank on the machine, "cuda" means another GPU.
        is_default = self.gpu.index == own_index(world.place.local_rank) == 0
        return "cuda" if is_default else f"cuda:{self.gpu.index}"

    def describe(self) -> str:
        major, minor = self.gpu.capability
        return f"{self.gpu.name} ({self.device}, sm_{major}{minor})"

    @on_gpu
    def synchronize(self) -> None:
        self.gpu.stream.synchronize()

    @on_gpu
    def memory_usage(self, *, reset_peaks: bool = False) -> MemoryUsage:
        reserved = cupy.get_default_memory_pool().total_bytes()
        return self.gpu.ledger.read(reserved, reset_peaks=reset_peaks)

    @on_gpu
    def empty_cache(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    @on_gpu
    def upload(self, array: HostArray, dtype: DType) -> CudaArray:
        array = np.asarray(array)
        result = self.gpu.allocate(array.size * dtype.itemsize)
        if result.nbytes <= _LARGEST_STAGED_UPLOAD:
            slot = self._uploads.acquire()
            staged, release = slot.data[: result.nbytes], slot.release
        else:
            staged, release = np.empty(result.nbytes, np.uint8), self.gpu.stream.synchronize
        write_converted(staged, array, dtype)
        call_atomically([self.gpu.copier(result.address, staged.ctypes.data, staged.size), release])
        return result

    @on_gpu
    def download(self, array: CudaArray, dtype: DType) -> HostArray:
        result = np.empty(array.nbytes // dtype.itemsize, dtype.numpy)
        source = self.gpu.address_of(array, result.nbytes)
        copy = self.gpu.copier(result.ctypes.data, source, result.nbytes)
        call_atomically([copy, self.gpu.stream.synchronize])
        return result

    @on_gpu
    def copy(self, array: CudaArray) -> CudaArray:
        result = self.gpu.allocate(array.nbytes)
        self.assign([(result, array)])
        return result

    @on_gpu
    def assign(self, pairs: Sequence[tuple[CudaArray, CudaArray]]) -> None:
        address_of = self.gpu.address_of
        call_atomically(
            self.gpu.copier(address_of(target, size), address_of(source, size), size)
            for target, source in pairs
            for size in [target.nbytes]
            if target is not source
        )

    @on_gpu
    def run(self, launch_plan: LaunchPlan, inputs: Sequence[CudaArray]) -> list[CudaArray]:
        if (launches := self._plans.get(launch_plan)) is None:
            launches = self._plans[launch_plan] = self._plan(launch_plan, self.uses_tensor_cores)
        return self._run(launch_plan, launches, inputs)

    def _plan(self, launch_plan: LaunchPlan, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
        kernels = recompute_scores(launch_plan).kernels
        groups = (plan_kernel(kernel, uses_tensor_cores) for kernel in kernels)
        launches = [launch for group in groups for launch in group]
        self.gpu.compile(launch.function for launch in launches)
        return launches

    def _run(
        self, launch_plan: LaunchPlan, launches: Sequence[Launch], inputs: Sequence[CudaArray]
    ) -> list[CudaArray]:
        gpu = self.gpu
        arrays = dict(zip(launch_plan.inputs, inputs, strict=True))
        used = (pointer.buffer for launch in launches for pointer in launch.pointers)
        for buffer in (*launch_plan.results, *used):
            if buffer not in arrays:
                arrays[buffer] = gpu.allocate(size_in_bytes(buffer))
        addresses = {b: gpu.address_of(array, size_in_bytes(b)) for b, array in arrays.items()}
        for launch in launches:
            gpu.launcher(launch, addresses)()
        if launch_plan.checks and launch_plan.report is not None:
            report = self.download(arrays[launch_plan.report], launch_plan.report.dtype)
            raise_failed_check(launch_plan.checks, report)
        return [arrays[buffer] for buffer in launch_plan.outputs]

    @on_gpu
    def load(self, launch_plan: LaunchPlan, state: Sequence[CudaArray]) -> Executable:
        return CudaExecutable(self.gpu, launch_plan, state, self.uses_tensor_cores)

    @on_gpu
    def uses_tensor_cores(self, dtype: DType) -> bool:
        """The first time, they must prove that they agree with the FMA path."""
        if not has_tensor_cores(self.gpu.capability, dtype):
            return False
        if dtype not in self._tensor_cores_work:
            found, expected = (self._test_product(dtype, cores) for cores in (True, False))
            self._tensor_cores_work[dtype] = np.array_equal(found, expected)
            if not self._tensor_cores_work[dtype]:
                warnings.warn(
                    f"The tensor cores of the {self.gpu.name} got a {dtype} test matmul wrong, "
                    "so matmuls will use the slower FMA path. Please report this, with the "
                    "output of `amptutor doctor`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self._tensor_cores_work[dtype]

    def _test_product(self, dtype: DType, tensor_cores: bool) -> HostArray:
        """Small integers add up exactly in any order. The right operand is loaded transposed."""
        rows, columns, depth = 67, 72, 104
        shapes = [(rows, depth), (depth, columns)]
        left, right = (Operand(Buffer(math.prod(s), dtype), (0, s[1], 1)) for s in shapes)
        target = Buffer(rows * columns, float32)
        kernel = Matmul(1, rows, columns, depth, left, right, None, target)
        launch_plan = LaunchPlan((left.buffer, right.buffer), (), (kernel,), (target,))
        generator = np.random.default_rng(0)
        inputs = [self.upload(generator.integers(-8, 9, shape), dtype) for shape in shapes]
        (product,) = self._run(launch_plan, self._plan(launch_plan, lambda _: tensor_cores), inputs)
        return self.download(product, float32)

    @on_gpu
    def export(self, /, array: CudaArray, shape: Shape, dtype: DType, **options: Any) -> Any:
        self.gpu.address_of(array, math.prod(shape) * dtype.itemsize)
        return exchange.export(array, shape, dtype, options)

    def dlpack_device(self) -> tuple[int, int]:
        return (exchange.DLPACK_CUDA, self.gpu.index)

    def adopt(self, source: Any) -> tuple[CudaArray, Shape, DType]:
        return self._copy_in(exchange.borrow(self.gpu, source))

    @on_gpu
    def _copy_in(self, view: Any) -> tuple[CudaArray, Shape, DType]:
        return exchange.copy_in(self.gpu, view)
