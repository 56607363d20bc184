"""What is blamed and what is not, and that a replay is the graph's own next step."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor import models, nn
from amptutor.amp import GradScaler, StaticGradScaler
from tests.diagnosis.graphs import (
    classifying,
    diagnosed,
    floats,
    inference,
    names,
    training,
)
from tests.engine import HALVES, FunctionGraph, batch, bits, classifier, full_graph

RANDOM = np.random.default_rng(seed=0)
IMAGES, LABELS = RANDOM.random((8, 1, 8, 8), dtype=np.float32), RANDOM.integers(10, size=8)
PHOTOS = RANDOM.standard_normal((8, 3, 32, 32), dtype=np.float32)
TOKENS = RANDOM.integers(20, size=(4, 8))
SHIPPED = {
    "MLP": (lambda: models.MLP(sizes=[64, 32, 10]), IMAGES.reshape(8, 64), LABELS),
    "SmallCNN": (models.SmallCNN, IMAGES, LABELS),
    "MaxoutNet": (models.MaxoutNet, IMAGES, LABELS),
    "SmallTransformer": (lambda: models.SmallTransformer(dropout=0.1), IMAGES, LABELS),
    "CausalTransformer": (lambda: models.CausalTransformer(vocabulary_size=20), TOKENS, TOKENS),
    "TransformerBlock": (
        lambda: models.TransformerBlock(width=8),
        IMAGES[:, 0],
        TOKENS[[0] * 8] % 8,
    ),
    "ResNet18": (lambda: models.ResNet18(num_classes=10), PHOTOS, LABELS),
    "ResNet50": (lambda: models.ResNet50(num_classes=10), PHOTOS, LABELS),
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("ResNet" in n)) for n in models.__all__]
)
def test_every_shipped_model_is_healthy(name, dtype, device):
    make, x, y = SHIPPED[name]
    model = make().to(device)
    graph = classifying(model, scale=4.0 if "ResNet" in name else 256.0, amp=dtype)
    report = diagnosed(graph, x, y, verdict="healthy", culprit=None)
    assert report.usable_scales[0] <= report.scale <= report.usable_scales[1]
    assert not report.warnings
    graph = FunctionGraph(lambda x: model(x), model=model.eval(), amp=dtype)
    assert diagnosed(graph, x, verdict="healthy", culprit=None).usable_scales is None


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_model_that_has_learned_its_batch_is_healthy(dtype, device):
    graph = classifying(models.MLP(sizes=[4, 32, 3]).to(device), scale=4096.0, amp=dtype)
    x, y = floats(np.eye(4) * 20), np.array([0, 1, 2, 0])
    assert min(graph(x, y).item() for _ in range(60)) < 1e-3
    diagnosed(graph, x, y, verdict="healthy", culprit=None)


def test_a_graph_without_amp_is_healthy(device):
    report = diagnosed(classifier(device, amp=None), *batch(), verdict="healthy", culprit=None)
    assert report.usable_scales is None and max(tensor.error for tensor in report.tensors) == 0


@pytest.mark.parametrize("calls", [0, 3])
def test_it_changes_no_state_and_calls_no_hook(calls, device):
    def finish(interrupt):
        flow.manual_seed(0)
        graph, heard = full_graph(device), []
        graph.register_step_hook(heard.append)
        graph.register_pass_hook(lambda name, stage: heard.append(name))
        for step in range(calls):
            graph(*batch(step))
        graph.inject_overflow()
        interrupt(graph)
        assert graph.is_compiled == bool(calls)
        losses = [graph(*batch(step)).item() for step in range(8)]
        return bits(graph.state_dict()), losses, len(heard), flow.rand(1).item()

    def diagnose(graph):
        x, y = batch()
        assert flow.diagnose(graph, x * 1e5, y).fix is not None

    assert finish(diagnose) == finish(lambda graph: None)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("calls", [0, 2])
def test_both_runs_have_the_dropout_masks_of_the_next_call(calls, parts, device):
    def loss(model, x):
        return (nn.functional.dropout(x, p=0.5) @ model.w).sum()

    graph = training(
        loss, device, scaler=StaticGradScaler(scale_factor=1), w=flow.ones(16, 1), lr=0.0
    )
    graph.config.set_gradient_accumulation_steps(parts)
    # Each mask gives another sum. The last micro-batch overflows, so that the report shows it.
    x = floats([np.zeros(16), 2.0 ** np.arange(10, 26)])
    for _ in range(calls):
        graph(x * 0)
    report = flow.diagnose(graph, x)
    graph.config.enable_amp(False)
    total = next(tensor for tensor in report.tensors if tensor.name == "sum_0")
    assert total.max_abs == graph(x).numpy().reshape(-1)[-1] > 65_504


def test_dropout_adds_no_error(device):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(p=0.5), nn.Linear(64, 3)).to(device)
    report = diagnosed(classifying(model), *batch(), verdict="healthy", culprit=None)
    assert 0 < max(tensor.error for tensor in report.tensors) < 5e-3


def test_a_tensors_numbers_are_those_of_numpy(device):
    x, w = RANDOM.standard_normal((2, 5, 5), dtype=np.float32)
    graph = inference(lambda m, x: x @ m.w, device, w=w)
    by_name = {tensor.name: tensor for tensor in flow.diagnose(graph, x).tensors}
    for name, exact, found in [
        ("matmul_0", x @ w, graph(x).numpy()),
        ("model.w:float16", w, w.astype(np.float16)),
    ]:
        tensor, peak = by_name[name], np.abs(exact).max()
        assert (tensor.op, tensor.dtype, tensor.size) == ("matmul_0", flow.float16, 25)
        assert (tensor.max_abs, tensor.headroom) == pytest.approx((peak, 65_504 / peak))
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        assert tensor.error == pytest.approx(error, rel=1e-2)


def masked(mask_value):
    def attend(x, hidden):
        return ((x @ x.t()) + flow.where(hidden, mask_value, 0.0)).softmax(dim=-1) @ x

    return attend


def cubed(x, hidden):
    return x * (x * 50).pow(3).tanh()


def discarding_a_log(x, hidden):
    return x + flow.where(hidden, hidden.float().log(), 0.0)


HARMLESS = {
    "-inf": masked(-math.inf),
    "-1e9": masked(-1e9),
    "finfo.min": masked(float(np.finfo(np.float32).min)),
    "cube": cubed,
    "log(0)": discarding_a_log,
}
SQUARE, CAUSAL = floats([[1, -1], [0.5, 2]]), np.array([[False, True], [False, False]])


@pytest.mark.parametrize("layer", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_inf_is_neither_blamed_nor_cured(layer, device):
    def forward(model, x, hidden):
        y = (layer(x, hidden) @ model.w) / 50_000
        return layer(y, hidden)

    def start(gain):
        return inference(forward, device, policy="all_half", w=floats(np.eye(2) * gain))

    diagnosed(start(10_000), SQUARE, CAUSAL, verdict="healthy", culprit=None)
    graph = start(60_000)
    (culprit,) = (
        op.name
        for op in graph.explain(SQUARE, CAUSAL).ops
        if "model.w" in op.source.code and op.op == "matmul"
    )
    report = diagnosed(graph, SQUARE, CAUSAL, verdict="forward_overflow", culprit=culprit)
    assert names(report.fix.kept) == [culprit, "div_0"]


def test_scores_that_overflow_beside_a_mask_are_blamed(device):
    graph = inference(lambda m, x, hidden: masked(-1e9)(x, hidden), device, policy="all_half")
    diagnosed(graph, SQUARE * 200, CAUSAL, verdict="forward_overflow", culprit="matmul_0")


@pytest.mark.parametrize("policy", ["default", "pytorch"])
@pytest.mark.parametrize(
    "squash",
    [
        pytest.param(lambda s: s.tanh(), id="tanh"),
        pytest.param(lambda s: s.sigmoid(), id="sigmoid"),
        pytest.param(lambda s: (2 - s).relu(), id="relu"),
        pytest.param(lambda s: (-s).exp(), id="exp"),
        pytest.param(lambda s: (-s).softmax(dim=-1), id="softmax"),
        pytest.param(lambda s: (-s).logsumexp(dim=-1), id="logsumexp"),
        pytest.param(lambda s: nn.functional.cross_entropy(-s, s.argmin(dim=-1)), id="loss"),
    ],
)
def test_an_inf_is_blamed_if_it_saturates_what_float32_does_not(squash, policy, device):
    w = floats([[300, 101.3]])
    graph = inference(lambda m, x: squash(x @ m.w / 60_000), device, policy=policy, w=w)
    report = diagnosed(graph, floats([[300]]), verdict="forward_overflow", culprit="matmul_0")
    assert "they reach 90,000" in report.evidence[1] and "no NaN shows" in report.evidence[2]


def test_built_in_attention_has_room_for_large_scores(device):
    attend = nn.functional.scaled_dot_product_attention
    graph = inference(lambda m, x: attend(x, x, x), device)
    report = diagnosed(graph, floats(np.full((1, 1, 2, 64), 40)), verdict="healthy", culprit=None)
    assert report.plan.ops[0].dtype is flow.float16


def test_a_mask_is_not_blamed_for_scores_that_were_rounded(device):
    def attend(model, x, hidden):
        return (x @ model.w).masked_fill(hidden, -1e9).softmax(dim=-1)

    graph = inference(attend, device, policy="all_half", w=floats([[2049, 2048, 0]]))
    report = flow.diagnose(graph, floats([[1]]), np.array([[False, False, True]]))
    assert report.verdict == "precision_loss"


@pytest.mark.parametrize(
    ("function", "culprit", "advice"),
    [
        (lambda x: (x * 100).exp(), "exp_0", "outgrow float32"),
        (lambda x: x.masked_fill(x > 0, -math.inf).softmax(dim=-1), "masked_fill_0", "a row"),
        (
            lambda x: nn.functional.cross_entropy(x, x.argmin(dim=-1), ignore_index=0),
            "cross_entropy_0",
            "every target is ignored",
        ),
    ],
)
def test_trouble_in_float32_gets_advice_that_fits(function, culprit, advice, device):
    graph = inference(lambda m, x: function(x), device)
    report = diagnosed(graph, floats([[1, 2]]), verdict="not_amp", culprit=culprit)
    assert advice in report.evidence[0]


def test_a_scaled_gradient_keeps_its_sign(device):
    graph = training(lambda m, x: (x @ m.w).sum() * -3, device, scaler=GradScaler(), w=[[1.0]])
    report = diagnosed(graph, floats([[1]]), verdict="scale_too_high", culprit="matmul_0")
    assert "reach -3, or -196,608 at a scale of 2^16" in report.evidence[2]


def test_masked_scores_may_be_the_output(device):
    graph = inference(lambda m, x, hidden: (x @ x).masked_fill(hidden, -math.inf), device)
    diagnosed(graph, SQUARE, CAUSAL, verdict="healthy", culprit=None)


def test_a_clamp_does_not_hide_an_overflow(device):
    graph = inference(lambda m, x: (x @ x).clamp(max=65_000.0) / 1000, device)
    report = diagnosed(graph, floats([[300]]), verdict="healthy", culprit=None)
    assert "An inf in matmul_0 changes no result." in report.evidence
    graph = inference(lambda m, x: (x @ x).clamp(max=1e6) / 1000, device)
    diagnosed(graph, floats([[300]]), verdict="forward_overflow", culprit="matmul_0")


def test_an_argmax_is_judged_by_its_scores(device):
    graph = inference(lambda m, x: (x @ m.w).argmax(dim=1), device, w=floats(np.eye(2) * 2))
    diagnosed(graph, floats([[1, 1.0001]]), verdict="healthy", culprit=None)
    diagnosed(graph, floats([[4e4, 5e4]]), verdict="forward_overflow", culprit="matmul_0")


def test_a_loss_does_not_hide_wrong_predictions(device):
    def loss(model, position):
        return 1000 + ((position @ model.frequency).cos() @ model.w).mean()

    graph = training(loss, device, scaler=None, amp=flow.bfloat16, frequency=[[1.0]], w=[[1.0]])
    diagnosed(graph, floats([[257], [259]]), verdict="precision_loss", culprit="cos_0")


def test_error_that_builds_up_is_a_loss_of_precision(device):
    def count(model, x):
        for _ in range(20):
            x = x + 1
        return x

    graph = inference(count, device, amp=flow.bfloat16, policy="all_half")
    report = flow.diagnose(graph, floats([256, 256]))
    assert report.verdict == "precision_loss" and "builds up" in report.evidence[1]
    assert report.fix is not None


def test_a_gradient_that_is_zero_in_truth_is_not_underflow(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).to(device)
    graph = classifying(model, scale=2.0**-10, min_scale=2.0**-10)
    report = diagnosed(graph, *batch(), verdict="healthy", culprit=None)
    assert max(tensor.flushed for tensor in report.tensors) > 0.5


def test_poisoned_weights_are_named(device):
    graph = training(lambda m, x: (x @ m.w).exp(), device, scaler=None, w=[[math.nan]])
    report = diagnosed(graph, floats([[1]]), verdict="not_amp", culprit="matmul_0")
    assert "parameter model.w already holds inf or NaN" in report.evidence[0]
    assert "writes inf or NaN to the weights" in report.evidence[-1]


def test_a_scale_that_overflows_float32_is_still_only_too_high(device):
    graph = classifier(device, scaler=GradScaler(init_scale=2.0**127))
    x, y = batch()
    assert flow.diagnose(graph, x * 100, y).verdict == "scale_too_high"


def test_the_usable_scales_are_those_at_which_real_steps_work(device):
    x, y = batch()

    def start(scale):
        flow.manual_seed(0)
        model = models.MLP(sizes=[4, *[8] * 9, 3], activation="sigmoid", init="default")
        return classifying(model.to(device), scale=scale)

    def skips(scale):
        run = flow.record(graph := start(scale))
        graph(x, y)
        return run.skipped[0]

    low, high = flow.diagnose(start(1.0), x, y).usable_scales
    assert 1 < low < high and not skips(high) and skips(2 * high)
    verdicts = [flow.diagnose(start(scale), x, y).verdict for scale in (low / 2, low, 2 * high)]
    assert verdicts == ["gradient_underflow", "healthy", "scale_too_high"]


def test_a_model_in_half_with_no_amp_is_compared_with_float32(device):
    graph = training(
        lambda m, x: (x @ m.w).float().sum() * 1e-9,
        device,
        scaler=None,
        amp=None,
        w=flow.ones(1, 1, dtype=flow.float16),
    )
    report = flow.diagnose(graph, np.ones((1, 1), dtype=np.float16))
    assert (report.verdict, report.fix) == ("gradient_underflow", None)
    assert "Keep the model in float32" in report.warnings[0]


def test_a_custom_op_is_one_suspect(device):
    cube = flow.custom_op(
        "suspect_cube", lambda x: x * x * x, lambda grad, x: 3 * grad * x * x, op_class="white"
    )
    graph = inference(lambda m, x: cube(x), device)
    diagnosed(graph, floats([50]), verdict="forward_overflow", culprit="suspect_cube_0")


ODD_LOSSES = {
    "the weight itself": lambda m, x: m.bias,
    "float64": lambda m, x: (x @ m.w).to(flow.float64).square().sum() / 100,
    "no gradient arrives": lambda m, x: (x @ m.w).sum() * 0,
    "an empty tensor": lambda m, x: (x[:0] @ m.w).sum() + (x @ m.w).sum(),
    "a half loss": lambda m, x: (x @ m.w).half().sum(),
    "a tied weight": lambda m, x: (x @ m.w @ m.w.t()).mean(),
    "random numbers": lambda m, x: ((x + flow.randn(2, 2)) @ m.w).mean(),
}


@pytest.mark.parametrize("loss", ODD_LOSSES.values(), ids=ODD_LOSSES)
def test_unusual_graphs_are_healthy(loss, device):
    graph = training(loss, device, scaler=GradScaler(init_scale=8.0), w=SQUARE, bias=flow.ones(()))
    with flow.no_grad():
        report = diagnosed(graph, SQUARE, verdict="healthy", culprit=None)
    assert report.to_dict()["scale"] == 8


@pytest.mark.parametrize("build", [lambda x: None, lambda x: x, lambda x: x.long() + 1])
def test_a_graph_with_no_float_work_is_healthy(build):
    diagnosed(FunctionGraph(build, amp=flow.float16), SQUARE, verdict="healthy", culprit=None)


def test_a_bad_input_that_is_only_returned_has_no_culprit():
    graph = FunctionGraph(lambda x: x, amp=flow.float16)
    diagnosed(graph, floats([math.nan]), verdict="not_amp", culprit=None)


def test_a_bad_label_raises_as_in_a_call(device):
    x, y = batch()
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        flow.diagnose(classifier(device), x, y + 3)


@pytest.mark.parametrize(
    ("more_batches", "error", "words"),
    [
        (batch(), TypeError, "tuple of 2 inputs"),
        (batch()[0], TypeError, "list of batches"),
        (None, TypeError, "list of batches"),
        ([(batch()[0],)], TypeError, "tuple of 2 inputs"),
        ([batch()] * 1001, ValueError, "Pass a few"),
    ],
)
def test_malformed_batches_are_refused(more_batches, error, words):
    with pytest.raises(error, match=words):
        flow.diagnose(classifier(), *batch(), more_batches=more_batches)


def test_it_needs_a_graph_and_its_inputs():
    with pytest.raises(TypeError, match="takes an nn.Graph, but got MLP"):
        flow.diagnose(models.MLP(sizes=[4, 3]), *batch())
    with pytest.raises(TypeError, match="arguments of build"):
        flow.diagnose(classifier())
