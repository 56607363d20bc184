"""The headline ratios of a race. Each side is represented by its fastest contender."""

import statistics
from collections.abc import Sequence

from amptutor.bench.race import Result

_LARGE_PEAK = 256 * 2**20  # A smaller one says more of the libraries that were loaded than of AMP.


def _fastest(results: Sequence[Result], *dtypes: str) -> Result | None:
    wanted = (result for result in results if not dtypes or result.dtype in dtypes)
    return min(wanted, key=lambda result: result.median_seconds, default=None)


def _ratios(ours: Sequence[Result], theirs: Sequence[Result]) -> dict[str, float]:
    plain, float16, bfloat16 = (_fastest(ours, d) for d in ("float32", "float16", "bfloat16"))
    half = _fastest(ours, "float16", "bfloat16")
    if plain and half and plain.description != half.description:
        plain = None  # The ratio would be that of NumPy and Numba, not of AMP.
    pairs = {
        "our fastest half step / PyTorch's fastest step": (half, _fastest(theirs)),
        "our float16 / PyTorch's fastest float32": (float16, _fastest(theirs, "float32")),
        "our bfloat16 / our float32": (bfloat16, plain),
    }
    ratios = {
        name: statistics.median(a / b for a, b in zip(first.seconds, second.seconds, strict=True))
        for name, (first, second) in pairs.items()
        if first and second
    }
    if half and plain and half.peak_bytes and plain.peak_bytes and plain.peak_bytes > _LARGE_PEAK:
        ratios["peak memory, our half / our float32"] = half.peak_bytes / plain.peak_bytes
    return ratios


def compare(results: Sequence[Result]) -> dict[str, float]:
    """For each of our settings, so that a fast one cannot stand in for the default."""
    theirs = [result for result in results if result.library == "PyTorch"]
    settings: dict[str, list[Result]] = {}
    for result in results:
        if result.library != "PyTorch":
            settings.setdefault(result.note, []).append(result)
    return {
        name + f" ({note})" * bool(note): ratio
        for note, ours in settings.items()
        for name, ratio in _ratios(ours, theirs).items()
    }
