"""A step that ran in PyTorch, in the drawing and in both explorers."""

import json
import re

import pytest
import torch

import amptutor as flow
from amptutor.widgets import ColoringExplorer, RangeExplorer
from tests.viz.torch_models import overflow_report, rounding_report


@pytest.fixture(scope="module")
def report():
    return overflow_report()


def test_casts_between_the_same_boxes_share_a_pill_and_still_add_up(report):
    source = report.plan.draw(depth=0).to_graphviz().source
    (shared,) = re.findall(r"(\d+) casts  float32 → float16", source)
    (inside,) = re.findall(r" (\d+) casts <", source)
    assert int(shared) >= 24
    assert int(shared) + int(inside) + source.count(">cast  ") == len(report.plan.casts)


def test_asking_for_the_training_step_says_where_the_gradients_are(report):
    with pytest.raises(ValueError, match=r"RangeExplorer\(report\)"):
        report.plan.draw(stage="train_step")


def test_a_bar_has_the_order_that_its_legend_gives(report):
    cards = json.loads(ColoringExplorer(report)._film_text)["cards"]
    bars = {tuple(state for state, _ in card["looks"][0].get("shares", [])) for card in cards}
    assert ("half", "float32") in bars and ("float32", "half") not in bars


def test_ranges_that_all_fit_do_not_hide_a_bad_verdict(report):
    text = RangeExplorer(report)._picture_text()
    assert "forward_overflow, at blocks.6.out/linear_0." in text and "do not show" not in text
    text = RangeExplorer(rounding_report())._picture_text()
    assert "No activation overflows" in text
    assert re.search(r"The diagnosis is forward_overflow, at \S+ These ranges do not show", text)


def test_the_search_knows_a_module_s_class():
    class T5LayerNorm(torch.nn.Module):
        def forward(self, x):
            return x * x.pow(2).mean(-1, keepdim=True).rsqrt()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), T5LayerNorm())
    explorer = ColoringExplorer(flow.pytorch.diagnose(model, torch.ones(2, 4)))
    explorer._act("search", query="T5LayerNorm")
    found = [unit.nodes[0] for unit in explorer._exploration.matches]
    assert len(found) == 4 and {node.module for node in found} == {"1"}
