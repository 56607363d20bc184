"""Half values in 16 bits, and bfloat16 matmuls with and without the dot-product instruction."""

from collections import deque

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.backends.numba import blocking, processor
from amptutor.backends.numba.executable import NumbaRunner
from amptutor.kernels.kernel_list import copy_map
from amptutor.kernels.primitives import Buffer, LaunchPlan, Operand
from tests.backends.numba.test_kernels import convolution_step, normal, on_both
from tests.engine import HALVES, FunctionGraph, bits, minimizing

slow = pytest.mark.slow
OTHERS = [pytest.param(name, marks=slow) for name in ("without AVX-512", "without F16C")]


def through_memory(values, dtype):
    """Stored in a half buffer of the arena by one kernel, and loaded by the next."""
    given, half, result = (Buffer(len(values), d) for d in (flow.float32, dtype, flow.float32))
    kernels = tuple(
        copy_map((len(values),), Operand(source, (1,)), Operand(target, (1,)))
        for source, target in ((given, half), (half, result))
    )
    executable = NumbaRunner().load(LaunchPlan((given,), (), kernels, (result,)), [])
    assert executable._storage.arrays[half].nbytes == 2 * len(values)
    return executable.launch([values], deque(), None)[0]


@pytest.mark.parametrize("machine", [None, *OTHERS])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_and_every_tie_survives_16_bits(dtype, machine, other_processor):
    if machine:
        other_processor(machine)
    with np.errstate(all="ignore"):
        grid = np.arange(2**16, dtype=np.uint16).view(dtype.numpy).astype(np.float32)
        ties = grid[:-1] / 2 + grid[1:] / 2
        # The last is a NaN whose upper half is an infinity.
        beyond = np.array([0x477F_EFFF, 0x477F_F000, 0x7F7F_FFFF, 0x7F80_0001], np.uint32)
        near = [np.nextafter(ties, np.float32(toward)) for toward in (-np.inf, np.inf)]
        values = np.concatenate([grid, ties, *near, beyond.view(np.float32)])
        expected = values.astype(dtype.numpy).astype(np.float32)
    ours, known = through_memory(values, dtype), ~np.isnan(expected)
    assert bits(ours[known]) == bits(expected[known]) and np.isnan(ours[~known]).all()


def as_bfloat16(*arrays):
    return [flow.tensor(array, dtype=flow.bfloat16) for array in arrays]


def in_every_layout(a, b, a_swapped, b_swapped):
    """On operands in the arena, which have 16 bits, and on the inputs themselves."""
    a2, b2, a_swapped, b_swapped = (-x for x in (a, b, a_swapped, b_swapped))
    return a2 @ b2, a_swapped.T @ b_swapped.T, (a2 @ b_swapped.T + a @ b).relu()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (47, 1301, 123),
        *(pytest.param(*sizes, marks=slow) for sizes in ((251, 33, 64), (5, 9001, 64), (6, 1, 63))),
    ],
)
def test_bfloat16_matmuls(rows, depth, columns, bfloat16_path):
    # Small integers, so that every order of summation gives the same bits.
    a, b = np.round(normal(rows, depth)), np.round(normal(depth, columns))
    a[0, -1], a[1, 0], b[-1, 2] = np.inf, np.nan, -np.inf
    for ours, expected in on_both(in_every_layout, *as_bfloat16(a, b, a.T, b.T)):
        np.testing.assert_array_equal(ours, expected)


@slow
def test_bfloat16_matmuls_in_narrow_registers(bfloat16_path, other_processor):
    other_processor("without AVX-512")
    a, b = np.round(normal(53, 701)), np.round(normal(701, 27))
    for ours, expected in on_both(in_every_layout, *as_bfloat16(a, b, a.T, b.T)):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (2.0**-130, 2.0**100, 2.0**-30),  # a subnormal operand
        (2.0**100, 2.0**-130, 2.0**-30),
        (2.0**-65, 2.0**-65, 2.0**-130),  # a subnormal result
        (2.0**-130, np.inf, np.inf),  # Flushed to zero, it would make a NaN.
        (2.0**64, 2.0**64, np.inf),
    ],
)
@pytest.mark.parametrize("place", [0, 1300])
def test_nothing_is_flushed_to_zero(left, right, expected, place, bfloat16_path):
    a, b = np.zeros((47, 1301)), np.zeros((1301, 123))
    a[46, place], b[place, 122] = left, right
    flow.config.cpu_kernels = "numba"
    first, second, _ = FunctionGraph(in_every_layout)(*as_bfloat16(a, b, a.T, b.T))
    assert first[46, 122].item() == second[46, 122].item() == expected


def test_a_subnormal_difference_of_normal_products_is_kept(bfloat16_path):
    a, b = np.zeros((47, 1301)), np.zeros((1301, 123))
    a[0, :2], b[:2, 0] = [2.0**-60 * (1 + 2.0**-7), -(2.0**-60)], 2.0**-60
    flow.config.cpu_kernels = "numba"
    assert FunctionGraph(in_every_layout)(*as_bfloat16(a, b, a.T, b.T))[0][0, 0] == 2.0**-127


def test_the_instruction_and_its_spelling_give_the_same_bits(monkeypatch):
    """A block with tiny values takes the second, so no result may tell them apart."""
    monkeypatch.setattr(blocking, "multiplies_in_pairs", lambda: True)
    flow.config.cpu_kernels = "numba"
    a, b = normal(47, 1301), normal(1301, 123)
    with_tiny_row = np.concatenate([a, np.full((1, 1301), 2.0**-130)])
    results = [
        FunctionGraph(in_every_layout)(*as_bfloat16(x, b, x.T, b.T)) for x in (a, with_tiny_row)
    ]
    monkeypatch.setattr(processor, "has_bfloat16", lambda: False)
    results.append(FunctionGraph(in_every_layout)(*as_bfloat16(a, b, a.T, b.T)))
    first, *others = ([bits(product[:47]) for product in result] for result in results)
    assert others == [first, first]


@slow
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 17, 13), {"out_channels": 21, "kernel_size": 7, "stride": 2, "padding": 3}),
        ((3, 32, 9, 9), {"out_channels": 64, "kernel_size": 1, "stride": 2}),
        ((7, 24, 31, 31), {"out_channels": 16, "kernel_size": 3, "padding": 1}),
        ((2, 9, 11, 10), {"out_channels": 9, "kernel_size": (2, 3), "dilation": 2, "groups": 9}),
    ],
)
def test_bfloat16_convolutions_and_their_gradients(shape, settings, bfloat16_path):
    ours, expected = (
        convolution_step(kernels, shape, settings, flow.bfloat16) for kernels in ("numba", "numpy")
    )
    assert ours == expected


@pytest.mark.parametrize("dtype", [pytest.param(flow.float16, marks=slow), flow.bfloat16])
def test_half_weights_are_shared_with_eager_code(dtype):
    states = []
    for kernels in ("numba", "numpy"):
        flow.manual_seed(0)
        flow.config.cpu_kernels = kernels
        layer = nn.Linear(3, 64).to(dtype)
        sgd = flow.optim.SGD(layer.parameters(), lr=0.25)
        graph = minimizing(lambda x, layer=layer: layer(x).relu().sum(), layer, sgd)
        x = flow.tensor(np.round(normal(6, 3)), dtype=dtype)
        states.append(bits([graph(x), graph(x), layer(x), layer.state_dict()]))
    assert states[0] == states[1]


@slow
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1003, 701, 703), (13, 90, 9001), (5003, 1301, 17), (35, 70_001, 47), (403, 51, 9)],
)
def test_no_cut_into_blocks_or_tasks_changes_a_sum(
    rows, depth, columns, bfloat16_path, monkeypatch
):
    a, b = normal(rows, depth), normal(depth, columns)
    flow.config.cpu_kernels = "numba"
    graph, inputs = FunctionGraph(in_every_layout), as_bfloat16(a, b, a.T, b.T)
    results = []
    for threads in (1, 2, 7):
        monkeypatch.setattr(flow.config, "cpu_threads", threads)
        results.append(graph(*inputs))
    assert bits(results[0]) == bits(results[1]) == bits(results[2])
    expected = inputs[0].float().numpy() @ inputs[1].float().numpy()
    for product in results[0][:2]:
        np.testing.assert_allclose(product.float().numpy(), expected, rtol=2**-8, atol=1e-2)
