"""Takes in data from outside: lists, NumPy arrays and DLPack objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from amptutor.backends import CPU, get_backend
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, HostArray, TensorType
from amptutor.frontend.tensor_base import TensorBase, is_tensor, wrap
from amptutor.support.errors import DeviceError
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

# DLPack's device types.
_HOST, _CUDA, _PINNED_HOST, _MANAGED = 1, 2, 3, 13


def is_foreign(data: object) -> bool:
    """Whether `data` is another library's tensor, to be read through DLPack."""
    return hasattr(type(data), "__dlpack__") and not isinstance(data, np.ndarray | TensorBase)


def pytorch_hint(value: object) -> str:
    """A sentence for an error, if `value` is PyTorch's: its names read just like ours."""
    is_theirs = any(kind.__module__.startswith("torch.") for kind in type(value).__mro__)
    fix = " This one is PyTorch's: use amptutor's, or convert a model with amptutor.from_torch."
    return fix if is_theirs else ""


def host_array(data: Any) -> HostArray:
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"This data does not form an array; give all rows one length. ({error}){locate()}"
        ) from None


def input_dtype(array: HostArray) -> DType:
    """NumPy makes float64 by default, which is rarely what a model's user means."""
    dtype = dtypes.from_numpy(array.dtype)
    return dtypes.float32 if dtype is dtypes.float64 else dtype


def upload(array: HostArray, dtype: DType, device: object = None) -> Tensor:
    backend = CPU if device is None else get_backend(device)
    kind = TensorType(array.shape, dtype)
    return wrap(kind, backend, backend.upload(array, dtype))


def rebuild(
    kind: type[Tensor], array: HostArray, device: str, is_state: bool, requires_grad: bool
) -> Tensor:
    tensor = kind.__new__(kind)
    values = upload(array, dtypes.from_numpy(array.dtype), device)
    tensor._set_up(values._type, values._backend, values._array)
    tensor._is_state, tensor._requires_grad = is_state, requires_grad
    return tensor


def from_dlpack(source: Any) -> Tensor:
    """A copy of another library's tensor, on the same device."""
    if is_tensor(source):
        return source.detach()
    if getattr(source, "requires_grad", False):
        source = source.detach()
    device_type, index = source.__dlpack_device__()
    if device_type not in (_HOST, _CUDA, _PINNED_HOST, _MANAGED):
        raise DeviceError(f"DLPack device type {device_type} is not supported. Move it to the CPU.")
    backend = CPU if device_type in (_HOST, _PINNED_HOST) else get_backend(f"cuda:{index}")
    if backend is CPU and str(getattr(source, "dtype", "")) == "torch.bfloat16":
        # NumPy takes no bfloat16 through DLPack. The way by float32 is exact.
        return upload(np.from_dlpack(source.float()), dtypes.bfloat16)
    array, shape, dtype = backend.adopt(source)
    return wrap(TensorType(tuple(shape), dtype), backend, array)


def as_tensor(data: Any, device: object = None) -> Tensor:
    """`data` itself if it is a tensor. Else a tensor on `device`, with float64 as float32."""
    if is_tensor(data):
        return data
    if is_foreign(data):
        return from_dlpack(data)._moved(device)
    array = host_array(data)
    return upload(array, input_dtype(array), device)


def device_and_dtype(
    targets: tuple[Any, ...], device: object, dtype: DType | None
) -> tuple[object, DType | None]:
    """Sorts out the arguments of `to`: a device, a dtype, both, or a tensor that has both."""
    for target in targets:
        if is_tensor(target):
            device, dtype = target.device, target.dtype
        elif isinstance(target, DType | type | np.dtype) or "dtype" in type(target).__name__:
            dtype = dtypes.check_dtype(target)
        elif target is not None:
            device = target
    return device, dtype and dtypes.check_dtype(dtype)
