"""Half values in 16 bits, as LLVM instructions: to and from float32, and bfloat16 in pairs."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from amptutor.backends.numba import processor
from amptutor.backends.numba.vector_math import ELEMENTS, Vector, binade, call, clamp, suffix
from amptutor.formats.dtypes import DType, bfloat16, boolean, float16, float32, int32

BITS = ir.IntType(16)
_HALF = ir.HalfType()
_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def _vector(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    indices = ir.Constant(ir.VectorType(ELEMENTS[int32], len(order)), list(order))
    return builder.shuffle_vector(first, second, indices)


def widen(builder: Any, raw: Any, dtype: DType) -> Vector:
    if dtype is not bfloat16 and processor.converts_float16():
        halves = builder.bitcast(raw, _vector(_HALF, raw))
        return Vector(builder, builder.fpext(halves, _vector(ELEMENTS[float32], raw)), float32)
    bits = Vector(builder, builder.zext(raw, _vector(ELEMENTS[int32], raw)), int32)
    if dtype is bfloat16:
        return (bits << 16).bits_as(float32)
    size = bits & 0x7FFF
    normal = (size << 13) + size.compare("<", 0x7C00).select(size.like(_REBIAS), 2 * _REBIAS)
    value = size.compare("<", 0x400).select(size.to(float32) * 2.0**-24, normal.bits_as(float32))
    return value.intrinsic("copysign", (bits << 16).bits_as(float32))


def narrow(x: Vector, dtype: DType) -> Any:
    """The 16 bits of values that are rounded to `dtype` already."""
    builder, kind = x.builder, _vector(BITS, x.value)
    if dtype is not bfloat16 and processor.converts_float16():
        return builder.bitcast(builder.fptrunc(x.value, _vector(_HALF, x.value)), kind)
    bits = x.bits_as(int32) >> 16
    if dtype is not bfloat16:
        size = x.intrinsic("fabs")
        subnormal = (size + 0.5).bits_as(int32) & 0x7FF  # Next to 0.5, floats are 2^-24 apart.
        normal = (size.bits_as(int32) - _REBIAS) >> 13
        special = x.compare("!=", x).select(bits.like(0x7E00), 0x7C00)
        finite = size.compare("<", 2.0**-14).select(subnormal, normal)
        bits = size.compare("<", 2.0**16).select(finite, special) | (bits & 0x8000)
    return builder.trunc(bits.value, kind)


def round_float16(x: Vector) -> Vector:
    if processor.converts_float16():
        return widen(x.builder, narrow(x, float16), float16)
    magnet = clamp(binade(x), 2.0**-14, 2.0**16) * (1.5 * 2.0**13)  # See `formats/rounding.py`.
    return (((x + magnet) - magnet) * 2.0**112 * 2.0**-112).intrinsic("copysign", x)


def _round_bfloat16_in_integers(x: Vector) -> Vector:
    """A NaN is made quiet, for its upper half alone could be an infinity."""
    bits = x.bits_as(int32)
    rounded = x.compare("!=", x).select(bits | 0x40_0000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded & -0x1_0000).bits_as(float32)


def round_bfloat16(x: Vector) -> Vector:
    """The instruction gives the same bits in fewer steps, unless a lane is subnormal."""
    builder, width = x.builder, x.value.type.count
    if width not in (16, 32) or not processor.has_bfloat16():
        return _round_bfloat16_in_integers(x)
    registers = [shuffle(builder, x.value, x.value, range(i, i + 16)) for i in range(0, width, 16)]
    mask, bits = ir.VectorType(ELEMENTS[boolean], 16), ir.VectorType(BITS, 16)
    subnormal = [
        call(builder, "llvm.x86.avx512.fpclass.ps.512", mask, [each, ELEMENTS[int32](0x20)])
        for each in registers
    ]
    parts = [call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", bits, [r]) for r in registers]
    fast, start = shuffle(builder, parts[0], parts[-1], range(width)), builder.block
    found = builder.bitcast(builder.or_(subnormal[0], subnormal[-1]), BITS)
    with builder.if_then(builder.icmp_unsigned("!=", found, BITS(0)), likely=False):
        exact, detour = narrow(_round_bfloat16_in_integers(x), bfloat16), builder.block
    joined = builder.phi(fast.type)
    joined.add_incoming(fast, start)
    joined.add_incoming(exact, detour)
    return widen(builder, joined, bfloat16)


ROUNDINGS = {"round_float16": round_float16, "round_bfloat16": round_bfloat16}


def interleave(first: Vector, second: Vector) -> Vector:
    """Pairs of bfloat16 values, each in the 32 bits of one lane."""
    return (first.bits_as(int32) >> 16) | (second.bits_as(int32) & -0x1_0000)


def dot_pairs(a: Vector, b: Vector, total: Vector) -> Vector:
    """The instruction. It takes subnormal operands, and subnormal sums, for zero."""
    name, arguments = "llvm.x86.avx512bf16.dpbf16ps.512", [total.value, a.value, b.value]
    return total.holding(call(total.builder, name, total.value.type, arguments))


def multiply_add_pairs(a: Vector, b: Vector, total: Vector) -> Vector:
    """The same bits on any processor with fused multiply-add, but that subnormals are kept."""
    for x, y in ((a & -0x1_0000, b & -0x1_0000), (a << 16, b << 16)):
        total = x.bits_as(float32).intrinsic("fmuladd", y.bits_as(float32), total)
    return total


def _as_halves(pairs: Vector) -> Any:
    return pairs.builder.bitcast(pairs.value, ir.VectorType(BITS, 2 * pairs.value.type.count))


def keep_least(least: Vector, pairs: Vector) -> Vector:
    """Tracks the least magnitude that is not zero. Doubling drops the sign, and 0 - 1 wraps."""
    builder, old, new = least.builder, _as_halves(least), _as_halves(pairs)
    new = builder.sub(builder.add(new, new), ir.Constant(new.type, [1] * new.type.count))
    lower = call(builder, f"llvm.umin.{suffix(new.type)}", new.type, [old, new])
    return least.holding(builder.bitcast(lower, least.value.type))


def least_exponent(builder: Any, least: Vector) -> Any:
    """The biased exponent of what `keep_least` has found, or one below it. 255 for all zeros."""
    halves = _as_halves(least)
    lowest = call(builder, f"llvm.vector.reduce.umin.{suffix(halves.type)}", BITS, [halves])
    return builder.zext(builder.lshr(lowest, BITS(8)), ir.IntType(64))
