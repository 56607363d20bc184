"""A fix is small, suits every batch, says what it costs, and is found cheaply."""

import tracemalloc

import numpy as np
import pytest

import amptutor as flow
from amptutor import models, nn
from amptutor.amp import Policy, StaticGradScaler
from amptutor.inspection import replay
from amptutor.ir.lowering import lower_program
from amptutor.kernels.memory import plan_memory
from tests.diagnosis.graphs import classifying, diagnosed, floats, inference, names
from tests.engine import FunctionGraph, batch, classifier


class Branches(nn.Module):
    """Adds up one linear layer of each input column, in float32."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(count)])
        for layer in self.layers:
            nn.init.constant_(layer.weight, 1000.0)

    def forward(self, x):
        total = x.sum(dim=1, keepdim=True)
        for column, layer in enumerate(self.layers):
            total = total + layer(x[:, column : column + 1])
        return total


def branches(device, count=4, policy="pytorch"):
    model = Branches(count).to(device)
    return FunctionGraph(lambda x: model(x), model=model, amp=flow.float16, policy=policy)


def layer(number):
    return f"model.layers.{number}/linear_0"


@pytest.fixture
def replays(monkeypatch):
    """The schedule of each replay that runs."""
    schedules, run = [], replay.GraphReplayer._run

    def counting(self, lowered, *arguments):
        schedules.append(lowered.launch_plan)
        return run(self, lowered, *arguments)

    monkeypatch.setattr(replay.GraphReplayer, "_run", counting)
    return schedules


@pytest.mark.parametrize("policy", ["pytorch", "default"])
def test_it_cures_every_batch_with_a_margin(policy, device):
    graph = branches(device, policy=policy)
    fine, first, second = (
        floats([[1, 1, 1, 1]]),
        floats([[90, 1, 1, 1]] * 2),
        floats([[1, 70, 64, 1]]),
    )
    report = diagnosed(
        graph, fine, more_batches=[first, (second,)], verdict="forward_overflow", culprit=layer(0)
    )
    fix = report.fix
    assert report.batch == 1 and report.culprit.module == "model.layers.0"
    assert (names(fix.needed), names(fix.close)) == ([layer(0), layer(1)], [layer(2)])
    assert fix.policy == graph.config.policy and (fix.dtype, fix.scale) == (None, None)
    assert "all 3 batches" in fix.text
    assert graph(second).item() == 136_136


@pytest.mark.parametrize("name", ["w*", "w?", "w[0]"])
def test_a_name_that_looks_like_a_glob_keeps_only_its_op(name, device):
    model = nn.ModuleDict({name: nn.Linear(1, 1), "w0": nn.Linear(1, 1)}).to(device)
    nn.init.constant_(model[name].weight, 1000.0)
    graph = FunctionGraph(lambda x: (model[name](x), model["w0"](x)), model=model, amp=flow.float16)
    culprit = f"model.{name}/linear_0"
    report = diagnosed(graph, floats([[100]]), verdict="forward_overflow", culprit=culprit)
    assert report.fix.policy == graph.config.policy
    assert [op.dtype for op in graph.explain(floats([[100]])).ops] == [flow.float32, flow.float16]


def test_it_states_its_cost(device):
    graph = inference(
        lambda m, x: (x @ m.small, x @ m.large), device, small=flow.ones(2, 3), large=[[1e4], [1e4]]
    )
    x = floats([[5, 5]])
    before = graph.explain(x)
    report = diagnosed(graph, x, verdict="forward_overflow", culprit="matmul_1")
    assert report.culprit in before.ops and report.fix.kept == (report.culprit,)
    assert report.fix.casts == (len(before.casts), len(graph.explain(x).casts)) == (5, 3)
    assert report.fix.half_flops == (1, 0.75)


def test_it_keeps_what_the_policy_kept(device):
    graph = branches(device, policy=Policy.preset("pytorch").replace(keep_fp32=["*.3"]))
    report = diagnosed(
        graph, floats([[90, 1, 1, 90]]), verdict="forward_overflow", culprit=layer(0)
    )
    assert graph.config.policy.keep_fp32 == report.fix.policy.keep_fp32 == ("*.3", layer(0))


def test_batches_may_be_keyword_inputs(device):
    report = flow.diagnose(
        branches(device), x=floats([[1] * 4]), more_batches=[{"x": floats([[1, 90, 1, 1]])}]
    )
    assert (report.batch, report.culprit.name) == (1, layer(1))


def test_many_overflows_take_one_more_replay_of_each_batch(replays, device):
    x = floats([[90] * 12])
    report = flow.diagnose(branches(device, count=12), x, more_batches=[x + 1])
    assert len(report.fix.needed) == 12 and len(replays) == 4


def test_a_new_scale_keeps_the_scalers_settings(device):
    model = models.MLP(sizes=[4, 8, 3]).to(device)
    graph = classifying(model, scale=2.0**30, growth_interval=7)
    report = diagnosed(graph, *batch(), verdict="scale_too_high", culprit="model.fc2/linear_0")
    assert report.fix.policy is None and report.fix.scale < report.usable_scales[1]
    assert (graph.grad_scaler.get_scale(), graph.grad_scaler.growth_interval) == (
        report.fix.scale,
        7,
    )


def test_a_static_scaler_stays_static(device):
    graph = classifier(device, scaler=StaticGradScaler(scale_factor=2.0**30))
    report = diagnosed(graph, *batch(), verdict="scale_too_high", culprit="model.fc2/linear_0")
    assert isinstance(graph.grad_scaler, StaticGradScaler)
    assert "writes inf or NaN to the weights" in report.evidence[-1]


def test_the_usable_scales_suit_every_batch(device):
    graph, (x, y) = classifying(models.MLP(sizes=[4, 8, 3]).to(device)), batch()
    alone = [flow.diagnose(graph, inputs, y).usable_scales for inputs in (x, 20 * x)]
    both = flow.diagnose(graph, x, y, more_batches=[(20 * x, y)]).usable_scales
    assert both == alone[1] and both[1] < alone[0][1]


def test_gradients_that_span_more_than_float16_get_bfloat16(device):
    model = models.MLP(sizes=[4, *[8] * 20, 3], activation="sigmoid", init="default").to(device)
    graph = classifying(model)
    report = diagnosed(graph, *batch(), verdict="backward_overflow", culprit="model.fc21/linear_0")
    assert report.usable_scales is None and "loses 100%" in " ".join(report.evidence)
    assert report.fix.dtype is graph.config.amp_dtype is flow.bfloat16


def test_no_fix_is_offered_while_one_batch_stays_bad(device):
    graph = inference(lambda m, x, y: (x @ x, y.half()), device)
    one, large = floats([[1]]), floats([[1e5]])
    assert flow.diagnose(graph, large, one).fix is not None
    report = flow.diagnose(graph, large, one, more_batches=[(one, large)])
    assert report.fix is None and "No loss scale, dtype or set" in repr(report)


def activations():
    return models.MLP(sizes=[64, *[128] * 6, 10]), np.ones((2048, 64), dtype=np.float32)


def parameters():
    return models.MLP(sizes=[64, 768, 768, 10]), np.ones((2, 64), dtype=np.float32)


def images():
    return models.SmallCNN(), np.random.default_rng(0).random((32, 1, 32, 32), dtype=np.float32)


@pytest.mark.parametrize(
    "make", [pytest.param(activations, marks=pytest.mark.slow), parameters, images]
)
def test_memory_stays_within_three_training_steps(make, replays):
    flow.config.cpu_kernels = "numpy"  # Numba's compiler would count toward the training step.

    def peak(action):
        tracemalloc.start()
        try:
            model, x = make()
            graph = classifying(model, scale=64.0)
            action(graph, x, np.arange(len(x)) % 10)
            return tracemalloc.get_traced_memory()[1], graph
        finally:
            tracemalloc.stop()

    def on_a_gpu(schedule):
        """There a half number takes two bytes, so that the reference weighs twice the run."""
        held = sum(b.size * b.dtype.itemsize for b in (*schedule.inputs, *schedule.state))
        return held + plan_memory(schedule, lambda dtype: dtype.itemsize).size

    step, graph = peak(lambda graph, x, y: graph(x, y))
    assert peak(flow.diagnose)[0] < 3 * step
    planned = on_a_gpu(lower_program(graph.explain()._step.compilation.program)[0])
    assert max(map(on_a_gpu, replays)) < 3 * planned


def test_a_format_that_the_models_own_casts_rule_out_is_not_tried(device):
    def attention(model, x):
        with flow.amp.auto_cast(enable=False):
            scores = x.half() @ x.T.half() / 8
        return scores.softmax(-1) @ model.w

    graph = inference(attention, device, w=np.ones((5, 2)))
    report = flow.diagnose(graph, floats(np.full((5, 64), 40)))
    assert (report.verdict, report.fix) == ("forward_overflow", None)
