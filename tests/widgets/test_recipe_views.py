"""A recipe in the drawing and in the ColoringExplorer."""

from collections import Counter

import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import Quantizer, Recipe
from amptutor.viz.hierarchy import Hierarchy
from amptutor.viz.scene import Scene, opened_to
from amptutor.widgets import ColoringExplorer

X = flow.ones(4, 8)


def make_graph(recipe, amp=flow.bfloat16, model=None):
    model = model or flow.models.MLP([8, 8, 8])
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    return nn.TrainGraph(model, nn.functional.mse_loss, optimizer, amp=amp, recipe=recipe)


def scene_of(graph, stage, depth=9):
    step = graph.explain(X, X)._step
    hierarchy = Hierarchy.of(step, stage)
    return Scene(hierarchy, step.coloring, opened_to(hierarchy, depth))


def pills(scene):
    return [
        (card.owner, row.label, row.text)
        for card in scene.cards
        for row in card.rows
        if row.is_quantization
    ]


def test_each_quantization_has_its_format_block_and_axis():
    graph = make_graph(Recipe.preset("nvfp4").replace(exclude=["fc1"]))
    forward = [
        ("fc2", "input as", "E2M1 1×16 along in_features"),
        ("fc2", "weight as", "E2M1 16×16"),
    ]
    assert pills(scene_of(graph, "colored")) == forward
    assert pills(scene_of(graph, "train_step")) == [
        *forward,
        ("fc2", "for ∂ input: grad as", "E2M1 1×16 along out_features, stochastic"),
        ("fc2", "for ∂ input: weight as", "E2M1 16×16"),
        ("fc2", "for ∂ weight: rotated grad as", "E2M1 1×16 along batch, stochastic"),
        ("fc2", "for ∂ weight: rotated input as", "E2M1 1×16 along batch"),
    ]
    assert pills(scene_of(graph, "traced")) == []
    plan = graph.explain(X, X)
    assert "2 quantizations forward, 4 backward" in plan.draw("train_step").svg()
    assert "1 under the recipe nvfp4" in repr(plan)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("recipe", ["fp8_delayed", "nvfp4"])
def test_a_recipe_adds_its_pills_and_changes_no_other_box(recipe, accumulation):
    graphs = make_graph(recipe), make_graph(None)
    for graph in graphs:
        graph.config.set_gradient_accumulation_steps(accumulation)
    scenes = [scene_of(graph, "train_step") for graph in graphs]

    def boxes(scene):
        cards = [card for card in scene.cards if card.item.phase != "update"]
        rows = [[(r.label, r.text) for r in c.rows if not r.is_quantization] for c in cards]
        return [card.item.key for card in cards], rows

    assert boxes(scenes[0]) == boxes(scenes[1])
    nodes = scenes[0].hierarchy.program.nodes
    real = sum(node.is_inserted_quantization for node in nodes)
    assert len(pills(scenes[0])) == real == 10 * accumulation
    folded = pills(scene_of(graphs[0], "train_step", depth=0))
    assert sum(int(label.split()[0]) for _, label, _ in folded) == real
    for stage in graphs[0].explain(X, X).stages:
        assert graphs[0].explain(X, X).draw(stage, depth=9).to_graphviz().source


def test_the_histories_are_one_part_of_the_update():
    cards = scene_of(make_graph("fp8_delayed"), "train_step").cards
    notes = Counter(card.note for card in cards if card.item.parent.label == "histories")
    assert notes == {"alike for 2 layers": 3}


CUSTOM = Recipe.uniform(Quantizer("e2m1", (1, 4), "mx_even")).replace(exclude=["model.fc1"])


@pytest.mark.parametrize(
    ("own", "amp", "actions", "quantized"),
    [
        (None, None, [("set_recipe", {"name": "mxfp8"})], 4),
        (CUSTOM, flow.bfloat16, [("set_recipe", {"name": "nvfp4"})], 2),
        (CUSTOM, None, [("exclude", {"entry": "model.fc1", "on": False})], 4),
        ("mxfp8", None, [("set_recipe", {"name": "none"})], 0),
        (
            None,
            None,
            [
                ("set_recipe", {"name": "fp8_delayed"}),
                ("exclude", {"entry": "model.fc2/linear_0", "on": True}),
                ("set_class", {"op": "relu", "op_class": "black"}),
            ],
            2,
        ),
    ],
)
def test_the_pasted_code_gives_what_is_shown(own, amp, actions, quantized):
    graph = make_graph(own, amp)
    before = graph.config.recipe
    explorer = ColoringExplorer(graph, X, X)
    for action, arguments in actions:
        explorer._act(action, **arguments)
    assert explorer._panels["quantizations"] == [quantized, 0] and graph.config.recipe == before
    exec(explorer.code, {"graph": graph, "flow": flow})
    assert graph.config.recipe == explorer.recipe
    assert str(graph.explain(X, X).stages["train_step"]) == str(explorer.plan.stages["train_step"])
    assert graph.config.amp_dtype is (flow.float16 if actions[2:] else amp)
    assert graph(X, X).isfinite().item()

    explorer._act("reset")
    exec(explorer.code, {"graph": graph, "flow": flow})
    assert (graph.config.recipe, graph.config.amp_dtype) == (before, amp)


def test_a_layer_says_how_it_is_stored_and_why_it_is_left_out():
    explorer = ColoringExplorer(make_graph(CUSTOM), X, X)
    explorer._act("search", query="e2m1")
    details = explorer._panels["details"]
    assert explorer._panels["found"] == "1 of 1 hit" and details["op"] == "model.fc2/linear_0"
    assert "block of 1×4 along in_features" in dict(details["quantizations"])["input"]
    explorer._act("reveal", name="model.fc1/linear_0")
    assert explorer._panels["details"]["exclude"]["by"] == "exclude has 'model.fc1'"


def test_use_recipe_is_shown_and_outlasts_a_what_if():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            with flow.amp.use_recipe("mxfp4"):
                x = self.a(x)
            return self.b(x)

    explorer = ColoringExplorer(make_graph(None, model=Mixed()), X, X)
    explorer._act("set_recipe", name="fp8_tensorwise")
    found = {owner: text for owner, _, text in pills(explorer._exploration.scene)}
    assert found == {"a": "E2M1 1×32 along in_features", "b": "E4M3 per tensor"}
