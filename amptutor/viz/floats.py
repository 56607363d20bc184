"""One number in several formats: the words and the picture. The live explorer uses these words."""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from amptutor.formats.dtypes import float32
from amptutor.formats.floats import Float, Rounding
from amptutor.support.tables import counted
from amptutor.viz.figures import literal, new_figure
from amptutor.viz.numbers import decimal, power_of_two
from amptutor.viz.theme import LIGHT

FIELD_COLORS = {"sign": "purple", "exponent": "orange", "fraction": "blue"}
# The fields of all formats start in the same columns, to show what each half format gives up.
_FIRST_COLUMNS = (0, 1.4, 9.8)
_OUTCOMES = {
    "nan": "Not a number: an exponent of all ones, and a fraction that is not zero.",
    "exact": "Exact.",
    "overflow": "Overflow: too large for this format.",
    "underflow": "Underflow: flushed to zero.",
    "no code": "This format has no code for that.",
    "saturated": "Saturated: a recipe clips what is too large to the largest number.",
    "raised": "Too small: this format has no zero, so it takes its smallest number.",
    "tie": "A tie, which goes to the neighbor whose last bit is 0. Relative error {error}.",
    "rounded": "Rounded. Relative error {error}.",
}


@dataclass(frozen=True)
class Description:
    """What to show of one format. On the number line, the neighbors are at 0 and 1."""

    name: str
    fields: dict[str, str]
    stored: str
    formula: str
    sentence: str
    is_lost: bool
    ticks: list[tuple[float, str]]  # The neighbor below, the stored value, and the one above.
    stored_at: float | None
    wanted_at: float | None  # None if it is far off the line.
    gaps: list[tuple[float, str]]


def describe(rounding: Rounding) -> Description:
    stored, outcome = rounding.stored, rounding.outcome
    sentence = _sentence(rounding)
    if stored.is_subnormal:
        digits = len(stored.fields[2].lstrip("0"))
        sentence += (
            f" Subnormal: {digits} of {stored.fraction_width + 1} significant bits are left."
        )
    around = [n for n in (stored.neighbor(-1), stored, stored.neighbor(1)) if n is not None]

    def at(place: float) -> float:
        return (place - around[0].place) / (around[-1].place - around[0].place)

    on_line = [] if outcome in ("nan", "no code") else around
    is_near = bool(on_line) and around[0].place <= rounding.wanted <= around[-1].place
    return Description(
        name=str(stored.dtype),
        fields=dict(zip(FIELD_COLORS, stored.fields, strict=True)),
        stored=decimal(stored.value),
        formula=_formula(stored),
        sentence=sentence,
        is_lost=outcome in ("overflow", "underflow", "no code", "saturated", "raised"),
        ticks=[(at(number.place), decimal(number.value, 10)) for number in on_line],
        stored_at=at(stored.place) if on_line else None,
        wanted_at=at(float(rounding.wanted)) if is_near else None,
        gaps=[(at(place), label) for place, label in _gaps(on_line)],
    )


def _sentence(rounding: Rounding) -> str:
    if (once := rounding.rounded_once) is not None:
        between = Float.nearest(rounding.wanted, float32)
        return (
            f"Rounded twice, as under AMP: float32 makes it {decimal(between.value, 8)}, a tie. "
            f"Rounding once would give {decimal(once.value, 8)}."
        )
    outcome, format = rounding.outcome, rounding.stored.format
    if outcome == "nan" and format.specials == "nan":
        return "Not a number. It has only the code of all ones, and there is no inf."
    if outcome == "no code" and format.is_scale:
        return f"{_OUTCOMES[outcome]} It holds only scales: powers of two, with no sign."
    if outcome == "no code":
        return f"{_OUTCOMES[outcome]} A recipe here hands it on, so that a loss scaler sees it."
    if outcome not in ("tie", "rounded"):
        return _OUTCOMES[outcome]
    if outcome == "tie" and not format.fraction_bits:
        return "A tie, which goes to the larger power of two. Relative error 0.33."
    # The error of 1 + 1e-400 is below the range of a float.
    error = Context(prec=2).divide(*rounding.relative_error.as_integer_ratio())
    return _OUTCOMES[rounding.outcome].format(error=f"{float(error) or error.normalize():.2g}")


def _gaps(numbers: Sequence[Float]) -> list[tuple[float, str]]:
    """Places and labels: one for equal gaps, and two short ones at a power of two."""
    middles: defaultdict[float, list[float]] = defaultdict(list)
    for low, high in itertools.pairwise(numbers):
        if math.isfinite(size := high.value - low.value):
            middles[size].append((low.value + high.value) / 2)

    def label(size: float) -> str:
        if 1 <= size <= 1024:
            return f"gap {size:g}"
        power = f"gap {power_of_two(round(math.log2(size)))}"
        return f"{power} ≈ {size:.2g}" if len(middles) == 1 else power

    return [(sum(places) / len(places), label(size)) for size, places in middles.items()]


def _formula(number: Float) -> str:
    if not math.isfinite(number.value) or number.value == 0:
        return ""
    significand, exponent = number.factors
    return f"= {decimal(math.copysign(significand, number.value), 11)} × {power_of_two(exponent)}"


def plot_floats(text: str, roundings: Sequence[Rounding]) -> Figure:
    """For each format the bits, the stored value, and a number line with its neighbors."""
    figure = new_figure(9, 0.6 + 1.25 * len(roundings))
    figure.suptitle(literal(f"{text} in each format"), x=0.01, ha="left", color=LIGHT.ink)
    grid = figure.subplots(len(roundings), 2, width_ratios=(7, 4), squeeze=False)
    for (left, right), rounding in zip(grid, roundings, strict=True):
        description = describe(rounding)
        _draw_bits(left, description)
        _draw_line(right, description)
    return figure


def _draw_bits(axes: Axes, shown: Description) -> None:
    axes.set(xlim=(0, 33), ylim=(-2.2, 2.6))
    axes.set_axis_off()
    axes.text(0, 1.5, shown.name, fontsize=10, fontweight="bold", color=LIGHT.ink)
    axes.text(4.8, 1.5, f"{shown.stored}  {shown.formula}", fontsize=10, color=LIGHT.ink)
    for start, (field, digits) in zip(_FIRST_COLUMNS, shown.fields.items(), strict=True):
        if not digits:
            continue
        color = getattr(LIGHT, FIELD_COLORS[field])
        for column, digit in enumerate(digits):
            alpha = 0.55 if digit == "1" else 0.15
            axes.add_patch(Rectangle((start + column, 0), 0.92, 1, facecolor=color, alpha=alpha))
            axes.text(start + column + 0.46, 0.45, digit, ha="center", va="center", fontsize=9)
        label = "±" if field == "sign" else f"{field}: {counted(len(digits), 'bit')}"
        axes.text(start + 0.1, -0.2, label, va="top", fontsize=7, color=LIGHT.muted)
    color = LIGHT.alert if shown.is_lost else LIGHT.ink
    sentence = textwrap.fill(shown.sentence, width=90)
    axes.text(0, -1.05, sentence, va="top", fontsize=8.5, color=color, in_layout=False)


def _draw_line(axes: Axes, shown: Description) -> None:
    axes.set(xlim=(-0.25, 1.25), ylim=(-2.7, 2.1))
    axes.set_axis_off()
    if shown.stored_at is None:
        return
    axes.plot([-0.05, 1.05], [0, 0], color=LIGHT.border, linewidth=1)
    for place, label in shown.ticks:
        axes.plot([place, place], [-0.25, 0.25], color=LIGHT.muted, linewidth=1)
        is_stored = place == shown.stored_at
        color, height = (LIGHT.blue, -1.55) if is_stored else (LIGHT.muted, -0.9)
        label = f"stored: {label}" if is_stored else label
        axes.text(place, height, label, ha="center", fontsize=8, color=color)
    for place, label in shown.gaps:
        axes.text(place, 0.6, label, ha="center", fontsize=7, color=LIGHT.muted)
    axes.plot(shown.stored_at, 0, "o", color=LIGHT.blue, markersize=6)
    if shown.wanted_at is not None:
        axes.plot(shown.wanted_at, 0.3, "v", color=LIGHT.alert, markersize=6)
        axes.text(shown.wanted_at, 1.25, "your number", ha="center", fontsize=8, color=LIGHT.alert)
