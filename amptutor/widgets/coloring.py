"""`ColoringExplorer`: watch the coloring happen, ask any op why, and try changes.

The browser draws, zooms and steps by itself. For the rest it sends the name of an action of
`Exploration`, and gets back the panels, and a new film if the graph's picture has changed.
"""

import json
from typing import Any

import anywidget
import traitlets

from amptutor.amp.policy import Policy
from amptutor.amp.policy_code import UserNames
from amptutor.amp.recipes.recipe import Recipe
from amptutor.diagnosis.report import Report
from amptutor.observe.plan import Plan
from amptutor.observe.sources import Arguments, source_of
from amptutor.support.errors import GraphError
from amptutor.support.names import user_namespaces
from amptutor.viz import diagnosis
from amptutor.viz.drawing import Drawing
from amptutor.viz.engine import GraphvizMissing
from amptutor.viz.story import film
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.exploration import Exploration
from amptutor.widgets.saving.explorer_views import explorer_views, without_paths
from amptutor.widgets.saving.replies import Saved, on_trial


def _start(subject: object, call: Arguments) -> Exploration:
    if isinstance(subject, Report):
        if any(call):
            raise TypeError("A report has its inputs already. Write ColoringExplorer(report).")
        return Exploration.start(subject.plan._step, diagnosis.overlay(subject))
    source = source_of(
        subject,
        "ColoringExplorer takes an nn.Graph or a diagnosis's report first, but got {}. "
        "For a model, make a graph with nn.TrainGraph(model, loss_fn, optimizer, amp=...). "
        "For a PyTorch model, pass the report of flow.pytorch.diagnose(model, inputs).",
    )
    return Exploration.start(source.observe(call))


class ColoringExplorer(StaticPicture, anywidget.AnyWidget):
    """Steps through the coloring of `graph` for these inputs, or for its latest call.

    Nothing that is tried here changes the graph: `code` has the lines that would. Given a
    diagnosis's report, it opens on the culprit, with each op painted by its error.
    """

    _esm = script("dom.js", "lettering.js", "cards.js", "graph.js", "inspector.js", "coloring.js")
    _css = stylesheet("graph.css", "coloring.css")

    _step = traitlets.Int().tag(sync=True)
    # As text, since ipywidgets would search every value of a dict for binary buffers.
    _film_text = traitlets.Unicode().tag(sync=True)
    _panels = traitlets.Dict().tag(sync=True)

    def __init__(self, graph: object, /, *inputs: Any, **keyword_inputs: Any) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        exploration = _start(graph, (inputs, keyword_inputs))
        super().__init__()
        self._exploration, self._answers = exploration, 0
        self._subject, self._namespaces = graph, user_namespaces()
        self._film: dict[str, Any] = {"steps": []}
        try:
            self._show(film(exploration.scene, exploration.step, exploration.overlay))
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
        """The policy with the changes tried so far, for `enable_amp`."""
        return self._exploration.changes.policy(self._exploration.base)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe with the changes tried so far, for `set_recipe`."""
        return self._exploration.changes.recipe(self._exploration.base)

    @property
    def code(self) -> str:
        """The code that makes the graph as it is shown here. Empty if it is so already."""
        changes, base = self._exploration.changes, self._exploration.base
        config = getattr(self._subject, "config", None)
        has_moved = config is not None and (  # An earlier paste has changed it.
            config.amp_dtype is not base.coloring.dtype
            or (config.amp_dtype is not None and config.policy != base.policy)
        )
        policy = changes.changes_policy or has_moved
        recipe = changes.changes_recipe or (config is not None and config.recipe != base.recipe)
        if not self._exploration.can_change or not (policy or recipe):
            return ""
        # Looked up each time, since a later cell may have given the name to another graph.
        names = UserNames.around(lambda value: value is self._subject, self._namespaces)
        return changes.code(base, names, policy=policy, recipe=recipe)

    def _act(self, action: str, **arguments: Any) -> None:
        before = self._exploration
        with self.hold_sync():
            try:
                after: Exploration = getattr(before, action)(**arguments)
                if after.scene is not before.scene:
                    self._show(film(after.scene, after.step, after.overlay))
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
        self._panels = self._exploration.panels() | {
            "code": self.code,
            "problem": problem,
            "answer": self._answers,
        }

    def _picture(self) -> bytes | None:
        try:
            drawing = Drawing(self._exploration.step, overlay=self._exploration.overlay)
            self._picture_width = drawing.size[0]
            return drawing._small_png()
        except GraphvizMissing:
            return None

    def _picture_text(self) -> str:
        if self._film["steps"]:
            return super()._picture_text()
        data, _ = Plan(self._exploration.base)._repr_mimebundle_()
        return str(data["text/plain"])

    def _saved(self) -> Saved:
        def code_of(exploration: Exploration) -> str:
            with on_trial(self):
                self._exploration = exploration
                return self.code

        if not self._film["steps"]:  # With no Graphviz, there is only a table.
            return Saved()
        controls = "The controls under “What if”"
        if self._panels["recipes"]:
            controls = "Other recipes, and the controls under “What if”,"
        return Saved(
            needs_python=f"{controls} need Python." * self._exploration.can_change,
            responder="saved_coloring.js",
            responder_data=explorer_views(self._exploration, code_of),
            state={"_panels": without_paths(self._panels)},
        )
