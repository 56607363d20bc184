"""A diagnosis in a notebook: the verdict, the explorer on the culprit, the evidence and the fix."""

from IPython import display

from amptutor.diagnosis.report import Report
from amptutor.viz import diagnosis
from amptutor.viz.notebook import notebook_shell
from amptutor.widgets.coloring import ColoringExplorer


def show(report: Report) -> None:
    if notebook_shell() is None:  # IPython in a terminal.
        print(report)
        return
    above, below = diagnosis.around_explorer(report)
    display.display({"text/plain": repr(report), "text/html": above}, raw=True)
    display.display(ColoringExplorer(report))
    display.display({"text/plain": "", "text/html": below}, raw=True)
