"""Makes tensors. Inside `build` the results are constants, but for the random ones."""

from __future__ import annotations

import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from amptutor.backends import get_backend
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, HostArray, Scalar, Shape, check_dtype, float32, int64
from amptutor.frontend import conversion, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.tensor import Tensor
from amptutor.ir.op import Op
from amptutor.ops import random
from amptutor.support.checks import check_integer
from amptutor.support.errors import CheckpointError, GraphError

Size = int | Sequence[int]


class _Randomness:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generator = np.random.default_rng(seed)


randomness = _Randomness(secrets.randbits(63))


def manual_seed(seed: int) -> None:
    """Seeds random tensors, initialization, dropout, and graphs that have not yet been called."""
    randomness.seed = check_integer("seed", seed) % 2**63
    randomness.generator = np.random.default_rng(randomness.seed)


def get_rng_state() -> dict[str, Any]:
    """Where the random numbers of eager code stand, as plain values that `save` can write."""
    return {"seed": randomness.seed, "generator": randomness.generator.bit_generator.state}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Continues the random numbers from what `get_rng_state` returned."""
    generator = np.random.default_rng()
    try:
        generator.bit_generator.state = state["generator"]
        seed = check_integer("seed", state["seed"], at_least=0)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise CheckpointError("set_rng_state takes what get_rng_state() returned.") from None
    randomness.seed, randomness.generator = seed, generator


def random_key() -> dict[str, Any]:
    """The `seed`, `step` and `stream` arguments for one random op."""
    trace = tracing.current.trace
    if trace is None:
        seed = tensor(int(randomness.generator.integers(2**63)), dtype=int64)
        return {"seed": seed, "step": seed, "stream": 0}
    if trace.bindings.random_key is None:
        raise GraphError("A custom op cannot draw random numbers. Pass them in as an input.")
    seed, step = trace.bindings.random_key
    trace.random_ops += 1
    return {"seed": seed, "step": step, "stream": trace.bindings.first_stream + trace.random_ops}


def _finish(array: HostArray, dtype: DType, device: object, requires_grad: bool) -> Tensor:
    return conversion.upload(array, check_dtype(dtype), device).requires_grad_(requires_grad)


def _shape(size: tuple[Size, ...]) -> Shape:
    lengths = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    return tuple(check_integer("Each size", length, at_least=0) for length in lengths)


def tensor(
    data: Any, dtype: DType | None = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """A copy of `data`. Arrays keep their dtype; Python floats give float32, and integers int64."""
    if isinstance(data, Tensor) or conversion.is_foreign(data):
        copy = conversion.from_dlpack(data)
        return copy.to(device=device, dtype=dtype).requires_grad_(requires_grad)
    array = conversion.host_array(data)
    is_numpy = isinstance(data, np.ndarray | np.generic)
    own = dtypes.from_numpy(array.dtype) if is_numpy else conversion.input_dtype(array)
    return _finish(array, own if dtype is None else dtype, device, requires_grad)


def from_numpy(ndarray: HostArray) -> Tensor:
    """As `tensor`. Tensors are values, so unlike PyTorch's it shares no memory with the array."""
    return tensor(ndarray)


def device(type: object) -> str:
    """The name of a device that works. Devices are plain text here: "cpu", "cuda" or "cuda:N"."""
    return get_backend(type).device


def full(
    size: Size,
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor in which every element is `fill_value`, rounded to `dtype`."""
    value = np.asarray(fill_value)
    own = conversion.input_dtype(value)
    return _finish(np.broadcast_to(value, _shape((size,))), dtype or own, device, requires_grad)


def zeros(
    *size: Size, dtype: DType | None = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(_shape(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *size: Size, dtype: DType | None = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(_shape(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(input: Tensor, fill_value: Scalar, *, dtype: DType | None = None) -> Tensor:
    """`full` with the shape, device and by default the dtype of `input`."""
    return full(input.shape, fill_value, dtype=dtype or input.dtype, device=input.device)


def zeros_like(input: Tensor, *, dtype: DType | None = None) -> Tensor:
    """`zeros` with the shape, device and by default the dtype of `input`."""
    return full_like(input, 0, dtype=dtype)


def ones_like(input: Tensor, *, dtype: DType | None = None) -> Tensor:
    """`ones` with the shape, device and by default the dtype of `input`."""
    return full_like(input, 1, dtype=dtype)


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """From `start` up to but not including `end`; with one argument, from 0 up to that."""
    if step == 0:
        raise ValueError("step must not be 0.")
    array = np.arange(0, start, step) if end is None else np.arange(start, end, step)
    return _finish(array, dtype or conversion.input_dtype(array), device, requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """A matrix of `n` rows and `m` columns, by default `n`, with ones on its diagonal."""
    rows, columns = _shape((n, n if m is None else m))
    return _finish(np.eye(rows, columns, dtype=bool), dtype or float32, device, requires_grad)


def _draw(
    op: Op, method: str, shape: Shape, dtype: DType | None, device: object, requires_grad: bool
) -> Tensor:
    dtype = check_dtype(dtype or float32)
    if not dtype.is_floating_point:
        raise TypeError(f"{op.name} needs a floating-point dtype, but got {dtype}.")
    if tracing.current.trace is not None:
        return apply(op, **random_key(), shape=shape, dtype=dtype)
    values = operator.methodcaller(method, shape, dtype.compute.numpy)(randomness.generator)
    if op is random.rand and dtype.is_half:
        values = np.minimum(values, random.BELOW_ONE)
    return _finish(np.asarray(values), dtype, device, requires_grad)


def rand(
    *size: Size, dtype: DType | None = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Uniform on [0, 1). Inside `build`, each call of the graph draws anew."""
    return _draw(random.rand, "random", _shape(size), dtype, device, requires_grad)


def randn(
    *size: Size, dtype: DType | None = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Standard normal. Inside `build`, each call of the graph draws anew."""
    return _draw(random.randn, "standard_normal", _shape(size), dtype, device, requires_grad)


def rand_like(input: Tensor, *, dtype: DType | None = None) -> Tensor:
    """`rand` with the shape, dtype and device of input."""
    return rand(input.shape, dtype=dtype or input.dtype, device=input.device)


def randn_like(input: Tensor, *, dtype: DType | None = None) -> Tensor:
    """`randn` with the shape, dtype and device of input."""
    return randn(input.shape, dtype=dtype or input.dtype, device=input.device)


def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: uniform on [low, high), as int64.

    Inside `build`, each call of the graph draws anew.
    """
    if size is None and isinstance(high, Sequence):
        high, size = None, high
    if not isinstance(size, Sequence):
        raise TypeError(f"randint needs a size, as in randint(0, 10, (3,)), but got {size!r}.")
    low, high = (0, low) if high is None else (low, high)
    low, high = check_integer("low", low), check_integer("high", high)
    if not 0 < high - low < 2**63:
        raise ValueError(f"high must exceed low, by less than 2^63, but they are {high} and {low}.")
    shape, dtype = _shape((size,)), check_dtype(dtype or int64)
    lowest, highest = _whole_numbers(dtype)
    if low < lowest or high - 1 > highest:
        raise ValueError(
            f"{dtype} holds every integer only from {lowest} to {highest}, but randint was to draw "
            f"from {low} to {high - 1}. Use a wider dtype."
        )
    if tracing.current.trace is not None:
        return apply(random.randint, **random_key(), shape=shape, dtype=dtype, low=low, high=high)
    return _finish(randomness.generator.integers(low, high, shape), dtype, device, requires_grad)


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    if dtype.is_floating_point:
        return -(2 << dtype.format.fraction_bits), 2 << dtype.format.fraction_bits
    return (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype.is_integer else (0, 1)
