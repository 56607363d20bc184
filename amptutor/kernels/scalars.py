"""The scalar functions that kernels are made of, spelled once for each back end.

The arguments of a function share one dtype (but for the condition of `where`), which is never
a half format. In a CUDA spelling `{0}` is a variable, and `{f}` is "f" for float32 arguments.
The Numba spellings, which need LLVM, are in `backends/numba/vector_math.py`, by these names.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amptutor.formats.dtypes import DType, HostArray, boolean, int32
from amptutor.formats.rounding import round_to_bfloat16, round_to_float16


class ScalarFunction(NamedTuple):
    numpy: Callable[..., Any]
    cuda: str
    returns: DType | None = None  # None: the dtype of the arguments


# Numerical Recipes' fit of log(erfc(z) / t) + z^2 in t = 1 / (1 + z / 2), highest power first.
ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)
SPLIT_MIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def _erfc(x: HostArray) -> HostArray:
    """NumPy has none. The fit's relative error of 1.2e-7 is enough for float32 only."""
    if x.dtype == np.float64:
        return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x), dtype=np.float64)
    z = np.abs(x, dtype=np.float64)
    t = 1 / (1 + z / 2)
    tail = t * np.exp(np.polyval(ERFC_FIT, t) - z * z)
    return np.asarray(np.where(x < 0, 2 - tail, tail), dtype=np.float32)


def _hash(key: HostArray, counter: HostArray) -> HostArray:
    """63 random bits: output number `counter` of the SplitMix64 generator seeded with `key`."""
    step, first, second = map(np.uint64, SPLIT_MIX)
    z = key.view(np.uint64) + (counter.view(np.uint64) + 1) * step
    z = (z ^ (z >> 30)) * first
    z = (z ^ (z >> 27)) * second
    bits: HostArray = ((z ^ (z >> 31)) >> 1).view(np.int64)
    return bits


def _binade(x: HostArray) -> Any:
    return (x.view(np.uint32) & np.uint32(0x7F80_0000)).view(np.float32)


def _power(base: HostArray, exponent: HostArray) -> Any:
    # NumPy turns a lone exponent of 0.5 into a square root, which differs at -inf.
    return np.float_power(base, exponent).astype(base.dtype)


def _where(condition: HostArray, if_true: HostArray, if_false: HostArray) -> HostArray:
    if not condition.ndim:  # The guard on an update: nothing needs to be copied.
        return if_true if condition else if_false
    # Choosing between a value and 0, as relu's gradient does, is a product of the value's bits.
    # np.where would branch on each element, and mispredict half of them.
    if condition.size > 1024:
        for value, other, is_inverted in ((if_true, if_false, False), (if_false, if_true, True)):
            if not other.ndim and not any(other.tobytes()):
                keep = ~condition if is_inverted else condition
                masked: HostArray = value.view(f"u{value.itemsize}") * keep
                return masked.view(value.dtype)
    return np.where(condition, if_true, if_false)


# Operators are NumPy's functions, and on single numbers ten times as fast.
FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(operator.add, "{0} + {1}"),
    "subtract": ScalarFunction(operator.sub, "{0} - {1}"),
    "multiply": ScalarFunction(operator.mul, "{0} * {1}"),
    "divide": ScalarFunction(operator.truediv, "{0} / {1}"),
    # Integers only. It rounds down as Python does, and gives 0 for a divisor of 0.
    "floor_divide": ScalarFunction(np.floor_divide, "floor_divide({0}, {1})"),
    "negative": ScalarFunction(operator.neg, "-{0}"),
    "absolute": ScalarFunction(operator.abs, "absolute({0})"),
    # These two return a NaN argument. CUDA's fmaxf drops it, and would hide an overflow.
    "maximum": ScalarFunction(np.maximum, "({0} > {1} || {0} != {0}) ? {0} : {1}"),
    "minimum": ScalarFunction(np.minimum, "({0} < {1} || {0} != {0}) ? {0} : {1}"),
    "power": ScalarFunction(_power, "pow{f}({0}, {1})"),
    "exp": ScalarFunction(np.exp, "exp{f}({0})"),
    "expm1": ScalarFunction(np.expm1, "expm1{f}({0})"),
    "log": ScalarFunction(np.log, "log{f}({0})"),
    "log1p": ScalarFunction(np.log1p, "log1p{f}({0})"),
    "sqrt": ScalarFunction(np.sqrt, "sqrt{f}({0})"),
    "tanh": ScalarFunction(np.tanh, "tanh{f}({0})"),
    "erfc": ScalarFunction(_erfc, "erfc{f}({0})"),
    "sin": ScalarFunction(np.sin, "sin{f}({0})"),
    "cos": ScalarFunction(np.cos, "cos{f}({0})"),
    "floor": ScalarFunction(np.floor, "floor{f}({0})"),
    # floor(log2(|x|)), exactly, for a finite x that is not 0.
    "exponent": ScalarFunction(lambda x: np.frexp(x)[1] - 1, "ilogb{f}({0})", int32),
    # 2^floor(log2(|x|)), or 0 for 0 and the subnormals: the exponent's bits alone. Float32 only.
    "binade": ScalarFunction(_binade, "__int_as_float(__float_as_int({0}) & 0x7F800000)"),
    "equal": ScalarFunction(operator.eq, "{0} == {1}", boolean),
    "not_equal": ScalarFunction(operator.ne, "{0} != {1}", boolean),
    "less": ScalarFunction(operator.lt, "{0} < {1}", boolean),
    "less_equal": ScalarFunction(operator.le, "{0} <= {1}", boolean),
    "is_finite": ScalarFunction(np.isfinite, "isfinite({0})", boolean),
    "and": ScalarFunction(operator.and_, "{0} && {1}", boolean),
    "or": ScalarFunction(operator.or_, "{0} || {1}", boolean),
    "not": ScalarFunction(operator.invert, "!{0}", boolean),
    "where": ScalarFunction(_where, "{0} ? {1} : {2}"),
    "round_float16": ScalarFunction(round_to_float16, "__half2float(__float2half_rn({0}))"),
    "round_bfloat16": ScalarFunction(
        round_to_bfloat16, "__bfloat162float(__float2bfloat16_rn({0}))"
    ),
    "hash": ScalarFunction(_hash, "split_mix({0}, {1})"),
}
