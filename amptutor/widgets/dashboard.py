"""Live training curves.

Python keeps every step, and a few times a second sends the browser an outline of them, whose size
does not grow with the run. The browser does the drawing, so training does not wait for it.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import anywidget
import traitlets

from amptutor.observe.delayed_scales import DelayedScales
from amptutor.observe.events import StepEvent
from amptutor.observe.sources import StepSource, source_of
from amptutor.support.checks import check_flag, check_number
from amptutor.viz import delayed_scales, series
from amptutor.viz import headroom as headroom_panel
from amptutor.viz.curves import plot_outlines
from amptutor.viz.figures import display_width, to_png
from amptutor.viz.notebook import (
    after_each_cell,
    after_this_cell,
    notebook_shell,
    without_traceback,
)
from amptutor.viz.theme import SERIES
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.dashboard_frames import (
    encode_curve,
    encode_headroom,
    encode_legend,
    encode_scales,
)
from amptutor.widgets.frame_budget import FrameBudget
from amptutor.widgets.history import History
from amptutor.widgets.saving.replies import Saved, on_trial
from amptutor.widgets.trainer import Trainer, why_clicks_cannot_arrive

_REPLAY_FRAMES = 40


class TrainingDashboard(StaticPicture, anywidget.AnyWidget):
    """Loss, loss scale, gradient norm, learning rate and headroom of one run, or of several.

    Display it, then train in any way: it follows each call of its graphs. To get buttons as well,
    let it do the training, with `await dashboard.train(batches)`.

    `names` labels the graphs in the legend; by default each is named for its precision. For
    `headroom`, a half-precision graph compiles a second step, which measures some of the calls.
    Under delayed scaling there are two more panels, for each tensor's amax and scale.
    """

    _esm = script(
        "dom.js", "axes.js", "chart.js", "headroom.js", "delayed_scales.js", "dashboard.js"
    )
    _css = stylesheet("dashboard.css")

    _legend = traitlets.Dict().tag(sync=True)
    _frame = traitlets.Dict().tag(sync=True)

    def __init__(
        self, *graphs: object, names: Sequence[str] | None = None, headroom: bool = True
    ) -> None:
        self._stop_following: list[Callable[[], None]] = []
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        self._sources = _sources(graphs)
        self._given_names = _checked_names(names, len(graphs))
        check_flag("headroom", headroom)
        self._histories = [_history_so_far(source, headroom) for source in self._sources]
        self._is_shown_by_user = False
        self._last_shown_in: int | None = None  # The cell's execution count.
        self._trainer: Trainer | None = None
        self._outcome = "following"
        self._frames = FrameBudget()
        self._picture_is_stale = False
        super().__init__(_legend=encode_legend(self._sources), _frame=self._make_frame())
        self.on_msg(self._on_message)
        for source, history in zip(self._sources, self._histories, strict=True):
            handles = [
                source.register_step_hook(partial(self._on_step, history)),
                source.register_reset_hook(partial(self._on_reset, history)),
                source.register_delayed_scale_hook(partial(self._on_scales, history)),
            ]
            if headroom:
                handles.append(source.register_headroom_hook(partial(self._on_headroom, history)))
            self._stop_following += [handle.remove for handle in handles]
        self._stop_following.append(after_each_cell(self._complete))

    async def train(
        self, batches: Iterable[Any], *, paused: bool = False, steps_per_second: float | None = None
    ) -> None:
        """Call each graph with each batch, under the control of the dashboard's buttons.

        A batch is a tuple of a graph's arguments. This returns when the batches run out or Stop is
        pressed. A small model is done before anyone can click: start it `paused`, or slow it down
        to `steps_per_second`.

        Reset puts the graphs and their recordings back as they were at this call and starts
        `batches` again; an iterator, which cannot start again, goes on from where it is.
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
            batches,
            paused=paused and why_clicks_cannot_arrive() is None,  # Or nobody could resume it.
            steps_per_second=steps_per_second,
            on_change=self._send_frame,
            on_unseen=self._show_in_this_cell,  # Its output may have been cleared.
        )
        outcome = "interrupted"
        try:
            if not self._is_shown_by_user:
                self._show_in_this_cell()  # Or there would be no buttons to press.
            await trainer.run()
            outcome = trainer.state
        except (asyncio.CancelledError, KeyboardInterrupt) as interrupt:
            without_traceback(interrupt, "Training was interrupted. The steps so far are kept.")
            raise
        finally:
            self._trainer = None
            self._picture_is_stale = True
            try:
                self._flush()
            finally:
                self._outcome = outcome
                self._send_frame()

    def close(self) -> None:
        """Stop following the graphs, and leave only the dashboard's picture on the page."""
        if self._stop_following and self._displays:
            after_this_cell(self._complete)
        while self._stop_following:
            self._stop_following.pop()()
        self._on_message(self, {"command": "stop"}, [])
        super().close()

    def _ipython_display_(self) -> None:
        self._is_shown_by_user = True
        self._last_shown_in = getattr(notebook_shell(), "execution_count", None)
        super()._ipython_display_()

    def _show_in_this_cell(self) -> None:
        """What an earlier `train` displayed does not count: running a cell again clears it."""
        shell = notebook_shell()
        if shell is not None and self._last_shown_in != shell.execution_count:
            self._last_shown_in = shell.execution_count
            super()._ipython_display_()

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

    def _on_headroom(self, history: History, step: int, headrooms: Mapping[str, float]) -> None:
        history.headroom.add(step, headrooms)
        self._picture_is_stale = True

    def _on_scales(self, history: History, step: int, sample: DelayedScales) -> None:
        history.scales.add(step, sample)
        self._picture_is_stale = True

    def _on_reset(self, history: History, step: int) -> None:
        history.forget_from(step)
        self._picture_is_stale = True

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
        trainer, room, scales = self._trainer, self._headroom(), self._scales()
        return {
            "state": trainer.state if trainer else self._outcome,
            "overflowWanted": trainer is not None and trainer.overflow_wanted,
            "injectable": trainer.injectable if trainer else [],
            "deafBecause": why_clicks_cannot_arrive() if trainer else None,
            "device": self._devices(),
            "curves": [
                encode_curve(outline, SERIES[index % len(SERIES)])
                for index, outline in enumerate(self._outlines())
            ],
            "headroom": room and encode_headroom(room),
            "delayedScales": scales and encode_scales(scales),
        }

    def _outlines(self) -> list[series.Outline]:
        pairs = zip(self._histories, self._names(), strict=True)
        return [series.outline(history.curve(name)) for history, name in pairs]

    def _headroom(self) -> headroom_panel.HeadroomView | None:
        return headroom_panel.view([history.headroom for history in self._histories], self._names())

    def _scales(self) -> delayed_scales.ScalesView | None:
        return delayed_scales.view([history.scales for history in self._histories], self._names())

    def _names(self) -> list[str]:
        # Asked anew each time: a PyTorch run's precision is not known before its first step.
        names = self._given_names or [source.precision for source in self._sources]
        repeated = Counter(names)
        return [
            f"{name} (graph {number})" if repeated[name] > 1 else name
            for number, name in enumerate(names, start=1)
        ]

    def _devices(self) -> str:
        return " and ".join(dict.fromkeys(source.device for source in self._sources))

    def _picture(self) -> bytes | None:
        outlines = self._outlines()
        if not any(len(outline.curve) for outline in outlines):
            return None
        figure = plot_outlines(
            outlines,
            title=f"Training on {self._devices()}",
            room=self._headroom(),
            scales=self._scales(),
        )
        self._picture_width = display_width(figure)
        return to_png(figure)

    def _saved(self) -> Saved:
        self._flush()
        with on_trial(self):
            self._trainer, self._histories = None, copy.deepcopy(self._histories)
            steps = [step for each in self._histories for step in each.curve()["step"][:1]]
            first, end = int(min(steps, default=0)), max(h.next_step for h in self._histories)
            frames = [{"_frame": self._make_frame()}]
            self._outcome = "following"
            for step in range(end, first, -((end - first) // _REPLAY_FRAMES + 1))[1:]:
                for history in self._histories:
                    history.forget_from(step)
                frames.insert(0, {"_frame": self._make_frame()})
        return Saved("Training, and its buttons, need Python.", replay=frames, state=frames[-1])


def _history_so_far(source: StepSource, with_headroom: bool) -> History:
    history = History()
    events, samples = source.history()
    for event in events:
        history.add(event)
    if with_headroom and samples is not None:
        for step, headrooms in samples:
            history.headroom.add(step, headrooms)
    return history


def _sources(graphs: Sequence[object]) -> list[StepSource]:
    if not graphs:
        raise TypeError("TrainingDashboard needs a graph to follow: TrainingDashboard(graph).")
    refusal = (
        "TrainingDashboard follows nn.Graph objects and watched PyTorch runs, got {}. "
        "Pass each training graph as an argument: TrainingDashboard(first, second)."
    )
    sources = [source_of(graph, refusal) for graph in graphs]
    for source in sources:
        source.check_trains()
    if len(set(map(id, graphs))) < len(graphs):
        raise ValueError("The same graph was given twice. Make a graph and a model for each curve.")
    return sources


def _checked_names(names: Sequence[str] | None, count: int) -> list[str] | None:
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise ValueError(f"names must be a list of {count}, one per graph; got {names!r}.")
    return None if names is None else [str(name) for name in names]
