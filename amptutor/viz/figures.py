"""Matplotlib figures in the project's style, which show up exactly once in a notebook.

A pyplot figure that is also a cell's value appears twice, and one made without pyplot does not
appear at all unless it is the cell's value. Ours remember whether they have been shown.
"""

import io
import sys
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from amptutor.viz.notebook import after_this_cell, notebook_shell
from amptutor.viz.theme import LIGHT

_CSS_PIXELS_PER_INCH = 96
_PNG_DOTS_PER_INCH = 144  # Sharp on dense screens, and small enough to keep in a notebook.


class _ShownOnce(Figure):
    _shown = False

    def _ipython_display_(self) -> None:
        from IPython import display

        self._shown = True
        size = {"width": display_width(self)}
        bundle = {"text/plain": repr(self), "image/png": to_png(self)}
        display.display(bundle, raw=True, metadata={"image/png": size})

    def _show_unless_shown(self) -> None:
        if not self._shown:
            self._ipython_display_()


def new_figure(width: float, height: float, *, show: bool = False) -> Figure:
    """An empty figure, sized in inches, that needs no screen.

    With `show`, it appears when the running cell ends, unless it has appeared by then; in a
    script that uses pyplot, `plt.show()` shows it.
    """
    options: dict[str, Any] = {
        "figsize": (width, height),
        "dpi": _PNG_DOTS_PER_INCH,
        "facecolor": LIGHT.paper,
        "layout": "constrained",
    }
    pyplot = sys.modules.get("matplotlib.pyplot")
    if show and pyplot and notebook_shell() is None:
        managed: Figure = pyplot.figure(**options)
        return managed
    figure = _ShownOnce(**options)
    if show:
        after_this_cell(figure._show_unless_shown)
    return figure


def style_axes(axes: Axes, *, title: str) -> None:
    """Give a panel its title, a faint grid and no box."""
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=LIGHT.ink)
    axes.set_facecolor(LIGHT.paper)
    axes.grid(color=LIGHT.grid, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(LIGHT.border)
    axes.tick_params(which="both", color=LIGHT.border, labelcolor=LIGHT.muted, labelsize=9)


def literal(text: str) -> str:
    """A user's text, escaped so that matplotlib does not read a formula into it."""
    return text.replace("$", r"\$")


def to_png(figure: Figure) -> bytes:
    """The figure as the bytes of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_PNG_DOTS_PER_INCH)
    return buffer.getvalue()


def display_width(figure: Figure) -> int:
    """The width in CSS pixels at which the figure's text has its intended size."""
    return round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
