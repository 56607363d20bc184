"""Fusion changes the launches, and never a bit of the result."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.backends import CPU, runner_for
from amptutor.backends.cuda.planning import TARGET
from amptutor.compiler.pipeline import resume
from amptutor.ir.lowering import lower_program
from amptutor.kernels.formulas import unfused
from amptutor.kernels.memory import plan_memory
from amptutor.kernels.primitives import (
    FusedAttention,
    FusedEpilogue,
    KernelGroup,
    Map,
    read,
    written,
)
from amptutor.runtime.members import bound_arrays
from tests.engine import (
    HALVES,
    FunctionGraph,
    batch,
    bits,
    classifier,
    launch_plan_of,
    minimizing,
    weights,
)

# Each takes two tensors of shape (6, 4), and keeps that shape.
OPS = {
    "matmul": lambda a, b: a @ b[:4],
    "residual": lambda a, b: (a @ b[2:] + b).relu(),
    "add": flow.add,
    "mul": flow.mul,
    "huge": lambda a, _: a * 300.0,
    "tiny": lambda a, _: a * 1e-5,
    "tanh": lambda a, _: a.tanh(),
    "relu": lambda a, _: a.relu(),
    "where": lambda a, b: flow.where(a > b, a, 0.1),
    "round_trip": lambda a, _: a.half().float(),
    "transposed": lambda a, b: (a.T * 1.1).reshape(6, 4) - b,
    "shuffled": lambda a, _: (a * 1.1).reshape(2, 3, 2, 2).permute(2, 1, 3, 0).reshape(6, 4),
    "row": lambda a, b: a * (b * 1.1)[1],
    "strided": lambda a, b: flow.cat([(a + b)[1::2], (a - b)[::2]]),
    "padded": lambda a, b: nn.functional.pad((a * b)[1:, :3], (1, 0, 0, 1)),
    "centered": lambda a, b: a - (a * b).mean(dim=0, keepdim=True),
    "softmax": lambda a, _: a.softmax(dim=1),
    "dropout": lambda a, _: nn.functional.dropout(a, p=0.25),
}


def random_graph(seed):
    generator = np.random.default_rng(seed=seed)
    steps = [
        (OPS[generator.choice(list(OPS))], *generator.integers(1, 5, size=2)) for _ in range(12)
    ]
    x, *start = generator.standard_normal((3, 6, 4), dtype=np.float32)
    model = weights(u=start[0], w=start[1])

    def loss(x):
        values = [model.u, model.w, x, x * model.w + model.u]
        for op, first, second in steps:
            values.append(op(values[-first], values[-second]))
        return (values[-1] + values[-3] + values[3]).mean()

    optimizer = (
        flow.optim.Adam(model.parameters(), lr=0.01)
        if seed % 3 == 0
        else flow.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    )
    scaler = flow.amp.GradScaler(init_scale=2.0**20, backoff_factor=0.125, growth_interval=1)
    policy = ("default", "all_half", "pytorch", "oneflow")[seed % 4]
    half = HALVES[seed % 5 == 0]
    return minimizing(loss, model, optimizer, scaler=scaler, amp=half, policy=policy), x


def run(backend, launch_plan, graph, compilation, *inputs, calls=4):
    """Every output, report and piece of state. All NaNs count as one."""
    tensors = graph._members().bound_tensors(compilation.bindings)
    arrays = bound_arrays(compilation.program.nodes, tensors, compilation.bindings)
    state = [array.copy() for array in arrays]
    executable, reports = backend.load(launch_plan, state), deque()
    outputs = [out for _ in range(calls) for out in executable.launch(inputs, reports, None)]
    arrays = [*outputs, *(report.read() for _, report in reports), *state]
    return bits([np.where(array != array, np.nan, array) for array in arrays])


def assert_fusion_is_exact(backend, graph, *inputs):
    compilation = graph.explain(*inputs)._step.compilation
    plain = lower_program(compilation.program)[0]
    expected = run(backend, plain, graph, compilation, *inputs)
    for in_place in (False, True):
        fused = launch_plan_of(compilation, in_place=in_place)
        assert len(fused.kernels) < len(plain.kernels) / 2
        assert run(backend, fused, graph, compilation, *inputs) == expected
        assert_batches_are_independent(fused)


def assert_batches_are_independent(launch_plan):
    for kernel in launch_plan.kernels:
        members = kernel.members if isinstance(kernel, KernelGroup) else ()
        for member in members:
            others = {b for m in members if m is not member for b in (*read(m), *written(m))}
            assert others.isdisjoint(written(member))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_the_same_bits_and_skips(seed):
    assert_fusion_is_exact(CPU, *random_graph(seed))


def test_those_graphs_both_skip_and_update():
    outcomes = set()
    for seed in range(1, 5):
        graph, x = random_graph(seed)
        recording = flow.record(graph)
        for _ in range(4):
            graph(x)
        outcomes.update(recording.skipped.tolist())
    assert outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 5])
def test_so_do_numba_kernels(seed):
    flow.config.cpu_kernels = "numba"
    assert_fusion_is_exact(runner_for(CPU, 0), *random_graph(seed))


@pytest.mark.parametrize("model", ["SmallCNN", "MaxoutNet", "SmallTransformer"])
def test_so_do_the_models(model):
    model = getattr(flow.models, model)()
    sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    graph = nn.TrainGraph(
        model, nn.functional.cross_entropy, sgd, amp=flow.float16, scaler=flow.amp.GradScaler()
    )
    x = np.random.default_rng(seed=0).standard_normal((4, 1, 8, 8), dtype=np.float32)
    assert_fusion_is_exact(CPU, graph, x, np.arange(4))


def test_an_overflow_inside_a_fused_chain_still_happens():
    graph = FunctionGraph(lambda x: x * 300.0 / 300.0, amp=flow.float16, policy="all_half")
    assert graph([300.0, 1.0]).tolist() == [np.inf, 1.0]
    assert sum(kernel.shape == (2,) for kernel in kernels_of(graph)) == 1


def schedule_of(graph):
    return graph._parts.executor.latest.launch_plan


def kernels_of(graph):
    return [part for kernel in schedule_of(graph).kernels for part in unfused(kernel)]


def test_a_contraction_takes_in_bias_residual_relu_and_cast():
    layer = nn.Linear(4, 4)
    graph = FunctionGraph(
        lambda x: (layer(x) + x).relu(), layer=layer, amp=flow.float16, policy="all_half"
    )
    x, _ = batch()
    result = graph(x)
    (finished,) = (k for k in schedule_of(graph).kernels if isinstance(k, FusedEpilogue))
    assert finished.relu and finished.addend and finished.contraction.bias
    assert finished.contraction.target is schedule_of(graph).outputs[0]
    half = flow.tensor(x).half()
    expected = nn.functional.linear(half, layer.weight.half(), layer.bias.half()) + half
    assert bits(result) == bits(expected.relu().float().detach())


def test_the_passes_for_a_gpu_keep_every_bit():
    """NumPy runs their kernels as the parts that they stand for."""
    flow.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(3)])

    def loss(x):
        hidden = layers[0](x).relu()
        hidden = (layers[2](layers[1](hidden).relu()) + hidden).reshape(2, 64, 8)
        return nn.functional.scaled_dot_product_attention(
            hidden, hidden, hidden, is_causal=True
        ).sum()

    graph = minimizing(loss, layers, flow.optim.SGD(layers.parameters(), lr=0.01), amp=flow.float16)
    x = np.random.default_rng(seed=0).normal(size=(128, 8)).astype(np.float32)
    compilation = graph.explain(x)._step.compilation
    fused = resume(compilation.at(compilation.stage, target=TARGET)).launch_plan
    gated = [k for k in fused.kernels if isinstance(k, FusedEpilogue) and k.gate]
    assert [kernel.addend is not None for kernel in gated] == [False, True]
    assert sum(isinstance(kernel, FusedAttention) for kernel in fused.kernels) == 7
    parts = replace(fused, memory=None).with_kernels(p for k in fused.kernels for p in unfused(k))
    plain = lower_program(compilation.program)[0]
    assert run(CPU, parts, graph, compilation, x) == run(CPU, plain, graph, compilation, x)


@pytest.mark.parametrize("switch", ["model_update_ops", "add_to_output", "cast_scale"])
def test_each_switch_turns_its_fusion_off_and_on(switch):
    def train(modes):
        flow.manual_seed(0)
        layer = nn.Linear(4, 4)
        sgd = flow.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        scaler = flow.amp.GradScaler(init_scale=8.0)
        graph = minimizing(
            lambda x: (layer(x) + x).mean(), layer, sgd, scaler=scaler, amp=flow.float16
        )
        counts = []
        for mode in modes:
            getattr(graph.config, f"allow_fuse_{switch}")(mode)
            graph(batch()[0])
            counts.append(sum(len(written(kernel)) for kernel in kernels_of(graph)))
        return counts, bits(graph.state_dict())

    (on, off, on_again), state = train([True, False, True])
    assert on == on_again < off  # Without the fusion, more values go through memory.
    assert state == train([True] * 3)[1]


def test_all_updates_are_one_launch_in_place():
    compilation = classifier(scaler=flow.amp.GradScaler()).explain(*batch())._step.compilation
    launch_plan = launch_plan_of(compilation, in_place=True)
    arrays = {buffer for buffer in launch_plan.state if buffer.size > 1}
    launches = [k for k in launch_plan.kernels if not arrays.isdisjoint(written(k))]
    assert len(launches) == 1
    # The velocity of the gradient that can take an injected inf is computed early, and copied.
    assert len(arrays - set(written(launches[0]))) <= 1


def test_unscaled_gradients_and_new_velocities_never_pass_through_memory():
    model = flow.models.MLP([256, 256, 3])
    sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler, loss_fn = flow.amp.GradScaler(), nn.functional.cross_entropy
    graph = nn.TrainGraph(model, loss_fn, sgd, amp=flow.float16, scaler=scaler)
    compilation = graph.explain(np.ones((2, 256)), np.ones(2, int))._step.compilation
    temporaries = plan_memory(
        launch_plan_of(compilation, in_place=True), lambda d: d.itemsize
    ).offsets
    # The weight's half copy, and its half gradient.
    assert [buffer.dtype for buffer in temporaries if buffer.size == 256**2] == [flow.float16] * 2


def test_repeated_and_dead_work_is_dropped():
    def build(x):
        x.exp()
        return x.sum(dim=0), x.sum(dim=0)

    graph = FunctionGraph(build)
    graph(batch()[0])
    assert [kernel.shape for kernel in kernels_of(graph) if kernel.shape] == [(4, 8)]


@pytest.mark.parametrize("rows", [1, 6])
def test_a_kernel_that_merging_leaves_without_a_reader_is_dropped(rows):
    """A slice's gradient is pasted over zeros. If it covers them, its reader needs neither."""
    model = weights(w=np.linspace(1, 2, rows, dtype=np.float32))
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = minimizing(lambda x: (model.w.tanh()[0:rows] * x).sum(), model, sgd)
    assert_fusion_is_exact(CPU, graph, np.ones(rows, np.float32))


def test_dead_buffers_are_reused():
    def build(x):
        for _ in range(20):
            x = x @ x
        return x

    launch_plan = launch_plan_of(FunctionGraph(build).explain(np.eye(64))._step.compilation)
    assert plan_memory(launch_plan, lambda dtype: dtype.itemsize).size < 3 * 64 * 64 * 4


def test_hooks_and_views_still_show_each_op():
    graph, seen = classifier(), []
    graph.register_tensor_hook(lambda step, stats: seen.extend(entry.name for entry in stats))
    graph(*batch())
    assert {op.name for op in graph.explain().ops} <= set(seen)
    assert any(isinstance(kernel, Map) and len(kernel.stores) > 1 for kernel in kernels_of(graph))
