"""Which buffers hold their half values in 16 bits: all but those that NumPy code sees too."""

from collections.abc import Mapping
from typing import Any

from amptutor.formats.dtypes import DType
from amptutor.kernels.primitives import Buffer


class WideBuffer(Buffer):
    """Half values in a float32 array, as the CPU keeps a tensor: an input, an output or state."""


def storage(buffer: Buffer) -> DType:
    return buffer.dtype.compute if isinstance(buffer, WideBuffer) else buffer.dtype


def itemsize(buffer: Buffer) -> int:
    return storage(buffer).itemsize


def with_buffers(part: Any, replacements: Mapping[Buffer, Buffer]) -> Any:
    """A kernel, or any part of one, on other buffers."""
    if isinstance(part, Buffer):
        return replacements.get(part, part)
    if not replacements or not isinstance(part, tuple):
        return part
    return tuple.__new__(type(part), (with_buffers(item, replacements) for item in part))
