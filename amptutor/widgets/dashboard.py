"""Live training curves.

Python keeps every step, and a few times a second sends the browser an outline of them, whose size
does not grow with the run. The browser does the drawing, so training does not wait for it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import anywidget
import numpy as np
import traitlets
from numpy.typing import NDArray

from amptutor.observe.events import StepEvent
from amptutor.observe.sources import StepSource, source_of
from amptutor.support.checks import check_number
from amptutor.viz import series
from amptutor.viz.curves import plot_outlines
from amptutor.viz.figures import display_width, to_png
from amptutor.viz.notebook import after_each_cell, notebook_shell
from amptutor.viz.theme import SERIES
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.frame_budget import FrameBudget
from amptutor.widgets.history import History
from amptutor.widgets.trainer import Trainer, why_clicks_cannot_arrive


class TrainingDashboard(StaticPicture, anywidget.AnyWidget):
    """Loss, loss scale, gradient norm and learning rate of one graph, or of several overlaid.

    Display it, then train in any way: it follows each call of its graphs. To get buttons as well,
    let it do the training, with `await dashboard.train(batches)`.

    `names` labels the graphs in the legend; by default each is named for its precision.
    """

    _esm = script("dom.js", "axes.js", "chart.js", "dashboard.js")
    _css = stylesheet("dashboard.css")

    _legend = traitlets.Dict(
        {"panels": [asdict(panel) for panel in series.PANELS], "skips": series.SKIP_MEANINGS}
    ).tag(sync=True)
    _frame = traitlets.Dict().tag(sync=True)

    def __init__(self, *graphs: object, names: Sequence[str] | None = None) -> None:
        self._stop_following: list[Callable[[], None]] = []
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        self._sources = _sources(graphs)
        self._histories = [History(name) for name in _names(self._sources, names)]
        self._trainer: Trainer | None = None
        self._outcome = "following"
        self._frames = FrameBudget()
        self._picture_is_stale = False
        super().__init__(_frame=self._make_frame())
        self.on_msg(self._on_message)
        for source, history in zip(self._sources, self._histories, strict=True):
            handle = source.register_step_hook(partial(self._on_step, history))
            self._stop_following.append(handle.remove)
        self._stop_following.append(after_each_cell(self._complete))

    async def train(
        self, batches: Iterable[Any], *, paused: bool = False, steps_per_second: float | None = None
    ) -> None:
        """Call each graph with each batch, under the control of the dashboard's buttons.

        A batch is a tuple of a graph's arguments. This returns when the batches run out or Stop is
        pressed. A small model is done before anyone can click: start it `paused`, or slow it down
        to `steps_per_second`.

        Reset puts the graphs back as they were at this call and starts `batches` again; an
        iterator, which cannot start again, goes on from where it is.
        """
        if self._trainer is not None:
            raise RuntimeError("This dashboard is already training. Press Stop first.")
        if not self._stop_following:
            raise RuntimeError("This dashboard is closed. Make a new one to train.")
        if not isinstance(batches, Iterable):
            raise TypeError(
                f"train needs batches to loop over, got {type(batches).__name__}. "
                "From a dataset, take dataset.batches(batch_size=32, steps=1000)."
            )
        if steps_per_second is not None:
            check_number("steps_per_second", steps_per_second, above=0)
        self._trainer = trainer = Trainer(
            [source.trainable() for source in self._sources],
            self._histories,
            batches,
            paused=paused and why_clicks_cannot_arrive() is None,  # Or nobody could resume it.
            steps_per_second=steps_per_second,
            on_change=self._send_frame,
        )
        outcome = "interrupted"
        try:
            if not self._displays and notebook_shell() is not None:
                self._ipython_display_()  # Or there would be no buttons to press.
            await trainer.run()
            outcome = trainer.state
        finally:
            self._trainer = None
            self._picture_is_stale = True
            try:
                self._flush()
            finally:
                self._outcome = outcome
                self._send_frame()

    def close(self) -> None:
        """Stop following the graphs, and take the dashboard off the page."""
        while self._stop_following:
            self._stop_following.pop()()
        self._on_message(self, {"command": "stop"}, [])
        super().close()

    def _on_message(self, widget: object, content: dict[str, Any], buffers: object) -> None:
        trainer = getattr(self, "_trainer", None)
        if trainer is not None:
            trainer.ask(content["command"])

    def _on_step(self, history: History, event: StepEvent) -> None:
        history.add(event)
        self._picture_is_stale = True
        self._outcome = "following"
        if self._frames.is_due():
            self._send_frame()

    def _flush(self) -> None:
        for source in self._sources:
            source.flush()

    def _complete(self) -> None:
        """Show the steps since the last frame, and those that a GPU has yet to report."""
        try:
            self._flush()
        finally:
            if self._picture_is_stale:
                self._picture_is_stale = False
                self._send_frame()
                self._refresh_picture()

    def _send_frame(self) -> None:
        with self._frames.spending():
            self._frame = self._make_frame()

    def _make_frame(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": trainer.state if trainer else self._outcome,
            "overflowWanted": trainer is not None and trainer.overflow_wanted,
            "deafBecause": why_clicks_cannot_arrive() if trainer else None,
            "device": self._devices(),
            "curves": [
                _encode(outline, SERIES[index % len(SERIES)])
                for index, outline in enumerate(self._outlines())
            ],
        }

    def _outlines(self) -> list[series.Outline]:
        return [series.outline(history.curve()) for history in self._histories]

    def _devices(self) -> str:
        return " and ".join(dict.fromkeys(source.device for source in self._sources))

    def _picture(self) -> bytes | None:
        outlines = self._outlines()
        if not any(len(outline.curve) for outline in outlines):
            return None
        figure = plot_outlines(outlines, title=f"Training on {self._devices()}")
        self._picture_width = display_width(figure)
        return to_png(figure)


def _encode(outline: series.Outline, color: str) -> dict[str, Any]:
    """An outline for the browser. Numbers travel as bytes, since JSON has no inf and no NaN."""

    def packed(columns: dict[str, NDArray[Any]]) -> dict[str, bytes]:
        return {field: np.asarray(column, "<f8").tobytes() for field, column in columns.items()}

    drawn = ["step", "updates", *(panel.field for panel in series.PANELS)]
    return {
        "name": outline.curve.name,
        "color": color,
        "rows": packed({"kind": outline.kinds} | {field: outline.curve[field] for field in drawn}),
        "means": packed(outline.means),
        "window": outline.window,
        "skipCounts": outline.skip_counts,
    }


def _sources(graphs: Sequence[object]) -> list[StepSource]:
    if not graphs:
        raise TypeError("TrainingDashboard needs a graph to follow: TrainingDashboard(graph).")
    refusal = (
        "TrainingDashboard follows nn.Graph objects, got {}. "
        "Pass each training graph as an argument: TrainingDashboard(first, second)."
    )
    sources = [source_of(graph, refusal) for graph in graphs]
    for source in sources:
        source.check_trains()
    if len(set(map(id, graphs))) < len(graphs):
        raise ValueError("The same graph was given twice. Make a graph and a model for each curve.")
    return sources


def _names(graphs: Sequence[StepSource], names: Sequence[str] | None) -> list[str]:
    if names is None:
        names = [graph.precision for graph in graphs]
    elif isinstance(names, str) or len(names) != len(graphs):
        raise ValueError(f"names must be a list of {len(graphs)}, one per graph; got {names!r}.")
    repeated = Counter(names)
    return [
        f"{name} (graph {number})" if repeated[name] > 1 else str(name)
        for number, name in enumerate(names, start=1)
    ]
