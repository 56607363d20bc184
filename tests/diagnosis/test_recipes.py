"""`diagnose` on a graph with a recipe, and the table of recipes."""

import json

import ml_dtypes
import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import Quantizer, Recipe
from amptutor.widgets import ColoringExplorer, RangeExplorer
from tests.diagnosis.graphs import diagnosed, floats, inference, paste_fix
from tests.engine import FunctionGraph

FIRST, LAST = "model.fc1/linear_0", "model.fc2/linear_0"
linear = nn.functional.linear
slow = pytest.mark.slow


def digits(size, outlier=None):
    """The sample with the outlier is masked from the loss."""
    train, _ = flow.data.digits()
    x, y = np.array(train.x[:size]), np.array(train.y[:size])
    if outlier:
        x[0, 0], y[0] = outlier, -100
    return x, y


def mlp(recipe, device="cpu", *, amp=None, scale=None):
    flow.manual_seed(0)
    model = flow.models.MLP([64, 32, 10]).to(device)
    sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = scale and flow.amp.GradScaler(init_scale=scale)
    return nn.TrainGraph(model, nn.CrossEntropyLoss(), sgd, amp=amp, scaler=scaler, recipe=recipe)


def gaussian(*shape, seed=0):
    return floats(np.random.default_rng(seed).normal(size=shape))


def lost(graph, *inputs, culprit, **options):
    return diagnosed(graph, *inputs, verdict="quantization_loss", culprit=culprit, **options)


@pytest.mark.parametrize("amp", [None, pytest.param(flow.bfloat16, marks=slow)])
def test_unscaled_gradients_vanish_in_a_large_batch(amp, device):
    report = lost(mlp("fp8_unscaled", device, amp=amp), *digits(1024), culprit=LAST)
    assert "grad_output" in report.evidence[1] and "100% of its nonzero" in report.evidence[1]
    assert report.fix.recipe == Recipe.preset("fp8_tensorwise")


def test_a_loss_scale_does_for_unscaled_gradients_what_a_scale_of_their_own_would():
    report = flow.diagnose(mlp("fp8_unscaled", amp=flow.float16, scale=2.0**14), *digits(1024))
    assert (report.verdict, report.usable_scales) == ("healthy", None)


def test_an_outlier_in_a_later_batch_flushes_the_other_samples():
    more = [digits(64, outlier=1e6)]
    report = lost(mlp("fp8_tensorwise"), *digits(64), culprit=FIRST, more_batches=more)
    assert (report.batch, report.fix.recipe.name) == (1, "fp8_rowwise")
    # The outlier itself is kept, and so the whole tensor's error is small.
    assert next(tensor for tensor in report.tensors if tensor.name == FIRST).error < 0.1


def test_a_huge_feature_does_not_hide_that_the_others_are_lost():
    """A unit that the ReLU always turns off has weights that flush those of the other units."""
    graph, batch = mlp("fp8_tensorwise"), digits(32)
    weight = graph.model.fc1.weight.numpy().copy()
    weight[0] = -1e6
    graph.model.load_state_dict({**graph.model.state_dict(), "fc1.weight": flow.tensor(weight)})
    table = flow.compare_recipes(graph, *batch, recipes=["fp8_tensorwise", "fp8_rowwise"])
    assert (table.over_limit("fp8_tensorwise"), table.over_limit("fp8_rowwise")) == (
        ["model.fc1"],
        [],
    )
    assert "operand weight loses most" in lost(graph, *batch, culprit=FIRST).evidence[1]


def test_a_huge_input_feature_does_not_hide_that_the_other_weights_get_no_gradient():
    x, y = digits(32)
    x[:, 0] = 1e6
    worst = flow.compare_recipes(mlp(None), x, y, recipes="fp8_tensorwise").worst("fp8_tensorwise")
    assert (worst.op, worst.operand, worst.is_over_limit) == (FIRST, "input_for_grad_weight", True)


def test_a_margin_that_would_flush_every_later_step_is_found_before_the_first():
    graph = mlp(Recipe.preset("fp8_delayed").replace(margin=30))
    assert lost(graph, *digits(16), culprit=FIRST).fix.recipe.name == "fp8_tensorwise"


def test_a_milder_outlier_trains_and_gets_a_warning():
    report = flow.diagnose(mlp("fp8_tensorwise"), *digits(64, outlier=1e5))
    assert report.verdict == "healthy" and "become zero" in report.warnings[0]


def test_a_spike_is_clipped_by_the_history_which_stays_as_it_was(device):
    graph, (x, y) = mlp("fp8_delayed", device), digits(64)
    graph(x, y)

    def state():
        return {name: np.asarray(v).tolist() for name, v in graph._members().histories.items()}

    before = state()
    assert flow.diagnose(graph, x, y).verdict == "healthy"
    report = flow.diagnose(graph, 30 * x, y)
    flow.compare_recipes(graph, 30 * x, y, recipes="fp8_delayed")
    assert len(before) == 6 and state() == before
    assert (report.verdict, report.culprit.name) == ("quantization_loss", FIRST)
    assert "clipped" in str(report.evidence) and report.fix.recipe.name == "fp8_tensorwise"


def test_a_first_step_has_no_history_and_is_given_none():
    graph = mlp("fp8_delayed")
    assert "no amax on record" in str(flow.diagnose(graph, *digits(16)).evidence)
    assert not graph._members().histories


@slow
@pytest.mark.parametrize(
    ("recipe", "amp", "outlier"),
    [
        ("tf32", None, None),
        ("fp8_unscaled", None, None),
        ("fp8_tensorwise", flow.float16, None),
        ("fp8_delayed", flow.bfloat16, None),
        ("fp8_rowwise", None, 1e6),
        ("fp8_blockwise", flow.bfloat16, None),
        ("mxfp8", flow.bfloat16, 1e6),
        ("mxfp4", None, None),
        ("nvfp4", flow.float16, None),
    ],
)
def test_runs_that_train_well_are_healthy_from_start_to_end(recipe, amp, outlier):
    graph = mlp(recipe, amp=amp, scale=1024.0 if amp is flow.float16 else None)
    train, test = flow.data.digits()
    for step, (x, y) in enumerate(train.batches(batch_size=64, steps=151, seed=0)):
        x, y = np.array(x), np.array(y)
        if outlier:
            x[0, 0], y[0] = outlier, -100
        if step % 150 == 0:
            diagnosed(graph, x, y, verdict="healthy", culprit=None)
        graph(x, y)
    assert test.accuracy(graph.model) > 0.9


def test_the_limits_fit_the_format():
    """An error that is usual in 4 bits is a fault in TF32, here through a sum that cancels."""
    x = gaussian(32, 1) + 0.002 * gaussian(32, 2, seed=1)
    graph = inference(lambda m, x: linear(x, m.w), "cpu", amp=None, w=[[1.0, -1.0], [2.0, -2.0]])
    graph.config.set_recipe("tf32")
    report = lost(graph, x, culprit="linear_0")
    assert 0.04 < report.matmuls[0].error < 0.3 and report.fix.removes_recipe


def test_four_bit_gradients_do_not_loosen_the_limit_of_an_eight_bit_output():
    recipe = Recipe.uniform(Quantizer("e4m3"), Quantizer("e2m1", (1, 16), "two_level"))
    table = flow.compare_recipes(mlp(None), *digits(16), recipes=recipe)
    limits = {(entry.matmul, entry.limit) for entry in table.errors["custom"]}
    assert limits == {("output", 0.3), ("grad_input", 0.7), ("grad_weight", 0.7)}


def three_layers(recipe):
    """Only the second is ill-conditioned: it subtracts two inputs that are nearly equal."""

    def forward(m, x):
        return linear(linear(linear(x, m.a) * m.tiny + 1, m.b), m.c)

    values = {"a": gaussian(2, 8), "tiny": [0.003], "b": [[1.0, -1.0]] * 4, "c": gaussian(3, 4)}
    graph = inference(forward, "cpu", amp=None, **values)
    graph.config.set_recipe(recipe)
    return graph


def test_where_no_scale_helps_the_fewest_layers_are_left_out():
    recipe = Recipe.uniform(Quantizer("e4m3", (1, 4), "mx_rceil"))
    report = lost(three_layers(recipe), gaussian(32, 8, seed=2), culprit="linear_1")
    assert report.fix.recipe == recipe.replace(exclude=["linear_1"])


def test_an_error_that_a_later_op_amplifies_is_not_healthy():
    def forward(m, x):
        return (20 * linear(x, m.w)).sin() + 0.1 * linear(x, m.v)

    graph = inference(forward, "cpu", amp=None, w=gaussian(8, 8), v=gaussian(8, 8, seed=1))
    graph.config.set_recipe("mxfp8")
    report = flow.diagnose(graph, gaussian(32, 8, seed=2))
    assert report.verdict == "quantization_loss" and "amplify" in str(report.evidence)
    assert report.fix.recipe.exclude == ("linear_0",) and report.culprit.name == "linear_0"
    milder = flow.diagnose(graph, 0.11 * gaussian(32, 8, seed=2))
    assert milder.verdict == "healthy" and "the output is" in milder.warnings[0]


def test_a_weight_that_the_recipe_leaves_with_no_gradient_gets_a_warning():
    """A small signal is rounded away on a large offset, though no matmul is far off."""

    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = nn.Linear(64, 8), nn.Linear(8, 10)

        def forward(self, x):
            return self.head(self.inner(30 + 0.01 * x) - self.inner(30 + 0 * x))

    flow.manual_seed(0)
    model = Offset()
    sgd = flow.optim.SGD(model.parameters(), lr=0.05)
    graph = nn.TrainGraph(model, nn.CrossEntropyLoss(), sgd, recipe="mxfp8")
    (warning,) = flow.diagnose(graph, *digits(32)).warnings
    assert "of model.head.weight and model.inner.weight is zero" in warning
    assert not flow.diagnose(mlp("mxfp4"), *digits(32)).warnings


def test_four_bits_that_fail_everywhere_become_eight():
    report = lost(mlp("nvfp4"), *digits(32, outlier=1e6), culprit=FIRST)
    assert report.fix.recipe.name == "fp8_rowwise"


def test_a_fault_of_half_precision_is_found_first_and_one_fix_covers_both():
    graph = mlp("fp8_tensorwise", amp=flow.float16, scale=1024.0)
    report = diagnosed(graph, *digits(32, 1e6), verdict="backward_overflow", culprit=FIRST)
    assert report.fix.kept and report.fix.recipe.name == "fp8_rowwise"


def test_a_graph_with_no_recipe_hears_of_none():
    report = flow.diagnose(mlp(None, amp=flow.float16, scale=1024.0), *digits(8, 1e6))
    assert report.verdict == "backward_overflow" and "recipe" not in str(report)


def test_a_recipe_does_not_loosen_the_limits_of_half_precision():
    graph = inference(lambda m, x: linear(x, m.w), "cpu", amp=flow.bfloat16, w=[[1.0, -1.0]] * 2)
    graph.config.set_recipe("tf32")
    x = gaussian(32, 1) + 0.02 * gaussian(32, 2, seed=1)
    assert flow.diagnose(graph, x).verdict == "precision_loss"


def test_a_recipe_in_the_users_own_code_is_judged_and_a_better_one_named():
    model = flow.models.MLP([64, 10])
    graph = FunctionGraph(flow.amp.use_recipe("fp8_tensorwise")(lambda x: model(x)), model=model)
    report = flow.diagnose(graph, digits(32, outlier=1e6)[0])
    assert (report.verdict, report.fix) == ("quantization_loss", None)
    assert "With 'fp8_rowwise' in its place" in report.evidence[-1]


def test_the_report_saves_draws_and_opens_in_the_explorers(tmp_path):
    graph = mlp("fp8_tensorwise", amp=flow.bfloat16)
    report = flow.diagnose(graph, *digits(32, outlier=1e6))
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["matmuls"][0]["operand"] == "input" and saved["fix"]["recipe"]["input"]
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "CULPRIT" in page and f">output {report.matmuls[0].error:.0%} off<" in page
    for explorer in (ColoringExplorer, RangeExplorer):
        explorer(report).close()
    paste_fix(graph, report)
    assert "fp8_rowwise" in report.fix.code


def test_the_table_holds_the_errors_of_a_plain_cast():
    x, weight = gaussian(16, 8), gaussian(4, 8, seed=1)
    graph = inference(lambda m, x: linear(x, m.w), "cpu", w=weight)
    table = flow.compare_recipes(graph, x, recipes="fp8_unscaled")
    narrow_x, narrow_weight = (floats(a.astype(ml_dtypes.float8_e4m3fn)) for a in (x, weight))
    errors = ((narrow_x @ narrow_weight.T - x @ weight.T) ** 2).sum(1)
    sizes = ((x @ weight.T) ** 2).sum(1)
    weights = 1 / np.maximum(sizes, np.quantile(sizes, 0.25))
    expected = max(errors.sum() / sizes.sum(), errors @ weights / (sizes @ weights)) ** 0.5
    assert table.worst("fp8_unscaled").error == pytest.approx(expected, rel=1e-4)
    assert "judges inference" in str(table)


def test_the_table_says_which_recipes_bear_an_outlier_and_draws_no_random_number(device):
    graph, batch = mlp("mxfp4", device, amp=flow.bfloat16), digits(32, outlier=1e6)
    flow.manual_seed(1)
    table = flow.compare_recipes(graph, *batch)
    drawn = flow.rand(1).item()
    flow.manual_seed(1)
    assert drawn == flow.rand(1).item()
    assert table.layers == ("model.fc1", "model.fc2")
    assert table.over_limit("fp8_tensorwise") == list(table.layers)
    assert table.over_limit("fp8_rowwise") == table.over_limit("mxfp8") == []
    assert [e.matmul for e in table.errors["mxfp8"] if e.layer == "model.fc1"] == [
        "output",
        "grad_weight",
    ]


def test_the_table_takes_titles_exclusions_and_micro_batches():
    graph = mlp(None)
    graph.config.set_gradient_accumulation_steps(2)
    x, y = (array[::-1] for array in digits(32, outlier=1e6))
    recipe = Recipe.preset("fp8_tensorwise").replace(exclude=["fc2"])
    table = flow.compare_recipes(graph, x, y, recipes={"<b>": recipe})
    assert table.over_limit("<b>") == ["model.fc1"] and table.worst("<b>", "model.fc2") is None
    assert "<b>" not in table._repr_html_()


def test_the_table_refuses_what_it_cannot_judge():
    graph, (x, y) = mlp(None), digits(8)
    with pytest.raises(ValueError, match="input of model.fc1 holds inf or NaN"):
        flow.compare_recipes(graph, x * np.nan, y)
    with pytest.raises(ValueError, match="mxfp8"):
        flow.compare_recipes(graph, x, y, recipes=["fp8"])
    with pytest.raises(ValueError, match="No linear layer ran"):
        flow.compare_recipes(inference(lambda m, x: x + 1, "cpu"), x)
    with pytest.raises(TypeError, match="flow.pytorch.compare_recipes"):
        flow.compare_recipes(graph.model, x)
