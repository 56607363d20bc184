"""The explorer's kernel side. A what-if must equal what the engine does with the pasted code."""

import sys

import numpy as np
import pytest

import amptutor as flow
from amptutor.widgets import ColoringExplorer, exploration
from amptutor.widgets.what_if import RESULT
from tests.viz.graphs import HOSTILE, Chain, Gated, Named, WithRegion, X, Y, mlp, training

DIGITS = X.reshape(32, 1, 8, 8)


def tried(graph, *actions, inputs=(X, Y)):
    explorer = ColoringExplorer(graph, *inputs)
    for action, arguments in actions:
        explorer._act(action, **arguments)
        assert explorer._panels["problem"] == ""
    return explorer


def outcome(plan):
    step = [(node.op, node.dtype) for node in plan.stages["train_step"]]
    return [(op.name, op.dtype, op.reason) for op in plan.ops], plan.casts, step


def places(explorer):
    return {card["key"]: card["box"] for card in explorer._film["cards"]}


PRESET = "set_preset", {"name": "oneflow"}
CLASS = "set_class", {"op": "tanh", "op_class": "black"}
KEEP = "keep", {"entry": "model.second/linear_0", "on": True}
MARKERS = (
    ("mark", {"op": "model/tanh_0", "place": RESULT, "color": "black"}),
    ("mark", {"op": "model/sigmoid_0", "place": 0, "color": "white"}),
)
WHOLE_STEP = "show", {"whole_step": True}


@pytest.mark.parametrize("amp", [flow.float16, flow.bfloat16, None])
@pytest.mark.parametrize(
    "actions", [[CLASS], [KEEP], [("set_preset", {"name": "pytorch"})], [PRESET, KEEP, CLASS]]
)
def test_the_code_does_what_the_explorer_showed(amp, actions):
    graph = training(Gated(), amp=amp)
    before = outcome(graph.explain(X, Y))
    explorer = tried(graph, *actions)
    assert outcome(graph.explain(X, Y)) == before != outcome(explorer.plan)
    exec(explorer.code, {"flow": flow, "graph": graph})
    real = graph.explain(X, Y)
    assert outcome(real) == outcome(explorer.plan) and graph.config.policy == explorer.policy
    assert explorer._panels["casts"] == [len(real.casts), len(real.casts) - len(before[1])]


class Marked(Gated):
    def forward(self, x):
        hidden = self.first(x.flatten(start_dim=1))
        hidden = flow.amp.black_identity(hidden.tanh())
        hidden = self.second(hidden.relu()).relu()
        gate = hidden.exp()
        return self.last(flow.amp.white_identity(gate).sigmoid() * hidden)


def test_markers_act_as_those_in_the_source():
    graph = training(Gated())
    explorer = tried(graph, *MARKERS)
    assert outcome(explorer.plan) == outcome(training(Marked()).explain(X, Y))
    for _ in range(2):
        exec(explorer.code, {"flow": flow, "graph": graph})
        assert outcome(graph.explain(X, Y)) == outcome(explorer.plan)

    again = tried(graph, ("reveal", {"name": "model/black_identity_0"}))
    op, place = again._panels["details"]["addedMarker"]
    again._act("mark", op=op, place=place, color=None)
    assert dict(again.policy.markers) == {("model/sigmoid_0", 0): "white"}


def test_bad_markers_are_refused_or_warned_of():
    default = flow.amp.Policy.preset("default")
    with pytest.raises(ValueError, match="'white' or 'black'"):
        default.replace(markers={"model/tanh_0": "gray"})
    with pytest.raises(TypeError, match="takes a dict"):
        default.replace(markers="model/tanh_0")
    with pytest.warns(UserWarning, match="markers entry 'nowhere' matches no"):
        mlp(policy=default.replace(markers={"nowhere": "black"})).explain(X, Y)


@pytest.mark.parametrize("amp", [flow.float16, None])
def test_a_paste_after_undo_gives_what_is_shown(amp):
    graph = training(Gated(), amp=amp)
    explorer = tried(graph, CLASS, KEEP)
    for action, arguments in (("reset", {}), KEEP, ("reset", {}), MARKERS[0], PRESET):
        exec(explorer.code, {"flow": flow, "graph": graph})
        assert outcome(graph.explain(X, Y)) == outcome(explorer.plan)
        explorer._act(action, **arguments)


def test_a_policy_far_from_every_preset_is_spelled_out():
    graph = training(Gated(), policy=flow.amp.Policy(white=["linear"], keep_fp32=["model.last"]))
    explorer = tried(graph, CLASS)
    exec(explorer.code, {"flow": flow, "graph": graph})
    assert graph.config.policy == explorer.policy and "Policy(" in explorer.code


@pytest.mark.parametrize(
    ("naming", "name"),
    [
        ("mine = make()", "mine"),
        ("policy = make()", "policy"),
        ("runs = {'amp': make()}\nfor each in runs.values(): pass", "runs['amp']"),
        ("import types\ntrainer = types.SimpleNamespace(step=make())", "trainer.step"),
    ],
)
def test_the_code_uses_the_users_names(naming, name):
    cell = {"make": lambda: training(Gated()), "Explorer": ColoringExplorer, "X": X, "Y": Y}
    exec(f"graph = make()\n{naming}\nexplorer = Explorer({name}, X, Y)", cell)
    explorer, graph = cell["explorer"], eval(name, cell)
    explorer._act(CLASS[0], **CLASS[1])
    exec(explorer.code, cell)  # It has not imported amptutor.
    assert f"\n{name}.config" in explorer.code and eval(name, cell) is graph
    assert graph.config.policy == explorer.policy != cell["graph"].config.policy


def test_the_code_leaves_alone_a_graph_that_has_taken_the_name():
    cell = {"make": mlp, "Explorer": ColoringExplorer, "X": X, "Y": Y}
    exec("graph = make()\nexplorer = Explorer(graph, X, Y)\ngraph = make()", cell)
    cell["explorer"]._act(PRESET[0], **PRESET[1])
    assert "No variable holds this graph" in cell["explorer"].code
    with pytest.raises(NameError, match="my_graph"):
        exec(cell["explorer"].code, cell)


def test_the_keep_box_shows_what_is_kept_already():
    policy = flow.amp.Policy.preset("default").replace(keep_fp32=["model/tanh_0", "model.la*"])
    explorer = tried(training(WithRegion(), policy=policy))

    def box(name):
        explorer._act("reveal", name=name)
        return [explorer._panels["details"]["keep"][field] for field in ("on", "by")]

    assert box("model.first/linear_0") == [False, ""]
    assert box("model.last/linear_0") == [True, "keep_fp32 has 'model.la*'"]
    assert box("model.second/linear_0") == [True, "it is inside auto_cast(enable=False)"]
    explorer._act("keep", entry="model/tanh_0", on=False)
    assert explorer.policy.keep_fp32 == ("model.la*",)


def test_search_knows_pytorchs_words():
    explorer = tried(training(flow.models.SmallCNN()), inputs=(DIGITS, Y))

    def hits(query):
        explorer._act("search", query=query)
        return [unit.nodes[0].name for unit in explorer._exploration.matches]

    norms = [op.name for op in explorer.plan.ops if op.op == "batch_norm"]
    assert norms and hits("BatchNorm") == hits("nn.BatchNorm2d") == norms
    assert explorer._panels["details"]["title"] == norms[0]
    assert hits("half") == hits("fp16") == [op.name for op in explorer.plan.ops if op.dtype.is_half]
    assert hits("nothing") == []


@pytest.mark.parametrize("whole_step", [False, True])
def test_every_card_can_be_asked_and_marked(whole_step):
    graph = training(flow.models.SmallCNN())
    graph.config.set_gradient_accumulation_steps(2)
    explorer = tried(graph, ("show", {"whole_step": whole_step}), inputs=(DIGITS, Y))
    marked = set()
    for card in explorer._film["cards"]:
        explorer._act("select", key=card["key"])
        details = explorer._panels["details"]
        assert explorer._panels["selected"] == card["key"] and details["title"]
        if card["kind"] == "op" and not whole_step:
            for place, _ in details["places"]:
                explorer._act("mark", op=details["op"], place=place, color="black")
                assert explorer._panels["problem"] == ""
                marked.add((details["op"], place))
    assert sum(op.op == "black_identity" for op in explorer.plan.ops) == len(marked)


@pytest.mark.parametrize("view", [[], [WHOLE_STEP]])
def test_another_coloring_moves_nothing(view):
    explorer = tried(training(Gated()), *view)
    before = places(explorer)
    for action, arguments in (CLASS, KEEP, PRESET, ("set_preset", {"name": "paddle"})):
        explorer._act(action, **arguments)
        assert places(explorer) == before


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("model/mul_0", ["model/exp_0", "model/sigmoid_0", "model/mul_0"]),
        ("model/relu_1", ["model.second/linear_0", "model/relu_1"]),
        ("model/flatten_0", ["model/flatten_0", "model.first/linear_0"]),
        ("model/exp_0", ["model/exp_0"]),
    ],
)
def test_the_path_leads_to_the_cause(name, path):
    explorer = tried(training(Gated()), ("reveal", {"name": name}))
    assert explorer._panels["lit"] == [f"op:{name}" for name in path]


def test_a_folded_module_can_be_kept_in_float32():
    explorer = tried(mlp(), ("fold_all", {}), ("select", {"key": "module:model@1"}))
    explorer._act("keep", entry=explorer._panels["details"]["keep"]["entry"], on=True)
    assert explorer._panels["half"] == [0, -5] and explorer.plan.casts == ()


def test_unfolding_follows_a_selection_that_a_fold_has_hidden():
    actions = ("reveal", {"name": "model/relu_1"}), ("fold_all", {})
    explorer = tried(mlp(), *actions)
    assert explorer._panels["selected"] == "module:model@1"
    explorer._act("unfold")
    assert explorer._panels["selected"] == "op:model/relu_1"


def test_exploring_leaves_a_running_graph_alone():
    losses = []
    for explore in (False, True):
        flow.manual_seed(0)
        graph, batch = training(Gated()), np.random.default_rng(0).random((32, 64))
        graph(batch, Y)
        if explore:
            tried(graph, WHOLE_STEP, KEEP, inputs=())
        losses.append([graph(batch, Y).item() for _ in range(8)])
    assert losses[0] == losses[1] and losses[0][0] != losses[0][-1]


def test_names_stay_text_in_the_code():
    graph = training(Named(HOSTILE))
    explorer = tried(graph, ("keep", {"entry": f"model.{HOSTILE}", "on": True}))
    exec(explorer.code, {"flow": flow, "graph": graph})
    assert graph.config.policy.keep_fp32 == (f"model.{HOSTILE}",)


def test_a_name_that_looks_like_a_glob_keeps_only_its_module():
    graph = training(Named("*"))
    explorer = tried(graph, ("keep", {"entry": "model.*", "on": True}))
    exec(explorer.code, {"flow": flow, "graph": graph})
    for plan in (explorer.plan, graph.explain(X, Y)):
        kept = [op.module for op in plan.ops if "keep_fp32" in op.reason]
        assert kept == ["model.*.0", "model.*.1"]


def test_a_refused_action_says_why_and_loses_nothing(monkeypatch):
    explorer = tried(Chain(300), CLASS, inputs=(X,))
    assert not explorer._panels["canTrain"]
    code, film = explorer.code, explorer._film
    monkeypatch.setattr(exploration, "_MOST_CARDS", 100)
    explorer._act("unfold_all")
    assert "Unfold one module at a time" in explorer._panels["problem"]
    assert (explorer.code, explorer._film) == (code, film)


def test_only_a_marker_is_called_one_in_the_code():
    op = "model.fc2/linear_0"
    keep, mark = {"entry": op, "on": True}, {"op": op, "place": RESULT, "color": "black"}
    code = tried(mlp(), ("keep", keep), ("mark", mark)).code
    (line,) = [line for line in code.splitlines() if "black_identity" in line]
    assert f"{op!r}: 'black'" in line


def test_a_region_outranks_a_change_of_class():
    white = "set_class", {"op": "tanh", "op_class": "white"}
    explorer = tried(training(WithRegion()), white, ("reveal", {"name": "model/tanh_0"}))
    assert explorer._panels["details"]["facts"][0] == ("class", "white, treated as black")


def test_mistakes_name_the_cure():
    with pytest.raises(TypeError, match="takes an nn.Graph.*TrainGraph"):
        ColoringExplorer(Gated(), X)
    with pytest.raises(RuntimeError, match="Pass a batch"):
        ColoringExplorer(mlp())


def test_without_graphviz_it_shows_the_table(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    explorer = ColoringExplorer(Chain(6), X)
    assert "matmul_2" in explorer._film["table"] and "libxrender1" in explorer._film["table"]
    assert "image/png" not in explorer._repr_mimebundle_()[0]
