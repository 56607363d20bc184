"""Summaries of every activation and gradient, reduced on the device for tensor hooks."""

import math
from dataclasses import dataclass, replace

import numpy as np

from amptutor.core.contractions import paste, scatter_add
from amptutor.core.dtypes import DType, HostArray, float64, int64
from amptutor.core.lazy import Lazy, where
from amptutor.core.op import Op
from amptutor.core.program import OUTPUT, Node, Program
from amptutor.frontend import tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.tracing import Bindings, Stamp, Trace

LABEL = "statistics/"
# The powers of two that float32 can hold. A float64 beyond them counts in the outermost bin.
_LOWEST, _HIGHEST = -149, 127
_BINS = _HIGHEST - _LOWEST + 1
_ZEROS, _NONFINITE, _SUBNORMALS, _MIN, _MAX = range(_BINS, _BINS + 5)


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """One tensor in one call. Gradients are as the backward pass holds them: times the scale."""

    name: str
    phase: str  # "forward" or "backward"
    dtype: DType
    size: int
    min_abs: float  # the smallest magnitude above 0, or 0 if there is none
    max_abs: float  # the largest finite magnitude
    zeros: int
    subnormals: int  # in `dtype`
    nonfinite: int
    histogram: HostArray  # histogram[i] counts the magnitudes m with floor(log2(m)) == exponents[i]
    module: str
    origin: str | None  # a gradient's forward op, or what a cast converts

    @property
    def exponents(self) -> HostArray:
        return np.arange(_LOWEST, _HIGHEST + 1)


def _summarize(x: Lazy, smallest_normal: float) -> Lazy:
    # Each row is counted apart, so that a GPU has many to work on at once.
    rows = math.gcd(x.size, 256) if x.size > 4096 else 1
    magnitude = abs(x.reshape((rows, x.size // rows)))
    finite = magnitude.then("is_finite")
    regular = finite & (magnitude > 0)
    exponent = where(regular, magnitude, 1).then("exponent").maximum(_LOWEST).minimum(_HIGHEST)
    slot = where(regular, exponent.to(int64) - _LOWEST, where(finite, _ZEROS, _NONFINITE))
    ones = x.constant(1).stored().expand(slot.shape)
    parts = {
        0: scatter_add(ones, slot, 1, _BINS + 2).sum(0),
        _SUBNORMALS: (regular & (magnitude < smallest_normal)).sum().unsqueeze(0),
        _MIN: where(regular, magnitude, math.inf).min().unsqueeze(0),
        _MAX: where(finite, magnitude, 0).max().unsqueeze(0),
    }
    pieces = [
        (lambda whole, start=start, part=part: whole.narrow(0, start, part.size), part)
        for start, part in parts.items()
    ]
    return paste((_MAX + 1,), float64, pieces)


_SUMMARIZE = Op("statistics", _summarize, dtype=lambda call: float64)


def _is_observed(node: Node) -> bool:
    is_op = node.definition is not None and node.op != OUTPUT and node.phase != "update"
    return is_op and node.dtype.is_floating_point and node.type.size > 0


def append_statistics(program: Program, bindings: Bindings) -> Program:
    """Each summary comes right after its tensor, which therefore lives no longer than before."""
    trace = Trace(bindings, start=program)
    nodes, report = [], dict(program.report)
    with tracing.active(trace), trace.inside("statistics", Stamp("update")):
        for node in program.nodes:
            nodes.append(node)
            if _is_observed(node):
                limit = node.dtype.smallest_normal
                summary = apply(_SUMMARIZE, x=trace.value(node.name), smallest_normal=limit)
                nodes.append(trace.nodes[summary._name])
                report[LABEL + node.name] = summary._name
    return replace(program, nodes=tuple(nodes), report=report)


def read_statistics(node: Node, summary: HostArray) -> TensorStatistics:
    return TensorStatistics(
        name=node.name,
        phase=node.phase,
        dtype=node.dtype,
        size=node.type.size,
        min_abs=float(summary[_MIN]) if summary[_MIN] < math.inf else 0.0,
        max_abs=float(summary[_MAX]),
        zeros=int(summary[_ZEROS]),
        subnormals=int(summary[_SUBNORMALS]),
        nonfinite=int(summary[_NONFINITE]),
        histogram=summary[:_BINS].astype(np.int64),
        module=node.module,
        origin=node.origin,
    )
