"""A quantized operand as three maps and a few sentences. The live explorer shows the same."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from amptutor.amp.recipes.recipe import OPERANDS
from amptutor.formats.dtypes import HostArray
from amptutor.observe.blocks import LayerOperand, Losses, QuantizedOperand
from amptutor.viz import quantizers
from amptutor.viz.figures import literal, new_figure
from amptutor.viz.numbers import power_of_two, share
from amptutor.viz.theme import LIGHT

WINDOW = (64, 128)  # The most rows and columns that a map shows at once.
COLUMNS = ("recipe", "stored as", "bits", "flushed", "clipped", "error", "outlier")
SHADES = 16  # A cell's level is 0 for blank, 1 to SHADES for a shade, or one of these:
FLUSHED, CLIPPED, NONFINITE = range(SHADES + 1, SHADES + 4)
MARKS = {
    FLUSHED: ("flushed to 0", "purple"),
    CLIPPED: ("clipped", "alert"),
    NONFINITE: ("inf or NaN", "ink"),
}
_DARKEST_ERROR = 0.5
_MOST_LABELS = (16, 6)  # Down and across: with more blocks, their scales would not fit into them.

_SIDES = {
    "input": ("batch", "in_features"),
    "weight": ("out_features", "in_features"),
    "grad_output": ("batch", "out_features"),
}


class Window(NamedTuple):
    rows: slice
    columns: slice

    @staticmethod
    def at(corner: tuple[int, int], shape: tuple[int, ...]) -> "Window":
        starts = [
            max(min(at, n - size), 0) for at, n, size in zip(corner, shape, WINDOW, strict=True)
        ]
        ends = [min(at + size, n) for at, n, size in zip(starts, shape, WINDOW, strict=True)]
        return Window(*map(slice, starts, ends))


@dataclass(frozen=True)
class HeatMap:
    title: str
    color: str
    levels: HostArray
    ends: tuple[str, str]  # what the lightest and the darkest shade stand for
    marks: tuple[int, ...] = ()  # for the legend
    labels: tuple[tuple[float, float, str], ...] = ()  # row and column in the window, and the text


def number(value: float) -> str:
    if 999.5 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _percent(error: float) -> str:
    return f"{number(100 * error)}%" if error >= 0.1 else f"{100 * error:.2g}%"


def scale_text(scale: float) -> str:
    fraction, exponent = math.frexp(scale)
    return "×" + (power_of_two(exponent - 1) if fraction == 0.5 else number(scale))


def _shades(position: HostArray) -> HostArray:
    """From 0 for the lightest to 1 for the darkest."""
    levels: HostArray = 1 + np.rint(np.clip(position, 0, 1) * (SHADES - 1))
    return levels.astype(np.uint8)


def _magnitudes(shown: QuantizedOperand, window: Window) -> HeatMap:
    """The shades are fitted without the outlier, so adding one changes no other cell."""
    others = np.abs((shown.values if shown.is_rotated else shown.operand.matrix).astype(np.float64))
    others = others[np.isfinite(others) & (others > 0)]
    high = float(others.max()) if others.size else 1.0
    low = min(float(np.quantile(others, 0.05)) if others.size else high, high / 16)
    values = np.abs(shown.values[window].astype(np.float64))
    regular = np.isfinite(values) & (values > 0)
    levels = _shades(np.log(np.where(regular, values, low) / low) / math.log(high / low)) * regular
    levels[~np.isfinite(values)] = NONFINITE
    title = "Magnitudes" + ", after the Hadamard rotation" * shown.is_rotated
    marks = (NONFINITE,) * bool((levels == NONFINITE).any())
    return HeatMap(title, "blue", levels, (number(low), number(high)), marks)


def edges(part: slice, size: int) -> list[int]:
    """Where blocks begin and end, counted from the start of the window."""
    inner = range(size - part.start % size, part.stop - part.start, size)
    return [0, *inner, part.stop - part.start]


def blocks_in(shown: QuantizedOperand, window: Window) -> Window:
    parts = zip(window, shown.block, strict=True)
    return Window(*(slice(p.start // size, (p.stop - 1) // size + 1) for p, size in parts))


def _scales(shown: QuantizedOperand, window: Window) -> HeatMap:
    """A block with a larger amax gets a smaller scale, and a darker shade."""
    # The scale of a block of zeros means nothing, and is far from all others.
    used = shown.scales[shown.amaxes > 0] if shown.amaxes.any() else shown.scales
    high, low = float(used.max()), float(used.min())
    blocks = blocks_in(shown, window)
    scales, is_used = shown.scales[blocks].astype(np.float64), shown.amaxes[blocks] > 0
    position = np.log2(high / scales) / math.log2(high / low) if high > low else scales * 0
    down, across = map(np.array, map(edges, window, shown.block))
    levels = (_shades(0.1 + 0.9 * position) * is_used).repeat(np.diff(down), 0)
    labels = []
    if scales.shape[0] <= _MOST_LABELS[0] and scales.shape[1] <= _MOST_LABELS[1]:
        fits = np.outer(
            np.diff(down) * _MOST_LABELS[0] >= down[-1],
            np.diff(across) * _MOST_LABELS[1] >= across[-1],
        )
        labels = [
            (
                float(down[i : i + 2].mean()),
                float(across[j : j + 2].mean()),
                scale_text(scales[i, j]),
            )
            for i, j in np.argwhere(fits & is_used)
        ]
    count = shown.scales.size
    title = "One scale for all" if count == 1 else f"The scales of {count:,} blocks"
    if shown.quantizer is None or shown.quantizer.scale is None:
        title = "No scale"
    ends = (scale_text(high), scale_text(low)) if high > low else ("", "")
    return HeatMap(title, "green", levels.repeat(np.diff(across), 1), ends, labels=tuple(labels))


def _losses(shown: QuantizedOperand, window: Window) -> HeatMap:
    values, quantized = (
        each[window].astype(np.float64) for each in (shown.values, shown.quantized)
    )
    regular = np.isfinite(values) & (values != 0)
    errors = np.abs(np.divide(quantized, values, out=np.ones_like(values), where=regular) - 1)
    levels = _shades(errors / _DARKEST_ERROR) * (errors > 0)
    levels[shown.flushed[window]], levels[shown.clipped[window]] = FLUSHED, CLIPPED
    ends = ("rounded by 0%", f"{_DARKEST_ERROR:.0%}")
    return HeatMap("What is lost", "gray", levels, ends, (FLUSHED, CLIPPED))


def maps(shown: QuantizedOperand, window: Window) -> list[HeatMap]:
    return [_magnitudes(shown, window), _scales(shown, window), _losses(shown, window)]


def sides(operand: LayerOperand) -> tuple[str, str]:
    """What the rows and the columns are."""
    return _SIDES[OPERANDS[operand.name].tensor] if operand.layer else ("rows", "columns")


def operand_label(name: str) -> str:
    matmul, tensor, _ = OPERANDS[name]
    return f"{tensor}, for {'the output' if matmul == 'output' else matmul}"


def table(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """With its header. The last column is what the outlier is read back as, if there is one."""
    whole = [COLUMNS, *rows]
    return whole if whole[-1][-1] else [row[:-1] for row in whole]


def table_row(name: str, shown: QuantizedOperand) -> tuple[str, ...]:
    quantizer, bits, lost = shown.quantizer, shown.bits_per_value, shown.losses()
    return (
        name,
        quantizers.short_name(quantizer) if quantizer else "as it is",
        "" if bits is None else f"{round(bits, 2):g}",
        share(lost.flushed, lost.total),
        share(lost.clipped, lost.total),
        _percent(shown.error),
        number(float(shown.read_back[shown.peak])) if shown.outlier else "",
    )


def explanation(shown: QuantizedOperand) -> str:
    """How the recipe stores this operand."""
    operand, quantizer = shown.operand, shown.quantizer
    if quantizer is None:
        return "This recipe leaves this operand as it is."
    sentences = [quantizers.explanation(quantizer, operand.name)]
    if quantizer.scale == "delayed":
        whose = (
            "The graph's history has"
            if shown.has_own_history
            else "Earlier steps are taken to have been like this one, with"
        )
        sentences.append(f"{whose} an amax of {number(shown.earlier_amax)}.")
    if shown.is_rotated:
        sentences.append("Each 16 rows are first rotated, which spreads an outlier over them.")
    if operand.loss_scale != 1:
        sentences.append(f"The gradient includes the loss scale of {number(operand.loss_scale)}.")
    return " ".join(sentences)


def _harm(lost: Losses) -> str:
    parts = {"flushed to zero": lost.flushed, "clipped": lost.clipped}
    found = [f"{share(count, lost.total)} are {word}" for word, count in parts.items() if count]
    return " and ".join(found) or "none is flushed or clipped"


def verdict(shown: QuantizedOperand) -> str:
    """Who pays: the values in one block with the outlier, or all of them."""
    everywhere = shown.losses()
    if not everywhere.total:
        return "There is no finite value but zero here, so nothing can be lost."
    if shown.outlier is not None and shown.is_rotated:
        # Its neighbors are then not flushed, but may vanish in the rounding of the larger sums.
        return (
            f"The outlier of {number(shown.outlier.value)} is spread over 16 rows. Rotated back, "
            f"the values that it was mixed with have an error of {_percent(shown.error_of_mixed)}. "
            f"Of all {everywhere.total:,} rotated values, {_harm(everywhere)}."
        )
    if shown.outlier is not None:
        fate = ""
        if shown.clipped[shown.peak]:
            fate = f" is clipped to {number(float(shown.quantized[shown.peak]))}. It"
        subject = f"The outlier of {number(shown.outlier.value)}{fate}"
    else:
        subject = f"The largest value, {number(float(shown.values[shown.peak]))},"
    if shown.quantizer is None or shown.quantizer.scale in (None, "delayed"):
        first = f"{subject} sets no scale. Of the {everywhere.total:,} nonzero values"
        return f"{first}{' beside it' * bool(shown.outlier)}, {_harm(everywhere)}."
    near = shown.losses(shown.peak_block)
    far = Losses(*(whole - part for whole, part in zip(everywhere, near, strict=True)))
    if not far.total:
        return f"{subject} sets the scale for {near.total:,} nonzero values: {_harm(near)}."
    values = "nonzero value" + "s" * (near.total != 1)
    return (
        f"{subject} sets the scale for the {near.total:,} {values} in its block: {_harm(near)}. "
        f"Of the {far.total:,} in other blocks, {_harm(far)}."
    )


def plot_blocks(
    title: str,
    shown: QuantizedOperand,
    window: Window,
    rows: list[tuple[str, ...]],
    chosen: str,
) -> Figure:
    """The three maps of the chosen recipe, and a table of all."""
    figure = new_figure(9, 6.2)
    lines = (textwrap.fill(text, 140) for text in (title, explanation(shown), verdict(shown)))
    figure.suptitle(literal("\n".join(lines)), x=0.01, ha="left", fontsize=8.5, color=LIGHT.ink)
    *panels, listing = figure.subplots(2, 2).flat
    for axes, each in zip(panels, maps(shown, window), strict=True):
        _draw_map(axes, each, shown, window)
    listing.set_axis_off()
    for index, cells in enumerate(rows):
        style = {"color": LIGHT.blue, "weight": "bold"} if cells[0] == chosen else {}
        for x, cell in zip((-0.08, 0.17, 0.51, 0.63, 0.75, 0.88, 1), cells, strict=False):
            listing.text(
                x,
                1 - (index + 0.5) / len(rows),
                cell,
                {"color": LIGHT.ink if index else LIGHT.muted, "size": 7.5} | style,
                in_layout=False,
                ha="left" if x < 0.5 else "right",
            )
    return figure


def _draw_map(axes: Axes, shades: HeatMap, shown: QuantizedOperand, window: Window) -> None:
    colors = np.zeros((NONFINITE + 1, 4))
    colors[:, :3], colors[: SHADES + 1, 3] = (
        to_rgb(getattr(LIGHT, shades.color)),
        np.linspace(0, 1, SHADES + 1),
    )
    for level, (_, color) in MARKS.items():
        colors[level] = (*to_rgb(getattr(LIGHT, color)), 1)
    rows, columns = window
    extent = (columns.start, columns.stop, rows.stop, rows.start)
    axes.imshow(colors[shades.levels], extent=extent, aspect="auto", interpolation="nearest")
    down, across = (
        np.add(edges(p, size), p.start) for p, size in zip(window, shown.block, strict=True)
    )
    for draw, places, span in ((axes.hlines, down, columns), (axes.vlines, across, rows)):
        alpha = 0.15 if len(places) > 33 else 0.6  # Many full lines would hide the values.
        draw(places, span.start, span.stop, color=LIGHT.ink, linewidth=0.5, alpha=alpha)
    for row, column, label in shades.labels:
        axes.text(columns.start + column, rows.start + row, label, ha="center", va="center", size=8)
    if (
        (at := shown.outlier)
        and rows.start <= at.row < rows.stop
        and columns.start <= at.column < columns.stop
    ):
        axes.plot(at.column + 0.5, at.row + 0.5, "o", mfc="none", mec=LIGHT.ink, clip_on=False)
    legend = [
        Patch(color=tuple(colors[level]), label=end)
        for level, end in zip((2, SHADES), shades.ends, strict=True)
        if end
    ]
    legend += [Patch(color=tuple(colors[level]), label=MARKS[level][0]) for level in shades.marks]
    place: dict[str, Any] = {
        "loc": "lower left",
        "bbox_to_anchor": (0, 1),
        "borderaxespad": 0,
        "columnspacing": 1,
    }
    axes.legend(handles=legend, ncols=4, frameon=False, fontsize=7, handlelength=1, **place)
    axes.set_title(shades.title, loc="left", pad=16, size=9, weight="bold", color=LIGHT.ink)
    for axis, side in zip((axes.yaxis, axes.xaxis), sides(shown.operand), strict=True):
        axis.set_label_text(side, size=8, color=LIGHT.muted)
    axes.locator_params(integer=True)
    axes.tick_params(color=LIGHT.border, labelcolor=LIGHT.muted, labelsize=7)
    axes.spines[:].set_color(LIGHT.border)
