"""Numba's kernels against NumPy's, at sizes that leave ragged lanes, tiles and tasks."""

from collections import deque

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.backends import CPU
from amptutor.backends.numba.executable import NumbaRunner
from amptutor.backends.numba.halves import ROUNDINGS
from amptutor.backends.numba.vector_math import SPELLINGS
from amptutor.kernels.primitives import Buffer, Instruction, LaunchPlan, Map, Operand, Store
from amptutor.kernels.scalars import FUNCTIONS
from tests.engine import FunctionGraph, bits, minimizing, weights

slow = pytest.mark.slow
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 65504.0, 65520.0, 2.0**-25, 88.7, -103.0]
EXACT = "add subtract multiply divide negative absolute sqrt floor round_float16 round_bfloat16"
PAIRS = "add subtract multiply divide maximum minimum power equal not_equal less less_equal"
SINGLES = "negative absolute exp expm1 log log1p sqrt tanh erfc sin cos floor is_finite"


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(seed=len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def convolution_step(kernels, shape, settings, amp=None):
    """The bits after one step that trains the image too. Small integers add up in any order."""
    flow.config.cpu_kernels = kernels
    layer = nn.Conv2d(in_channels=shape[1], **settings)
    layer.image = nn.Parameter(np.round(normal(*shape)))
    with flow.no_grad():
        for parameter in (layer.weight, layer.bias):
            parameter.copy_(np.round(normal(*parameter.shape)))
    upstream = np.round(normal(*layer(layer.image).shape))
    sgd = flow.optim.SGD(layer.parameters(), lr=1.0)
    graph = minimizing(lambda g: (layer(layer.image) * g).sum(), layer, sgd, amp=amp)
    return bits([graph(upstream), layer.state_dict()])


def apply_all(backend, dtype, functions, a, b):
    """One kernel that stores each function of the two arrays."""
    inputs = [Buffer(len(a), dtype) for _ in range(2)]
    formula = [Instruction("load", dtype, (), Operand(buffer, (1,))) for buffer in inputs]
    formula += [
        Instruction(name, FUNCTIONS[name].returns or dtype, (0, 1)[:n]) for name, n in functions
    ]
    outputs = [Buffer(len(a), step.dtype) for step in formula[2:]]
    stores = [Store(i + 2, Operand(buffer, (1,))) for i, buffer in enumerate(outputs)]
    kernel = Map((len(a),), tuple(formula), tuple(stores))
    executable = backend.load(LaunchPlan(tuple(inputs), (), (kernel,), tuple(outputs)), [])
    return dict(zip(dict(functions), executable.launch([a, b], deque(), None), strict=True))


def test_every_scalar_function_has_a_spelling():
    assert (SPELLINGS | ROUNDINGS).keys() == FUNCTIONS.keys()


@pytest.mark.parametrize("dtype", [flow.float32, pytest.param(flow.float64, marks=slow)])
def test_functions_of_floats(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        midpoints = (halves[1:] + halves[:-1]) / 2
        a = np.concatenate([np.repeat(EDGES, 12), halves, midpoints, normal(999)])
    a = a.astype(dtype.numpy)
    b = np.concatenate([np.tile(EDGES, 12), 3 * normal(len(a) - 144)]).astype(dtype.numpy)
    singles = SINGLES.split() + ["round_float16", "round_bfloat16"] * (dtype is flow.float32)
    functions = [(name, 2) for name in PAIRS.split()] + [(name, 1) for name in singles]
    ours, reference = (
        apply_all(backend, dtype, functions, a, b) for backend in (NumbaRunner(), CPU)
    )
    for name, expected in reference.items():
        if name in EXACT.split():
            known = ~np.isnan(expected)
            assert bits(ours[name][known]) == bits(expected[known]), name
        tolerance = 1e-14 if dtype is flow.float64 else 1e-5 if name == "erfc" else 5e-7
        tiny = np.finfo(dtype.numpy).tiny
        np.testing.assert_allclose(ours[name], expected, rtol=tolerance, atol=tiny, err_msg=name)


def test_functions_of_integers():
    edges = [0, 1, -1, 7, -7, 2, 2**63 - 1, -(2**63)]
    a, b = np.repeat(edges, 8)[1:], np.tile(edges, 8)[1:]
    pairs = "add subtract multiply floor_divide maximum minimum less equal hash"
    functions = [(name, 2) for name in pairs.split()] + [("negative", 1), ("absolute", 1)]
    ours, reference = (apply_all(be, flow.int64, functions, a, b) for be in (NumbaRunner(), CPU))
    assert bits(ours) == bits(reference)


def on_both(function, *inputs):
    results = []
    for kernels in ("numba", "numpy"):
        flow.config.cpu_kernels = kernels
        results.append([np.asarray(t, np.float64) for t in FunctionGraph(function)(*inputs)])
    return zip(*results, strict=True)


@pytest.mark.parametrize("real", [flow.float32, pytest.param(flow.float64, marks=slow)])
def test_what_no_integer_holds_becomes_the_lowest(real):
    """A NaN that became 0 would pass for a label."""
    flow.config.cpu_kernels = "numba"
    x = flow.tensor([-2.5, 2.0**31 - 128, 2.0**31, 2.0**63, np.nan, np.inf, -np.inf], dtype=real)
    narrow, wide = FunctionGraph(lambda x: (x.int(), x.long()))(x)
    assert narrow.tolist() == [-2, 2**31 - 128] + [-(2**31)] * 5
    assert wide.tolist() == [-2, 2**31 - 128, 2**31] + [-(2**63)] * 4


@slow
def test_products_in_the_tiles_of_a_processor_without_avx_512(other_processor):
    other_processor("without AVX-512")
    a, b, c = (np.round(normal(*shape)) for shape in ((801, 1100), (27, 1100), (801, 5)))
    for ours, expected in on_both(lambda a, b, c: (a @ b.T, a.T @ c), a, b, c):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    "shape",
    [(3, 700, 37), pytest.param((2, 3000, 64), marks=slow), pytest.param((5, 3, 2), marks=slow)],
)
def test_reductions(shape):
    x = normal(*shape)
    x[1, 2, 1], x[0, 1, 0] = np.nan, -np.inf

    def reductions(x):
        return [reduce(x, dim=dim) for reduce in (flow.sum, flow.amax) for dim in (1, 2, (0, 1))]

    for ours, expected in on_both(reductions, x):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-4)
    for ours, expected in on_both(lambda x: [x.sum()], np.ones(shape, np.int32)):
        assert ours == expected == x.size


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [(1, 37, 301, 123), (3, 5, 17, 61), (1, 1000, 9, 64), (1, 7, 9000, 64), (1, 1, 1, 63)],
)
@pytest.mark.parametrize(
    "dtype", [flow.float16, flow.float32, pytest.param(flow.float64, marks=slow)]
)
def test_matrix_products_in_every_layout(batch, rows, depth, columns, dtype):
    # Small integers, so that every order of summation gives the same bits.
    a, b, c = (
        flow.tensor(np.round(normal(batch, *shape)), dtype=dtype)
        for shape in ((rows, depth), (depth, columns), (rows, columns))
    )

    def products(a, b, c, a_swapped, b_swapped):
        linear = nn.functional.linear(a[0], b_swapped[0], c[0, 0])
        return a @ b, (a_swapped.transpose(1, 2) @ b + c).relu(), linear

    for ours, expected in on_both(products, a, b, c, a.transpose(1, 2), b.transpose(1, 2)):
        np.testing.assert_array_equal(ours, expected)


@slow
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 17, 13), {"out_channels": 20, "kernel_size": 7, "stride": 2, "padding": 3}),
        ((3, 32, 9, 9), {"out_channels": 64, "kernel_size": 1, "stride": 2}),
        ((8, 16, 30, 30), {"out_channels": 16, "kernel_size": 3, "padding": 1}),
        ((2, 12, 11, 10), {"out_channels": 6, "kernel_size": (2, 3), "dilation": 2, "groups": 3}),
        ((1, 4, 10, 11), {"out_channels": 4, "kernel_size": 2, "stride": (3, 2), "dilation": 2}),
    ],
)
def test_convolutions_and_their_gradients(shape, settings):
    assert convolution_step("numba", shape, settings) == convolution_step("numpy", shape, settings)


@slow
@pytest.mark.parametrize("name", ["SmallCNN", "MaxoutNet", "CausalTransformer"])
def test_models_train_as_on_numpy_with_any_number_of_threads(name, monkeypatch):
    generator = np.random.default_rng(seed=0)
    x, y = normal(48, 1, 16, 16), generator.integers(10, size=48)
    if name == "CausalTransformer":
        x = generator.integers(10, size=(48, 24))

    def train(kernels, threads):
        flow.manual_seed(0)
        flow.config.cpu_kernels = kernels
        monkeypatch.setattr(flow.config, "cpu_threads", threads)
        is_text = x.ndim == 2
        model = getattr(flow.models, name)(
            **({"vocabulary_size": 10, "dropout": 0.1} if is_text else {})
        )
        graph = nn.TrainGraph(
            model,
            lambda logits, y: nn.functional.cross_entropy(logits[:, -1] if is_text else logits, y),
            flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
            scaler=flow.amp.GradScaler(init_scale=256.0),
            amp=flow.float16,
        )
        run = flow.record(graph)
        for step in range(6):
            if step == 2:
                graph.inject_overflow()
            graph(x, y)
        assert kernels == "numpy" or graph._parts.executor.latest.executable._is_long
        return run, bits(graph.state_dict())

    (ours, state), (expected, _) = train("numba", threads=1), train("numpy", threads=1)
    assert ours.skipped.tolist() == expected.skipped.tolist() == [False] * 2 + [True] + [False] * 3
    np.testing.assert_allclose(ours.loss, expected.loss, rtol=3e-3)
    np.testing.assert_allclose(ours.grad_norm, expected.grad_norm, rtol=2e-2)
    assert train("numba", threads=2)[1] == train("numba", threads=5)[1] == state


def test_a_bad_label_changes_nothing_although_updates_are_in_place():
    flow.config.cpu_kernels = "numba"
    model = nn.Linear(4, 3)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    graph = nn.TrainGraph(model, nn.functional.cross_entropy, sgd)
    start = bits(graph.state_dict())
    graph(normal(2, 4), [0, 1])
    before = bits(graph.state_dict())
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        graph(normal(2, 4), [0, 3])
    assert bits(graph.state_dict()) == before != start


@pytest.mark.parametrize("dtype", [flow.bfloat16, pytest.param(flow.float32, marks=slow)])
def test_maps_in_blocks_of_rows(dtype):
    """With values by column, with a transposed operand, and with one whose rows are short."""

    def maps(x, column, turned, filters, gradient):
        short = (filters * 0.5 + (-gradient).contiguous().transpose(1, 2)) * filters - 3
        return x / (column + 1) * column, x + turned.T, short

    shapes = ((3, 37, 45), (45,), (45, 37), (31, 67, 9), (31, 9, 67))
    inputs = [flow.tensor(normal(*shape), dtype=dtype) for shape in shapes]
    for ours, expected in on_both(maps, *inputs):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("amp", [flow.bfloat16, pytest.param(None, marks=slow)])
def test_a_matmul_applies_the_gradient_of_the_relu_before_it(amp):
    states = []
    for kernels in ("numpy", "numba"):
        flow.config.cpu_kernels = kernels
        model = weights(hidden=np.round(normal(47, 123)), weight=np.round(normal(123, 64)))
        graph = minimizing(
            lambda g, m=model: (((m.hidden @ m.weight).relu() @ m.weight.T) * g).sum(),
            model,
            flow.optim.SGD([model.hidden, model.weight], lr=1.0),
            amp=amp,
        )
        graph(np.sign(normal(47, 123)))
        states.append(bits(model.state_dict()))
    fused = graph._parts.executor.latest.launch_plan.kernels
    assert any(getattr(kernel, "gate", None) for kernel in fused) and states[0] == states[1]
