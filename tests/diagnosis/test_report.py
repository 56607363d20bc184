"""The report as text, as JSON, as a page and in a notebook."""

import dataclasses
import json
from html.parser import HTMLParser

import pytest

import amptutor as flow
from amptutor import nn
from amptutor.viz import diagnosis, engine
from tests.diagnosis.graphs import classifying, floats, paste_fix
from tests.engine import FunctionGraph, batch

ODD_NAME = """<script>"it's" & $x$ \\N</script>"""


def overflowing(name="head"):
    model = nn.Module()
    model.add_module(name, layer := nn.Linear(1, 1, bias=False))
    nn.init.constant_(layer.weight, 300.0)
    graph = FunctionGraph(lambda x: layer(x.tanh() * 300), model=model, amp=flow.float16)
    return graph, flow.diagnose(graph, floats([[20]]))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_text_joins_the_op_its_line_its_reason_and_the_numbers():
    _, report = overflowing()
    text = " ".join(str(report).split())
    for part in [
        "forward_overflow",
        "Culprit: model.head/linear_0 Module: model.head",
        f"{__file__}:{report.culprit.source.line}: graph = FunctionGraph(",
        "Why float16: linear is white",
        "reach 90,000, and float16 ends at 65,504",
        "Keep model.head/linear_0 in float32",
        "graph.config.enable_amp(True, dtype=flow.float16, policy=policy)",
        "model.head/linear_0 float16 90,000 0.728x",
    ]:
        assert part in text


def test_json_is_strict_and_complete(tmp_path):
    report = flow.diagnose(classifying(flow.models.MLP(sizes=[4, 3])), batch()[0] * 0, batch()[1])
    for each in (report, overflowing()[1]):
        each.save(tmp_path / "report.json")
        saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
        assert saved == each.to_dict() and len(saved["tensors"]) == len(each.tensors)
    assert report.to_dict()["tensors"][0]["headroom"] is None
    assert saved["verdict"] == "forward_overflow" and saved["culprit"]["module"] == "model.head"
    assert saved["culprit"]["source"]["file"] == __file__
    assert saved["fix"]["keep_fp32"] == ["model.head/linear_0"]


def test_the_page_needs_nothing_else_and_names_stay_text(tmp_path):
    graph, report = overflowing(ODD_NAME)
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "svg" in page.tags and "script" not in page.tags and not page.links
    assert f"model.{ODD_NAME}/linear_0" in page.text and report.fix.code in page.text
    assert all(tensor.name in page.text for tensor in report.tensors)

    shown = Page(report._repr_html_())
    assert "script" not in shown.tags and shown.links[0].startswith("data:image/png")
    paste_fix(graph, report)
    assert graph(floats([[20]])).item() == 90_000


def test_the_graph_is_painted_with_the_error_and_the_culprit():
    paints = diagnosis.drawing(overflowing()[1])._overlay.paints
    culprit, before = paints["model.head/linear_0"], paints["mul_0"]
    assert culprit.outlined and culprit.note == "CULPRIT\nreaches 90,000"
    assert not before.outlined and before.note == "error 0%" and before.fill != culprit.fill


def test_trouble_in_the_gradients_is_painted_on_their_ops():
    model = flow.models.MLP(sizes=[4, *[8] * 9, 3], activation="sigmoid", init="default")
    paints = diagnosis.drawing(
        flow.diagnose(classifying(model, scale=1.0), *batch())
    )._overlay.paints
    assert "gradient 100% lost" in paints["model.fc1/linear_0"].note
    assert paints["model.fc10/linear_0"].note == ""


def test_code_for_another_framework_shows_in_every_view():
    _, report = overflowing()
    fix = dataclasses.replace(report.fix, other_code={"PyTorch": "model.head.float()"})
    report = dataclasses.replace(report, fix=fix)
    for view in (repr(fix), repr(report), report._repr_html_(), json.dumps(report.to_dict())):
        assert "PyTorch" in view and "model.head.float()" in view


def test_the_page_does_without_graphviz(monkeypatch):
    def missing(source, file_format):
        raise engine.GraphvizMissing("Install Graphviz.")

    monkeypatch.setattr(engine, "render", missing)
    text = Page(diagnosis.page(overflowing()[1])).text
    assert "Install Graphviz." in text and "model.head/linear_0" in text


def test_a_bad_file_name_writes_nothing(tmp_path):
    _, report = overflowing()
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save(tmp_path / "report.txt")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        report.save(tmp_path / "missing" / "report.json")
    assert not list(tmp_path.iterdir())
