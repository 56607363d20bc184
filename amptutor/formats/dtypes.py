"""Number formats, and the type of a tensor: a shape and a format."""

from __future__ import annotations

import enum
import functools
import importlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from amptutor.formats.float_format import FORMATS, FloatFormat
from amptutor.support.interrupts import deferred_interrupts

Shape = tuple[int, ...]
Scalar = bool | int | float
HostArray = np.ndarray[Any, np.dtype[Any]]


class DType(enum.Enum):
    """A number format. `rank` orders formats for promotion."""

    bool = ("bool", 1, 0)
    int32 = ("int32", 4, 1)
    int64 = ("int64", 8, 2)
    float16 = ("float16", 2, 3)
    bfloat16 = ("bfloat16", 2, 3)
    float32 = ("float32", 4, 4)
    float64 = ("float64", 8, 5)

    def __init__(self, label: str, itemsize: int, rank: int) -> None:
        self.itemsize = itemsize
        self.rank = rank
        self.is_floating_point = rank >= 3
        self.is_half = rank == 3
        self.is_integer = rank in (1, 2)

    # Enum hashes its name in Python, and dtypes are in every cache key.
    __hash__ = object.__hash__

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            # It gives NumPy the name. Only now: version 0.7 loads more slowly than all the rest.
            with deferred_interrupts():
                importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(str(self))
        return dtype

    @property
    def format(self) -> FloatFormat:
        """The range and precision of a floating dtype."""
        return FORMATS[self.name]

    @property
    def compute(self) -> DType:
        """The format that arithmetic is done in: half values are widened to float32."""
        return DType.float32 if self.is_half else self

    @property
    def smallest_normal(self) -> float:
        return self.format.smallest_normal

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"amptutor.{self.name}"


boolean = DType.bool
int32 = DType.int32
int64 = DType.int64
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64
HALVES = (float16, bfloat16)

_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype is not bfloat16}


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The format that holds a NumPy dtype. Integer types that we lack become int64."""
    if (known := _BY_NUMPY.get(dtype) or _BY_NUMPY.get(dtype.newbyteorder("="))) is not None:
        return known
    if dtype.name == "bfloat16":
        return bfloat16
    if dtype.kind in "iu":
        return int64
    raise TypeError(
        f"Expected booleans, integers or real numbers, but got data of type {dtype}. "
        "Convert it first, for example with numpy.asarray(data, dtype='float32')."
    )


def check_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"dtype must be one of ours, such as amptutor.float16, but got {dtype!r}.")
    return dtype


def check_half(dtype: object) -> DType:
    if not (checked := check_dtype(dtype)).is_half:
        raise ValueError(
            f"The AMP dtype must be amptutor.float16 or amptutor.bfloat16, but got {dtype!r}. "
            "For plain float32, leave AMP off."
        )
    return checked


def scalar_dtype(value: Scalar) -> DType:
    return boolean if isinstance(value, bool) else int64 if isinstance(value, int) else float32


def widest(dtypes: Iterable[DType]) -> DType:
    """The narrowest format that holds all of these. Neither half format holds the other."""
    distinct = set(dtypes)
    result = max(distinct, key=lambda dtype: dtype.rank)
    return float32 if result.is_half and {float16, bfloat16} <= distinct else result


def promote(operands: Iterable[TensorType | Scalar]) -> DType:
    """The dtype of an elementwise result, by PyTorch's rule.

    Tensors with dimensions decide. A tensor with none, and then a Python number, counts only
    if it is of a higher kind (boolean < integer < floating), so `half * 2.0` stays half.
    """
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, TensorType):
            tiers[0 if operand.shape else 1].append(operand.dtype)
        else:
            tiers[2].append(scalar_dtype(operand))
    candidates = [widest(tier) for tier in tiers if tier]
    return max(candidates, key=lambda dtype: (dtype.is_floating_point, dtype.is_integer))
