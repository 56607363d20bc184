"""A launch plan as a CUDA graph: state, outputs, reports, threads and interrupts."""

import dataclasses
import gc
import itertools
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import pytest

import amptutor
from amptutor.backends import CPU
from amptutor.backends.cuda.comparison import Case
from amptutor.backends.cuda.pinned import MOST_SLOTS
from amptutor.formats.dtypes import DType, bfloat16, float16, float32
from amptutor.kernels.primitives import Buffer, LaunchPlan
from amptutor.support.errors import DeviceError
from tests.backends.cuda import cases
from tests.backends.cuda.launch_plans import Accumulator, accumulating_launch_plan

ONES = np.ones(shape=8, dtype=np.float32)


@pytest.mark.parametrize("dtype", DType, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 301)], ids=str)
def test_arrays_cross_as_on_the_cpu(backend, dtype, shape):
    given = np.asarray(np.random.default_rng(seed=0).normal(size=shape) * 100).T
    array = backend.copy(backend.upload(given, dtype=dtype))
    expected = CPU.download(CPU.upload(given, dtype=dtype), dtype=dtype)
    given[...] = 0
    found = backend.download(array, dtype=dtype)
    assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


def test_more_uploads_than_the_ring_holds(backend):
    arrays = [backend.upload(np.array(i), dtype=float32) for i in range(3 * MOST_SLOTS)]
    assert [backend.download(x, dtype=float32)[0] for x in arrays] == list(range(len(arrays)))


def test_assign_changes_nothing_if_one_pair_is_wrong(backend):
    target, source = (backend.upload(ONES * i, dtype=float32) for i in (1, 2))
    with pytest.raises(ValueError, match="32 bytes, but got 16"):
        backend.assign([(target, source), (target, backend.upload(ONES, dtype=float16))])
    assert backend.download(target, dtype=float32)[0] == 1
    backend.assign([(target, source)])
    assert backend.download(target, dtype=float32)[0] == 2


def test_an_array_of_another_device_is_refused(backend):
    launch_plan = Case(name="double", function=lambda x: [x * 2], inputs=[ONES]).launch_plan()
    with pytest.raises(DeviceError, match=r"on cuda:0, but one is on cpu\. Move it with \.to"):
        backend.run(launch_plan, inputs=[ONES])


def test_a_failed_check_raises_at_once_in_an_eager_op(backend):
    launch_plan = accumulating_launch_plan()
    eager = dataclasses.replace(
        launch_plan, inputs=launch_plan.inputs + launch_plan.state, state=()
    )
    with pytest.raises(ValueError, match="add: got -3"):
        backend.run(eager, inputs=[backend.upload(ONES * i, dtype=float32) for i in (-3, 0)])


@pytest.mark.parametrize("case", cases.QUICK, ids=lambda case: case.name)
def test_a_replay_equals_eager_launches(backend, case):
    launch_plan = case.launch_plan()
    outputs = backend.load(launch_plan, state=[]).launch(case.inputs, reports=deque(), tag=None)
    for output, expected, buffer in zip(
        outputs, case.run(backend), launch_plan.outputs, strict=True
    ):
        assert backend.download(output, dtype=buffer.dtype).tobytes() == expected.tobytes()


def test_a_schedule_with_no_kernel_runs(backend):
    empty = Buffer(size=0, dtype=float32)
    launch_plan = LaunchPlan(inputs=(Buffer(0, float32),), state=(), kernels=(), outputs=(empty,))
    (output,) = backend.load(launch_plan, state=[]).launch([ONES[:0]], reports=deque(), tag=None)
    assert backend.download(output, dtype=float32).size == 0


def test_outputs_and_reports_outlast_many_later_calls(backend):
    accumulator, x = Accumulator(backend), np.empty(shape=8, dtype=np.float32)
    steps = range(3 * MOST_SLOTS)
    outputs = []
    for step in steps:
        x[:] = step  # The caller may overwrite an input as soon as the call returns.
        outputs.append(accumulator.add(x, tag=step))
    totals = list(itertools.accumulate(steps))
    assert [tag for tag, _ in accumulator.reports] == list(steps)
    assert accumulator.sums() == accumulator.sums() == [8 * total for total in totals]
    assert all(report.is_ready() for _, report in accumulator.reports)
    assert [backend.download(output, dtype=float32)[0] for output in outputs] == totals


@pytest.mark.parametrize(("size", "dtype"), [(1, float16), (40_003, bfloat16)], ids=str)
def test_inputs_of_any_kind_are_converted_and_committed_whole(backend, size, dtype):
    accumulator, values = Accumulator(backend, size=size, dtype=dtype), np.arange(size) % 7 + 1
    accumulator.add(values)
    accumulator.add(np.repeat(values.astype(">f8"), repeats=2)[::2].reshape(1, -1))
    accumulator.add(backend.upload(values, dtype=dtype))
    np.testing.assert_array_equal(accumulator.total().astype(int), 3 * values)


def test_a_failed_check_commits_nothing_and_shows_in_the_report(backend):
    accumulator = Accumulator(backend)
    for x in (ONES, -2 * ONES, ONES):
        accumulator.add(x)
    assert [report.read()[0] for _, report in accumulator.reports] == [-np.inf, -2, -np.inf]
    assert accumulator.total()[0] == 2


def test_an_input_of_the_wrong_size_changes_nothing(backend):
    accumulator = Accumulator(backend)
    for wrong in (ONES[:7], backend.upload(ONES[:7], dtype=float32)):
        with pytest.raises(ValueError):
            accumulator.add(wrong)
    assert (accumulator.total()[0], len(accumulator.reports)) == (0, 0)


def test_work_survives_the_executable_that_queued_it(backend):
    accumulator = Accumulator(backend)
    output, reports = accumulator.add(3 * ONES), accumulator.reports
    del accumulator
    gc.collect()
    Accumulator(backend).add(ONES)
    assert (backend.download(output, dtype=float32)[0], reports[0][1].read()[1]) == (3, 24)


def test_an_executable_keeps_its_state_alive(backend):
    accumulator = Accumulator(backend)
    del accumulator.state
    bystander = backend.upload(5 * ONES, dtype=float32)
    accumulator.add(ONES)
    assert backend.download(bystander, dtype=float32)[0] == 5


def test_a_plan_larger_than_the_device_is_refused(backend):
    with pytest.raises(DeviceError, match=r"One call needs .* GiB .* Use a smaller batch"):
        backend.load(huge_launch_plan(), state=[])


def test_running_out_of_memory_is_explained_and_survived(backend):
    with pytest.raises(DeviceError, match=r"out of memory .* Use a smaller batch"):
        backend.run(huge_launch_plan(), inputs=[])
    assert backend.download(backend.upload(ONES, dtype=float32), dtype=float32)[0] == 1


def huge_launch_plan():
    def function(x):
        return [x.constant(1, shape=(1 << 38,))]

    launch_plan = Case(name="a terabyte", function=function, inputs=[ONES]).launch_plan()
    return dataclasses.replace(launch_plan, inputs=())


def test_threads_capture_and_run_side_by_side(backend):
    def train(step):
        sums = []
        for _ in range(4):
            accumulator = Accumulator(backend)
            for _ in range(20):
                accumulator.add(step * ONES)
                cupy.cuda.Memory(256)  # Allocates and frees, without our lock.
            sums.append(accumulator.sums())
        return sums

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(max_workers=2) as pool:
            results = list(pool.map(train, (1, 3)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[[8 * step * (i + 1) for i in range(20)]] * 4 for step in (1, 3)]


def test_the_current_stream_is_left_as_it_was(backend):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        Accumulator(backend).add(ONES)
        assert cupy.cuda.get_current_stream() == stream


def interrupt(function, *, at_call, within=Path(amptutor.__file__).parent):
    """Interrupts as the n-th call from or to our code begins or ends, as Python may. Says if so."""
    events = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(str(within))
        if is_ours and event in ("call", "return", "c_return") and next(events) == at_call:
            raise KeyboardInterrupt

    gc.disable()  # A finalizer would swallow the interrupt.
    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def test_an_interrupted_call_commits_and_reports_both_or_neither(backend):
    accumulator = Accumulator(backend)
    accumulator.add(ONES)
    for position in itertools.count():
        was_interrupted = interrupt(lambda: accumulator.add(ONES), at_call=position)
        assert accumulator.total()[0] == len(accumulator.reports)
        if not was_interrupted:
            break
    assert 2 < len(accumulator.reports) < position
    assert accumulator.sums() == [8 * (i + 1) for i in range(len(accumulator.reports))]
    with ThreadPoolExecutor(max_workers=1) as pool:  # The lock is free.
        assert pool.submit(accumulator.total).result(timeout=60)[0] == len(accumulator.reports)


def test_an_interrupted_capture_is_closed(backend, monkeypatch):
    def interrupted(launch, addresses):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend.gpu, "launcher", interrupted)
        Accumulator(backend)
    cupy.cuda.runtime.deviceSynchronize()  # This fails while any stream is capturing.
    accumulator = Accumulator(backend)
    accumulator.add(ONES)
    assert accumulator.sums() == [8]
