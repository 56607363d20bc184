"""Warm-up, inner and combined schedules: which curves to draw, what to say, and the picture."""

import math
from typing import NamedTuple

from matplotlib.figure import Figure

from amptutor.formats.dtypes import HostArray
from amptutor.optim.schedule_curves import ScheduleCurves
from amptutor.viz.figures import new_figure, style_axes
from amptutor.viz.theme import LIGHT


class Line(NamedTuple):
    name: str
    rates: HostArray
    color: str
    width: float
    dashes: tuple[float, ...] = ()
    opacity: float = 1


def lines(curves: ScheduleCurves) -> list[Line]:
    """From the bottom up: the thin parts lie on the broad whole, so that all stay visible."""
    settings = curves.settings
    inner = "base learning rate" if settings.inner == "none" else f"{settings.inner} alone"
    drawn = [
        Line("combined", curves.combined, "blue", 6, opacity=0.5),
        Line("warm-up alone", curves.warmup, "orange", 2, (7, 4)),
        Line(inner, curves.inner, "green", 2, (2, 3)),
    ]
    if settings.skips:
        drawn.append(
            Line(f"combined, after {_skips(settings.skips)}", curves.after_skips, "ink", 1.5)
        )
    return drawn


def _skips(count: int) -> str:
    return "1 skip" if count == 1 else f"{count} skips"


def notes(curves: ScheduleCurves) -> list[str]:
    """How the warm-up hands over, and what the skips do."""
    settings, (before, after) = curves.settings, curves.handover
    length = settings.warmup_iters
    if length == 0:
        sentences = ["With warmup_iters=0 there is no warm-up."]
    else:
        move = "stays at" if math.isclose(before, after) else f"goes from {before:.4g} to"
        sentences = [
            f"At step {length} the warm-up ends, and the learning rate {move} {after:.4g}."
        ]
        if settings.inner != "none":
            sentences[0] += f" {settings.inner} " + (
                "has waited, and starts from its own step 0."
                if settings.warmup_prefix
                else f"takes over at its own step {length}: the steps before are never used."
            )
    if settings.skips:
        sentences.append(
            f"A graph's schedule counts updates, so after {_skips(settings.skips)} the first "
            f"update still uses {curves.combined[0]:.4g}. A loop that calls scheduler.step() for "
            f"every batch would give it {curves.rate_past_skips:.4g}."
        )
    return sentences


def plot_schedule(curves: ScheduleCurves) -> Figure:
    figure = new_figure(8, 3.9)
    axes = figure.subplots()
    style_axes(axes, title="Learning rate")
    settings = curves.settings
    if settings.warmup_iters:
        axes.axvspan(0, settings.warmup_iters, color=LIGHT.orange, alpha=0.08, linewidth=0)
    for line in lines(curves):
        width = 0.75 * line.width  # From pixels to points; matplotlib's dashes count in widths.
        dashes = (0, [length / line.width for length in line.dashes]) if line.dashes else "-"
        color = getattr(LIGHT, line.color), line.opacity
        axes.plot(line.rates, label=line.name, color=color, linewidth=width, linestyle=dashes)
    axes.set(xlim=(0, settings.steps), ylim=(0, None))
    axes.set_xlabel("Step", color=LIGHT.muted, fontsize=9)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    text = "\n".join(notes(curves))
    figure.suptitle(text, x=0.01, ha="left", fontsize=9, color=LIGHT.ink, wrap=True)
    return figure
