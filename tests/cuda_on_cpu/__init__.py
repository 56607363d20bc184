"""Runs CUDA kernels and the real CuPy wheel on a CPU, to test GPU code where there is no GPU.

**A whole program**, with CuPy on one emulated device (`--help` lists more switches)::

    python -m tests.cuda_on_cpu [--arch sm_75] [--sanitize] SCRIPT [ARGS]
    python -m tests.cuda_on_cpu [--arch sm_75] [--sanitize] -m pytest tests/backends/cuda
    mpiexec -n 2 python -m tests.cuda_on_cpu --gpus 2 --nccl SCRIPT

**From a test**::

    device = cuda_on_cpu.install(arch="sm_80")  # Before CuPy is imported; one arch a process.
    device = cuda_on_cpu.installed_device()  # None if this process is not on the emulated GPU.
    with device.counting() as counts:  # See Counts, in device.py.
        step()
    assert (counts.graph_launches, counts.allocations, counts.synchronizations) == (1, 0, 0)
    with device.configured(memory_limit=1 << 20):  # Or driver=False, wrong_mma=True: Settings.
        ...
    child = cuda_on_cpu.run("-c", code, arch="sm_75", sanitize=True)  # A CompletedProcess.

Queued work runs only when the host waits for it, so a missing wait reads stale data. A kernel's
fault is a `KernelError` at that wait. Child processes, pytest-xdist's too, have no GPU.
Under `--sanitize` CuPy's pools are off, so every array is a driver allocation of its exact size,
and running out of memory raises `CUDARuntimeError` instead of `OutOfMemoryError`.

**One kernel**, on NumPy arrays and without importing CuPy::

    module = cuda_on_cpu.Module(source, arch="sm_80", options=["-DT=__half"], sanitize=False)
    module.launch("scale", grid=4, block=256, args=[x, y, 2.0, x.size])

**The real compiler**, which needs no driver::

    compiled = cuda_on_cpu.compile_with_nvrtc(source, arch="sm_90")
    assert compiled.spills["gemm"] == 0 and "HMMA" in compiled.sass["gemm"]

**What source may use.** Kernels are `extern "C" __global__`. `__CUDA_ARCH__` is defined and
`__CUDACC__` is not, so inline PTX goes under `#ifdef __CUDACC__`; native/collectives.h supplies
`load_matrices`, `load_matrices_transposed`, `mma_m16n8k16<T>` and `mma_m16n8k8` in its place.
native/intrinsics.h lists the built-in functions. As on a GPU, float32 subnormals flush to zero,
and `a * b + c` may be fused. Shared memory and fresh device memory hold NaN.

**What is missing.** Dynamic shared memory, `__device__` variables, and CuPy's own kernels (`a + 1`,
`astype`, `ndarray.copy`; use `data.copy_from_device_async`) don't run.

The emulator can't show speed, races between blocks, the rounding of tensor cores or of CUDA's math
library, an overrun of a local array through a pointer, or a shared array that lacks its
`__align__`. Unlike a GPU, it flushes float64 subnormals too.

Builds are cached in `$CUDA_ON_CPU_CACHE`, by default ~/.cache/cuda_on_cpu. `install` points
`CUPY_CACHE_DIR` and `AMPTUTOR_CACHE_DIR` there as well, to keep clear of the user's own caches.
"""

from .compiler import BuildError
from .device import Counts, Device, Settings
from .emulated_gpu import install, installed_device
from .emulator import KernelError, Module
from .nvrtc import ARCHITECTURES, Compiled, compile_with_nvrtc
from .processes import is_sanitized, run

__all__ = [
    "ARCHITECTURES",
    "BuildError",
    "Compiled",
    "Counts",
    "Device",
    "KernelError",
    "Module",
    "Settings",
    "compile_with_nvrtc",
    "install",
    "installed_device",
    "is_sanitized",
    "run",
]
