"""What a drawing shows, read back from Graphviz's own output."""

import json
import os
import re
import subprocess
import sys
import zlib
from collections import Counter
from xml.etree import ElementTree

import graphviz
import pytest

import amptutor as flow
from amptutor.viz import dot, drawing, engine
from amptutor.viz.drawing import Drawing, Overlay, Paint
from amptutor.viz.hierarchy import Hierarchy
from amptutor.viz.labels import CAST, FILLS
from amptutor.viz.scene import Scene
from tests.viz.graphs import HOSTILE, IMAGES, Chain, Gated, Named, WithRegion, X, Y, mlp, training


@pytest.fixture(scope="module")
def plan():
    return training(Gated()).explain(X, Y)


@pytest.fixture(scope="module")
def resnet():
    return training(flow.models.ResNet18()).explain(IMAGES, Y[:2])


def words(picture):
    texts = ElementTree.fromstring(picture.svg()).findall(".//{*}text")
    return [" ".join(text.text.split()) for text in texts if text.text]


def layout(picture):
    """Graphviz's clusters and nodes, and its edges."""
    result = json.loads(engine.render(picture.to_graphviz().source, "json0"))
    return result["objects"], result["edges"]


def boxes(picture):
    """By the first line of the tooltip, which is a node's name."""
    objects, _ = layout(picture)
    return {item["tooltip"].split("\\n")[0]: item for item in objects if "tooltip" in item}


def test_fill_is_the_precision_and_the_label_has_the_class(plan):
    drawn = boxes(plan.draw())
    assert {op.dtype for op in plan.ops} == {flow.float16, flow.float32}
    for op in plan.ops:
        assert drawn[op.name]["fillcolor"] == FILLS["half" if op.dtype.is_half else "float32"]
        assert f">{op.op_class}<" in drawn[op.name]["label"]
        assert f">{op.dtype}<" in drawn[op.name]["label"]


def test_a_shared_cast_is_one_box_that_says_what_it_converts(plan):
    objects, edges = layout(plan.draw())
    (shared,) = [cast for cast in plan.casts if len(cast.consumers) == 2]
    (box,) = [item for item in objects if item.get("tooltip") == f"{shared.source}:float32"]
    assert box["fillcolor"] == CAST and "float16 → float32" in box["label"]
    heads = [objects[edge["head"]]["tooltip"] for edge in edges if edge["tail"] == box["_gvid"]]
    assert sorted(head.split("\\n")[0] for head in heads) == sorted(shared.consumers)


@pytest.mark.parametrize("stage", ["colored", "train_step"])
@pytest.mark.parametrize("unfolded", [True, False])
def test_no_op_and_no_cast_is_lost(resnet, stage, unfolded):
    program = resnet._step.stages[stage]
    hierarchy = Hierarchy(program)
    scene = Scene(hierarchy, resnet._step.coloring, hierarchy.groups if unfolded else ())
    ops = Counter(node.name for card in scene.cards for node in card.nodes if node.is_user_op)
    assert ops == Counter(op.name for op in resnet.ops)
    casts = {cast.name for link in scene.links for cast in link.casts}
    for card in scene.cards:
        casts |= card.hidden_casts | {cast.name for row in card.rows for cast in row.casts}
    model = [node for node in program.nodes if node.phase != "update"]
    assert casts == {node.name for node in model if node.op == "cast"}


class Tied(flow.nn.Module):
    """Two calls of one block, so its parameters' casts are shared."""

    def __init__(self):
        super().__init__()
        self.block = flow.nn.Sequential(flow.nn.Linear(64, 64), flow.nn.Softmax(dim=-1))

    def forward(self, x):
        return self.block(self.block(x)) + x


@pytest.mark.parametrize("model", [Gated, Tied])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_casts_that_are_drawn_add_up_to_the_count(model, depth):
    plan = training(model()).explain(X, Y)
    shown = words(plan.draw(depth=depth))
    counts = [int(found[1]) for text in shown if (found := re.fullmatch(r"(\d+) casts?", text))]
    single = sum(bool(re.search(r"float\d+ → float", text)) for text in shown)
    assert len(plan.casts) in counts  # The legend's.
    assert single + sum(counts) == 2 * len(plan.casts)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_one_parameters_update_stands_for_all(optimizer):
    def update_cards(layers):
        model = flow.models.MLP([64] * (layers + 1))
        groups = [{"params": list(model.parameters()), "clip_grad_max_norm": 1.0}]
        graph = flow.nn.TrainGraph(
            model,
            flow.nn.functional.cross_entropy,
            getattr(flow.optim, optimizer)(groups, lr=0.1),
            scaler=flow.amp.GradScaler(),
            amp=flow.float16,
        )
        step = graph.explain(X, Y)._step.whole()
        program = step.stages["train_step"]
        hierarchy = Hierarchy(program)
        scene = Scene(hierarchy, step.coloring, hierarchy.groups)
        cards = [card for card in scene.cards if (card.item.phase, card.kind) == ("update", "op")]
        ops = [n.name for n in program.nodes if n.phase == "update" and n.definition]
        assert sorted(node.name for card in cards for node in card.nodes) == sorted(ops)
        return cards

    few, many = update_cards(2), update_cards(5)
    assert [card.label for card in few] == [card.label for card in many]
    assert {card.note for card in many} == {
        "",
        "over all the parameters",
        "alike for 10 parameters",
        "alike for 10 uses",
    }


@pytest.mark.parametrize(
    ("scaler", "captions"),
    [
        (None, {"norm", "the norm of the gradients", "count the update"}),
        (flow.amp.StaticGradScaler(8), {"scaler", "unscale the gradients", "count the update"}),
    ],
)
def test_the_update_claims_no_check_that_it_does_not_make(scaler, captions):
    graph = mlp()
    graph.set_grad_scaler(scaler)
    assert captions <= set(words(graph.explain(X, Y).draw(stage="train_step")))


def test_the_layout_asks_no_font(plan, monkeypatch):
    before = plan.draw().svg()
    monkeypatch.setattr(dot, "_FONT", "DejaVu Sans Mono")
    assert plan.draw().svg() == before
    texts = ElementTree.fromstring(before).findall(".//{*}text")
    assert texts and all(float(text.get("textLength")) > 0 for text in texts)


def test_depth_unfolds_modules_and_the_default_stays_short(resnet):
    assert "model" in boxes(resnet.draw(depth=0))
    names = ["model.conv1/conv2d_0", "model.layer1.0", "model.layer1.0.conv1/conv2d_0"]
    for depth in (0, 1, 2, 3):
        drawn = boxes(resnet.draw(depth=depth))
        assert [name in drawn for name in names] == [depth > 0, depth > 1, depth > 2]
    assert resnet.draw().svg() == resnet.draw(depth=2).svg()


def test_a_region_is_outlined_inside_its_module_and_noted_when_folded():
    plan = training(WithRegion()).explain(X, Y)
    objects, _ = layout(plan.draw())
    drawn = {item.get("tooltip"): item for item in objects}
    region = drawn["auto_cast(enable=False)"]
    inside = [objects[number]["tooltip"].split("\\n")[0] for number in region["nodes"]]
    assert inside == ["model.second/linear_0", "model/tanh_0"]
    assert "dashed" in region["style"] and drawn["model"]["subgraphs"] == [region["_gvid"]]
    assert "has an auto_cast region" in words(plan.draw(depth=0))


def test_a_layer_that_is_called_twice_makes_no_loop():
    block = flow.nn.Sequential(flow.nn.Linear(64, 64), flow.nn.ReLU())
    plan = training(flow.nn.Sequential(block, flow.nn.Tanh(), block)).explain(X, Y)
    assert words(plan.draw(depth=1)).count("model.0") == 2


def test_the_training_step_is_three_columns_in_order(resnet):
    picture = resnet.draw(stage="train_step")
    objects, _ = layout(picture)
    titled = [(re.search(r"Forward|Backward|Update", item["label"]), item) for item in objects]
    columns = sorted((float(item["bb"].split(",")[0]), title[0]) for title, item in titled if title)
    assert [title for _, title in columns] == ["Forward", "Backward", "Update"]
    assert {"scaler", "schedule", "optimizer", "commit", "∂ weight", "∂ bias"} <= set(
        words(picture)
    )
    assert "scaler/isfinite_0" in boxes(mlp().explain(X, Y).draw(stage="train_step", depth=2))


@pytest.mark.parametrize("amp", [None, flow.bfloat16])
def test_every_stage_draws(amp):
    graph = training(flow.models.SmallCNN(), amp=amp)
    graph.config.set_gradient_accumulation_steps(2)
    graph.register_tensor_hook(lambda step, statistics: None)
    plan = graph.explain(X[:4].reshape(4, 1, 8, 8), Y[:4])
    for stage in plan.stages:
        shown = words(plan.draw(stage=stage))
        assert "conv2d" in shown and ("AMP is off" in shown) == (amp is None)


def test_a_long_flat_graph_folds_into_parts(monkeypatch):
    plan = Chain(600).explain(X)
    assert {"part 1", "part 19", "32 ops"} <= set(words(plan.draw()))
    monkeypatch.setattr(drawing, "MOST_CARDS", 500)
    with pytest.raises(ValueError, match="602 boxes.*smaller depth"):
        plan.draw(depth=1)


@pytest.mark.parametrize("name", [HOSTILE, "层 é", "a\x00b\nc"])
def test_names_stay_text(name, capfd):
    picture = training(Named(name)).explain(X, Y).draw()
    shown = name.replace("\x00", "\ufffd").replace("\n", "\ufffd")
    assert {f"{shown}!", f"{shown}?"} <= set(words(picture))
    tooltips = [link.attrib for link in ElementTree.fromstring(picture.svg()).findall(".//{*}a")]
    texts = [text.replace("\u200b", "") for each in tooltips for text in each.values()]
    assert any(f"model.{shown}!/linear_0" in text for text in texts)
    assert capfd.readouterr().err == ""


def test_warnings_are_in_the_picture():
    policy = flow.amp.Policy.preset("default").replace(keep_fp32=["nowhere"])
    with pytest.warns(UserWarning, match="nowhere"):
        plan = mlp(policy=policy).explain(X, Y)
    assert "'nowhere' matches no op" in " ".join(words(plan.draw()))


def test_an_overlay_paints_ops_and_the_modules_that_hide_them(resnet):
    worst, hidden = "model.layer4.1.conv2/conv2d_0", "model.layer1.0.conv1/conv2d_0"
    paints = {
        worst: Paint("#ffaaaa", note="error <9%>", rank=9, outlined=True),
        hidden: Paint("#ffeeaa", rank=2),
        "model.layer1.0.conv2/conv2d_0": Paint("#eeeeee", rank=1),
    }
    overlay = Overlay(paints, title="Errors", legend=[("#ffaaaa", "large")], reveal=[worst])
    picture = Drawing(resnet._step, overlay=overlay)
    fills = {name: box["fillcolor"] for name, box in boxes(picture).items()}
    assert [fills[worst], fills["earlier in model"]] == ["#ffaaaa", "#ffeeaa"]
    assert fills["later in model"] == "#ffffff"
    assert {"error <9%>", "Errors", "large"} <= set(words(picture))
    assert picture.svg().startswith("<svg") and " id=" not in picture.svg()


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.svg", b"<svg"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")],
)
def test_save(plan, tmp_path, name, start):
    plan.draw().save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_mistakes_name_the_cure(plan, tmp_path):
    with pytest.raises(ValueError, match="stage must be one of .*'train_step'"):
        plan.draw(stage="backward")
    with pytest.raises(ValueError, match="depth must be at least 0"):
        plan.draw(depth=-1)
    with pytest.raises(ValueError, match="must end in one of .svg"):
        plan.draw().save(tmp_path / "graph.jpg")
    with pytest.raises(FileNotFoundError, match="Create it first"):
        plan.draw().save(tmp_path / "missing" / "graph.svg")
    with pytest.raises(RuntimeError, match="could not draw"):
        engine.render("digraph { a [label=<<b>>] }", "svg")


def test_a_plan_displays_as_its_picture(plan):
    data, _ = plan._repr_mimebundle_()
    assert data["image/svg+xml"] == plan.draw().svg() and data["text/plain"] == repr(plan)
    assert data["image/png"].startswith(b"\x89PNG")
    assert isinstance(plan.draw().to_graphviz(), graphviz.Digraph)


def test_without_pygraphviz_a_dot_program_draws_and_else_a_table_says_why(
    plan, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    (text,) = plan._repr_mimebundle_()[0].values()
    assert "model/tanh_0" in text and "libglib2.0-0 libx11-6 libxext6 libxrender1" in text
    kept = tmp_path / "graph.svg"
    kept.write_text("the old picture")
    with pytest.raises(RuntimeError, match="libxrender1"):
        plan.draw().save(kept)
    assert kept.read_text() == "the old picture"
    plan.draw().save(tmp_path / "graph.dot")

    echo = "import sys; print('<svg>', sys.argv[1], sys.stdin.read().split()[0])"
    (tmp_path / "dot").write_text(f"#!{sys.executable}\n{echo}")
    (tmp_path / "dot").chmod(0o755)
    assert plan.draw().svg().endswith("> -Tsvg digraph\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be without fonts")
def test_without_system_fonts_matplotlib_lends_its_own_and_nothing_is_printed(tmp_path):
    script = (
        "import pathlib, sys; from amptutor.viz import engine\n"
        "engine._FONT_FOLDER = pathlib.Path(sys.argv[1])\n"
        "sys.stdout.buffer.write(engine.render('digraph { a [fontname=\"DejaVu Sans\"] }', 'pdf'))"
    )
    environment = {name: value for name, value in os.environ.items() if "FONTCONFIG" not in name}
    done = subprocess.run(
        [sys.executable, "-c", script, str(tmp_path)],
        env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    # A PDF names its fonts, in streams that may be compressed.
    streams = re.findall(rb"stream\n(x.*?)endstream", done.stdout, flags=re.DOTALL)
    content = done.stdout + b"".join(map(zlib.decompress, streams))
    assert b"+DejaVuSans" in content and done.stderr == b""
