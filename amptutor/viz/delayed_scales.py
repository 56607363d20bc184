"""Delayed scaling's two panels: which tensors to draw, their words, and the picture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from amptutor.observe.delayed_scales import ScaleLine, ScaleLog
from amptutor.support.tables import counted
from amptutor.viz.figures import literal, style_axes
from amptutor.viz.scene import shortened
from amptutor.viz.theme import LIGHT, SERIES

TITLES = {"amaxes": "amax", "scales": "Delayed scale"}
MEANING = "A scale comes from earlier amaxes, so a tensor that outgrows them is clipped."
MARKED_ABOVE = 1.5  # Every new largest amax is clipped a little, and marks would cover the line.
MARK_MEANING = f"more than {MARKED_ABOVE}× too large"


class TensorLine(NamedTuple):
    label: str
    color: str
    samples: ScaleLine
    summary: str


class ScalesView(NamedTuple):
    lines: list[TensorLine]
    note: str


def view(logs: Sequence[ScaleLog], names: Sequence[str]) -> ScalesView | None:
    """The tensors that were clipped hardest, in the step's order. None with no delayed scaling."""
    found, ranks = [], []
    for log, run in zip(logs, names, strict=True):
        lines = log.lines()
        fullest = {tensor: float(line.fills.max()) for tensor, line in lines.items()}
        for tensor, line in lines.items():
            label = shortened(tensor.replace("/linear_0/", " "))
            found.append((f"{run}: {label}" if len(logs) > 1 else label, line))
        # Each run's worst tensor goes first, so that no run is crowded out by another.
        worst = max(fullest, key=fullest.__getitem__, default=None)
        ranks += [(tensor != worst, -fill) for tensor, fill in fullest.items()]
    chosen = sorted(sorted(range(len(found)), key=ranks.__getitem__)[: len(SERIES)])
    drawn = [
        TensorLine(found[index][0], color, found[index][1], _summary(found[index][1]))
        for index, color in zip(chosen, SERIES, strict=False)
    ]
    note = f"the {len(drawn)} of {len(found):,} tensors that are clipped most"
    return ScalesView(drawn, note if len(drawn) < len(found) else "") if drawn else None


def _summary(line: ScaleLine) -> str:
    if not (clips := int(line.clips.sum())):
        return "never clipped"
    worst = int(line.fills.argmax())
    fill = float(line.fills[worst])
    excess = f"{fill:.3g}×" if fill >= MARKED_ABOVE else f"{100 * (fill - 1):.2g}%"
    return (
        f"clipped in {counted(clips, 'step')}; {excess} too large at step {line.steps[worst]:,.0f}"
    )


def draw(shown: ScalesView, panels: Sequence[Axes], *, key: Axes) -> None:
    for axes, (field, title) in zip(panels, TITLES.items(), strict=True):
        style_axes(axes, title=title)
        for line in shown.lines:
            steps, values = line.samples.steps, getattr(line.samples, field)
            color, is_marked = getattr(LIGHT, line.color), line.samples.fills > MARKED_ABOVE
            axes.plot(steps, values, color=color, linewidth=1.2, marker="." * (len(steps) == 1))
            if field == "amaxes":
                axes.plot(steps[is_marked], values[is_marked], "^", color=color, markersize=5)
        if any(np.any(getattr(line.samples, field) > 0) for line in shown.lines):
            axes.set_yscale("log")
    panels[0].set_title(shown.note, loc="right", fontsize=8, color=LIGHT.muted)
    key.set_axis_off()
    key.set_title(f"{MEANING} ▲: {MARK_MEANING}.", loc="left", fontsize=8, color=LIGHT.muted)
    key.legend(
        [Line2D([], [], color=getattr(LIGHT, line.color)) for line in shown.lines],
        [literal(f"{line.label}\n{line.summary}") for line in shown.lines],
        loc="upper left", ncols=2, frameon=False, fontsize=8, labelcolor=LIGHT.ink,
        borderpad=0, borderaxespad=0, labelspacing=0.3,
    ).set_in_layout(False)  # fmt: skip
