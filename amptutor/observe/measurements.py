"""What the probe learns of a tensor: how large its values are, and how far from float32's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from amptutor.formats.dtypes import HALVES, DType, HostArray, float32
from amptutor.formats.float_format import FORMATS, NARROW_FORMATS, FloatFormat

# The octaves of float32. Octave e holds the magnitudes from 2^e up to, but not including, 2^(e+1).
# A float64 beyond them counts in the outermost.
LOWEST, HIGHEST = float32.format.flush_exponent + 1, float32.format.max_exponent
OCTAVES = HIGHEST - LOWEST + 1


# What magnitudes can be held against: a half dtype, or the name of a recipe's format.
Format = DType | str
RANGE_FORMATS: tuple[Format, ...] = (*HALVES, *NARROW_FORMATS)


def format_of(dtype: Format) -> FloatFormat:
    return FORMATS[str(dtype)]


@cache
def _overflow_edge(dtype: Format) -> float:
    """From this share of the next power of two on, a value rounds up to it, or is clipped."""
    format = format_of(dtype)
    if isinstance(dtype, DType):
        return 1 - format.epsilon / 4
    return math.frexp(format.largest)[0] + float32.format.epsilon / 2


# Rounding does not divide at the octaves' edges: half of the smallest number is a tie that goes to
# zero, and overflow begins just under a power of two. So `Magnitudes` cuts each octave into slots:
# its power of two, its bulk, and what is too large if this is a format's last octave.
EDGES = (1 + 2.0**-40, *sorted(set(map(_overflow_edge, RANGE_FORMATS))))
_SLOTS = len(EDGES) + 1
_ZEROS = OCTAVES * _SLOTS
_NONFINITE = _ZEROS + 1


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
        return np.arange(LOWEST, HIGHEST + 1)


@dataclass(frozen=True, eq=False)
class Magnitudes:
    """The counts of one tensor or, added up, of several: each slot, the zeros, and inf or NaN.

    A loss scale of 2^k only moves them k octaves up, so one count serves all scales.
    """

    counts: HostArray

    @staticmethod
    def pooled(parts: Sequence["Magnitudes"]) -> "Magnitudes":
        return Magnitudes(sum((part.counts for part in parts), np.zeros(_NONFINITE + 1, np.int64)))

    @property
    def histogram(self) -> HostArray:
        """The count in each octave, from `LOWEST` on."""
        by_octave: HostArray = self.counts[:_ZEROS].reshape(-1, _SLOTS).sum(axis=1)
        return by_octave

    @cached_property
    def _below(self) -> HostArray:
        """The count before each slot. A view asks at every scale, for every format."""
        return np.concatenate([[0], np.cumsum(self.counts[:_ZEROS])])

    @property
    def nonzero(self) -> int:
        """What shares are shares of: a value that is zero or inf anyway cannot be lost."""
        return int(self._below[_ZEROS])

    @property
    def nonfinite(self) -> int:
        """The values that are inf or NaN even in float32."""
        return int(self.counts[_NONFINITE])

    def flushed(self, dtype: Format, exponent: int = 0) -> int:
        """How many nonzero values, times 2^exponent, round to zero in `dtype`."""
        return int(self._below[_slot(format_of(dtype).flush_exponent - exponent, 1)])

    def overflowed(self, dtype: Format, exponent: int = 0) -> int:
        """How many finite values, times 2^exponent, become inf in `dtype`, or are clipped."""
        last_octave = format_of(dtype).max_exponent - exponent
        first = _slot(last_octave, 1 + EDGES.index(_overflow_edge(dtype)))
        return self.nonzero - int(self._below[first])


def _slot(octave: int, part: int) -> int:
    return min(max((octave - LOWEST) * _SLOTS + part, 0), _ZEROS)


class Comparison(NamedTuple):
    """A tensor beside its reference. Squares leave out the loss scale, and what is not finite."""

    reference_max: float  # These three are NaN if any element is.
    reference_min: float
    own_max: float
    high: float  # the reference's largest finite element, or 0
    low: float  # its most negative one, or 0
    reference_squares: float
    error_squares: float
    faults: float  # how many elements are inf or NaN where the reference's are something else
    zeroed_squares: float  # of the reference's elements, where this gradient has 0
    flushed_squares: float  # the part of those that is too small for this gradient's format

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def error(self) -> float:
        """The distance from the reference, relative to the reference's L2 norm."""
        if not self.reference_squares:
            return float(self.error_squares > 0)
        return self.share(self.error_squares)

    def share(self, squares: float) -> float:
        return math.sqrt(squares / self.reference_squares) if self.reference_squares else 0.0

    @property
    def has_faults(self) -> bool:
        return self.faults > 0

    @property
    def reference_has_faults(self) -> bool:
        return not (math.isfinite(self.reference_max) and math.isfinite(self.reference_min))

    @property
    def is_wild(self) -> bool:
        """Whether it holds NaN or +inf. A mask holds only -inf."""
        return not self.own_max < math.inf

    @property
    def reference_is_wild(self) -> bool:
        return not self.reference_max < math.inf
