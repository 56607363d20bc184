"""DLPack: arrays to and from CuPy, PyTorch and others, always as copies.

CuPy speaks the protocol for us. As our stream is the current one, it makes a consumer's stream
wait for ours, and tells a producer to make ours wait for its own. The protocol does not say when
the other side has finished with the memory, so the two functions here see to that.
"""

from typing import Any

import cupy

from amptutor.backends.base import call_atomically
from amptutor.backends.cuda.gpu import CUDA_ERRORS, CudaArray, Gpu
from amptutor.backends.cuda.launches import (
    C_TYPES,
    Address,
    Launch,
    Signature,
    block_for,
    ceil_divide,
)
from amptutor.core import dtypes
from amptutor.core.dtypes import DType, Shape
from amptutor.core.errors import DeviceError
from amptutor.core.primitives import Buffer

DLPACK_CUDA = 2
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def export(array: CudaArray, shape: Shape, dtype: DType, options: dict[str, Any]) -> Any:
    # When the consumer lets go, its kernels may still be queued. The pool would hand the memory
    # to our stream at once, whereas the driver frees it only when the device is idle.
    copy = array.gpu.allocate(array.nbytes, pooled=False)
    array.gpu.copier(copy.address, array.address, array.nbytes)()
    if options.get("copy"):
        options = options | {"copy": None}  # It is one already, and CuPy would refuse to make one.
    return cupy.ndarray(shape, dtype.numpy, copy.memory).__dlpack__(**options)


def adopt(gpu: Gpu, source: Any) -> tuple[CudaArray, Shape, DType]:
    try:
        view = cupy.from_dlpack(source)
    except CUDA_ERRORS:
        raise
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"Could not read this {type(source).__name__} through DLPack ({error}). "
            "Detach it, and give it an ordinary dtype."
        ) from error
    if view.size and view.data.device_id != gpu.index:
        raise DeviceError(
            f"Expected an array on cuda:{gpu.index}, but it is on cuda:{view.data.device_id}. "
            "Move it there first."
        )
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


def plan_gather(
    shape: Shape, byte_strides: tuple[int, ...], element: Any, source: Buffer, target: Buffer
) -> Launch:
    """A dense copy of a foreign array, which may have negative strides and narrow integers."""
    c_type = stored = C_TYPES[target.dtype]
    if element.kind in "iu":
        c_type = f"{'un' * (element.kind == 'u')}signed {_INTEGERS[element.itemsize]}"
    signature = Signature()
    signature.add("const void*", "source", Address(source))
    signature.add(f"{stored}*", "target", Address(target))
    signature.add("unsigned long long", "count", target.size)
    body = [
        "const unsigned long long item = 1ull * blockIdx.x * blockDim.x + threadIdx.x;",
        "if (item >= count) return;",
        "unsigned long long position = item;",
        "const char* element = static_cast<const char*>(source);",
    ]
    for axis in reversed(range(len(shape))):
        length = signature.add("unsigned long long", f"length{axis}", shape[axis])
        stride = signature.add("long long", f"stride{axis}", byte_strides[axis])
        body.append(f"element += static_cast<long long>(peel(position, {length})) * {stride};")
    body.append(f"target[item] = *reinterpret_cast<const {c_type}*>(element);")
    block = block_for(target.size)
    return signature.launch("gather", body, grid=(ceil_divide(target.size, block), 1), block=block)
