import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import Quantizer, Recipe
from amptutor.amp.recipes.presets import PRESETS
from amptutor.widgets import BlockExplorer

GAUSSIAN = np.random.default_rng(0).standard_normal((40, 70)).astype(np.float32)
X, Y = GAUSSIAN[:16, :8], GAUSSIAN[16:32, :3]


def make_graph(between=nn.ReLU, **options):
    model = nn.Sequential(nn.Linear(8, 40), between(), nn.Linear(40, 3))
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    return model, nn.TrainGraph(model, nn.functional.mse_loss, optimizer, **options)


def table_of(explorer):
    header, *rows = explorer._frame["table"]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.parametrize("recipe", sorted(set(PRESETS) - {"fp8_delayed"}))
def test_the_values_are_the_engine_s(recipe):
    explorer = BlockExplorer(GAUSSIAN, recipe=recipe)
    expected = flow.amp.quantize(GAUSSIAN, recipe).numpy()
    np.testing.assert_array_equal(explorer.quantized, expected)
    assert explorer.flushed == np.mean(expected == 0)
    error = np.linalg.norm(expected - GAUSSIAN) / np.linalg.norm(GAUSSIAN)
    assert explorer.error == pytest.approx(error, rel=1e-4)
    assert (explorer.clipped > 0) == (recipe in ("mxfp4", "nvfp4"))


@pytest.mark.parametrize(
    ("recipe", "operand", "victims"),
    [
        ("fp8_tensorwise", "input", np.s_[:, :]),
        ("fp8_rowwise", "input", np.s_[35, :]),
        ("fp8_rowwise", "input_for_grad_weight", np.s_[:, 40]),
        ("mxfp8", "input", np.s_[35, 32:64]),
        ("mxfp8", "weight_for_grad_input", np.s_[32:, 40]),
    ],
)
def test_an_outlier_flushes_its_own_block(recipe, operand, victims):
    explorer = BlockExplorer(GAUSSIAN, recipe=recipe, operand=operand, outlier=1e8)
    explorer.outlier_at = (35, 40)
    expected = np.zeros(GAUSSIAN.shape, bool)
    expected[victims], expected[35, 40] = True, False
    np.testing.assert_array_equal(explorer.quantized == 0, expected)
    assert explorer.flushed == expected.sum() / (expected.size - 1)
    assert f"{expected.sum():,} nonzero values" in explorer._frame["verdict"]
    levels = np.frombuffer(explorer._frame["maps"][2]["levels"], np.uint8).reshape(expected.shape)
    marks = {name: int(level) for level, (name, _) in explorer._frame["marks"].items()}
    np.testing.assert_array_equal(levels == marks["flushed to 0"], expected)


def test_under_delayed_scaling_the_outlier_itself_pays():
    explorer = BlockExplorer(GAUSSIAN, recipe="fp8_delayed", outlier=1e6)
    amax = abs(GAUSSIAN).max()
    assert explorer.scales.item() == pytest.approx(448 / amax) and explorer.flushed == 0
    assert f"is clipped to {amax:.3g}" in explorer._frame["verdict"]
    table = table_of(explorer)
    assert table["fp8_delayed"]["outlier"] == f"{amax:.3g}"
    assert table["fp8_unscaled"]["outlier"] == "448" and table["fp8_tensorwise"]["outlier"] == "1e6"


def test_a_rotation_is_undone_for_the_error():
    fine = Recipe.uniform(Quantizer("tf32", scale=None)).replace(hadamard=True)
    explorer = BlockExplorer(GAUSSIAN, recipe=fine, operand="input_for_grad_weight", outlier=100)
    assert explorer.values.shape == (48, 70) and np.all(abs(explorer.values[:16, 0]) > 20)
    assert 0 < explorer.error < 1e-3 and table_of(explorer)["custom"]["outlier"] == "100"


def test_a_rotation_does_not_save_an_outlier_s_neighbors():
    explorer = BlockExplorer(GAUSSIAN, recipe="nvfp4", operand="input_for_grad_weight", outlier=1e3)
    assert "mixed with have an error of 100%" in explorer._frame["verdict"]


def test_a_graph_s_operands_make_its_next_update():
    """Dropout masks and the loss scale included. The explorer itself changes nothing."""
    model, graph = make_graph(nn.Dropout, scaler=flow.amp.StaticGradScaler(8.0))
    graph(X, Y)
    explorer = BlockExplorer(graph, X, Y, layer="2", operand="grad_output_for_grad_weight")
    gradient = explorer.values
    assert "loss scale of 8" in explorer._frame["explanation"]
    explorer.operand = "input_for_grad_weight"
    hidden = explorer.values
    explorer.operand = "weight"
    graph(X, Y)
    expected = explorer.values - 0.1 * gradient.T @ hidden / 8
    np.testing.assert_allclose(model[2].weight.numpy(), expected, atol=1e-6)


def test_it_opens_at_the_graph_s_recipe_and_history():
    recipe = Recipe.preset("fp8_delayed").replace(margin=1)
    _, graph = make_graph(recipe=recipe.replace(exclude=["2"]), amp=flow.bfloat16)
    graph(np.full_like(X, 0.125), Y)
    explorer = BlockExplorer(graph, X, Y)
    assert explorer.recipe == recipe and explorer.layer == "model.0/linear_0"
    assert explorer.scales.item() == 448 / 0.125 / 2
    assert explorer.clipped == np.mean(abs(explorer.values) > 0.25) > 0.5


def test_accumulation_shows_the_first_micro_batch():
    _, graph = make_graph()
    graph.config.set_gradient_accumulation_steps(2)
    np.testing.assert_array_equal(BlockExplorer(graph, X, Y).values, X[:8])


def test_it_draws_from_no_generator():
    flow.manual_seed(0)
    expected = flow.rand(3).numpy()
    flow.manual_seed(0)
    BlockExplorer(GAUSSIAN, recipe="nvfp4", operand="grad_output")
    np.testing.assert_array_equal(flow.rand(3).numpy(), expected)


def test_another_layer_keeps_what_fits():
    _, graph = make_graph()
    explorer = BlockExplorer(graph, X, Y, layer="model.2", operand="weight_for_grad_input")
    explorer.outlier, explorer.outlier_at = 10, (-1, -1)
    explorer._on_message(explorer, explorer._frame["choices"] | {"layer": "model.0/linear_0"}, [])
    assert (explorer.operand, explorer.outlier_at, explorer.values[2, 7]) == ("weight", (2, 7), 10)


def test_a_large_tensor_is_shown_in_part_and_counted_whole():
    large = np.ones((2, 50, 300), np.float32)
    explorer = BlockExplorer(large, recipe="fp8_blockwise", outlier=1e9, outlier_at=(99, 299))
    assert explorer._frame["window"] == [[36, 100], [172, 300]]
    assert explorer._frame["edges"][1] == [0, 84, 128]
    assert explorer.flushed == 43 / (large.size - 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [np.zeros((3, 3)), np.array(2.0), [1, 2, 3], [[np.inf, np.nan, 1e-44, 3e38]]]
)
def test_odd_tensors(values):
    for operand in ("input", "input_for_grad_weight"):
        explorer = BlockExplorer(values, recipe="nvfp4", operand=operand)
        assert 0 <= explorer.error <= 1 and "nan" not in str(explorer._frame["table"])
    assert explorer._picture().startswith(b"\x89PNG")


def test_a_pytorch_parameter():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Linear(4, 3).to(torch.bfloat16).weight
    np.testing.assert_array_equal(BlockExplorer(weight.T).values, weight.T.detach().float().numpy())


def test_bad_arguments():
    model, graph = make_graph()
    for arguments, keywords, message in [
        ((model, X), {}, "Wrap a model in nn.TrainGraph"),
        ((graph,), {}, "Pass a batch"),
        ((graph, X, Y), {"layer": "model.1"}, "The nearest are: model"),
        ((graph, X, Y), {"operand": "grad_output"}, "Choose one of: .*grad_output_for_grad_weight"),
        ((X, "mxfp8"), {}, "The options are keywords"),
        ((X,), {"layer": "fc1"}, "A tensor has no layers"),
        ((X,), {"recipe": "fp8"}, "fp8_tensorwise"),
        ((X,), {"outlier": np.inf}, "outlier"),
        ((X,), {"outlier_at": (16, 0)}, "16 rows and 8 columns"),
        ((X[:0],), {}, "empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            BlockExplorer(*arguments, **keywords)
