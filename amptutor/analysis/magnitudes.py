"""How large a step's numbers really are, and what a half format would do to them.

A half run cannot tell: what it flushed to zero is gone. So the step is replayed with every half
dtype widened to float32, and each tensor's magnitudes are counted, octave by octave, on the
device. A loss scale of 2^k only moves those counts k octaves up, so one replay serves all scales.
"""

import functools
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amptutor.analysis.replaying import widened
from amptutor.backends.base import Report
from amptutor.compiler.binding import bound_arrays
from amptutor.core.contractions import scatter_add
from amptutor.core.dtypes import (
    DType,
    HostArray,
    TensorType,
    bfloat16,
    float16,
    float32,
    float64,
    int64,
)
from amptutor.core.lazy import Lazy, where
from amptutor.core.lowering import lower_program
from amptutor.core.op import Op
from amptutor.core.primitives import raise_failed_check
from amptutor.core.program import INPUT, Node, Program, drop_dead_nodes
from amptutor.frontend.tracing import Bindings

# The octaves of float32. Octave e holds the magnitudes from 2^e up to, but not including, 2^(e+1).
LOWEST, HIGHEST = -149, 127
# Rounding does not divide at the octaves' edges: half of the smallest number is a tie that goes to
# zero, and overflow begins just under a power of two. So an octave has four slots: its power of
# two, its bulk, what bfloat16 rounds up into the next octave, and what float16 does too.
_SLOTS = 4
_FIRST_SLOT_ROUNDED_UP = {bfloat16: 2, float16: 3}
_ZEROS = (HIGHEST - LOWEST + 1) * _SLOTS
_NONFINITE = _ZEROS + 1
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class HalfRange:
    """Where a half format ends, as powers of two."""

    flush: int  # Magnitudes up to 2^flush become zero.
    normal: int  # Those under 2^normal lose precision.
    overflow: int  # Those that round to 2^overflow or more become inf.

    @staticmethod
    @functools.cache
    def of(dtype: DType) -> "HalfRange":
        info = dtype._limits
        return HalfRange(info.minexp - info.nmant - 1, info.minexp, info.maxexp)


@dataclass(frozen=True, eq=False)
class Magnitudes:
    """The counts of one tensor or, added up, of several."""

    counts: HostArray

    @staticmethod
    def pooled(parts: Sequence["Magnitudes"]) -> "Magnitudes":
        return Magnitudes(sum((part.counts for part in parts), np.zeros(_NONFINITE + 1, np.int64)))

    @property
    def histogram(self) -> HostArray:
        """The count in each octave, from `LOWEST` on."""
        by_octave: HostArray = self.counts[:_ZEROS].reshape(-1, _SLOTS).sum(axis=1)
        return by_octave

    @property
    def nonzero(self) -> int:
        """What shares are shares of: a value that is zero or inf anyway cannot be lost."""
        return int(self.counts[:_ZEROS].sum())

    @property
    def nonfinite(self) -> int:
        """The values that are inf or NaN even in float32."""
        return int(self.counts[_NONFINITE])

    def flushed(self, dtype: DType, exponent: int = 0) -> int:
        """How many nonzero values, times 2^exponent, round to zero in `dtype`."""
        return int(self.counts[: _slot(HalfRange.of(dtype).flush - exponent, 1)].sum())

    def overflowed(self, dtype: DType, exponent: int = 0) -> int:
        """How many finite values, times 2^exponent, become inf in `dtype`."""
        last_octave = HalfRange.of(dtype).overflow - 1 - exponent
        first = _slot(last_octave, _FIRST_SLOT_ROUNDED_UP[dtype])
        return int(self.counts[first:_ZEROS].sum())


def _slot(octave: int, part: int) -> int:
    return min(max((octave - LOWEST) * _SLOTS + part, 0), _ZEROS)


def _count(x: Lazy) -> Lazy:
    # Each row is counted apart, so that a GPU has many to work on at once.
    rows = math.gcd(x.size, 256) if x.size > 65536 else 1
    magnitude = abs(x.reshape((rows, x.size // rows)))
    finite = magnitude.then("is_finite")
    regular = finite & (magnitude > 0)
    magnitude = where(regular, magnitude, 1).maximum(2.0**LOWEST).minimum(_LARGEST)
    octave = magnitude.then("exponent")
    slot = (octave - LOWEST) * _SLOTS + 1
    # A nudge carries only those values into another octave that lie so close to its edge.
    for divisor in (1 + 2.0**-40, 1 - 2.0**-9, 1 - 2.0**-12):
        slot = slot + (magnitude / divisor).then("exponent") - octave
    slot = where(regular, slot.to(int64), where(finite, _ZEROS, _NONFINITE))
    ones = x.constant(1).stored().expand(slot.shape)
    return scatter_add(ones, slot, 1, _NONFINITE + 1).sum(0)


_COUNT = Op("count_magnitudes", _count, dtype=lambda call: float64)


def _counting(program: Program, names: Collection[str]) -> Program:
    """The program in float32, with no updates, and with the counts of `names` as its outputs."""
    nodes, outputs = [], []
    for node in program.nodes:
        nodes.append(widened(node))
        if node.name in names:  # Counted at once, so that the tensor need not be kept.
            outputs.append(f"{node.name}\0counts")
            kind = TensorType((_NONFINITE + 1,), float64)
            nodes.append(Node(outputs[-1], _COUNT.name, kind, (node.name,), _COUNT, ("x",)))
    return drop_dead_nodes(Program(tuple(nodes), outputs=tuple(outputs)))


def replay_magnitudes(
    program: Program,
    bindings: Bindings,
    batches: Sequence[Sequence[HostArray]],
    names: Collection[str],
) -> dict[str, Magnitudes]:
    """The magnitudes of the named nodes, over all batches. No bound tensor is written."""
    counting, backend = _counting(program, names), bindings.backend
    bound = [n.name for n in counting.nodes if n.definition is None and n.op != INPUT]
    state = [
        backend.upload(bindings.tensors[name].numpy(), float32)
        if bindings.tensors[name].dtype.is_half
        else array
        for name, array in zip(bound, bound_arrays(counting, bindings), strict=True)
    ]
    schedule = lower_program(counting)
    executable = backend.load(schedule, state)
    totals = np.zeros((len(counting.outputs), _NONFINITE + 1), np.int64)
    for batch in batches:
        reports: deque[tuple[Any, Report]] = deque()
        arrays = executable.launch(batch, reports, None)
        for _, report in reports:
            raise_failed_check(schedule.checks, report.read())
        for total, array in zip(totals, arrays, strict=True):
            total += backend.download(array, float64).astype(np.int64)
    counted = (counting.by_name[output].inputs[0] for output in counting.outputs)
    return {name: Magnitudes(total) for name, total in zip(counted, totals, strict=True)}
