"""The one door from data to its pictures, which are imported only when one is asked for."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from amptutor.diagnosis.report import Report
    from amptutor.observe.recording import Recording
    from amptutor.observe.steps import ObservedStep
    from amptutor.viz.drawing import Drawing


def draw(step: ObservedStep, stage: str = "colored", depth: int | None = None) -> Drawing:
    from amptutor.viz.drawing import Drawing

    return Drawing(step, stage=stage, depth=depth)


def plot(recording: Recording) -> Figure:
    from amptutor.viz.curves import plot_recording

    return plot_recording(recording)


def report_html(report: Report, *, is_page: bool) -> str:
    from amptutor.viz.diagnosis import fragment, page

    return page(report) if is_page else fragment(report)


def show_report(report: Report) -> None:
    from amptutor.widgets.report import show

    show(report)


def show_if_discarded(picture: object, caller: FrameType) -> None:
    if "IPython" in sys.modules:
        from amptutor.viz import notebook

        notebook.show_if_discarded(picture, caller)
