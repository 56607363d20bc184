"""What only the emulated GPU can show: counts of driver calls, and devices that are broken."""

import gc

import cupy
import numpy as np
import pytest

import amptutor as flow
import amptutor.backends
import amptutor.backends.cuda
from amptutor import cuda
from amptutor.backends import get_backend
from amptutor.backends.cuda import discovery, launches
from amptutor.backends.cuda.pinned import MOST_SLOTS
from amptutor.formats.dtypes import bfloat16, float16
from amptutor.support.errors import DeviceError
from tests import cuda_on_cpu
from tests.backends.cuda import cases
from tests.backends.cuda.launch_plans import DIGITS, Accumulator, make_graph


@pytest.fixture
def pool():
    """CuPy's usual allocator, which is off under the sanitizers."""
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        yield


@pytest.fixture
def unopened(monkeypatch):
    """As if this process had not yet asked for the GPU."""
    monkeypatch.setattr(amptutor.backends.cuda, "_opened", {})
    monkeypatch.setattr(amptutor.backends, "_cuda_backend", amptutor.backends.cuda.open_backend)


def test_a_steady_call_is_three_copies_and_one_graph_launch(pool, backend, emulated_gpu):
    accumulator, calls = Accumulator(backend), 3 * MOST_SLOTS
    accumulator.add(np.ones(shape=8))
    gc.collect()
    with emulated_gpu.counting() as counts:
        for _ in range(calls):
            accumulator.add(np.ones(shape=8))
    counts.queries = 0
    assert counts == cuda_on_cpu.Counts(graph_launches=calls, copies=3 * calls)


@pytest.mark.parametrize("hidden", [(64,), (64,) * 6], ids=["shallow", "deep"])
def test_a_steady_step_is_one_graph_launch_with_no_allocation_or_wait(pool, emulated_gpu, hidden):
    graph = make_graph(sizes=(64, *hidden, 10))
    run = flow.record(graph)
    batches = list(DIGITS.batches(batch_size=32, steps=83))
    for x, y in batches[:3]:
        graph(x, y)
    gc.collect()
    with emulated_gpu.counting() as counts:
        for x, y in batches[3:]:
            graph(x, y)
    counts.queries = 0
    # Two inputs, the report and the loss.
    assert counts == cuda_on_cpu.Counts(graph_launches=80, copies=4 * 80)
    graph.flush()
    assert run.step.tolist() == list(range(83))


def test_a_host_that_is_a_whole_ring_ahead_waits(pool, backend, emulated_gpu):
    accumulator, calls = Accumulator(backend), MOST_SLOTS + 5
    with emulated_gpu.configured(lag_polls=10**9, lag_launches=10**9):
        for step in range(calls):
            accumulator.add(np.full(shape=8, fill_value=step))
        assert not accumulator.reports[-1][1].is_ready()
        assert accumulator.sums() == [4 * step * (step + 1) for step in range(calls)]


def test_sizes_and_constants_need_no_new_kernel(backend, emulated_gpu):
    def case(rows, columns, factor):
        inputs = cases.integers(float16, (rows, columns), (columns,))
        return cases.Case("scale", lambda x, y: [(x * factor + y).sum(axes=1)], inputs)

    assert case(rows=40, columns=55, factor=2).difference(backend) is None
    known = len(backend.gpu._kernels)
    assert case(rows=70, columns=333, factor=-7).difference(backend) is None
    assert len(backend.gpu._kernels) == known


def test_tensor_cores_are_used_where_they_exist(backend, emulated_gpu):
    for dtype in (float16, bfloat16):
        expected = dtype is float16 or emulated_gpu.arch != "sm_75"
        assert backend.uses_tensor_cores(dtype) == expected
        with emulated_gpu.configured(wrong_mma=True):
            difference = cases.matmul_case(dtype, 2, 70, 72, 104, layout="NN").difference(backend)
        assert (difference is not None) == expected


def test_wrong_tensor_cores_are_noticed_and_avoided(unopened, emulated_gpu):
    case = cases.matmul_case(float16, 2, 70, 72, 104, layout="NN")
    with emulated_gpu.configured(wrong_mma=True):
        with pytest.warns(RuntimeWarning, match="float16 test matmul wrong.* FMA") as caught:
            assert [case.difference(get_backend("cuda")) for _ in range(2)] == [None, None]
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"driver": False}, "no NVIDIA driver"), ({"visible": False}, "CUDA_VISIBLE_DEVICES")],
)
def test_without_a_gpu_the_default_is_silently_the_cpu(unopened, emulated_gpu, settings, message):
    with emulated_gpu.configured(**settings):
        assert (cuda.default_device(), cuda.is_available()) == ("cpu", False)
        with pytest.raises(DeviceError, match=message):
            get_backend("cuda")
    assert (cuda.default_device(), cuda.is_available()) == ("cuda", True)


def assert_unusable(*, message):
    with pytest.raises(DeviceError, match=message):
        get_backend("cuda")
    with pytest.warns(RuntimeWarning, match=f"although there is a GPU.*{message}"):
        assert cuda.default_device() == "cpu"
    assert not cuda.is_available()


def test_an_old_gpu(unopened, emulated_gpu, monkeypatch):
    monkeypatch.setattr(emulated_gpu, "capability", 70)
    assert_unusable(message="is sm_70, but the kernels need sm_75")


def test_an_nvrtc_that_is_older_than_the_gpu(unopened, emulated_gpu, monkeypatch):
    monkeypatch.setattr(emulated_gpu, "capability", 120)
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", lambda: (12, 6))
    monkeypatch.setattr(cupy.cuda.driver, "get_build_version", lambda: 12090)
    assert_unusable(
        message=r"sm_120, which needs NVRTC 12\.8.* loaded 12\.6.* nvidia-cuda-nvrtc-cu12"
    )


def test_an_old_cupy(unopened, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    assert_unusable(message=r"CuPy is version 13\.6\.0.* pip install")


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (35, r"needs a newer driver.*uninstall -y cupy-cuda13x.*amptutor\[cuda12\]"),
        (803, "does not start.*nvidia-smi"),
    ],
)
def test_a_driver_that_cupy_cannot_use(unopened, monkeypatch, status, message):
    def fail():
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    monkeypatch.setattr(discovery, "installed_cupys", lambda: ["cupy-cuda13x"])
    monkeypatch.setattr("cupy_backends.cuda.api.runtime.driverGetVersion", lambda: 12040)
    assert_unusable(message=message)


def test_missing_headers(unopened, monkeypatch):
    monkeypatch.setattr(launches, "read_kernel_file", lambda name: "#include <absent.h>")
    assert_unusable(message="needs NVRTC and the CUDA headers")


def test_a_gpu_that_is_not_there():
    with pytest.raises(DeviceError, match="no device 'cuda:1': the last GPU here is 'cuda:0'"):
        get_backend("cuda:1")


def test_memory_that_is_taken(backend, emulated_gpu):
    """The plan fits the device, but not what is free of it."""
    taken = cupy.cuda.Memory(200 << 20)
    limit = emulated_gpu.memory.device_bytes + (1 << 20)
    case = cases.Case("fill", lambda x: [x.constant(1, shape=(40 << 20,))], [np.float32([1])])
    with (
        emulated_gpu.configured(memory_limit=limit),
        pytest.raises(DeviceError, match="out of memory"),
    ):
        backend.load(case.launch_plan(), state=[])
    del taken
