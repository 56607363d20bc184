"""The ways in which AMP is known to go wrong, each with its numbers.

Where a diagnosis applies, `diagnosed` checks the verdict and the culprit, and pastes the fix. The
real graph must then give the right number.
"""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import GradScaler, StaticGradScaler
from amptutor.ir.lowering import lower_program
from amptutor.kernels.primitives import read, written
from amptutor.nn import functional
from amptutor.optim import lr_scheduler
from amptutor.viz import series
from tests.diagnosis.graphs import diagnosed, floats, inference, names, training
from tests.engine import FunctionGraph, bits, dtypes_of, minimizing, weights

MIB = 2**20


def half(values, device):
    return flow.tensor(values, dtype=flow.float16, device=device)


def product(model, x):
    return (x @ model.w).sum()


def test_a_forward_overflow_collapses_the_scale(device):
    scaler = GradScaler(init_scale=4.0)
    graph = training(lambda m, x: product(m, x).square(), device, scaler=scaler, w=[[300.0]])
    x = floats([[300]])
    with pytest.warns(UserWarning, match=r"flow\.diagnose"):
        assert all(graph(x).item() == math.inf for _ in range(13))
        graph.flush()
    assert graph.grad_scaler.get_scale() == 1

    report = diagnosed(graph, x, verdict="forward_overflow", culprit="matmul_0")
    assert "No scale can fix this" in report.evidence[-1]
    assert graph(x).item() == pytest.approx(90_000**2)


def test_the_root_of_zero_has_an_infinite_gradient_in_float32_too(device):
    graph = training(lambda m, x: (x @ m.w).sqrt().sum(), device, scaler=GradScaler(), w=[[0.0]])
    report = diagnosed(graph, floats([[1]]), verdict="not_amp", culprit="sqrt_0")
    assert "backward pass of sqrt_0" in report.evidence[0] and "makes inf" in report.evidence[0]


@pytest.fixture(scope="module")
def wide_layer():
    return weights(weight=flow.zeros(4096, 4096))


def test_casting_a_weight_for_one_row_doubles_the_traffic(wide_layer):
    def traffic(amp):
        graph = FunctionGraph(lambda x: x @ wide_layer.weight, model=wide_layer, amp=amp)
        schedule = lower_program(
            graph.explain(flow.zeros(1, 4096))._step.compilation.stages["cast"]
        )[0]
        buffers = [b for kernel in schedule.kernels for b in (*read(kernel), *written(kernel))]
        return sum(buffer.size * buffer.dtype.itemsize for buffer in buffers) / MIB

    assert (round(traffic(None)), round(traffic(flow.float16))) == (64, 128)


def test_a_bfloat16_model_overflows_in_float16(device):
    x = floats([[60_000, 10_000]])
    graph = inference(lambda m, x: x @ m.w, device, amp=flow.bfloat16, w=[[1.0], [1.0]])
    assert graph(x).item() == 69_632
    diagnosed(graph, x, verdict="healthy", culprit=None)

    graph.config.enable_amp(True, dtype=flow.float16)
    early = diagnosed(graph, x / 2, verdict="healthy", culprit=None)
    assert early.tensors[2].name == "matmul_0"
    assert early.tensors[2].headroom == pytest.approx(65_504 / 35_000)
    assert "Headroom is short in matmul_0" in early.evidence[-1]
    assert graph(x).item() == math.inf
    diagnosed(graph, x, verdict="forward_overflow", culprit="matmul_0")
    assert graph(x).item() == 70_000


def test_half_parameters_with_a_scaler_are_refused(device):
    assert (half(2.0**-14, device) / 65_536).item() == 0
    graph = training(product, device, scaler=GradScaler(), w=half([[1.0]], "cpu"))
    for call in (graph, lambda x: flow.diagnose(graph, x)):
        with pytest.raises(flow.GraphError, match="half: model.w"):
            call(half([[1.0]], device))


def test_clipping_comes_after_unscaling(device):
    model = weights(device, w=[0.0, 0.0])
    sgd = flow.optim.SGD([{"params": model.parameters(), "clip_grad_max_norm": 1.0}], lr=1.0)
    scaler = GradScaler(init_scale=1024.0)
    graph = minimizing(lambda x: x @ model.w, model, sgd, scaler=scaler, amp=flow.float16)
    run = flow.record(graph)
    graph(floats([3, 4]))
    assert -model.w.numpy() == pytest.approx([0.6, 0.8]) and run.grad_norm[0] == 5

    scaler.scale(flow.tensor([3.0, 4.0], device=device) @ model.w).backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    scaler.unscale_(sgd)
    assert model.w.grad.numpy() == pytest.approx([0.000586, 0.000781], rel=1e-3)


def test_adam_keeps_its_state_in_float32(device):
    model = weights(device, w=[1.0, 1.0])
    adam = flow.optim.Adam(model.parameters(), lr=1e-3)
    scaler = GradScaler(init_scale=1024.0)
    minimizing(lambda x: x @ model.w, model, adam, scaler=scaler, amp=flow.float16)(
        floats([0, 1e-3])
    )
    assert model.w.numpy() == pytest.approx([1, 0.999])

    gradient = half([0, 1e-3], device)
    mean, power = 0.1 * gradient, 0.001 * gradient * gradient
    by_hand = 1 - 1e-3 * (mean / 0.1) / ((power / 0.001).sqrt() + 1e-8)
    np.testing.assert_equal(by_hand.numpy(), [math.nan, -math.inf])


def test_a_resumed_scaler_discards_no_batch(device):
    def start():
        graph = training(product, device, scaler=GradScaler(), w=[[1.0]], lr=1e-4)
        return graph, flow.record(graph)

    x = floats([[200]])
    (unbroken, first), (resumed, second) = start(), start()
    for _ in range(10):
        unbroken(x)
    assert (first.skipped.sum(), unbroken.grad_scaler.get_scale()) == (8, 256)
    resumed.load_state_dict(unbroken.state_dict())
    for _ in range(3):
        unbroken(x), resumed(x)
    assert not second.skipped.any() and bits(resumed.state_dict()) == bits(unbroken.state_dict())


def test_a_down_and_up_cast_pair_changes_values(device):
    graph, x = inference(lambda m, x: x.half().float(), device), floats([1e5, 1e-8, 1.0001])
    assert graph(x).tolist() == [math.inf, 0, 1]
    report = flow.diagnose(graph, x)
    assert (report.verdict, report.culprit.name, report.fix) == ("forward_overflow", "cast_0", None)
    assert "by your own code" in report.evidence[-1]
    assert (
        "float16 by your cast_0, and straight back to float32 by your cast_1" in report.warnings[0]
    )


def test_the_schedule_waits_for_skipped_steps(device):
    def warming(model):
        sgd = flow.optim.SGD(model.parameters(), lr=1.0)
        return sgd, lr_scheduler.WarmUpLR(sgd, warmup_factor=0.25, warmup_iters=3)

    model = weights(device, w=[0.0])
    sgd, warmup = warming(model)
    graph = minimizing(lambda: model.w.sum(), model, sgd, lr_sch=warmup, scaler=GradScaler())
    run = flow.record(graph)
    for step in range(3):
        if step < 2:
            graph.inject_overflow()
        graph()
    assert (model.w.item(), run.step[-1], run.updates[-1]) == (-0.25, 2, 1)

    _, by_hand = warming(weights(w=[0.0]))
    by_hand.step(), by_hand.step()
    assert by_hand.get_last_lr() == [0.75]


def test_a_mask_constant_times_zero_is_nan(device):
    def attend(model, scores, keep):
        return (scores + (1 - keep) * flow.tensor(-1e9)).softmax(dim=-1)

    graph = inference(attend, device, policy="all_half")
    inputs = floats([[1, 1, 5]]), floats([[1, 1, 0]])
    assert np.isnan(graph(*inputs).numpy()).all()
    report = diagnosed(graph, *inputs, verdict="forward_overflow", culprit="mul_0")
    assert "-1e+09 becomes -inf in float16" in report.warnings[0]
    assert graph(*inputs).tolist() == [[0.5, 0.5, 0]]


def test_a_mask_is_at_fault_only_if_it_fills_a_row(device):
    def attend(model, scores, hidden):
        return scores.masked_fill(hidden, -1e9).softmax(dim=-1)

    graph, scores = inference(attend, device, policy="all_half"), floats([[1, 2]])
    report = diagnosed(graph, scores, np.array([[False, True]]), verdict="healthy", culprit=None)
    assert "An inf in masked_fill_0 changes no result." in report.evidence
    everything = np.array([[True, True]])
    assert np.isnan(graph(scores, everything).numpy()).all()
    diagnosed(graph, scores, everything, verdict="forward_overflow", culprit="masked_fill_0")
    assert graph(scores, everything).tolist() == [[0.5, 0.5]]


def test_a_variance_that_overflows_is_finite_and_wrong(device):
    graph = inference(lambda m, x: x * x.square().mean().rsqrt(), device, policy="all_half")
    x = floats([300, -300])
    assert graph(x).tolist() == [0, 0]
    report = diagnosed(graph, x, verdict="forward_overflow", culprit="square_0")
    assert "rsqrt_0 turns them into finite values" in report.evidence[-1]
    assert graph(x).tolist() == pytest.approx([1, -1], abs=1e-3)


def test_attention_scores_overflow_before_they_are_scaled(device):
    graph = inference(lambda m, q: (q @ q.t() / 8).softmax(dim=-1), device)
    query = np.full((2, 64), 40, dtype=np.float32)
    assert np.isnan(graph(query).numpy()).all()
    report = diagnosed(graph, query, verdict="forward_overflow", culprit="matmul_0")
    assert "reach 102,400" in report.evidence[1] and names(report.fix.kept) == ["matmul_0"]
    assert graph(query).tolist() == [[0.5, 0.5]] * 2


def test_warm_up_hands_over_without_a_drop():
    def rates(schedule_for):
        schedule = schedule_for(flow.optim.SGD(weights(w=[0.0]).parameters(), lr=1.0))
        return [(schedule.get_last_lr()[0], schedule.step())[0] for _ in range(5)]

    def warming(inner):
        return lr_scheduler.WarmUpLR(inner, warmup_factor=0.5, warmup_iters=4)

    def cosine(sgd):
        return lr_scheduler.CosineDecayLR(sgd, decay_steps=10)

    assert (rates(warming)[3], rates(cosine)[4]) == pytest.approx((0.875, 0.6545), abs=1e-4)
    assert rates(lambda sgd: warming(cosine(sgd))) == pytest.approx(
        np.linspace(0.5, 0.6545, 5), 1e-4
    )


def test_bfloat16_merges_positions(device):
    graph = inference(
        lambda m, p: (p @ m.frequency).cos(), device, amp=flow.bfloat16, frequency=[[1.0]]
    )
    position = floats([[257]])
    assert graph(position).item() == pytest.approx(-0.04, abs=0.005)
    report = diagnosed(graph, position, verdict="precision_loss", culprit="cos_0")
    assert not any(tensor.nonfinite for tensor in report.tensors)
    assert "256 for 257" in report.evidence[1] and names(report.fix.kept) == ["matmul_0"]
    assert graph(position).item() == pytest.approx(0.82, abs=0.005)


def test_master_weights_keep_small_updates(device):
    graph = training(product, device, scaler=StaticGradScaler(scale_factor=8), w=[[1.0]], lr=1e-4)
    in_half = half(1.0, "cpu")
    for _ in range(1000):
        graph(floats([[1]]))
        in_half = in_half - 1e-4
    assert (graph.model.w.item(), in_half.item()) == (pytest.approx(0.9, abs=1e-4), 1.0)


def test_a_half_sigmoid_saturates_before_the_loss(device):
    def by_hand(model, logit):
        return -(1 - logit.sigmoid()).log()

    graph, logit = inference(by_hand, device, policy="all_half"), floats([10])
    assert (half(10.0, device).sigmoid().item(), graph(logit).item()) == (1, math.inf)
    report = diagnosed(graph, logit, verdict="forward_overflow", culprit="log_0")
    assert "sigmoid_0" in names(report.fix.kept)
    assert graph(logit).item() == pytest.approx(10, abs=0.01)

    logit, target = flow.tensor([10.0], device=device), flow.zeros(1, device=device)
    exact = functional.binary_cross_entropy_with_logits(logit, target)
    assert exact.item() == pytest.approx(10.00005, abs=1e-5)


def test_the_built_in_loss_hides_a_saturated_sigmoid(device):
    def loss(model, logit):
        return functional.binary_cross_entropy(logit.sigmoid(), flow.zeros(1))

    graph = inference(loss, device, policy="all_half")
    assert graph(floats([10])).item() == 100
    diagnosed(graph, floats([10]), verdict="precision_loss", culprit="binary_cross_entropy_0")
    assert graph(floats([10])).item() == pytest.approx(10, abs=0.01)


def normalized(x):
    return x * (x.square().sum() + 1e-12).rsqrt()


def test_an_epsilon_is_zero(device):
    graph = inference(lambda m, x: normalized(x), device, policy="all_half")
    assert np.isnan(graph(floats([0, 0])).numpy()).all()
    report = diagnosed(graph, floats([0, 0]), verdict="forward_overflow", culprit="rsqrt_0")
    assert "1e-12 becomes 0 in float16, in add_0" in report.warnings[0]
    assert graph(floats([0, 0])).tolist() == [0, 0]


def test_only_the_gradient_of_a_reciprocal_root_overflows(device):
    def loss(model):
        return normalized(model.w)[0] * 100

    scaler = GradScaler(init_scale=1.0)
    graph = training(loss, device, scaler=scaler, policy="all_half", w=[0.01, 0.01], lr=0.0)
    run = flow.record(graph)
    assert graph().item() == pytest.approx(70.7, abs=0.1) and run.skipped[0]
    report = diagnosed(graph, verdict="backward_overflow", culprit="rsqrt_0")
    assert report.culprit.source.code == "return x * (x.square().sum() + 1e-12).rsqrt()"
    graph()
    assert not run.skipped[1] and run.grad_norm[1] == pytest.approx(5000, rel=0.01)


def test_a_float32_region_must_lie_around_the_product(device):
    def after(model, x):
        y = x @ x
        with flow.amp.auto_cast(enable=False):
            return y.exp().log()

    def around(model, x):
        with flow.amp.auto_cast(enable=False):
            return x @ x

    x = floats([[300]])
    assert inference(around, device)(x).item() == 90_000
    late = inference(after, device)
    assert late(x).item() == math.inf and "region does nothing" in late.explain().warnings[0]
    widened = inference(lambda m, x: x.float() @ x.float(), device)
    assert widened(x).item() == math.inf
    diagnosed(widened, x, verdict="forward_overflow", culprit="matmul_0")
    assert widened(x).item() == 90_000


def test_a_sum_overflows_though_its_mean_is_one(device):
    ones = np.ones((512, 512), dtype=np.float32)
    graph = inference(lambda m, x: (x.sum() / x.numel(), x.mean()), device, policy="all_half")
    assert [value.item() for value in graph(ones)] == [math.inf, 1]
    diagnosed(graph, ones, verdict="forward_overflow", culprit="sum_0")
    assert [value.item() for value in graph(ones)] == [1, 1]


def test_no_weight_cast_goes_stale(device):
    one = floats([[1]])
    graph = training(product, device, scaler=GradScaler(init_scale=8.0), w=[[1.0]], lr=0.25)
    assert [graph(one).item() for _ in range(3)] == [1, 0.75, 0.5]

    model, losses = weights(device, w=[[1.0]]), []
    sgd = flow.optim.SGD(model.parameters(), lr=0.25)
    with flow.amp.auto_cast(enable=True):
        for _ in range(3):
            sgd.zero_grad()
            losses.append(product(model, flow.tensor(one, device=device)))
            losses[-1].backward()
            sgd.step()
    assert [loss.item() for loss in losses] == [1, 0.75, 0.5]


def test_a_decorator_does_not_leak_the_grad_mode():
    inside = flow.set_grad_enabled(False)(lambda: flow.is_grad_enabled())
    assert (flow.is_grad_enabled(), inside(), flow.is_grad_enabled()) == (True, False, True)


def test_accumulation_unscales_once(device):
    graph = training(product, device, scaler=GradScaler(init_scale=1024.0), w=[[0.0]], lr=1.0)
    graph.config.set_gradient_accumulation_steps(2)
    graph(floats([[2], [2]]))
    assert graph.model.w.item() == -2

    model, scaler = weights(device, w=[0.0]), GradScaler(init_scale=1024.0)
    for _ in range(2):
        scaler.scale((2 * model.w).sum()).backward()
    scaler.unscale_(flow.optim.SGD(model.parameters(), lr=1.0))
    assert model.w.grad.item() == 4


def test_a_skipped_step_does_not_poison_batch_norm(device):
    model = nn.BatchNorm1d(1).to(device)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = minimizing(lambda x: model(x).square().mean(), model, sgd, scaler=GradScaler())
    before, bad = bits(model.state_dict()), floats([[math.inf], [300]])
    report = diagnosed(graph, bad, verdict="not_amp", culprit="model/batch_norm_0")
    assert report.evidence[0] == "The input input_0 already holds inf or NaN, in 1 place."
    graph(bad)
    assert bits(model.state_dict()) == before
    assert model.eval()(flow.ones(1, 1, device=device)).isfinite().item()


@pytest.mark.parametrize(("rows", "in_half", "in_float32"), [(8, 288, 256), (16_384, 544, 768)])
def test_amp_saves_memory_only_on_large_batches(wide_layer, rows, in_half, in_float32):
    def mebibytes(amp):
        adam = flow.optim.Adam(wide_layer.parameters())
        graph = minimizing(
            lambda x: (x @ wide_layer.weight).square().mean(),
            wide_layer,
            adam,
            amp=amp,
            policy="all_half",
        )
        step = graph.explain(np.broadcast_to(np.float32(0), (rows, 4096))).stages["train_step"]
        saved = {name for node in step if node.phase == "backward" for name in node.inputs}
        kept = [n for n in step if n.phase == "forward" and n.name in saved]
        kept += [n for n in step if n.op in ("parameter", "state")]
        kept += [n for n in step if n.op == "inject_overflow"]  # the gradient
        kept += [n for n in step if n.name == "model.weight:float16"]
        return round(sum(math.prod(n.shape) * n.dtype.itemsize for n in kept) / MIB)

    assert (mebibytes(flow.float16), mebibytes(None)) == (in_half, in_float32)


def test_a_white_table_brings_the_lookup_into_half():
    model = weights(table=flow.ones(4, 2), position=flow.ones(2), w=flow.ones(2, 2))

    def in_half(mark):
        def build(tokens):
            x = functional.embedding(tokens, mark(model.table)) + model.position
            return functional.layer_norm(x, normalized_shape=2) @ model.w

        plan = FunctionGraph(build, model=model, amp=flow.float16, policy="oneflow").explain([0, 1])
        return [name for name, dtype in dtypes_of(plan).items() if dtype == "float16"]

    assert in_half(lambda table: table) == ["matmul_0"]
    assert in_half(flow.amp.white_identity)[1:] == [
        "embedding_0",
        "add_0",
        "layer_norm_0",
        "matmul_0",
    ]


def test_the_first_skips_are_calibration(device):
    def loss(model, x):
        return (x @ model.w).sum() * 3

    graph, x = training(loss, device, scaler=GradScaler(), w=[[1.0]], lr=0.0), floats([[1]])
    report = flow.diagnose(graph, x)
    assert (report.verdict, report.usable_scales) == ("scale_too_high", (1, 16_384))
    assert "skipping about 2 steps" in report.evidence[-1]
    run = flow.record(graph)
    for _ in range(3):
        graph(x)
    assert run.skipped.tolist() == [True, True, False] and run.loss_scale[-1] == 16_384
    kinds = series.skip_kinds(series.Curve("", {f: getattr(run, f) for f in series.FIELDS}))
    assert kinds.tolist() == [series.CALIBRATING, series.CALIBRATING, 0]
    diagnosed(graph, x, verdict="healthy", culprit=None)


def test_a_scale_saves_a_gradient_from_underflow(device):
    def gradient(graph):
        run = flow.record(graph)
        graph(floats([[1]]))
        return run.grad_norm[0]

    def start(scaler):
        return training(lambda m, x: product(m, x) * 1e-8, device, scaler=scaler, w=[[1.0]])

    assert gradient(start(StaticGradScaler(scale_factor=65_536))) == pytest.approx(9.997e-9, 1e-4)
    graph = start(None)
    assert gradient(graph) == 0
    report = diagnosed(graph, floats([[1]]), verdict="gradient_underflow", culprit="matmul_0")
    assert report.usable_scales == (4, 2.0**42)
    assert gradient(graph) == pytest.approx(1e-8, rel=1e-3)
