"""The data-parallel pass: one all-reduce, between the backward pass and the finite check.

An inf on any rank makes the sum inf or NaN on every rank. So all skip the step and lower the
scale together, with no further message, and their weights stay the same to the last bit.
"""

import math

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.recipe import HistorySlot
from amptutor.compiler.update import with_injected_overflow
from amptutor.formats.dtypes import DType, Shape, widest
from amptutor.frontend import tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.tracing import NodeMetadata, Trace
from amptutor.ir.op import Op, given_dtype
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.primitives import AllReduce
from amptutor.ops.assembly import join


def _pack(tensors: list[Lazy], rank: int, ranks: int) -> Lazy:
    """Ends in a flag for each rank. This rank's is 1 if a check, as of a label, has failed."""
    kernels, zeros = tensors[0].kernels, tensors[0].constant(0, shape=(ranks,))
    flags = zeros
    for worst in kernels.checks:
        has_failed = Lazy.load(kernels, (), worst).differs(-math.inf)
        flags = where(has_failed & zeros.positions().equals(rank), 1, flags).stored()
    return join([*(tensor.reshape((tensor.size,)) for tensor in tensors), flags], axis=0)


def _all_reduce(x: Lazy, ranks: int) -> Lazy:
    if ranks == 1:
        return x
    source = x.dense()
    target = x.kernels.emit(("all_reduce", source), x.size, x.dtype, lambda b: AllReduce(source, b))
    total = Lazy.load(x.kernels, x.shape, target)
    flags = total.narrow(0, x.size - ranks, ranks)
    message = "rank {value} has a bad label or index, so no rank has applied this step."
    flags.positions().require(flags.equals(0), message)
    return total


def _unpack_mean(x: Lazy, start: int, shape: Shape, dtype: DType, ranks: int) -> Lazy:
    return x.narrow(0, start, math.prod(shape)).reshape(shape) / ranks


# A sum in half precision could overflow where no rank's own gradient does.
_PACK = Op("pack", _pack, dtype=lambda call: widest(kind.dtype.compute for kind in call.types))
_ALL_REDUCE = Op("all_reduce", _all_reduce)
# `x` keeps its dtype, so that a float64 sum is divided before it is narrowed.
_UNPACK_MEAN = Op(
    "unpack_mean",
    _unpack_mean,
    dtype=given_dtype,
    never_cast=("x",),
)


def _in_own_row(x: Lazy, rank: int, ranks: int) -> Lazy:
    rows = x.expand((ranks, *x.shape))
    return where(rows.positions(0).equals(rank), rows, 0)


def _unpack_maximum(x: Lazy, start: int, shape: Shape, dtype: DType, ranks: int) -> Lazy:
    return x.narrow(0, start, math.prod(shape)).reshape(shape).max(0)


# The all-reduce only sums. For a maximum, each rank fills a row of its own.
_IN_OWN_ROW = Op("in_own_row", _in_own_row)
_UNPACK_MAXIMUM = Op("unpack_maximum", _unpack_maximum, dtype=given_dtype, never_cast=("x",))


def average_over_ranks(compilation: Compilation) -> Compilation:
    """Running statistics and the reported loss ride along with the gradients.

    Delayed scaling needs the largest amax of any rank, so its histories are not averaged.
    """
    program, setup, bindings = compilation.program, compilation.setup, compilation.bindings
    assert setup.place is not None
    ranks, trace = setup.place.size, Trace(bindings, start=program)
    statistics = {
        name: new
        for name, new in program.updates.items()
        if program.by_name[name].dtype.is_floating_point
    }
    with tracing.active(trace), no_grad(), trace.inside("all_reduce", NodeMetadata("update")):
        gradients = [trace.value(name) for name in program.gradients.values()]
        others = [*statistics.values(), program.losses[0]]
        amaxes = {
            new
            for name, new in statistics.items()
            if isinstance(bindings.tensors[name], HistorySlot)
        }
        parts = with_injected_overflow(gradients, setup) + [
            apply(_IN_OWN_ROW, x=trace.value(name), rank=setup.place.rank, ranks=ranks)
            if name in amaxes
            else trace.value(name)
            for name in others
        ]
        flat = apply(_PACK, tensors=parts, rank=setup.place.rank, ranks=ranks)
        total = apply(_ALL_REDUCE, x=flat, ranks=ranks)
        means, start = [], 0
        for origin, part in zip([*program.gradients.values(), *others], parts, strict=True):
            place = {"start": start, "shape": part.shape, "dtype": part.dtype}
            with trace.inside("all_reduce", NodeMetadata("update", origin)):
                unpack = _UNPACK_MAXIMUM if origin in amaxes else _UNPACK_MEAN
                means.append(apply(unpack, x=total, **place, ranks=ranks))
            start += part.numel()
        mean = iter(means)
        result = trace.program(
            outputs=[trace.value(name) for name in program.outputs],
            losses=[trace.value(name) for name in program.losses],
            gradients={name: next(mean) for name in program.gradients},
            updates={name: trace.value(new) for name, new in program.updates.items()}
            | {name: next(mean) for name in statistics},
            report={"loss": next(mean)},
        )
    return compilation.retraced(trace, result)
