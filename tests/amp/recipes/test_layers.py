import math
import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import Quantizer, Recipe, quantize, use_recipe
from amptutor.frontend.dispatch import apply
from amptutor.ops import quantizing
from tests.amp.recipes.recorded import PRESETS, linear_results
from tests.engine import FunctionGraph, minimizing, weights

F = nn.functional
_draw = np.random.default_rng(0).standard_normal
X, LABELS = _draw((3, 14, 20)).astype(np.float32), np.arange(42) % 5
W, GRAD = _draw((7, 20)).astype(np.float32), _draw((3, 14, 7)).astype(np.float32)
DELAYED = Recipe.preset("fp8_delayed")


def network(seed=0):
    flow.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 40), nn.ReLU(), nn.Linear(40, 5), nn.Flatten(0, 1))


def trainer(model, recipe, rounding="nearest", **settings):
    optimizer = flow.optim.SGD(model.parameters(), 0.1, 0.9, weight_rounding=rounding)
    return nn.TrainGraph(model, F.cross_entropy, optimizer, recipe=recipe, **settings)


def bits(model):
    return [parameter.numpy().tobytes() for parameter in model.parameters()]


def histories(graph):
    return {k: v.tolist() for k, v in graph.state_dict().get("graph.amax_histories", {}).items()}


def quantized_layers(graph, *inputs):
    nodes = graph._step_source.observe((inputs, {})).whole().stages["quantized"].nodes
    return sorted({node.module for node in nodes if node.op == "quantize"})


@pytest.mark.parametrize("amp", [None, flow.bfloat16, flow.float16])
@pytest.mark.parametrize("preset", PRESETS[1:])
def test_eager_code_and_a_graph_train_alike_to_the_bit(preset, amp):
    recipe = Recipe.preset(preset)
    if preset == "nvfp4":  # The two draw different random numbers.
        recipe = recipe.replace(grad_output=recipe.input, grad_output_for_grad_weight=recipe.input)
    graphed, eager, plain = network(), network(), network()
    graph = trainer(graphed, recipe, amp=amp, policy="pytorch")
    unquantized = trainer(plain, None, amp=amp, policy="pytorch")
    optimizer = flow.optim.SGD(eager.parameters(), 0.1, 0.9)
    for _ in range(3):
        graph(X, LABELS), unquantized(X, LABELS), optimizer.zero_grad()
        with use_recipe(recipe), flow.amp.auto_cast(amp is not None, dtype=amp):
            loss = F.cross_entropy(eager(X), flow.tensor(LABELS))
        loss.backward()
        optimizer.step()
    assert bits(graphed) == bits(eager) != bits(plain)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_each_matmul_has_blocks_along_its_summed_axis(mode):
    def product(left, right):
        return quantize(left, "mxfp4").numpy() @ quantize(right, "mxfp4").numpy().T

    x, grad = X.reshape(42, 20), GRAD.reshape(42, 7)
    expected = product(x, W), product(grad, W.T), product(grad.T, x.T)
    for found, wanted in zip(linear_results(X, W, GRAD, "mxfp4", mode), expected, strict=True):
        np.testing.assert_allclose(found.reshape(wanted.shape), wanted, atol=1e-5)


def test_the_rotation_is_a_hadamard_matrix_and_cancels():
    matrix = apply(quantizing.rotate, x=flow.eye(16)).numpy()
    np.testing.assert_array_equal(np.abs(matrix), 0.25)
    np.testing.assert_array_equal(matrix @ matrix.T, np.eye(16))
    assert np.abs(matrix.sum(1)).max() < 4  # With no signs, a constant would become one outlier.
    rotated_only = Recipe(input=Quantizer("e4m3"), hadamard=True)
    *_, grad_weight = linear_results(X, W, GRAD, rotated_only, "graph")
    np.testing.assert_allclose(grad_weight, GRAD.reshape(42, 7).T @ X.reshape(42, 20), atol=1e-4)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_delayed_scaling_goes_by_the_earlier_amaxes(mode):
    recipe = Recipe(input=DELAYED.input, history_length=2, margin=1)
    layer = nn.Linear(20, 20, bias=False)
    layer.load_state_dict({"weight": flow.eye(20)})
    graph = FunctionGraph(layer, layer=layer)
    graph.config.set_recipe(recipe)
    run = graph if mode == "graph" else use_recipe(recipe)(lambda x: layer(x))
    unit = X / np.abs(X).max()
    # A tensor of zeros leaves the history as it is.
    for amax, past in [(2, None), (60, 2), (1, 60), (0, 60), (3, 60), (1, 3)]:
        x, multiplier = unit * amax, np.float32(448 / past / 2 if past else 1)
        expected = quantize(x * multiplier, "fp8_unscaled").numpy() / multiplier
        np.testing.assert_array_equal(run(x).numpy(), expected)


@pytest.mark.parametrize("preset", PRESETS[1:])
def test_a_recipe_does_not_hide_an_overflow_from_the_scaler(preset):
    model = network()
    before = bits(model)
    graph = trainer(model, preset, amp=flow.float16, scaler=flow.amp.GradScaler(init_scale=2.0**30))
    graph(X, LABELS)
    assert bits(model) == before
    assert graph.grad_scaler.get_scale() == 2.0**29


def test_a_skipped_step_leaves_the_histories_as_they_were():
    graph = trainer(network(), DELAYED, scaler=flow.amp.GradScaler())
    graph(X, LABELS)
    before = histories(graph)
    assert before["model.0/linear_0/input"][:2] == [np.abs(X).max(), 0]
    graph.inject_overflow()
    graph(X * 5, LABELS)
    assert histories(graph) == before


def test_each_micro_batch_is_a_step_of_the_history():
    graph = trainer(network(), DELAYED)
    graph.config.set_gradient_accumulation_steps(3)
    graph(X, LABELS)
    assert histories(graph)["model.0/linear_0/input"][:4] == [*np.abs(X).max((1, 2))[::-1], 0]


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_resumed_run_is_bit_exact(tmp_path, rounding, has_run):
    recipe = DELAYED.replace(grad_output=DELAYED.grad_output.replace(rounding="stochastic"))
    batches = [flow.tensor(X * size).to(flow.bfloat16) for size in (3, 1, 2, 1, 1, 2)]
    first, second = (trainer(network(s).to(flow.bfloat16), recipe, rounding) for s in (0, 1))
    for step, x in enumerate(batches):
        if step == 3:
            flow.save(first.state_dict(), tmp_path / "run")
        first(x, LABELS)
    if has_run:
        second(batches[0] * 100, LABELS)
    second.load_state_dict(flow.load(tmp_path / "run"))
    for x in batches[3:]:
        second(x, LABELS)
    assert bits(first.model) == bits(second.model)
    assert histories(first) == histories(second)


def test_state_from_before_the_recipe_starts_the_histories_afresh():
    graph = trainer(network(), None)
    saved = graph.state_dict()
    assert "graph.amax_histories" not in saved
    graph.config.set_recipe(DELAYED)
    loss = graph(X, LABELS).item()
    graph.load_state_dict(saved)
    assert graph(X, LABELS).item() == loss


def test_a_shorter_history_keeps_the_latest_amaxes():
    graph, unit = trainer(network(), DELAYED), X / np.abs(X).max()
    for size in (1, 2, 4):
        graph(unit * size, LABELS)
    graph.config.set_recipe(DELAYED.replace(history_length=3))
    graph(unit * 8, LABELS)
    assert histories(graph)["model.0/linear_0/input"] == [8, 4, 2]


def test_a_damaged_history_is_refused():
    graph = trainer(network(), DELAYED)
    damaged = graph.state_dict() | {"graph.amax_histories": {"a": flow.tensor([math.nan])}}
    with pytest.raises(flow.CheckpointError, match="amax history"):
        graph.load_state_dict(damaged)


def test_explain_makes_no_history():
    graph = trainer(network(), DELAYED)
    assert "quantized" in graph.explain(X, LABELS).stages
    assert not histories(graph)


@pytest.mark.parametrize("entry", ["model.2", "2", "*.[2-9]", "model.2/linear_0"])
def test_layers_are_left_out_by_name(entry):
    recipe, model = Recipe.preset("mxfp4").replace(exclude=[entry]), network()
    assert quantized_layers(trainer(model, recipe), X, LABELS) == ["model.0"]
    with use_recipe("mxfp4"):
        hidden = model[0](X).relu()
    with warnings.catch_warnings(action="error"), use_recipe(recipe):
        assert model(X).tolist() == model_head(model, hidden).tolist()


@use_recipe(None)
def model_head(model, hidden):
    return model[3](model[2](hidden))


def test_use_recipe_inside_build_overrides_the_graphs_recipe():
    model = network()
    graph = FunctionGraph(lambda x: model_head(model, model[0](x)), model=model)
    graph.config.set_recipe("mxfp8")
    assert quantized_layers(graph, X) == ["model.0"]
    inner = use_recipe("mxfp4")(lambda x: model(x))
    assert FunctionGraph(inner, model=model)(X).tolist() == inner(X).tolist() != model(X).tolist()


def test_a_graph_follows_a_new_recipe():
    model = network()
    graph = FunctionGraph(model, model=model)
    for recipe in (None, "mxfp4", "fp8_rowwise", None):
        graph.config.set_recipe(recipe)
        with use_recipe(recipe):
            expected = model(X)
        assert graph(X).tolist() == expected.tolist()


def test_what_has_no_effect_warns():
    misspelled, model = Recipe.preset("mxfp8").replace(exclude=["head"]), network()
    with pytest.warns(UserWarning, match="'head'.*model.0, model.2"):
        trainer(model, misspelled)(X, LABELS)
    with pytest.warns(UserWarning, match="'head'.*model.0, model.2"), use_recipe(misspelled):
        model(X)
    with pytest.warns(UserWarning, match="turn AMP off"):
        trainer(model, "tf32", amp=flow.bfloat16)(X, LABELS)
    graph = FunctionGraph(lambda x: x @ flow.tensor(W.T))
    with pytest.warns(UserWarning) as caught, use_recipe("mxfp8"):
        graph(X)
    assert "does not reach into a graph" in str(caught[0].message)
    graph.config.set_recipe("mxfp8")
    with pytest.warns(UserWarning, match="matmul are not quantized"):
        graph(X)


def test_a_block_that_changes_no_number_warns():
    with pytest.warns(UserWarning, match="matmul are not quantized"), use_recipe("mxfp8"):
        nn.Conv2d(1, 1, 1)(flow.ones(1, 1, 2, 2))
    half = flow.amp.auto_cast(dtype=flow.bfloat16)
    with pytest.warns(UserWarning, match="turn AMP off"), use_recipe("tf32"), half:
        network()(X)


@pytest.mark.parametrize(
    "recipe", [DELAYED, Recipe.preset("mxfp4").replace(exclude=["model.0/linear_1"])]
)
def test_each_call_of_a_shared_layer_counts_by_itself(recipe):
    def twice():
        flow.manual_seed(0)
        shared = nn.Linear(20, 20)
        return nn.Sequential(shared, nn.ReLU(), shared, nn.Flatten(0, 1))

    graph, eager = trainer(twice(), recipe), twice()
    optimizer = flow.optim.SGD(eager.parameters(), 0.1, 0.9)
    with use_recipe(recipe):
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(eager(X), flow.tensor(LABELS)).backward()
            optimizer.step()
    for _ in range(3):
        graph(X, LABELS)
    assert bits(graph.model) == bits(eager)


def test_gradients_of_gradients_are_refused():
    model = weights(x=X, w=W)

    @use_recipe("mxfp8")
    def penalty():
        y = F.linear(model.x, model.w).tanh().sum()
        return flow.autograd.grad(y, model.x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match="no gradients of gradients"):
        penalty()
    with pytest.raises(flow.GraphError, match="no gradients of gradients"):
        minimizing(penalty, model, flow.optim.SGD(model.parameters()))()


def test_a_bad_call_gets_the_layers_own_error():
    with pytest.raises(ValueError, match="expected 20 features"), use_recipe("mxfp8"):
        network()(GRAD)


@pytest.mark.parametrize(
    ("preset", "weight", "activation", "scales"),
    [
        ("fp8_tensorwise", 64 * 96, 32 * 64, 4 + 4),
        ("fp8_delayed", 64 * 96, 32 * 64, 4 + 4 + 3 * 4096),
        ("fp8_rowwise", 2 * 64 * 96, 32 * 64, 4 * (96 + 64) + 4 * 64),
        ("mxfp8", 2 * 64 * 96, 32 * 64, 2 * 64 * 96 // 32 + 32 * 64 // 32),
        ("nvfp4", 64 * 96 // 2, 32 * 64 // 2, (4 * 6 + 4) + (32 * 64 // 16 + 4)),
    ],
)
@pytest.mark.parametrize("amp", [None, flow.bfloat16])
def test_the_cost_counts_true_bytes(preset, weight, activation, scales, amp):
    model = weights(x=np.ones((32, 64), np.float32), w=np.ones((96, 64), np.float32))
    optimizer = flow.optim.SGD(model.parameters())
    graph = minimizing(lambda: F.linear(model.x + 1, model.w).sum(), model, optimizer, amp=amp)
    graph.config.set_recipe(preset)
    cost = graph.explain().cost()
    held = cost.with_amp
    assert (held.half_copies, held.activations, held.scales) == (weight, activation, scales)
    assert (cost.without_amp.activations, cost.without_amp.scales) == (4 * 32 * 64, 0)
    assert preset in repr(cost)


@pytest.mark.parametrize(("hadamard", "count"), [(False, 2 + 3), (True, 2 + 4)])
def test_the_cost_counts_the_histories_that_the_graph_has(hadamard, count):
    model = network()
    model[0].requires_grad_(False)
    costs = []
    for length in (1, 11):
        graph = trainer(model, DELAYED.replace(hadamard=hadamard, history_length=length))
        graph(X, LABELS)
        costs.append(graph.explain().cost().with_amp.scales)
    assert len(histories(graph)) == count
    assert costs[1] - costs[0] == count * 10 * 4
