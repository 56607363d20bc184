"""The bytes that a launch plan moves, if each launch touches each element that it needs once."""

import math

from amptutor.backends.cuda.planning import size_in_bytes
from amptutor.backends.cuda.reductions import sharing_groups
from amptutor.kernels.primitives import FusedEpilogue, KernelGroup, Map, Reduce


def _bytes(shape, operands):
    touched = {}
    for operand in set(operands):
        count = math.prod(n for n, stride in zip(shape, operand.strides, strict=False) if stride)
        touched[operand.buffer] = touched.get(operand.buffer, 0) + count
    return sum(min(count, buffer.size) * buffer.dtype.itemsize for buffer, count in touched.items())


def _loop_bytes(kernels):
    loads = [s.operand for k in kernels for s in k.formula if s.function == "load"]
    stores = [
        t
        for k in kernels
        for t in ([k.target] if isinstance(k, Reduce) else dict(k.stores).values())
    ]
    return _bytes(kernels[0].shape, loads) + _bytes(kernels[0].shape, stores)


def map_and_reduction_bytes(launch_plan):
    total = 0
    for kernel in launch_plan.kernels:
        members = kernel.members if isinstance(kernel, KernelGroup) else [kernel]
        loops = [[member] for member in members if isinstance(member, Map)]
        loops += sharing_groups([member for member in members if isinstance(member, Reduce)])
        total += sum(map(_loop_bytes, loops))
    return total


def epilogue_bytes(launch_plan):
    """What matmuls and convolutions read for the maps that they have taken in."""
    fused = [kernel for kernel in launch_plan.kernels if isinstance(kernel, FusedEpilogue)]
    return sum(size_in_bytes(buffer) for k in fused for buffer in (k.addend, k.gate) if buffer)
