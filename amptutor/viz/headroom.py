"""The headroom panel: which modules to draw and name, and the picture. The dashboard's is alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from amptutor.observe.headroom import HeadroomLog
from amptutor.viz.figures import literal, style_axes
from amptutor.viz.theme import LIGHT, SERIES

MEANING = "The half format's largest number over a module's peak. At 1 it overflows."
_MOST_LINES = 48
_MOST_NAMED = 5
_LONGEST_LABEL = 44
_FLOOR = 0.3  # Where an overflow is drawn.
_BOUNDLESS = 1e12  # bfloat16's headroom is far above, and would flatten every float16 line.


class ModuleLine(NamedTuple):
    label: str  # "" for a line that is drawn faintly, and has no entry in the key.
    color: str
    steps: NDArray[np.float64]
    heights: NDArray[np.float64]  # The headrooms, held within the axis.
    summary: str


class HeadroomView(NamedTuple):
    lines: list[ModuleLine]  # The tightest first.
    limits: tuple[float, float]
    note: str


class _Candidate(NamedTuple):
    tightness: tuple[float, float]
    run: int
    module: str
    steps: NDArray[np.int64]
    values: NDArray[np.float64]


def view(logs: Sequence[HeadroomLog], names: Sequence[str]) -> HeadroomView | None:
    """The modules of these runs that come closest to overflow. None if none runs in half."""
    by_run = [_tightest(log, run) for run, log in enumerate(logs)]
    # Each run's tightest module goes first, so that no run is crowded out by another.
    ranked = [(place > 0, each) for found in by_run for place, each in enumerate(found)]
    ranked.sort(key=lambda pair: (pair[0], pair[1].tightness))
    chosen = [candidate for _, candidate in ranked[:_MOST_LINES]]
    if not chosen:
        return None
    values = np.concatenate([candidate.values for candidate in chosen])
    bounded = values[values < _BOUNDLESS]
    highest = (bounded if bounded.size else values[np.isfinite(values)]).max(initial=10)
    limits = _FLOOR, 3 * float(highest)
    is_overlay = len(logs) > 1
    named = sum(map(bool, by_run)) if is_overlay else _MOST_NAMED

    def line(place: int, candidate: _Candidate) -> ModuleLine:
        label = _shorten(candidate.module or "(top level)")
        label = f"{names[candidate.run]}: {label}" if is_overlay else label
        color = candidate.run if is_overlay else min(place, _MOST_NAMED)
        return ModuleLine(
            label if place < named else "",
            SERIES[color % len(SERIES)],
            candidate.steps.astype(np.float64),
            candidate.values.clip(*limits),
            _summary(candidate) + (" (above the axis)" if candidate.values[-1] > limits[1] else ""),
        )

    count = sum(len(log.modules) for log in logs)
    note = ""
    if count > len(chosen):
        note = f"faint: the next {len(chosen) - named} of {count:,} modules"
    elif count > named:
        note = "faint: the other modules"
    return HeadroomView([line(*pair) for pair in enumerate(chosen)], limits, note)


def _tightest(log: HeadroomLog, run: int) -> list[_Candidate]:
    """Those that overflowed come first, and in that order: the later ones only inherit an inf."""
    steps, values = log.table()
    if not values.size:
        return []
    overflowed = values < 1
    first_overflow = np.where(overflowed.any(axis=0), steps[overflowed.argmax(axis=0)], math.inf)
    least = np.where(values >= 1, values, math.inf).min(axis=0)
    modules, found = [*log.modules], []
    for place in np.lexsort((least, first_overflow))[:_MOST_LINES]:
        ran = ~np.isnan(values[:, place])
        if ran.any():
            tightness = first_overflow[place], least[place]
            found.append(_Candidate(tightness, run, modules[place], steps[ran], values[ran, place]))
    return found


def _summary(candidate: _Candidate) -> str:
    first_overflow, least = candidate.tightness
    if math.isfinite(first_overflow):
        return f"inf or NaN by step {first_overflow:,.0f}"
    return f"now {_times(candidate.values[-1])}, least {_times(least)}"


def _times(headroom: float) -> str:
    return f"{headroom:,.0f}×" if 100 <= headroom < 1e6 else f"{headroom:.3g}×".replace("e+", "e")


def _shorten(path: str) -> str:
    return path if len(path) <= _LONGEST_LABEL else f"…{path[1 - _LONGEST_LABEL :]}"


def draw(room: HeadroomView, axes: Axes, *, key: Axes) -> None:
    style_axes(axes, title="Headroom")
    axes.set_title(room.note, loc="right", fontsize=8, color=LIGHT.muted)
    axes.set(yscale="log", ylim=room.limits)
    axes.axhspan(room.limits[0], 1, color=LIGHT.alert, alpha=0.12, linewidth=0)
    axes.text(0.01, 0.02, "overflow", fontsize=8, color=LIGHT.alert, transform=axes.transAxes)
    entries: list[Line2D] = []
    for line in reversed(room.lines):
        (drawn,) = axes.plot(
            line.steps,
            line.heights,
            color=getattr(LIGHT, line.color),
            linewidth=1.6 if line.label else 0.7,
            alpha=1 if line.label else 0.35,
            marker="." if len(line.steps) == 1 else "",
            clip_on=False,
            in_layout=False,
        )
        if line.label:
            entries.insert(0, drawn)
    key.set_axis_off()
    key.set_title(MEANING, loc="left", fontsize=7.5, color=LIGHT.muted)
    labels = [literal(f"{line.label}\n{line.summary}") for line in room.lines if line.label]
    legend = key.legend(
        entries,
        labels,
        loc="upper left",
        frameon=False,
        fontsize=8,
        labelcolor=LIGHT.ink,
        borderpad=0,
        borderaxespad=0,
        labelspacing=0.3,
    )
    legend.set_in_layout(False)
