"""WarmUpLR around each of the other schedulers, with a control for each of its arguments."""

from dataclasses import asdict, replace
from itertools import product
from typing import Any

import anywidget
import traitlets

from amptutor.optim.schedule_curves import (
    INNER_SCHEDULERS,
    ScheduleCurves,
    ScheduleSettings,
    schedule_curves,
)
from amptutor.viz import schedules as view
from amptutor.viz.figures import display_width, to_png
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.saving.replies import Request, Saved, record


class ScheduleExplorer(StaticPicture, anywidget.AnyWidget):
    """The warm-up alone, the inner schedule alone and the two combined, by the real schedulers.

    Keyword arguments say where the controls start:

    - `warmup_factor`, `warmup_iters`, `warmup_method` and `warmup_prefix` are `WarmUpLR`'s.
    - `inner` is a scheduler's name or "none". `inner_steps` is its length, step size or first
      milestone, and `gamma` its factor, where it has them.
    - `skips` is the number of calls at the start that the scaler skips.
    - `lr` is the base learning rate, and `steps` the length of the axis.
    """

    _esm = script("dom.js", "axes.js", "chart.js", "controls.js", "schedules.js")
    _css = stylesheet("controls.css", "schedules.css")

    _settings = traitlets.Dict().tag(sync=True)
    _frame = traitlets.Dict().tag(sync=True)

    def __init__(self, **settings: Any) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        defaults = ScheduleSettings()
        if unknown := sorted(settings.keys() - asdict(defaults).keys()):
            raise TypeError(
                f"ScheduleExplorer has no setting {unknown[0]!r}. "
                f"It has {', '.join(asdict(defaults))}."
            )
        start = replace(defaults, **settings)
        # The sliders reach as far as the axis does, so it must hold all that was asked for.
        self._longest = max(start.steps, start.warmup_iters, start.inner_steps, start.skips)
        super().__init__(_settings=asdict(start))

    @property
    def code(self) -> str:
        """Python that makes the schedule that is shown."""
        return self._curves.settings.code

    @traitlets.observe("_settings")
    def _on_settings(self, change: object) -> None:
        self._curves: ScheduleCurves = schedule_curves(ScheduleSettings(**self._settings))
        settings = self._curves.settings
        self._frame = {
            "settings": asdict(settings),
            "longest": self._longest,
            "schedulers": INNER_SCHEDULERS,
            "lengthName": settings.length_argument,
            "hasGamma": "gamma" in settings.inner_arguments,
            "lines": [
                line._asdict() | {"rates": line.rates.tolist()} for line in view.lines(self._curves)
            ],
            "notes": view.notes(self._curves),
            "code": settings.code,
        }

    def _picture(self) -> bytes:
        figure = view.plot_schedule(self._curves)
        self._picture_width = display_width(figure)
        return to_png(figure)

    def _picture_text(self) -> str:
        return " ".join(["ScheduleExplorer.", *view.notes(self._curves)])

    def _saved(self) -> Saved:
        names = "inner", "warmup_method", "warmup_prefix"
        choices = product(INNER_SCHEDULERS, ("linear", "constant"), (False, True))
        settings = [self._settings | dict(zip(names, choice, strict=True)) for choice in choices]
        requests = [Request("set", {"_settings": each}, is_absolute=True) for each in settings]
        return Saved("The sliders need Python.", replies=record(self, lambda: requests))
