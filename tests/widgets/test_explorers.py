"""The Python side of the range, schedule and float explorers, and their static pictures."""

import json
import math

import numpy as np
import pytest

import amptutor as flow
from amptutor.viz.ranges import plot_ranges
from amptutor.widgets import FloatExplorer, RangeExplorer, ScheduleExplorer
from tests.widgets.graphs import digits_graph


@pytest.fixture(scope="module")
def batch():
    train, _ = flow.data.digits()
    return train.x[:32], train.y[:32]


def test_ranges_open_at_the_graphs_scale_and_follow_their_controls(batch):
    explorer = RangeExplorer(digits_graph(), x=batch[0], y=batch[1])
    assert (explorer.loss_scale, explorer.dtype) == (2**22, flow.float16)
    assert explorer.flushed == 0 < explorer.overflowed
    before = explorer._picture()
    explorer.loss_scale = 1024
    assert explorer.overflowed == 0 and explorer._picture() != before
    explorer.dtype, explorer.loss_scale = flow.bfloat16, 2**40
    assert explorer.overflowed == 0
    for scale in (1000, 2.0**41, 0):
        with pytest.raises(ValueError, match="loss_scale must be"):
            explorer.loss_scale = scale
    with pytest.raises(ValueError, match="float16 or amptutor.bfloat16"):
        explorer.dtype = flow.float32


@pytest.mark.parametrize(("scale", "nearest"), [(1000, 1024), (2.0**60,) * 2, (0.25, 0.25)])
def test_the_slider_reaches_any_scale_that_a_graph_has(scale, nearest, batch):
    graph = digits_graph()
    graph.set_grad_scaler(flow.amp.StaticGradScaler(scale_factor=scale))
    explorer = RangeExplorer(graph, *batch)
    low, high = explorer._table["exponents"]
    assert 2.0**low <= explorer.loss_scale == nearest <= 2.0**high


@pytest.mark.slow
def test_a_large_models_picture_keeps_the_layers_that_lose_most(batch):
    model = flow.models.MLP(sizes=[64, *[8] * 11, 10], activation="sigmoid", init="default")
    model.add_module(r"$\oops$", flow.nn.Linear(in_features=10, out_features=10))
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = flow.nn.TrainGraph(model, loss_fn=flow.nn.functional.cross_entropy, optimizer=sgd)
    explorer = RangeExplorer(graph, *batch)
    figure = plot_ranges(explorer._ranges, dtype=flow.float16, exponent=0)
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert len(names) == 17 and names[1] == "model.fc1/linear_0"
    assert "the 16 of 27 layers" in figure.get_suptitle()
    explorer.loss_scale = 2**40  # Now the last layer is among them, and its name is no formula.
    assert explorer._picture().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"warmup_steps": 3}, TypeError, "no setting 'warmup_steps'"),
        ({"warmup_factor": 2}, ValueError, "warmup_factor"),
        ({"warmup_iters": 2.5}, TypeError, "warmup_iters"),
        ({"inner": "OneCycleLR"}, ValueError, "CosineDecayLR"),
        ({"steps": 10**9}, ValueError, "Divide all lengths"),
    ],
)
def test_bad_schedule_settings_are_named(settings, error, words):
    with pytest.raises(error, match=words):
        ScheduleExplorer(**settings)


def test_a_schedule_with_no_warm_up_and_no_inner_part_is_flat():
    explorer = ScheduleExplorer(warmup_iters=0, inner="none", lr=0.5, steps=1)
    assert [line["rates"] for line in explorer._frame["lines"]] == [[0.5, 0.5]] * 3
    assert "no warm-up" in explorer._picture_text()
    assert explorer._picture().startswith(b"\x89PNG")


@pytest.mark.parametrize("value", [0, -0.0, "1e-45", 2**-24, -65520, 1e300, "inf", "-inf", "nan"])
def test_the_ends_of_the_formats_can_be_sent_to_the_browser(value):
    frame = json.loads(json.dumps(FloatExplorer(value=value)._frame, allow_nan=False))
    for shown in frame["formats"]:
        assert all(0 <= place <= 1 for place, _ in shown["ticks"])
        assert bool(shown["ticks"]) == (value != "nan")


@pytest.mark.parametrize(
    ("value", "labels"),
    [(3000, ["gap 2"]), (1, ["gap 2⁻¹¹", "gap 2⁻¹⁰"]), (0, ["gap 2⁻²⁴ ≈ 6e-08"]), ("inf", [])],
)
def test_the_gaps_around_a_float16(value, labels):
    assert [label for _, label in FloatExplorer(value=value)._frame["formats"][2]["gaps"]] == labels


def test_flipping_a_bit_twice_comes_back_even_by_way_of_nan():
    explorer = FloatExplorer(value=1.25)
    explorer._on_message(explorer, {"format": 2, "flip": 1}, [])
    assert math.isnan(explorer.value) and explorer._picture().startswith(b"\x89PNG")
    explorer._on_message(explorer, {"format": 2, "flip": 1}, [])
    assert explorer.value == 1.25


def test_a_float_takes_scalars_and_refuses_the_rest():
    explorer = FloatExplorer(value=flow.tensor(0.5))
    assert explorer._picture_text() == "0.5 is 0.5 in float32, 0.5 in bfloat16, 0.5 in float16"
    explorer.value = np.float16(3)
    with pytest.raises(ValueError, match="Cannot make a number of 'three'"):
        explorer.value = "three"
    with pytest.raises(TypeError, match="one number"):
        explorer.value = [1, 2]
    assert explorer.value == 3


@pytest.mark.parametrize(("name", "largest"), [("e5m2", 57344), ("e4m3", 448), ("e2m1", 6)])
def test_ranges_in_a_narrow_format(name, largest):
    class Layer(flow.nn.Graph):
        def build(self, x):
            return x @ flow.ones(1, 1)

    quantizer = flow.amp.Quantizer(name, scale=None)
    tie = quantizer.elements.smallest / 2
    edges = np.array([[tie], [largest]], np.float32)
    x = np.concatenate([edges, np.nextafter(edges, np.inf), edges * 2])
    explorer = RangeExplorer(Layer(), x)
    explorer.dtype = name.upper()
    assert explorer.dtype == name
    assert f"{name} flushes 17% to zero and clips 33%" in explorer._picture_text()
    assert np.count_nonzero(flow.amp.quantize(x, quantizer).numpy() == 0) == 1


def test_floats_in_other_formats():
    explorer = FloatExplorer(500, formats=[flow.bfloat16, "E4M3"])
    assert explorer._picture_text() == "500 is 500 in bfloat16, 448 in e4m3"
    explorer._on_message(explorer, {"toggle": "e8m0"}, [])
    explorer._on_message(explorer, {"format": 2, "step": -1}, [])
    assert (explorer.formats, explorer.value) == (("bfloat16", "e4m3", "e8m0"), 256)
    explorer.formats = explorer._frame["choices"]
    for text in ("0", "-0", "inf", "-inf", "nan", "1e400", "1e-400", "3", "448"):
        explorer.value = text
        assert all(row["sentence"] for row in explorer._frame["formats"])
    for formats, message in [([], "at least one"), ("fp8", "e4m3"), ([flow.int32], "Each format")]:
        with pytest.raises(ValueError, match=message):
            explorer.formats = formats
