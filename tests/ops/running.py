"""Runs a row of the table in PyTorch, eagerly and in a graph. Each run gives NumPy arrays."""

import math
import warnings
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import amptutor as flow
from amptutor.frontend import autodiff

FLOATS = ("float16", "bfloat16", "float32", "float64")
POISON = (math.nan, math.inf, -math.inf, 60000.0)


class Array(NamedTuple):
    values: np.ndarray  # floating ones as float64
    dtype: str
    requires_grad: bool = False


class Outcome(NamedTuple):
    results: list[Array]
    gradients: list[Array | None]  # by input


def widened(dtype):
    return "float32" if dtype in FLOATS[:2] else dtype


def rounded(values, dtype):
    if dtype not in FLOATS:
        return np.asarray(values, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float64)


def draw_inputs(case, dtype, *, poisoned=False):
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    arrays = []
    for spec in case.inputs:
        own = {None: dtype, "compute": widened(dtype)}.get(spec.dtype, spec.dtype)
        values = np.array(spec.draw(rng))
        if poisoned and not arrays:
            count = min(len(POISON), values.size)
            values.flat[rng.choice(values.size, count, replace=False)] = POISON[:count]
        arrays.append(Array(rounded(values, own), own, spec.requires_grad))
    return arrays


def upstream(result, number):
    """The gradient that comes from above: never 0, and exact in every dtype."""
    rng = np.random.default_rng(number)
    shape = tuple(result.shape)
    return np.asarray(rng.integers(16, 128, shape) / 64 * rng.choice([-1, 1], shape))


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _from_torch(tensor):
    values = tensor.detach().double() if tensor.is_floating_point() else tensor
    return Array(values.numpy(), str(tensor.dtype).removeprefix("torch."))


def run_pytorch(case, inputs, *, wide, with_gradients):
    """With `wide`, half inputs are computed on as float32."""
    tensors = [
        torch.tensor(values, dtype=getattr(torch, widened(dtype) if wide else dtype))
        for values, dtype, _ in inputs
    ]
    for tensor, array in zip(tensors, inputs, strict=True):
        tensor.requires_grad_(with_gradients and array.requires_grad)
    with warnings.catch_warnings(action="ignore"):
        results = _listed(case.reference(torch, *tensors))
    for number, result in enumerate(results):
        if result.requires_grad:
            result.backward(torch.tensor(upstream(result, number)), retain_graph=True)
    gradients = [None if t.grad is None else _from_torch(t.grad) for t in tensors]
    return Outcome([_from_torch(result) for result in results], gradients)


def to_array(tensor):
    dtype = str(tensor.dtype)
    return Array(rounded(tensor.numpy(), "float64" if dtype in FLOATS else dtype), dtype)


def to_tensor(array, device):
    return flow.tensor(array.values, dtype=getattr(flow, array.dtype), device=device)


def _seed(result, number):
    return Array(upstream(result, number), str(result.dtype))


def run_eagerly(case, inputs, device):
    tensors = [to_tensor(array, device).requires_grad_(array.requires_grad) for array in inputs]
    results = _listed(case.function(flow, *tensors))
    for number, result in enumerate(results):
        if result.requires_grad:
            result.backward(gradient=to_tensor(_seed(result, number), device), retain_graph=True)
    gradients = [None if t.grad is None else to_array(t.grad) for t in tensors]
    return Outcome([to_array(result) for result in results], gradients)


def _pack(array, strided, device):
    """With `strided`, the axes are reversed and the elements lie at every other place."""
    values = array.values
    if not values.size:  # A graph refuses an empty batch.
        values = np.ones([max(length, 1) for length in values.shape], values.dtype)
    elif strided and values.ndim:
        values = np.ones((*values.shape[:0:-1], 2 * len(values) + 1), values.dtype)
        values[..., 1::2] = array.values.T
    return to_tensor(array._replace(values=values), device)


def _unpack(tensor, shape, strided):
    if 0 in shape:
        return tensor[tuple(slice(length) for length in shape)]
    return tensor[..., 1::2].T if strided and shape else tensor.detach()


class _RowGraph(flow.nn.Graph):
    """Returns gradients as outputs, so that no optimizer rounds them."""

    def __init__(self, function, inputs, strided):
        super().__init__()
        self.function, self.inputs, self.strided = function, inputs, strided

    def build(self, *packed):
        tensors = [
            _unpack(tensor, array.values.shape, self.strided).requires_grad_(array.requires_grad)
            for tensor, array in zip(packed, self.inputs, strict=True)
        ]
        results = _listed(self.function(flow, *tensors))
        gradients = {}
        for number, result in enumerate(results):
            if not result.requires_grad:
                continue
            seed = _pack(_seed(result, number), self.strided, result.device)
            seed = _unpack(seed, result.shape, self.strided)
            for leaf, gradient in autodiff.gradients(result, seed, keep=True):
                position = [id(tensor) for tensor in tensors].index(id(leaf))
                earlier = gradients.get(position)
                gradients[position] = gradient if earlier is None else earlier + gradient
        return results, gradients


def run_in_graph(case, inputs, device, *, strided=False):
    """With `strided`, the op reads its inputs through views that are far from contiguous."""
    graph = _RowGraph(case.function, inputs, strided)
    results, gradients = graph(*(_pack(array, strided, device) for array in inputs))
    graph.flush()  # A GPU reports a bad index late.
    assert all(result.device.startswith(device) for result in results)
    return Outcome(
        [to_array(result) for result in results],
        [to_array(gradients[i]) if i in gradients else None for i in range(len(inputs))],
    )
