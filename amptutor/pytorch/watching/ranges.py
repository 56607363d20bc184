"""The largest half value of each module in one step, and the first inf or NaN."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from amptutor.formats.float_format import FORMATS
from amptutor.pytorch.watching.readback import ScalarReadback
from amptutor.support.source import Source

HALF = (torch.float16, torch.bfloat16)
_MATMULS = {"matmul", "convolution"}
_MASK = 9000  # Masks are filled with -1e4, the format's extreme or -inf.
_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
_USERS_WORDS = dict.fromkeys(_KERNELS, "matmul") | {"_to_copy": "cast"}
_MOST_OPS = 50_000


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def op_name(kernel: str) -> str:
    """Users wrote `@` and `layer_norm`, and not `bmm` and `native_layer_norm`."""
    return _USERS_WORDS.get(kernel) or kernel.lstrip("_").removeprefix("native_")


def _may_be_a_mask(end: float, dtype: str) -> bool:
    """Beside the negative fills there are 1e4, which some code subtracts, and the highest value."""
    return not _MASK <= end < FORMATS[dtype].largest or math.isclose(end, 1e4, rel_tol=0.005)


class Peak(NamedTuple):
    module: str
    op: str
    source: Source
    dtype: str
    value: float  # inf or NaN if the result holds one

    @property
    def headroom(self) -> float:
        if not math.isfinite(self.value):
            return 0.0
        return FORMATS[self.dtype].largest / self.value if self.value else math.inf


class PeakMeter:
    """Measures without waiting for the device, and reads all of a step's results at once."""

    def __init__(self) -> None:
        self._ops: list[tuple[list[Any], str, Source, str]] = []
        self._ends: dict[tuple[int, int], Any] = {}
        self._earlier: dict[tuple[str, str, Source], float] = {}

    def measure(self, modules: list[Any], op: str, source: Source, result: Any) -> None:
        if (number := len(self._ops)) < _MOST_OPS:
            self._ends[number, 0], self._ends[number, 1] = torch.aminmax(result)
            self._ops.append((modules.copy(), op_name(op), source, dtype_name(result.dtype)))

    def _read(self, paths: Any) -> Iterator[tuple[Peak, float, float]]:
        ops, ends = self._ops, ScalarReadback(self._ends).read()
        self._ops, self._ends = [], {}
        for number, (modules, op, source, dtype) in enumerate(ops):
            peak = Peak(paths.innermost(modules), op, source, dtype, math.nan)
            yield peak, ends[number, 0], ends[number, 1]

    def peaks(self, paths: Any) -> dict[str, Peak]:
        """For each module, the result with the least headroom. A mask's fill does not count.

        A matmul's result is always real. So is what looks like a fill, if it grew there.
        """
        tightest: dict[str, Peak] = {}
        now: dict[tuple[str, str, Source], float] = {}
        for peak, *ends in self._read(paths):
            site = peak[:3]
            limit = max(_MASK, 4 * self._earlier.get(site, 0))
            fills = [e for e in ends if abs(e) >= limit and _may_be_a_mask(e, peak.dtype)]
            real = [abs(end) for end in ends if peak.op in _MATMULS or end not in fills]
            peak = peak._replace(value=max(real, default=0.0))
            if math.isfinite(peak.value):
                now[site] = max(peak.value, now.get(site, 0))
            if peak.module not in tightest or peak.headroom < tightest[peak.module].headroom:
                tightest[peak.module] = peak
        self._earlier = now
        return {module: peak for module, peak in tightest.items() if peak.value}

    def first_fault(self, paths: Any) -> Peak | None:
        """The op from which an inf or NaN came. A mask's -inf is no fault."""
        for peak, lowest, highest in self._read(paths):
            is_meant = peak.op in _FILLS or (lowest == -math.inf and peak.op not in _OVERFLOWS)
            if not highest < math.inf and peak.op not in _FILLS:
                return peak._replace(value=highest)
            if not (math.isfinite(lowest) or is_meant):
                return peak._replace(value=lowest)
        return None


_FILLS = {"full", "full_like", "new_full", "fill", "masked_fill", "scalar_tensor"}
_OVERFLOWS = {*_MATMULS, "log", "log1p", "log2", "log10", "div"}
