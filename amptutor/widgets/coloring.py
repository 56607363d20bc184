"""`ColoringExplorer`: watch the coloring happen, ask any op why, and try changes.

The browser draws, zooms and steps by itself. For the rest it sends the name of an action of
`Exploration`, and gets back the panels, and a new film if the graph's picture has changed.
"""

import json
from typing import Any

import anywidget
import traitlets

from amptutor.amp.policy import Policy
from amptutor.observe.plan import Plan
from amptutor.observe.sources import source_of
from amptutor.support.errors import GraphError
from amptutor.viz.drawing import Drawing
from amptutor.viz.engine import GraphvizMissing
from amptutor.viz.story import film
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.exploration import Exploration


class ColoringExplorer(StaticPicture, anywidget.AnyWidget):
    """Steps through the coloring of `graph` for these inputs, or for its latest call.

    Nothing that is tried here changes the graph: `code` has the lines that would.
    """

    _esm = script("dom.js", "cards.js", "graph.js", "inspector.js", "coloring.js")
    _css = stylesheet("graph.css", "coloring.css")

    _step = traitlets.Int().tag(sync=True)
    # As text, since ipywidgets would search every value of a dict for binary buffers.
    _film_text = traitlets.Unicode().tag(sync=True)
    _panels = traitlets.Dict().tag(sync=True)

    def __init__(self, graph: object, /, *inputs: Any, **keyword_inputs: Any) -> None:
        source = source_of(
            graph,
            "ColoringExplorer takes an nn.Graph first, but got {}. "
            "For a model, make one with nn.TrainGraph(model, loss_fn, optimizer, amp=...).",
        )
        exploration = Exploration.start(source.observe((inputs, keyword_inputs)))
        super().__init__()
        self._exploration, self._answers = exploration, 0
        self._film: dict[str, Any] = {"steps": []}
        try:
            self._show(film(exploration.scene, exploration.base.coloring))
        except GraphvizMissing:
            self._show({"steps": [], "table": self._picture_text()})
        self._answer()
        self.on_msg(lambda widget, message, buffers: self._act(**message))

    @property
    def plan(self) -> Plan:
        """The plan with the changes tried so far."""
        return Plan(self._exploration.step.whole())

    @property
    def policy(self) -> Policy:
        """The policy with the changes tried so far, for `enable_amp`. Markers are not in it."""
        return self._exploration.changes.policy(self._exploration.base)

    @property
    def code(self) -> str:
        """The code that makes the changes tried so far."""
        return self._exploration.changes.code(self._exploration.base)

    def _act(self, action: str, **arguments: Any) -> None:
        before = self._exploration
        with self.hold_sync():
            try:
                after: Exploration = getattr(before, action)(**arguments)
                if after.scene is not before.scene:
                    self._show(film(after.scene, after.step.coloring))
            except (GraphError, ValueError) as error:
                self._answer(problem=str(error))
            else:
                self._exploration = after
                self._answer()

    def _show(self, new_film: dict[str, Any]) -> None:
        # Another algorithm has other steps, and only its result can be compared.
        if len(new_film["steps"]) != len(self._film["steps"]):
            self._step = len(new_film["steps"]) - 1
        self._film, self._film_text = new_film, json.dumps(new_film, separators=(",", ":"))

    def _answer(self, problem: str = "") -> None:
        self._answers += 1
        self._panels = self._exploration.panels() | {"problem": problem, "answer": self._answers}

    def _picture(self) -> bytes | None:
        try:
            drawing = Drawing(self._exploration.step)
            self._picture_width = drawing.size[0]
            return drawing.png()
        except GraphvizMissing:
            return None

    def _picture_text(self) -> str:
        if self._film["steps"]:
            return super()._picture_text()
        data, _ = Plan(self._exploration.base)._repr_mimebundle_()
        return str(data["text/plain"])
