"""Views and verdicts need no engine: this source is NumPy and a few records."""

from contextlib import nullcontext

import numpy as np
import pytest

import amptutor as flow
from amptutor.compiler import pipeline
from amptutor.formats.dtypes import TensorType
from amptutor.frontend import tracing
from amptutor.ir.decisions import Coloring, Decision
from amptutor.ir.op import Op
from amptutor.ir.program import Node, Program
from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.measurements import Comparison
from amptutor.observe.plan import Plan
from amptutor.observe.replays import Batch, Remedy, Replay, Replayer, Settings
from amptutor.observe.sources import StepSource
from amptutor.observe.steps import ObservedStep
from amptutor.support.source import Source
from amptutor.widgets import ColoringExplorer, TrainingDashboard

SQUARE = Op("square", lower=pytest.fail)


def squaring(dtype):
    source, kind = Source("by_hand.py", 7), TensorType((2,), dtype)
    node = Node("square_0", "square", kind, ("x",), SQUARE, ("x",), source=source)
    program = Program((Node("x", "input", TensorType((2,), flow.float32)), node), ("square_0",))
    decision = Decision("white", "white", dtype.is_half, f"The hand chose {dtype}.")
    return ObservedStep(
        {"colored": program}, Coloring(flow.float16, "per_op", {node.name: decision})
    )


class Squares(Replayer):
    settings, batches = Settings(flow.float16, 1.0), (Batch(0),)

    def __init__(self, values):
        self.exact = np.square(np.float32(values))

    def replay(self, batch, settings):
        dtype = flow.float32 if "square_0" in settings.kept else settings.dtype
        with np.errstate(over="ignore"):
            own = self.exact.astype(dtype.numpy).astype(float)
        exact, finite = self.exact.astype(float), np.isfinite(own)
        squares = [np.square(values[finite]).sum() for values in (exact, own - exact)]
        extremes = exact.max(), exact.min(), own.max(), exact.max(), 0.0
        tensors = {"square_0": Comparison(*extremes, *squares, (~finite).sum(), 0.0, 0.0)}
        step = squaring(dtype)
        return Replay(batch, settings, step, step.forward, tensors, lambda name: 0)

    def half_flops(self, batch, settings):
        return float(not settings.kept)

    def remedy(self, settings, close):
        return Remedy(f"keep({settings.kept[0]!r})", None, {})


class ByHand(StepSource):
    device, precision = "paper", "float16, by hand"

    def __init__(self):
        self.hooks = []

    def register_step_hook(self, fn):
        self.hooks.append(fn)
        return HookHandle(lambda: self.hooks.remove(fn))

    def flush(self):
        pass

    def observe(self, call):
        return squaring(flow.float16)

    def replayer(self, calls):
        return nullcontext(Squares(*calls[0][0]))


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    monkeypatch.setattr(tracing.Trace, "__init__", lambda *a, **k: pytest.fail("It traced."))
    monkeypatch.setattr(pipeline, "STAGES", None)


def test_the_drawing_and_the_explorer():
    plan = Plan(ByHand().observe(((), {})))
    assert "1 of 1 op in float16" in plan.draw().to_graphviz().source
    assert "The hand chose float16." in plan.draw().svg()
    explorer = ColoringExplorer(ByHand())
    explorer._act("reveal", name="square_0")
    assert explorer._panels["details"]["reason"] == "The hand chose float16."
    assert explorer._panels["presets"] == []


def test_the_dashboard_and_a_recording():
    source = ByHand()
    dashboard, run = TrainingDashboard(source), flow.record(source)
    for step, skipped in enumerate([True, False, False]):
        scales = 8.0 if skipped else 4.0, 4.0
        for hook in source.hooks:
            hook(StepEvent(step, step, 1 / (step + 1), *scales, 0.1, (0.1,), skipped, 1.0))
    dashboard._complete()
    (curve,) = dashboard._frame["curves"]
    assert (curve["name"], curve["skipCounts"]) == ("float16, by hand", {"calibrating": 1})
    assert dashboard._picture().startswith(b"\x89PNG")
    assert run.loss_scale.tolist() == [8, 4, 4]


def test_the_verdicts():
    assert flow.diagnose(ByHand(), [1, 200]).verdict == "healthy"
    report = flow.diagnose(ByHand(), [1, 300])
    assert (report.verdict, report.culprit.name) == ("forward_overflow", "square_0")
    assert report.fix.code == "keep('square_0')"
    assert "90,000" in report._repr_html_()
