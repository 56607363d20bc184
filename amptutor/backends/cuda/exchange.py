"""DLPack: arrays to and from CuPy, PyTorch and others, always as copies.

A consumer names its stream, and the producer makes that wait for its own; CuPy does so for us.
The protocol does not say when the other side has finished with the memory, so this module sees
to that.
"""

from typing import Any

import cupy

from amptutor.backends.base import call_atomically
from amptutor.backends.cuda.gpu import CUDA_ERRORS, CudaArray, Gpu, explain
from amptutor.backends.cuda.maps import plan_gather
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, Shape
from amptutor.kernels.primitives import Buffer
from amptutor.support.errors import DeviceError

DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


def export(array: CudaArray, shape: Shape, dtype: DType, options: dict[str, Any]) -> Any:
    # When the consumer lets go, its kernels may still be queued. The pool would hand the memory
    # to our stream at once, whereas the driver frees it only when the device is idle.
    copy = array.gpu.allocate(array.nbytes, pooled=False)
    array.gpu.copier(copy.address, array.address, array.nbytes)()
    if options.get("copy"):
        options = options | {"copy": None}  # It is one already, and CuPy would refuse to make one.
    return cupy.ndarray(shape, dtype.numpy, copy.memory).__dlpack__(**options)


def borrow(gpu: Gpu, source: Any) -> Any:
    """A CuPy view of `source`, which our stream may read.

    Our stream must not be the current one here. A CuPy array would take it for the stream that
    wrote it, and so see no reason to make it wait.
    """
    kind, index = source.__dlpack_device__()
    if kind != _DLPACK_MANAGED and (kind, index) != (DLPACK_CUDA, gpu.index):
        place = f"cuda:{index}" if kind == DLPACK_CUDA else "another kind of device"
        raise DeviceError(
            f"Expected a {type(source).__name__} on cuda:{gpu.index}, but it is on {place}. "
            "Move it there first."
        )
    try:
        with gpu.lock, gpu.device:
            try:
                capsule = source.__dlpack__(stream=gpu.stream.ptr, max_version=(1, 0))
            except TypeError:  # a producer from before version 1 of the protocol
                capsule = source.__dlpack__(stream=gpu.stream.ptr)
            return cupy.from_dlpack(capsule)
    except CUDA_ERRORS as error:
        raise explain(error, gpu.name) from error
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"Could not read this {type(source).__name__} through DLPack ({error}). "
            "Detach it, and give it an ordinary dtype."
        ) from error


def copy_in(gpu: Gpu, view: Any) -> tuple[CudaArray, Shape, DType]:
    dtype = dtypes.from_numpy(view.dtype)
    result = gpu.allocate(view.size * dtype.itemsize)
    if not view.size or (view.flags.c_contiguous and view.dtype == dtype.numpy):
        copy = gpu.copier(result.address, view.data.ptr, result.nbytes)
    else:
        given, dense = Buffer(view.size, dtypes.boolean), Buffer(view.size, dtype)
        launch = plan_gather(view.shape, view.strides, view.dtype, given, dense)
        gpu.compile([launch.function])
        copy = gpu.launcher(launch, {given: view.data.ptr, dense: result.address})
    # The producer may overwrite or free its array as soon as this returns, on any stream.
    call_atomically([copy, gpu.stream.synchronize])
    return result, view.shape, dtype
