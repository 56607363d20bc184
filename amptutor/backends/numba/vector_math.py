"""The scalar functions in their Numba spelling: on whole SIMD registers, as LLVM instructions.

No fast-math flag is set. So + - * / and sqrt give NumPy's bits, and the rounding tricks survive.
Rounding to the half formats is in `halves`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from amptutor.formats.dtypes import DType, boolean, float32, float64, int32, int64
from amptutor.kernels.scalars import ERFC_FIT, SPLIT_MIX

ELEMENTS = {
    boolean: ir.IntType(1),
    int32: ir.IntType(32),
    int64: ir.IntType(64),
    float32: ir.FloatType(),
    float64: ir.DoubleType(),
}


def call(builder: Any, name: str, returns: Any, arguments: Sequence[Any]) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def suffix(vector: Any) -> str:
    """How the names of LLVM's intrinsics mention a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _arithmetic(real: str, whole: str, truth: str = "") -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        name = real if self.dtype.is_floating_point else truth if self.dtype is boolean else whole
        return self.holding(getattr(self.builder, name)(self.value, self.like(other).value))

    return method


@dataclass(frozen=True)
class Vector:
    """A register, with operators that emit the instructions on it."""

    builder: Any
    value: Any
    dtype: DType

    def holding(self, value: Any, dtype: DType | None = None) -> Vector:
        return Vector(self.builder, value, dtype or self.dtype)

    def type_of(self, dtype: DType) -> Any:
        return ir.VectorType(ELEMENTS[dtype], self.value.type.count)

    def like(self, other: Any) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.holding(ir.Constant(self.value.type, [other] * self.value.type.count))

    __add__ = __radd__ = _arithmetic("fadd", "add", "or_")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", "and_")
    __sub__ = _arithmetic("fsub", "sub", "xor")
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __and__, __or__ = _arithmetic("", "and_", "and_"), _arithmetic("", "or_", "or_")
    __xor__ = _arithmetic("", "xor", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")

    def __neg__(self) -> Vector:
        negate = self.builder.fneg if self.dtype.is_floating_point else self.builder.neg
        return self.holding(negate(self.value))

    def compare(self, relation: str, other: Any) -> Vector:
        builder = self.builder
        if self.dtype.is_floating_point:
            emit = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_unsigned if self.dtype is boolean else builder.icmp_signed
        return self.holding(emit(relation, self.value, self.like(other).value), boolean)

    def select(self, if_true: Vector, if_false: Any) -> Vector:
        chosen = self.builder.select(self.value, if_true.value, if_true.like(if_false).value)
        return if_true.holding(chosen)

    def bits_as(self, dtype: DType) -> Vector:
        return self.holding(self.builder.bitcast(self.value, self.type_of(dtype)), dtype)

    def intrinsic(self, name: str, *others: Any) -> Vector:
        arguments = [self.value, *(self.like(other).value for other in others)]
        kind = self.value.type
        return self.holding(call(self.builder, f"llvm.{name}.{suffix(kind)}", kind, arguments))

    def by_c_library(self, name: str, *others: Vector, returns: DType | None = None) -> Vector:
        """Lane by lane, for the functions that no step spends its time in."""
        builder, returns = self.builder, returns or self.dtype
        result = ir.Constant(self.type_of(returns), None)
        for lane in map(ir.IntType(32), range(self.value.type.count)):
            arguments = [builder.extract_element(v.value, lane) for v in (self, *others)]
            one = call(builder, name + "f" * (self.dtype is float32), ELEMENTS[returns], arguments)
            result = builder.insert_element(result, one, lane)
        return self.holding(result, returns)

    def to(self, dtype: DType) -> Vector:
        if dtype is boolean:
            return self.compare("!=", 0)
        builder, kind, widens = self.builder, self.type_of(dtype), dtype.rank > self.dtype.rank
        if self.dtype is boolean:
            emit = builder.uitofp if dtype.is_floating_point else builder.zext
        elif self.dtype.is_integer:
            emit = (
                builder.sitofp
                if dtype.is_floating_point
                else builder.sext
                if widens
                else builder.trunc
            )
        elif dtype.is_floating_point:
            emit = builder.fpext if widens else builder.fptrunc
        else:
            name = f"llvm.fptosi.sat.{suffix(kind)}.{suffix(self.value.type)}"
            return self.holding(call(builder, name, kind, [self.value]), dtype)
        return self.holding(emit(self.value, kind), dtype)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Highest power first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def clamp(x: Vector, low: float, high: float) -> Vector:
    return x.compare("<", low).select(x.like(low), x.compare(">", high).select(x.like(high), x))


def _exp(x: Vector) -> Vector:
    """2^n * e^r, with n the integer nearest to x / ln 2."""
    if x.dtype is not float32:
        return x.by_c_library("exp")
    x = clamp(x, -104.0, 89.0)
    magnet = 1.5 * 2**23  # Next to it floats are integers, and the low bits are that integer.
    shifted = x * math.log2(math.e) + magnet
    n = shifted - magnet
    leading = 355 / 512  # The first bits of ln 2, so few that their product with n is exact.
    r = (x - n * leading) - n * (math.log(2) - leading)
    series = _polynomial(r, [1 / math.factorial(power) for power in range(7, -1, -1)])
    # In two factors, because 2^n itself may be out of range when the result is not.
    doubled_bias = shifted.bits_as(int32) - (0x4B40_0000 - 2 * 127)
    first = doubled_bias >> 1
    return series * (first << 23).bits_as(float32) * ((doubled_bias - first) << 23).bits_as(float32)


def _tanh(x: Vector) -> Vector:
    if x.dtype is not float32:
        return x.by_c_library("tanh")
    size = x.intrinsic("fabs")
    series = size * _polynomial(x * x, [-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0])
    far = x.like(1.0) - x.like(2.0) / (_exp(size * 2.0) + 1.0)
    return size.compare("<", 0.35).select(series, far).intrinsic("copysign", x)


def _erfc(x: Vector) -> Vector:
    if x.dtype is not float32:
        return x.by_c_library("erfc")
    z = x.intrinsic("fabs")
    t = x.like(1.0) / (z * 0.5 + 1.0)
    tail = t * _exp((-z).intrinsic("fmuladd", z, _polynomial(t, ERFC_FIT)))
    return x.compare("<", 0.0).select(x.like(2.0) - tail, tail)


def binade(x: Vector) -> Vector:
    return (x.bits_as(int32) & 0x7F80_0000).bits_as(float32)


def _extremum(relation: str) -> Callable[[Vector, Vector], Vector]:
    """A NaN wins. Where `b` is a constant, as in relu, this is one comparison in the loop."""
    return lambda a, b: (b.compare("==", b) & (a.compare(relation, b) ^ 1)).select(a, b)


def _floor_divide(a: Vector, b: Vector) -> Vector:
    # The processor traps on a divisor of 0, and on the lowest integer over -1.
    divisor = (b.compare("==", 0) | b.compare("==", -1)).select(b.like(1), b)
    quotient = a / divisor
    is_rounded_up = (quotient * divisor).compare("!=", a) & (a ^ divisor).compare("<", 0)
    quotient = b.compare("==", -1).select(-a, quotient - is_rounded_up.to(a.dtype))
    return b.compare("!=", 0).select(quotient, 0)


def _hash(key: Vector, counter: Vector) -> Vector:
    step, first, second = (number - 2**64 for number in SPLIT_MIX)
    z = key + (counter + 1) * step
    z = (z ^ (z >> 30)) * first
    z = (z ^ (z >> 27)) * second
    return (z ^ (z >> 31)) >> 1


def _absolute(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.dtype.is_floating_point else x.compare("<", 0).select(-x, x)


def _is_finite(x: Vector) -> Vector:
    return (x - x).compare("==", 0)


SPELLINGS: dict[str, Callable[..., Vector]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor_divide": _floor_divide,
    "negative": lambda x: -x,
    "absolute": _absolute,
    "maximum": _extremum("<="),
    "minimum": _extremum(">="),
    "power": lambda a, b: a.to(float64).by_c_library("pow", b.to(float64)).to(a.dtype),
    "exp": _exp,
    "expm1": lambda x: x.by_c_library("expm1"),
    "log": lambda x: x.by_c_library("log"),
    "log1p": lambda x: x.by_c_library("log1p"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "tanh": _tanh,
    "erfc": _erfc,
    "sin": lambda x: x.by_c_library("sin"),
    "cos": lambda x: x.by_c_library("cos"),
    "floor": lambda x: x.intrinsic("floor") if x.dtype.is_floating_point else x,
    "exponent": lambda x: x.by_c_library("ilogb", returns=int32),
    "binade": binade,
    "equal": lambda a, b: a.compare("==", b),
    "not_equal": lambda a, b: a.compare("!=", b),
    "less": lambda a, b: a.compare("<", b),
    "less_equal": lambda a, b: a.compare("<=", b),
    "is_finite": _is_finite,
    "and": lambda a, b: a.to(boolean) & b.to(boolean),
    "or": lambda a, b: a.to(boolean) | b.to(boolean),
    "not": lambda x: x.compare("==", 0),
    "where": lambda condition, a, b: condition.select(a, b),
    "hash": _hash,
}
