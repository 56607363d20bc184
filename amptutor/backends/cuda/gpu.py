"""One GPU through CuPy: its stream, its memory and its compiled kernels.

All work goes to a single stream. So it takes effect in the order given, and memory that returns
to CuPy's pool, which keeps streams apart, can be handed out again at once.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import cupy
from cupy.cuda import runtime

from amptutor.backends.cuda.discovery import Capability, nvrtc_command
from amptutor.backends.cuda.launches import COMPILER_OPTIONS, EntryPoint, Launch, module_source
from amptutor.backends.cuda.usage import Ledger
from amptutor.kernels.primitives import Buffer
from amptutor.support.errors import DeviceError

_OUT_OF_MEMORY = 2  # in both the driver's and the runtime's statuses
CUDA_ERRORS = (
    cupy.cuda.memory.OutOfMemoryError,
    runtime.CUDARuntimeError,
    cupy.cuda.driver.CUDADriverError,
)


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class CudaArray:
    """Bytes on a GPU. They are freed with the last reference to `memory`."""

    memory: Any
    address: int
    nbytes: int
    gpu: "Gpu"


class Gpu:
    def __init__(self, index: int, name: str, capability: Capability) -> None:
        self.index, self.name, self.capability = index, name, capability
        self.lock = threading.RLock()
        self.device = cupy.cuda.Device(index)
        try:
            with self.device:  # This makes the context, which takes memory.
                self.stream = cupy.cuda.Stream(non_blocking=True)
        except CUDA_ERRORS as error:
            raise explain(error, name) from error
        self._kernels: dict[str, Any] = {}
        self.ledger = Ledger()

    def allocate(self, nbytes: int, *, pooled: bool = True) -> CudaArray:
        padded = nbytes + -nbytes % 16  # Kernels load whole pieces; see kernels/loading.cu.
        if pooled:
            memory = cupy.cuda.alloc(padded)
        else:
            # Unlike the pool, the driver does not know of the blocks that the pool could spare.
            if nbytes > runtime.memGetInfo()[0]:
                cupy.get_default_memory_pool().free_all_blocks()
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(padded), 0)
        array = CudaArray(memory, memory.ptr, nbytes, self)
        self.ledger.add(array, nbytes, cupy.get_default_memory_pool().total_bytes())
        return array

    def address_of(self, array: object, nbytes: int) -> int:
        """A kernel would not notice an array of another device or size."""
        if not isinstance(array, CudaArray) or array.gpu is not self:
            other = f"cuda:{array.gpu.index}" if isinstance(array, CudaArray) else "cpu"
            raise DeviceError(
                f"Expected all tensors on cuda:{self.index}, but one is on {other}. "
                f'Move it with .to("cuda:{self.index}").'
            )
        if array.nbytes != nbytes:
            raise ValueError(f"Expected an array of {nbytes} bytes, but got {array.nbytes}.")
        return array.address

    def copier(self, target: int, source: int, nbytes: int) -> Callable[[], object]:
        """Queues a copy when called. The driver tells host from device by the address."""
        if not nbytes:
            return tuple  # does nothing, and in C, as `call_atomically` needs
        return functools.partial(
            runtime.memcpyAsync, target, source, nbytes, runtime.memcpyDefault, self.stream.ptr
        )

    def compile(self, functions: Iterable[EntryPoint]) -> None:
        """Loads those that are new. CuPy keeps each module on disk, under a digest of its text."""
        new = {f.name: f for f in functions if f.name not in self._kernels}.values()
        # Small kernels share a module, to parse the headers once. A product takes long enough to
        # have its own, which any other model can then find in the cache.
        modules = [[function] for function in new if "gemm" in function.files]
        modules.append([function for function in new if "gemm" not in function.files])
        for members in filter(None, modules):
            module = cupy.RawModule(code=module_source(members), options=COMPILER_OPTIONS)
            try:
                self._kernels |= {f.name: module.get_function(f.name) for f in members}
            except CUDA_ERRORS:
                raise
            except (cupy.cuda.compiler.CompileException, OSError, RuntimeError) as error:
                raise DeviceError(
                    "CuPy could not compile a kernel. It needs NVRTC and the CUDA headers (run: "
                    f"{nvrtc_command()}) and a cache folder that it may write "
                    f"to (set CUPY_CACHE_DIR). It said: {error}"
                ) from error

    def launcher(self, launch: Launch, addresses: Mapping[Buffer, int]) -> Callable[[], object]:
        """Queues a compiled kernel, on the current stream, when called."""
        kernel = self._kernels[launch.function.name]
        return functools.partial(kernel, launch.grid, (launch.block,), launch.arguments(addresses))


def explain(error: Exception, name: str) -> DeviceError:
    if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
        return DeviceError(
            f"The {name} is out of memory ({error}). Use a smaller batch or model, delete tensors "
            "and graphs that you no longer need, or end other programs that `nvidia-smi` lists."
        )
    return DeviceError(
        f"The {name} reported an error ({error}). Restart Python, since CUDA may not recover, "
        "and run `amptutor doctor`."
    )


class _OnGpu(Protocol):
    gpu: Gpu


_Owner = TypeVar("_Owner", bound=_OnGpu)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_gpu(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Runs a method alone, with our device and stream current and with CUDA's errors explained.

    A context manager written in Python could be interrupted while it holds the lock.
    """

    def wrapper(self: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        gpu = self.gpu
        try:
            with gpu.lock, gpu.device, gpu.stream:
                return method(self, *args, **kwargs)
        except CUDA_ERRORS as error:
            raise explain(error, gpu.name) from error

    functools.update_wrapper(wrapper, method)
    return wrapper
