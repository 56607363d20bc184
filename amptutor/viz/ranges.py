"""Histograms of magnitudes against a format's range: the words, the axis and the picture.

The live explorer takes its words and its axis from here, so the two always agree.
"""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from amptutor.diagnosis.report import Report
from amptutor.formats.dtypes import DType
from amptutor.observe.measurements import HIGHEST, LOWEST, Format, Magnitudes, format_of
from amptutor.observe.ranges import ACTIVATIONS, KINDS, WEIGHT_GRADIENTS, Layer, Ranges, Values
from amptutor.viz.figures import literal, new_figure
from amptutor.viz.numbers import power_of_two, share
from amptutor.viz.theme import LIGHT

_TITLES = ("Activations", "Their gradients × scale", "Weight gradients × scale")
TITLES = dict(zip(KINDS, _TITLES, strict=True))
_MOST_ROWS = 16
_LONGEST_NAME = 30
_LEAST_SPAN = 30  # Beside a narrower range, the axis still has room for what lies outside.


@dataclass(frozen=True)
class Zone:
    """The octaves from `start` up to `stop`, which share one fate."""

    label: str
    color: str
    start: int
    stop: int
    is_lost: bool


def zones(dtype: Format) -> tuple[Zone, ...]:
    """The axis, from left to right. What lies beyond its ends is drawn at the ends."""
    flush, overflow = format_of(dtype).flush_exponent, format_of(dtype).max_exponent + 1
    span = max(overflow - flush, _LEAST_SPAN)
    left, right = flush - round(0.5 * span), overflow + round(0.35 * span)
    return (
        Zone("flushed to zero", "purple", left, flush, True),
        Zone("subnormal: fewer digits", "sky", flush, format_of(dtype).min_exponent, False),
        Zone("full precision", "blue", format_of(dtype).min_exponent, overflow, False),
        Zone(
            "overflowed" if isinstance(dtype, DType) else "clipped", "alert", overflow, right, True
        ),
    )


def ticks(dtype: Format) -> list[tuple[int, str]]:
    exponents = format_of(dtype).flush_exponent, 0, format_of(dtype).max_exponent + 1
    is_crowded = exponents[2] - exponents[0] < 10
    return [(exponent, power_of_two(exponent)) for exponent in exponents[:: 1 + is_crowded]]


def kinds_in(ranges: Ranges) -> list[str]:
    return [kind for kind in KINDS if any(kind in layer.values for layer in ranges.layers)]


def lost_shares(values: Values, dtype: Format, exponent: int) -> tuple[str, str]:
    """The shares that are flushed and that overflow, each as "" if there are none."""
    counted = values.magnitudes
    lost = (counted.flushed(dtype, exponent), counted.overflowed(dtype, exponent))
    flushed, overflowed = (share(n, counted.nonzero) if n and values.is_half else "" for n in lost)
    return flushed, overflowed


def first_overflow(ranges: Ranges, dtype: Format) -> str | None:
    """The first layer whose half activations do not fit."""
    for layer in ranges.layers:
        values = layer.values.get(ACTIVATIONS)
        if values and values.is_half and values.magnitudes.overflowed(dtype):
            return layer.name
    return None


def verdict(ranges: Ranges, dtype: Format, exponent: int) -> str:
    """What the format does to this step at a loss scale of 2^exponent."""
    if broken := ranges.with_nonfinite(WEIGHT_GRADIENTS):
        return (
            f"The weight gradient of {broken[-1]} has an inf or NaN in float32 too, so no scale "
            "and no format can save this step. amptutor.diagnose finds the cause."
        )
    if not isinstance(dtype, DType) and ranges.total.values:
        return _narrow_verdict(ranges, dtype, exponent)
    sentences = []
    if name := first_overflow(ranges, dtype):
        sentences.append(
            f"{name} overflows {dtype} in the forward pass, which no loss scale changes."
        )
    gradients = ranges.gradients
    if gradients.nonzero:
        flushed = gradients.flushed(dtype, exponent)
        overflowed = gradients.overflowed(dtype, exponent)
        sentences.append(
            f"At this scale {dtype} flushes {_amount(flushed, gradients)} of the gradients to "
            f"zero, and {_amount(overflowed, gradients)} overflow."
        )
        if overflowed:
            sentences.append("One inf is enough to lose the step.")
        if (safe := ranges.highest_safe_exponent(dtype)) is not None:
            sentences.append(f"The highest scale with no overflow is {power_of_two(safe)}.")
    elif not ranges.total.values:
        sentences.append("The policy keeps every op in float32, so nothing is at risk.")
    elif not sentences:
        sentences.append(f"No activation overflows {dtype}, and there are no half gradients.")
    if unbounded := ranges.with_nonfinite(ACTIVATIONS):  # A mask's -inf, for one, is harmless.
        sentences.append(f"{unbounded[0]} has an inf or NaN in float32 too, which is not counted.")
    return " ".join(sentences)


def _narrow_verdict(ranges: Ranges, name: str, exponent: int) -> str:
    """Such a format clips, and it is too narrow for the activations too."""
    parts = {"gradients at this loss scale": (ranges.gradients, exponent)}
    if ACTIVATIONS in ranges.total.values:
        parts = {"activations": (ranges.total.values[ACTIVATIONS].magnitudes, 0)} | parts
    sentences = [
        f"Of the {kind}, {name} flushes {_amount(counted.flushed(name, shift), counted)} to zero "
        f"and clips {_amount(counted.overflowed(name, shift), counted)}."
        for kind, (counted, shift) in parts.items()
        if counted.nonzero
    ]
    note = "That is a bare cast. A recipe scales each tensor or block: see the BlockExplorer."
    return " ".join([*sentences, note])


def finding(report: Report, ranges: Ranges) -> str:
    """A report's verdict. Without it, a step that fails by rounding would look fine here."""
    if report.verdict == "healthy":
        harmless = "The diagnosis is healthy: the overflow below does no harm to the result."
        return harmless if first_overflow(ranges, ranges.dtype) else ""
    text = f"The diagnosis is {report.verdict}"
    text += f", at {report.culprit.name}." if report.culprit else "."
    exponent, gradients = round(math.log2(ranges.loss_scale)), ranges.gradients
    match report.verdict:
        case "forward_overflow":
            is_shown = first_overflow(ranges, ranges.dtype) is not None
        case "scale_too_high" | "backward_overflow":
            is_shown = bool(gradients.overflowed(ranges.dtype, exponent))
        case _:
            is_shown = report.verdict == "gradient_underflow"
    return text if is_shown else f"{text} These ranges do not show its cause; the report does."


def caption(ranges: Ranges) -> str:
    text = (
        "True magnitudes from a float32 replay, with shares of the nonzero values. "
        "Half also loses what is computed from lost values."
    )
    return text if ranges.amp_is_on else f"{text}\nAMP is off: this is what it would do."


def _amount(count: int, magnitudes: Magnitudes) -> str:
    return share(count, magnitudes.nonzero) if count else "none"


def _shift(kind: str, exponent: int) -> int:
    """The loss scale multiplies the gradients alone."""
    return 0 if kind == ACTIVATIONS else exponent


def _worst_layers(ranges: Ranges, dtype: Format, exponent: int) -> list[Layer]:
    """As many layers as a picture can hold, in the model's order."""

    def harm(layer: Layer) -> tuple[float, float]:
        at_risk = [
            (values.magnitudes, _shift(kind, exponent))
            for kind, values in layer.values.items()
            if values.is_half and values.magnitudes.nonzero
        ]
        flushed = max((m.flushed(dtype, k) / m.nonzero for m, k in at_risk), default=-1.0)
        return max((m.overflowed(dtype, k) / m.nonzero for m, k in at_risk), default=0.0), flushed

    chosen = {layer.name for layer in sorted(ranges.layers, key=harm, reverse=True)[:_MOST_ROWS]}
    return [layer for layer in ranges.layers if layer.name in chosen]


def plot_ranges(ranges: Ranges, dtype: Format, exponent: int, finding: str = "") -> Figure:
    """A row of histograms for each layer, under one for all of them."""
    layers, kinds = _worst_layers(ranges, dtype, exponent), kinds_in(ranges)
    rows = [ranges.total, *layers]
    figure = new_figure(9, 1.9 + 0.32 * len(rows))
    title = str(dtype) + (f" at a loss scale of {power_of_two(exponent)}" if kinds[1:] else "")
    if len(layers) < len(ranges.layers):
        title += f" (the {len(layers)} of {len(ranges.layers)} layers that lose most)"
    figure.suptitle(
        literal("\n".join(filter(None, [title, finding, verdict(ranges, dtype, exponent)]))),
        x=0.01, ha="left", fontsize=10, color=LIGHT.ink, wrap=True,
    )  # fmt: skip
    axis = zones(dtype)
    for axes, kind in zip(figure.subplots(1, len(kinds), squeeze=False)[0], kinds, strict=True):
        axes.set_title(TITLES[kind], fontsize=9, fontweight="bold", color=LIGHT.ink)
        axes.set(xlim=(axis[0].start, axis[-1].stop), ylim=(len(rows), 0), yticks=[])
        axes.set_xticks(*zip(*ticks(dtype), strict=True))
        axes.set_xlabel("magnitude", fontsize=8, color=LIGHT.muted, labelpad=0)
        axes.tick_params(length=0, labelcolor=LIGHT.muted, labelsize=9)
        axes.spines[:].set_visible(False)
        for row, layer in enumerate(rows):
            if kind in layer.values:
                _draw_row(axes, row, layer.values[kind], dtype, _shift(kind, exponent))
    names = [
        n if len(n) <= _LONGEST_NAME else f"…{n[1 - _LONGEST_NAME :]}"
        for n in (r.name for r in rows)
    ]
    figure.axes[0].set_yticks(np.arange(len(rows)) + 0.68, [literal(name) for name in names])
    figure.axes[0].get_yticklabels()[0].set(fontweight="bold", color=LIGHT.ink)
    keys = {zone.label: zone.color for zone in axis} | {"stays in float32": "border"}
    figure.legend(
        handles=[Patch(color=getattr(LIGHT, color), label=label) for label, color in keys.items()],
        title=caption(ranges), title_fontsize=8, loc="outside lower center", ncols=len(keys),
        frameon=False, fontsize=9, labelcolor=LIGHT.ink,
    )  # fmt: skip
    return figure


def _draw_row(axes: Axes, row: int, values: Values, dtype: Format, shift: int) -> None:
    axis, floor = zones(dtype), row + 0.95
    left, right = axis[0].start, axis[-1].stop
    octaves = np.clip(np.arange(LOWEST, HIGHEST + 1) + shift, left, right - 1)
    counts = np.bincount(octaves - left, values.magnitudes.histogram, right - left)
    # A single outlier decides whether a step overflows, so no bar is too low to be seen.
    heights = np.where(counts > 0, np.maximum(0.55 * counts / max(counts.max(), 1), 0.07), 0)
    axes.plot([left, right], [floor, floor], color=LIGHT.grid, linewidth=0.6, zorder=0)
    for zone in axis:
        color = getattr(LIGHT, zone.color) if values.is_half else LIGHT.border
        edges, tops = np.arange(zone.start, zone.stop + 1), floor - heights
        if zone.is_lost and values.is_half:
            axes.fill_between(edges[[0, -1]], floor, row + 0.4, color=color, alpha=0.1, linewidth=0)
        part = tops[zone.start - left : zone.stop - left]
        axes.stairs(part, edges, baseline=floor, fill=True, color=color)
    shares = lost_shares(values, dtype, shift)
    for text, x, side in zip(shares, (left + 0.5, right - 0.5), ("left", "right"), strict=True):
        if text:
            axes.text(x, row + 0.38, text, ha=side, va="baseline", fontsize=7.5)
