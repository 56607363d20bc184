"""Tests that need a process on the emulated GPU. test_emulated_gpu.py runs them in one."""

import ctypes
import gc

import cupy
import cupyx
import ml_dtypes
import numpy as np
import pytest
from cupy.cuda import Event, Stream, runtime
from cupy.cuda.runtime import CUDARuntimeError
from cupy_backends.cuda.api.driver import CUDADriverError

from . import BuildError, KernelError, installed_device, is_sanitized

device = installed_device()
module = cupy.RawModule(
    code="""
    struct Pair { int first; double second; };
    extern "C" __global__ void add(float* y, const float* x, float amount) {
      y[threadIdx.x] = x[threadIdx.x] + amount;
    }
    extern "C" __global__ void unpack(double* out, Pair pair, long long large) {
      out[0] = pair.first; out[1] = pair.second; out[2] = large; out[3] = __CUDA_ARCH__ + OFFSET;
    }
    """,
    options=("-DOFFSET=1",),
)


def add(target, *, source=None, amount=1, stream=None):
    arguments = (target, target if source is None else source, np.float32(amount))
    module.get_function("add")((1,), (4,), arguments, stream=stream)


def zeros():
    array = cupy.zeros(4, dtype=np.float32)
    runtime.deviceSynchronize()
    return array


def first(array, *, stream=None):
    return array.get(stream=stream)[0]


def test_the_device_says_what_it_is():
    assert b"emulator" in runtime.getDeviceProperties(0)["name"]
    assert cupy.cuda.Device().compute_capability == str(device.capability)
    assert cupy.cuda.Device().attributes["WarpSize"] == 32
    with pytest.raises(CUDARuntimeError, match="cudaErrorInvalidDevice"):
        cupy.cuda.Device(1).use()


def test_fresh_memory_is_nan_and_the_limit_is_real():
    cupy.get_default_memory_pool().free_all_blocks()
    free_before, _ = runtime.memGetInfo()
    array = cupy.empty(1 << 16, dtype=np.float16)
    assert np.isnan(array.get()).all()
    assert runtime.memGetInfo()[0] == free_before - array.nbytes
    # It is the pool that turns the runtime's error into CuPy's own.
    error = CUDARuntimeError if is_sanitized() else cupy.cuda.memory.OutOfMemoryError
    with device.configured(memory_limit=1 << 20), pytest.raises(error, match="(?i)out of memory"):
        cupy.empty(1 << 21, dtype=np.uint8)


def test_no_driver_and_no_device():
    with device.configured(driver=False):
        assert runtime.driverGetVersion() == 0
        with pytest.raises(CUDARuntimeError, match="cudaErrorInsufficientDriver"):
            runtime.getDeviceCount()
    with device.configured(visible=False):
        assert runtime.driverGetVersion() > 0
        assert not cupy.cuda.is_available()


def test_structs_and_options_reach_a_kernel():
    pair = np.array((3, 0.25), dtype=np.dtype([("first", "i4"), ("second", "f8")], align=True))
    out = cupy.empty(4, dtype=np.float64)
    module.get_function("unpack")((1,), (1,), (out, pair, np.int64(2**40)))
    assert out.get().tolist() == [3, 0.25, 2**40, device.capability * 10 + 1]


def test_mistakes_are_errors():
    with pytest.raises(CUDADriverError, match="NOT_FOUND"):
        module.get_function("absent")
    with pytest.raises(CUDADriverError, match="INVALID_VALUE"):
        module.get_function("add")((1,), (2048,), (zeros(), zeros(), np.float32(1)))
    with pytest.raises(BuildError, match="CuPy's own kernels"):
        zeros() + 1
    with pytest.raises(NotImplementedError, match="mallocManaged"):
        runtime.mallocManaged(16)
    pageable = np.zeros(4, dtype=np.float32)
    add(np.uint64(pageable.ctypes.data))
    with pytest.raises(KernelError, match="can't reach"):
        runtime.deviceSynchronize()


@pytest.mark.parametrize(("wait", "expected"), [(True, 1), (False, 0)])
def test_a_missing_wait_reads_stale_data(wait, expected):
    x, y = zeros(), zeros()
    producer, consumer = Stream(non_blocking=True), Stream(non_blocking=True)
    add(x, stream=producer)
    if wait:
        consumer.wait_event(producer.record())
    add(y, source=x, amount=0, stream=consumer)
    runtime.deviceSynchronize()
    assert first(y) == expected


@pytest.mark.parametrize(("non_blocking", "expected"), [(False, 1), (True, 0)])
def test_only_blocking_streams_are_ordered_with_the_default_stream(non_blocking, expected):
    x, y, stream = zeros(), zeros(), Stream(non_blocking=non_blocking)
    add(x, stream=stream)
    assert first(x) == expected
    add(y)
    assert first(y, stream=stream) == expected
    runtime.deviceSynchronize()


def test_events_lag_and_then_catch_up():
    x = zeros()
    mapped = cupyx.zeros_pinned(4, dtype=np.float32)
    add(np.uint64(mapped.ctypes.data))
    event = Stream.null.record()
    assert [(event.done, mapped[0]) for _ in range(3)] == [(False, 0)] * 3
    assert (event.done, mapped[0]) == (True, 1)

    event.record()
    for _ in range(device.settings.lag_launches):
        add(x)
    assert event.done
    assert not Stream.null.done


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once():
    results = []
    for host in (cupyx.zeros_pinned(4, dtype=np.float32), np.zeros(4, dtype=np.float32)):
        x = zeros()
        x.data.copy_from_host_async(host.ctypes.data, host.nbytes)
        host[:] = 7
        results.append(first(x))
    assert results == [7, 0]


def test_a_graph_replays_and_the_counts_show_it():
    x, stream, side = zeros(), Stream(non_blocking=True), Stream(non_blocking=True)
    host = cupyx.zeros_pinned(4, dtype=np.float32)
    with stream, device.counting() as capturing:
        stream.begin_capture()
        add(x)
        side.wait_event(stream.record())
        add(x, amount=10, stream=side)
        stream.wait_event(side.record())
        graph = stream.end_capture()
    assert (capturing.launches, first(x, stream=stream)) == (0, 0)

    with stream, device.counting() as counts:
        graph.launch()
        graph.launch()
        x.data.copy_to_host_async(host.ctypes.data, host.nbytes)
    assert (counts.graph_launches, counts.launches, counts.copies) == (2, 0, 1)
    assert (counts.allocations, counts.synchronizations, host[0]) == (0, 0, 0)

    with device.counting() as counts:
        stream.synchronize()
        add(x)
        cupy.cuda.Memory(64)
    assert (counts.launches, counts.allocations, counts.frees) == (1, 1, 1)
    assert (counts.synchronizations, host[0]) == (2, 22)


@pytest.mark.parametrize(
    ("violate", "message"),
    [
        (lambda stream: stream.synchronize(), "StreamCaptureUnsupported"),
        (lambda stream: runtime.deviceSynchronize(), "StreamCaptureUnsupported"),
        (lambda stream: runtime.malloc(64), "StreamCaptureUnsupported"),
        (lambda stream: stream.record().done, "CapturedEvent"),
        (lambda stream: Stream.null.record(), "StreamCaptureImplicit"),
        (lambda stream: stream.wait_event(Stream().record()), "StreamCaptureIsolation"),
    ],
)
def test_a_violation_invalidates_the_capture(violate, message):
    stream = Stream()
    stream.begin_capture(mode=runtime.streamCaptureModeGlobal)
    with pytest.raises(CUDARuntimeError, match=message):
        violate(stream)
    with pytest.raises(CUDARuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_a_forked_capture_must_be_joined():
    x, stream, side = zeros(), Stream(non_blocking=True), Stream(non_blocking=True)
    stream.begin_capture()
    side.wait_event(stream.record())
    add(x, stream=side)
    with pytest.raises(CUDARuntimeError, match="StreamCaptureUnjoined"):
        stream.end_capture()


def test_a_graph_does_not_keep_its_memory_alive():
    memory, stream = cupy.cuda.Memory(16), Stream(non_blocking=True)
    stream.begin_capture()
    add(np.uint64(memory.ptr), stream=stream)
    graph = stream.end_capture()
    del memory
    graph.launch(stream=stream)
    with pytest.raises(KernelError, match="freed"):
        stream.synchronize()


def test_garbage_collection_does_not_reorder_queued_work():
    order = []

    def first_callback(_):
        cycle = [cupy.cuda.Memory(16)]
        cycle.append(cycle)
        del cycle
        crowd = [[] for _ in range(2 * gc.get_threshold()[0])]  # Enough to start a collection.
        order.append(len(crowd) > 0)

    Stream.null.launch_host_func(first_callback, None)
    Stream.null.launch_host_func(order.append, "second")
    Stream.null.synchronize()
    assert order == [True, "second"]


def test_elapsed_time_needs_finished_events():
    start, end = Event(), Event()
    start.record()
    end.record()
    with pytest.raises(CUDARuntimeError, match="NotReady"):
        cupy.cuda.get_elapsed_time(start, end)
    end.synchronize()
    assert cupy.cuda.get_elapsed_time(start, end) > 0


def test_dlpack_shares_memory_and_orders_streams():
    x, producer, consumer = zeros(), Stream(non_blocking=True), Stream(non_blocking=True)

    class Exporter:
        def __dlpack__(self, **options):
            with producer:
                return x.__dlpack__(**options)

        def __dlpack_device__(self):
            return x.__dlpack_device__()

    add(x, stream=producer)
    with consumer:
        shared = cupy.from_dlpack(Exporter())
        assert (shared.data.ptr, first(shared)) == (x.data.ptr, 1)


def test_copies_and_views_of_bfloat16():
    values = np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4)
    original, duplicate = cupy.asarray(values), cupy.empty(values.shape, dtype=values.dtype)
    duplicate.data.copy_from_device_async(original.data, values.nbytes)
    array = cupy.from_dlpack(duplicate)
    assert array[1:].get().tobytes() == values[1:].tobytes()
    scalar = ctypes.c_uint16()
    array[2].data.copy_to_host(ctypes.addressof(scalar), 2)
    assert scalar.value == values.view(np.uint16)[2, 0]
