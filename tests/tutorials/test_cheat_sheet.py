"""The cheat sheet's code runs, and its tables are the engine's."""

import re

import ml_dtypes

import amptutor as flow
from tests.tutorials.rebuild import find_notebooks
from tests.tutorials.running import cells_of

(PAGE,) = cells_of(*find_notebooks("cheat_sheet"))


def row(title):
    (line,) = re.findall(rf"^\| {title} \|(.*)\|$", PAGE.source, flags=re.MULTILINE)
    return [cell.strip() for cell in line.split("|")]


def test_the_code_takes_a_step():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.source, flags=re.DOTALL)
    x, y = next(flow.data.digits()[0].batches(batch_size=8))
    variables = {"flow": flow, "model": flow.models.MLP(sizes=[64, 10]), "x": x, "y": y}
    exec(code, variables)
    assert variables["graph"].state_dict()["graph.counters"]["calls"] == 1


def test_the_limits_are_the_formats():
    narrow = {"E4M3": "float8_e4m3fn", "E5M2": "float8_e5m2", "E2M1": "float4_e2m1fn"}
    for name in ("float16", "bfloat16", *narrow):
        info = ml_dtypes.finfo(narrow.get(name, name))
        shown = [float(cell.replace(",", "")) for cell in row(name)[:3]]
        limits = [info.max, info.smallest_subnormal, info.eps]
        assert [f"{n:.2g}" for n in shown] == [f"{float(n):.2g}" for n in limits]


def test_each_example_is_in_its_class():
    policy = flow.amp.Policy.preset("default")
    classes = {op: c for c in ("white", "black", "gray", "clear") for op in getattr(policy, c)}
    for op_class in ("white", "black", "gray", "clear", "unlisted"):
        examples = re.findall(r"`(\w+)`", row(op_class)[-1])
        assert {classes.get(op, "unlisted") for op in examples} == {op_class}
