"""Where a Python number is rounded to the dtype of the half tensor that it meets.

PyTorch's CUDA kernels keep the number in float32 for `+`, `-`, `*`, `/`, and as the divisor of
`//`. They round it first in comparisons, and so in the gradients of `clamp`, `minimum` and
`maximum`; in `pow` and `%`; and as the dividend of `//`. So in bfloat16 `x <= 1 - 1e-6` is true
at 1, and a clamp to that bound does nothing. A tensor with no dimensions counts as a number.
"""

from typing import TypeVar, cast

import numpy as np

from amptutor.formats.dtypes import DType, Scalar, TensorType, promote
from amptutor.formats.rounding import convert
from amptutor.kernels.lazy import Lazy

Value = TypeVar("Value", bound=Lazy | Scalar)


def common_dtype(*values: Lazy | Scalar) -> DType:
    return promote(TensorType(v.shape, v.storage) if isinstance(v, Lazy) else v for v in values)


def rounded(value: Value, dtype: DType) -> Value:
    """Only half dtypes need this: a kernel converts its operands to any other."""
    if not dtype.is_half:
        return value
    result = (
        value.to(dtype) if isinstance(value, Lazy) else convert(np.array([value]), dtype).item()
    )
    return cast(Value, result)


def rounded_together(x: Lazy | Scalar, other: Lazy | Scalar) -> tuple[Lazy | Scalar, Lazy | Scalar]:
    dtype = common_dtype(x, other)
    return rounded(x, dtype), rounded(other, dtype)
