"""A training run made ready for drawing: what each skip means, and which steps are worth a pixel.

The matplotlib picture and the live dashboard both draw from here, so they always agree.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# The fields of a step event that a curve is made of.
FIELDS = ("step", "updates", "loss", "loss_scale", "next_loss_scale", "lr", "grad_norm", "skipped")

_MOST_BUCKETS = 512  # About one for each pixel of a panel's width.
_MOST_MEANS = 100
_EARLY_STEPS = 20


@dataclass(frozen=True)
class Panel:
    """One quantity against the step. A "log" axis turns linear if a value is negative."""

    field: str
    title: str
    axis: Literal["linear", "log", "log2"]
    noisy: bool = False  # Drawn faintly, under its mean.


LOSS = Panel("loss", "Loss", "log", noisy=True)
SCALE = Panel("loss_scale", "Loss scale", "log2")
RATE = Panel("lr", "Learning rate", "linear")
NORM = Panel("grad_norm", "Gradient norm", "log", noisy=True)
PANELS = (LOSS, SCALE, NORM, RATE)

# A step's kind is 0 if it was applied, and else its place in this table, from 1.
SKIP_MEANINGS = {
    "calibrating": "the scale is still falling from its first value to one that fits",
    "probing": "the scale had grown too large, and backs off",
    "stuck": "overflow even at the lowest scale, so scaling cannot fix it: "
    "{diagnose} finds the cause",
    "injected": "you put an inf into the gradients",
    "diverging": "the loss has more than tripled since the start, or is not finite, so the scale "
    "is not the cause: lower the learning rate, warm up, or try {diagnose}",
}
CALIBRATING, PROBING, STUCK, INJECTED, DIVERGING = range(1, 6)


@dataclass(frozen=True)
class Curve:
    """The steps of one graph: a column for each of `FIELDS`, and the steps made to overflow."""

    name: str
    columns: dict[str, NDArray[Any]]
    injected: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self.columns[field]


@dataclass(frozen=True)
class Outline:
    """A curve reduced to what can be seen of it. Every row that is left is a real step."""

    curve: Curve
    kinds: NDArray[np.uint8]  # Of the rows that are left.
    skip_counts: dict[str, int]  # Of the whole run, for the kinds that occur.
    window: int  # The number of steps in each mean; 1 if the run is too short to need means.
    means: dict[str, NDArray[np.float64]]  # "step" and the noisy fields, window by window.
    ruined_at: int | None  # The first step with an injected inf that no scaler skipped.


def skip_kinds(curve: Curve) -> NDArray[np.uint8]:
    """Say of each step why it was skipped; see `SKIP_MEANINGS`."""
    kinds = np.zeros(len(curve), dtype=np.uint8)
    skips = np.flatnonzero(curve["skipped"])
    if not skips.size:
        return kinds
    scale, next_scale = curve["loss_scale"], curve["next_loss_scale"]
    kinds[skips] = PROBING

    # Only a curve that saw training begin can know that the scale has never grown.
    if curve["step"][0] == 0 or curve["updates"][0] == 0:
        grew = next_scale > scale
        first_growth = np.argmax(grew) if grew.any() else len(curve)
        kinds[skips[skips < first_growth]] = CALIBRATING

    kinds[skips[_has_diverged(curve)[skips]]] = DIVERGING

    # A skip that leaves the scale where it was is at the floor. The whole unbroken run of skips
    # that led there had the same cause, so it is stuck too.
    runs = np.cumsum(np.diff(skips, prepend=skips[0]) > 1)
    at_floor = next_scale[skips] >= scale[skips]
    kinds[skips[np.isin(runs, runs[at_floor])]] = STUCK

    kinds[skips[np.isin(curve["step"][skips], curve.injected)]] = INJECTED
    return kinds


def _has_diverged(curve: Curve) -> NDArray[np.bool_]:
    """Whether each step's loss is not finite, or far above where the curve began."""
    loss = curve["loss"]
    finite = np.isfinite(loss)
    if not finite.any():
        return np.ones(len(curve), dtype=bool)
    # Until the first update, only the batches differ. A divergence can begin right after it.
    is_opening = curve["updates"] == (curve["skipped"] == 0)
    is_opening[:_EARLY_STEPS] |= not is_opening[0]  # The curve has joined a run under way.
    start = loss[finite & is_opening].max(initial=loss[finite.argmax()])
    high = ~finite | (loss > start + 2 * abs(start))
    # The first batch may have been an easy one, which the next ones would show.
    usual = np.sort(loss[finite][:_EARLY_STEPS])[: _EARLY_STEPS // 4].max()
    high[_EARLY_STEPS:] &= ~(loss[_EARLY_STEPS:] <= usual + 2 * abs(usual))
    # One high loss is a hard batch. Two in a row are the weights' doing.
    beside_high = np.append(high[1:], False) | np.insert(high[:-1], 0, False)
    diverged: NDArray[np.bool_] = ~finite | (high & beside_high)
    return diverged


def outline(curve: Curve) -> Outline:
    """Thin a curve of any length to a few thousand steps that draw the same picture."""
    kinds = skip_kinds(curve)
    counts = np.bincount(kinds, minlength=len(SKIP_MEANINGS) + 1)[1:]
    rows = _visible_rows(curve, kinds)
    window = _bucket_size(len(curve), _MOST_MEANS)
    averaged = ["step", *(panel.field for panel in PANELS if panel.noisy)] if window > 1 else []
    injected = np.searchsorted(curve["step"], curve.injected)
    unskipped = injected[curve["skipped"][injected] == 0]
    return Outline(
        curve=replace(curve, columns={field: curve[field][rows] for field in FIELDS}),
        kinds=kinds[rows],
        skip_counts={kind: int(n) for kind, n in zip(SKIP_MEANINGS, counts, strict=True) if n},
        window=window,
        means={field: _finite_means(curve[field], window) for field in averaged},
        ruined_at=int(curve["step"][unskipped[0]]) if unskipped.size else None,
    )


def _bucket_size(length: int, most_buckets: int) -> int:
    # A power of two, so that a growing curve keeps its buckets and does not shimmer.
    return 1 << max(0, (length - 1) // most_buckets).bit_length()


def _visible_rows(curve: Curve, kinds: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Each bucket's extremes. Taking every nth step instead would lose the spikes and the skips."""
    length = len(curve)
    size = _bucket_size(length, _MOST_BUCKETS)
    if size <= 2:
        return np.arange(length)
    whole = length - length % size
    starts = np.arange(0, whole, size)
    keep = np.zeros(length, dtype=bool)
    keep[0] = keep[whole - 1 :] = True
    for panel in PANELS:
        buckets = curve[panel.field][:whole].reshape(-1, size)
        finite = np.isfinite(buckets)
        keep[starts + np.where(finite, buckets, np.inf).argmin(axis=1)] = True
        keep[starts + np.where(finite, buckets, -np.inf).argmax(axis=1)] = True
        keep[(starts + finite.argmin(axis=1))[~finite.all(axis=1)]] = True

    # A skip is left out only if it repeats the one before it on the very same pixel.
    skips = np.flatnonzero(kinds)
    marks = np.stack([skips // size, kinds[skips], curve["loss_scale"][skips]])
    keep[skips[np.diff(marks, prepend=-1).any(axis=0)]] = True
    return np.flatnonzero(keep)


def _finite_means(values: NDArray[Any], window: int) -> NDArray[np.float64]:
    starts = np.arange(0, len(values), window)
    finite = np.isfinite(values)
    sums = np.add.reduceat(np.where(finite, values, 0), starts, dtype=np.float64)
    counts = np.add.reduceat(finite, starts, dtype=np.int64)
    means: NDArray[np.float64] = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return means
