"""Teaches Numba a SIMD register, `Lanes`, and the functions that kernels call on it.

Numba's own vectorizer gives up on many pointers and on short rows, and may not reorder a sum.
Written in lanes, every kernel is vectorized, and adds in an order that we choose.

Addresses are plain integers, in bytes. `live` is the number of lanes that a load or a store may
touch, or None for all of them. Half values are float32 in a register, and 16 bits in memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from amptutor.backends.numba import halves, processor
from amptutor.backends.numba.halves import shuffle
from amptutor.backends.numba.vector_math import ELEMENTS, SPELLINGS, Vector, call, suffix
from amptutor.formats.dtypes import HALVES, DType, bfloat16, boolean, float32, int32, int64
from amptutor.kernels.scalars import FUNCTIONS

_INT32, _INT64 = ELEMENTS[int32], ELEMENTS[int64]


class Lanes(types.Type):
    def __init__(self, element: DType, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(name=f"Lanes({element}, {width})")


class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(ELEMENTS[kind.element], kind.width))


register_model(Lanes)(_LanesModel)


def define(returns: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    """A function for kernels. `emit` gets the builder, then Vectors, int64s and Nones."""

    def typer(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments: list[Any] = []
            for position, kind in enumerate(kinds):
                value = builder.extract_value(packed[0], position)
                if isinstance(kind, Lanes):
                    arguments.append(Vector(builder, value, kind.element))
                else:
                    is_none = isinstance(kind, types.NoneType)
                    arguments.append(
                        None if is_none else context.cast(builder, value, kind, types.int64)
                    )
            result = emit(builder, *arguments)
            if signature.return_type == types.none:
                return context.get_dummy_value()
            return result.value if isinstance(result, Vector) else result

        return returns(*kinds)(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(typer)


def _stored_type(dtype: DType) -> Any:
    return ir.IntType(8) if dtype is boolean else halves.BITS if dtype.is_half else ELEMENTS[dtype]


def pointer(builder: Any, address: Any, kind: Any = _INT64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _repeat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    return shuffle(builder, builder.insert_element(empty, scalar, _INT32(0)), empty, [0] * width)


def _counting(builder: Any, width: int, start: Any, step: Any) -> Vector:
    numbers = Vector(builder, ir.Constant(ir.VectorType(_INT64, width), list(range(width))), int64)
    first, distance = (numbers.holding(_repeat(builder, value, width)) for value in (start, step))
    return numbers * distance + first


def _mask(builder: Any, width: int, live: Any) -> Any:
    if live is None:
        return ir.Constant(ir.VectorType(ELEMENTS[boolean], width), [1] * width)
    capped = builder.select(builder.icmp_signed("<", live, _INT64(width)), live, _INT64(width))
    numbers = ir.Constant(ir.VectorType(_INT32, width), list(range(width)))
    return builder.icmp_signed("<", numbers, _repeat(builder, builder.trunc(capped, _INT32), width))


def _loaded(builder: Any, raw: Any, dtype: DType) -> Vector:
    if dtype.is_half:
        return halves.widen(builder, raw, dtype)
    if dtype is boolean:
        raw = builder.icmp_unsigned("!=", raw, ir.Constant(raw.type, None))
    return Vector(builder, raw, dtype)


def _target(builder: Any, where: Any, kind: Any) -> tuple[Any, str]:
    """One address for neighbors, or a vector of addresses; and its part of an intrinsic's name."""
    if isinstance(where, Vector):
        pointers = ir.VectorType(kind.element.as_pointer(), kind.count)
        return builder.inttoptr(where.value, pointers), f"{suffix(kind)}.v{kind.count}p0"
    return pointer(builder, where, kind), f"{suffix(kind)}.p0"


def _access(builder: Any, where: Any, live: Any, width: int, whole: Any, masked: Any) -> Any:
    """Emits `whole()` or `masked()`. Without AVX-512 masks are slow, and worth a branch."""
    if isinstance(where, Vector) or (live is not None and processor.has_wide_registers()):
        return masked()
    if live is None:
        return whole()
    results = []
    with builder.if_else(builder.icmp_signed(">=", live, _INT64(width)), likely=True) as branches:
        for branch, emit in zip(branches, (whole, masked), strict=True):
            with branch:
                results.append((emit(), builder.block))
    if isinstance(results[0][0].type, ir.VoidType):
        return None
    joined = builder.phi(results[0][0].type)
    for result in results:
        joined.add_incoming(*result)
    return joined


def _load_raw(dtype: DType, width: int, builder: Any, where: Any, live: Any) -> Any:
    kind = ir.VectorType(_stored_type(dtype), width)
    target, name = _target(builder, where, kind)

    def masked() -> Any:
        how = "gather" if isinstance(where, Vector) else "load"
        arguments = [target, _INT32(1), _mask(builder, width, live), ir.Constant(kind, None)]
        return call(builder, f"llvm.masked.{how}.{name}", kind, arguments)

    return _access(builder, where, live, width, lambda: builder.load(target, align=1), masked)


def _load(dtype: DType, width: int, builder: Any, where: Any, live: Any) -> Vector:
    return _loaded(builder, _load_raw(dtype, width, builder, where, live), dtype)


def _load_pairs(stored: DType, width: int, builder: Any, where: Any, live: Any) -> Vector:
    """Twice as many bfloat16 values as there are lanes. `live` counts the values."""
    raw = _load_raw(stored, 2 * width, builder, where, live)
    if stored is float32:
        raw = halves.narrow(Vector(builder, raw, float32), bfloat16)
    return Vector(builder, builder.bitcast(raw, ir.VectorType(_INT32, width)), int32)


def _store(builder: Any, where: Any, live: Any, vector: Vector, dtype: DType | None = None) -> None:
    """A value for a half `dtype` is rounded to it already."""
    dtype, raw = dtype or vector.dtype, vector.value
    kind = ir.VectorType(_stored_type(dtype), raw.type.count)
    if dtype.is_half:
        raw = halves.narrow(vector, dtype)
    elif dtype is boolean:
        raw = builder.zext(raw, kind)
    target, name = _target(builder, where, kind)

    def masked() -> Any:
        how = "scatter" if isinstance(where, Vector) else "store"
        arguments = [raw, target, _INT32(1), _mask(builder, kind.count, live)]
        return call(builder, f"llvm.masked.{how}.{name}", ir.VoidType(), arguments)

    _access(builder, where, live, kind.count, lambda: builder.store(raw, target, align=1), masked)


def _splat(dtype: DType, width: int, builder: Any, address: Any) -> Vector:
    scalar = builder.load(pointer(builder, address, _stored_type(dtype)))
    return _loaded(builder, _repeat(builder, scalar, width), dtype)


def _fold(function: str, builder: Any, vector: Vector) -> Vector:
    """Every lane gets the combination of all lanes, made pair by pair."""
    width = distance = vector.value.type.count
    while distance := distance // 2:
        order = [lane ^ distance for lane in range(width)]
        partner = vector.holding(shuffle(builder, vector.value, vector.value, order))
        vector = SPELLINGS[function](vector, partner)
    return vector


def _fold_each(function: str, builder: Any, address: Any, like: Vector) -> Vector:
    """Lane i gets `_fold` of register i at `address`. Pairs of them share each step."""
    width = run = like.value.type.count
    starts = (builder.add(address, _INT64(i * width * like.dtype.itemsize)) for i in range(width))
    vectors = [_load(like.dtype, width, builder, start, None) for start in starts]
    while run := run // 2:
        lower = [lane for lane in range(2 * width) if not lane & run]
        orders = (lower, [lane + run for lane in lower])
        vectors = [
            SPELLINGS[function](*(a.holding(shuffle(builder, a.value, b.value, o)) for o in orders))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _transpose(dtype: DType, width: int, builder: Any, *arguments: Any) -> None:
    """Swaps the axes of a square block, of which `count` lines of `live` elements are there."""
    source, step, count, live, target, stride = arguments
    half, lines, last = width // 2, [], builder.sub(count, _INT64(1))
    for line in map(_INT64, range(width)):  # The last line stands in for those that are missing.
        line = builder.select(builder.icmp_signed("<", line, count), line, last)
        start = builder.add(source, builder.mul(step, line))
        lines.append(_load(dtype, width, builder, start, live).value)
    zips = [[first + i // 2 + i % 2 * width for i in range(width)] for first in (0, half)]
    for _ in range(width.bit_length() - 1):
        lines = [shuffle(builder, lines[i], lines[i + half], z) for i in range(half) for z in zips]
    for i, line in enumerate(lines):
        address = builder.add(target, builder.mul(stride, _INT64(i)))
        _store(builder, address, None, Vector(builder, line, dtype.compute))


def _prefetch(builder: Any, address: Any) -> None:
    """For reading, into the second-level cache. Any address will do."""
    arguments = [pointer(builder, address, ir.IntType(8)), _INT32(0), _INT32(2), _INT32(1)]
    call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


def _returning(kind: Any) -> Callable[..., Any]:
    return lambda *kinds: kind


def _like_last(element: DType | None = None) -> Callable[..., Lanes]:
    return lambda *kinds: Lanes(element or kinds[-1].element, kinds[-1].width)


def _without_builder(function: Callable[..., Vector]) -> Callable[..., Vector]:
    return lambda builder, *vectors: function(*vectors)


@functools.cache
def _for_any_width() -> dict[str, Any]:
    functions = {
        f"{name}_": define(_like_last(FUNCTIONS[name].returns), _without_builder(spelling))
        for name, spelling in (SPELLINGS | halves.ROUNDINGS).items()
    }
    for name in ("add", "maximum", "minimum"):
        functions[f"fold_{name}"] = define(_like_last(), functools.partial(_fold, name))
        functions[f"fold_each_{name}"] = define(_like_last(), functools.partial(_fold_each, name))
    for dtype in ELEMENTS:
        convert = _without_builder(functools.partial(Vector.to, dtype=dtype))
        functions[f"to_{dtype}"] = define(_like_last(dtype), convert)
    for dtype in (*ELEMENTS, *HALVES):
        store = functools.partial(_store, dtype=dtype)
        functions[f"store_{dtype}"] = define(_returning(types.none), store)
    for function in (halves.dot_pairs, halves.multiply_add_pairs, halves.keep_least):
        functions[function.__name__] = define(_like_last(), _without_builder(function))
    return functions | {
        "store": define(_returning(types.none), _store),
        "prefetch": define(_returning(types.none), _prefetch),
        "interleave": define(_like_last(int32), _without_builder(halves.interleave)),
        "least_exponent": define(_returning(types.int64), halves.least_exponent),
        "multiply_add": define(_like_last(), lambda _, a, b, c: a.intrinsic("fmuladd", b, c)),
        "integer": define(_returning(types.int64), lambda b, at: b.load(pointer(b, at))),
        "set_integer": define(_returning(types.none), lambda b, at, n: b.store(n, pointer(b, at))),
        "quotient": define(_returning(types.int64), lambda builder, a, b: builder.udiv(a, b)),
        "keep_live": define(
            _like_last(),
            lambda b, live, x, rest: Vector(b, _mask(b, x.value.type.count, live), boolean).select(
                x, rest
            ),
        ),
    }


@functools.cache
def vocabulary(width: int) -> dict[str, Any]:
    """The names that a kernel's source may call. A scalar function's ends in an underscore."""
    functions = dict(_for_any_width())
    for dtype in (*ELEMENTS, *HALVES):
        lanes = _returning(Lanes(dtype.compute, width))
        functions[f"load_{dtype}"] = define(lanes, functools.partial(_load, dtype, width))
        functions[f"splat_{dtype}"] = define(lanes, functools.partial(_splat, dtype, width))
        functions[f"transpose_{dtype}"] = define(
            _returning(types.none), functools.partial(_transpose, dtype, width)
        )
    for dtype in (bfloat16, float32):
        pairs = functools.partial(_load_pairs, dtype, width)
        functions[f"pairs_of_{dtype}"] = define(_returning(Lanes(int32, width)), pairs)
    functions["counting"] = define(
        _returning(Lanes(int64, width)), lambda builder, *line: _counting(builder, width, *line)
    )
    return functions


def _call_address(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_INT64] * len(arguments))
    builder.call(pointer(builder, address, kind), arguments)


def _call_subroutine(builder: Any, table: Any, *arguments: Any) -> None:
    """Its table has the address of its code, and then its arguments."""
    address = builder.load(pointer(builder, table))
    _call_address(builder, address, builder.add(table, _INT64(8)), *arguments)


@functools.cache
def thread_vocabulary() -> dict[str, Any]:
    """Calls of other kernels, and the driver's atomic counters."""
    number = _returning(types.int64)
    return {
        "call": define(_returning(types.none), _call_subroutine),
        "call_address": define(_returning(types.none), _call_address),
        "atomic_read": define(number, lambda b, at: b.load_atomic(pointer(b, at), "acquire", 8)),
        "atomic_add": define(
            number, lambda b, at, n: b.atomic_rmw("add", pointer(b, at), n, "acq_rel")
        ),
    }
