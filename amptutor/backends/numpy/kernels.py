"""The primitives in NumPy. `bind` does all that it can ahead, and returns the launch."""

from functools import partial

import numpy as np

from amptutor.backends.base import call_atomically
from amptutor.backends.numpy.convolution import convolve
from amptutor.backends.numpy.loops import BLOCK, Arrays, Launch, bind_map, bind_reduce, view
from amptutor.formats.dtypes import DType, HostArray
from amptutor.formats.rounding import ROUNDERS
from amptutor.kernels.primitives import (
    AllReduce,
    Convolution,
    Map,
    Matmul,
    Primitive,
    Reduce,
    ScatterAdd,
)
from amptutor.ranks.world import world


def bind(kernel: Primitive, arrays: Arrays) -> Launch:
    match kernel:
        case Map():
            return bind_map(kernel, arrays)
        case Reduce():
            return bind_reduce(kernel, arrays)
        case Matmul():
            return _bind_matmul(kernel, arrays)
        case Convolution():
            return _bind_convolution(kernel, arrays)
        case ScatterAdd():
            return _bind_scatter_add(kernel, arrays)
        case AllReduce():
            calls = world.summing(arrays[kernel.source], arrays[kernel.target])
            return partial(call_atomically, calls)


def _round_in_place(array: HostArray, dtype: DType) -> None:
    if dtype.is_half:
        rounder = ROUNDERS[dtype]
        for start in range(0, array.size, BLOCK):
            block = array[start : start + BLOCK]
            block[...] = rounder(block)


def _bind_matmul(kernel: Matmul, arrays: Arrays) -> Launch:
    batch, rows, columns, depth = kernel[:4]
    left = view(kernel.left, (batch, rows, depth), arrays)
    right = view(kernel.right, (batch, depth, columns), arrays)
    bias = view(kernel.bias, (columns,), arrays) if kernel.bias else None
    flat = arrays[kernel.target]
    target = flat.reshape(batch, rows, columns)
    if batch == 1:
        left, right, target = left[0], right[0], target[0]

    def launch() -> None:
        np.matmul(left, right, out=target)
        if bias is not None:
            np.add(target, bias, out=target)
        _round_in_place(flat, kernel.target.dtype)

    return launch


def _bind_convolution(kernel: Convolution, arrays: Arrays) -> Launch:
    tensors = [arrays[buffer] for buffer in (kernel.image, kernel.weight, kernel.result)]
    bias = arrays[kernel.bias] if kernel.bias else None
    target = arrays[kernel.target]

    def launch() -> None:
        convolve(kernel.computes, kernel.geometry, *tensors)
        if bias is not None:
            target.reshape(-1, bias.size)[...] += bias
        _round_in_place(target, kernel.target.dtype)

    return launch


def _bind_scatter_add(kernel: ScatterAdd, arrays: Arrays) -> Launch:
    outer, _, inner = kernel.shape
    index = view(kernel.index, kernel.shape, arrays)
    source = view(kernel.source, kernel.shape, arrays)
    target = arrays[kernel.target]
    first_slots = np.arange(outer).reshape(-1, 1, 1) * kernel.length * inner + np.arange(inner)

    def launch() -> None:
        target.fill(0)
        np.add.at(target, (first_slots + index * inner).reshape(-1), source.reshape(-1))

    return launch
