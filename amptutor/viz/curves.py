"""Training curves as a matplotlib figure: for scripts, for files and for readers with no kernel."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from amptutor.observe.headroom import HeadroomLog
from amptutor.viz import delayed_scales, headroom, series
from amptutor.viz.figures import literal, new_figure, style_axes
from amptutor.viz.series import Curve, Outline, Panel
from amptutor.viz.theme import LIGHT, SERIES

if TYPE_CHECKING:
    from amptutor.observe.recording import Recording

# Shapes tell the kinds of skip apart, and dashes tell apart curves that lie on each other.
_MARKERS = {"calibrating": "v", "probing": "o", "stuck": "X", "injected": "D", "diverging": "^"}
_DASHES = ("-", (0, (5, 2)), (0, (1.5, 1.5)), (0, (6, 2, 1.5, 2)))
_RUINED: dict[str, Any] = {"linestyle": ":", "linewidth": 1}


def plot_recording(recording: "Recording") -> Figure:
    """Loss, loss scale with its skips, and learning rate, one above the other.

    In a notebook the figure appears once, wherever in the cell this is called.
    """
    scales = delayed_scales.view([recording._scale_log()], [""])
    heights = (3, 3, 2, 3, 3, 2) if scales else (3, 3, 2)
    figure = new_figure(8, 11 if scales else 6, show=True)
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    for row in range(3):
        figure.add_subplot(grid[row], sharex=figure.axes[0] if row else None).label_outer()
    _draw(figure, [series.LOSS, series.SCALE, series.RATE], [_outline_of(recording)])
    if scales:
        _draw_scales(figure, scales, [grid[3], grid[4]], key=grid[5])
        figure.axes[3].label_outer()
    return figure


def plot_run(recording: "Recording", headrooms: HeadroomLog, *, title: str) -> Figure:
    """The dashboard's picture of a run that has no dashboard."""
    return plot_outlines(
        [_outline_of(recording)], title=title, room=headroom.view([headrooms], [""])
    )


def plot_outlines(
    outlines: Sequence[Outline],
    *,
    title: str,
    room: headroom.HeadroomView | None = None,
    scales: delayed_scales.ScalesView | None = None,
) -> Figure:
    """All the panels for any number of runs, laid out as the dashboard is."""
    figure = new_figure(9, 5.2 + 2 * bool(room) + 3.6 * bool(scales))
    figure.suptitle(literal(title), x=0.01, ha="left", fontsize=11, color=LIGHT.ink)
    heights = [3] * (2 + bool(room)) + [3, 2] * bool(scales)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for place in range(len(series.PANELS)):
        figure.add_subplot(grid[place], sharex=figure.axes[0] if place else None)
    _draw(figure, series.PANELS, outlines)
    if room is not None:
        axes = figure.add_subplot(grid[2, 0], sharex=figure.axes[0])
        headroom.draw(room, axes, key=figure.add_subplot(grid[2, 1]))
        _label_steps(axes)
    if scales is not None:
        _draw_scales(figure, scales, [grid[-2, 0], grid[-2, 1]], key=grid[-1, :])
    return figure


def _draw_scales(
    figure: Figure,
    scales: delayed_scales.ScalesView,
    places: Sequence[SubplotSpec],
    *,
    key: SubplotSpec,
) -> None:
    panels = [figure.add_subplot(place, sharex=figure.axes[0]) for place in places]
    delayed_scales.draw(scales, panels, key=figure.add_subplot(key))
    for axes in panels:
        axes.set_xlabel("Step", color=LIGHT.muted, fontsize=9)


def _outline_of(recording: "Recording") -> Outline:
    standing = recording._standing()
    columns = {field: getattr(recording, field)[standing] for field in series.FIELDS}
    injected = columns["step"][recording.injected[standing]]
    return series.outline(Curve("", columns, tuple(injected.tolist())))


def _label_steps(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    place = axes.get_subplotspec()
    if place is not None and place.is_last_row():
        axes.set_xlabel("Step", color=LIGHT.muted, fontsize=9)


def _draw(figure: Figure, panels: Sequence[Panel], outlines: Sequence[Outline]) -> None:
    for axes, panel in zip(figure.axes, panels, strict=True):
        style_axes(axes, title=panel.title)
        for index, outline in enumerate(outlines):
            _draw_curve(axes, panel, outline, index, count=len(outlines))
        _fit_axis(axes, panel, np.concatenate([each.curve[panel.field] for each in outlines]))
        windows = {outline.window for outline in outlines} - {1}
        if panel.noisy and windows:
            note = f"bold: mean of {max(windows):,} steps" if len(windows) == 1 else "bold: mean"
            axes.set_title(note, loc="right", fontsize=8, color=LIGHT.muted)
        _label_steps(axes)
    if not any(len(outline.curve) for outline in outlines):
        note = "No steps yet. Record the graph first, then train it."
        first = figure.axes[0]
        first.text(0.5, 0.5, note, ha="center", color=LIGHT.muted, transform=first.transAxes)
    _add_legend(figure, panels, outlines)


def _line_style(index: int) -> dict[str, Any]:
    color = getattr(LIGHT, SERIES[index % len(SERIES)])
    return {"color": color, "linestyle": _DASHES[index % len(_DASHES)], "linewidth": 1.6}


def _mark_style(marker: str, color: str) -> dict[str, Any]:
    return {"marker": marker, "color": color, "linestyle": "none", "markersize": 5}


def _draw_curve(axes: Axes, panel: Panel, outline: Outline, index: int, *, count: int) -> None:
    steps, values = outline.curve["step"], outline.curve[panel.field]
    finite = np.isfinite(values)
    style = _line_style(index)
    if panel.noisy and outline.window > 1:
        faint = {"color": style["color"], "linewidth": 0.6, "alpha": 0.3 / count**0.5}
        axes.plot(steps[finite], values[finite], **faint)
        axes.plot(outline.means["step"], outline.means[panel.field], zorder=3, **style)
    else:
        # A scale holds until the next step changes it; one step alone is a dot.
        drawstyle = "steps-post" if panel is series.SCALE else "default"
        marker = "." if finite.sum() == 1 else ""
        axes.plot(steps[finite], values[finite], drawstyle=drawstyle, marker=marker, **style)

    color = LIGHT.alert if count == 1 else style["color"]
    if not finite.all():
        top = np.full((~finite).sum(), 0.98)
        at_top = axes.get_xaxis_transform()
        axes.plot(steps[~finite], top, transform=at_top, **_mark_style("|", color))
    if outline.ruined_at is not None:
        axes.axvline(outline.ruined_at, color=color, **_RUINED)
    if panel is series.SCALE:
        for code, kind in enumerate(series.SKIP_MEANINGS, start=1):
            if kind in outline.skip_counts:
                rows = outline.kinds == code
                mark = _mark_style(_MARKERS[kind], color)
                axes.plot(steps[rows], values[rows], label=kind, zorder=4, **mark)


def _fit_axis(axes: Axes, panel: Panel, values: np.ndarray[Any, Any]) -> None:
    if values.size and not np.isfinite(values).any():
        axes.set_yticks([])
        note = "inf or NaN at every step"
        axes.text(0.5, 0.45, note, ha="center", color=LIGHT.muted, transform=axes.transAxes)
    values = values[np.isfinite(values)]
    if not values.size or values.min() < 0 or values.max() == 0:
        return
    if panel.axis == "linear":
        axes.set_ylim(0, 1.1 * values.max())
    elif panel.axis == "log":
        axes.set_yscale("log")
        axes.set_ylim(values[values > 0].min() / 1.5, 2 * float(values.max()))
    else:
        low, high = np.floor(np.log2(values.min())) - 1, np.ceil(np.log2(values.max())) + 1
        powers = MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]).tick_values(low, high)
        axes.set_yscale("log", base=2)
        axes.set_yticks(np.exp2(powers, dtype=np.float64))
        axes.set_ylim(2.0 ** float(low), 2.0 ** float(high))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"$2^{{{np.log2(y):.0f}}}$"))
        axes.yaxis.set_minor_locator(NullLocator())


def _add_legend(figure: Figure, panels: Sequence[Panel], outlines: Sequence[Outline]) -> None:
    entries = [
        (literal(outline.curve.name), _line_style(index))
        for index, outline in enumerate(outlines)
        if outline.curve.name
    ]
    color = LIGHT.alert if len(outlines) == 1 else LIGHT.muted
    counts = sum((Counter(outline.skip_counts) for outline in outlines), Counter[str]())
    for kind, count in counts.items():
        entries.append((f"{count:,} skipped: {kind}", _mark_style(_MARKERS[kind], color)))
    for outline in outlines:
        if outline.ruined_at is not None:
            label = f"step {outline.ruined_at:,}: inf injected, not skipped"
            entries.append((label, {"color": color, **_RUINED}))
    if not all(np.isfinite(each.curve[p.field]).all() for each in outlines for p in panels):
        entries.append(("inf or NaN", _mark_style("|", color)))
    if entries:
        figure.legend(
            [Line2D([], [], **style) for _, style in entries],
            [label for label, _ in entries],
            loc="outside lower center",
            ncols=min(len(entries), 4),
            frameon=False,
            fontsize=9,
            labelcolor=LIGHT.ink,
        )
