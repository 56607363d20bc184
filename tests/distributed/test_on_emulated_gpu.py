"""The CUDA path, with emulated devices and NCCL imitated over MPI. None of this is a GPU."""

import sys

import pytest

import amptutor as flow
from amptutor.backends import get_backend
from amptutor.distributed import rank
from tests import cuda_on_cpu
from tests.distributed import programs
from tests.distributed.jobs import attempt, needs_mpi, run
from tests.distributed.programs import parallel
from tests.engine import batch, classifier

pytestmark = needs_mpi
TWO_GPUS = ("--gpus", "2", "--nccl")


def train_and_count(compute_stream):
    if compute_stream:
        flow.boxing.nccl.enable_use_compute_stream()
    result = programs.train_on_digits(amp=flow.float16, device="cuda")
    device, gpu = cuda_on_cpu.installed_device(), get_backend("cuda").gpu
    on_compute_stream = [stream == gpu.stream.ptr for stream in device.nccl.streams]
    return result | {"on_compute_stream": on_compute_stream}


@pytest.mark.parametrize("compute_stream", [False, True])
def test_two_devices_match_one_cpu_process_on_either_stream(tmp_path, monkeypatch, compute_stream):
    monkeypatch.setattr(flow.config, "cpu_threads", flow.config.cpu_threads)
    results = run(tmp_path, train_and_count, emulated_gpu=TWO_GPUS, compute_stream=compute_stream)
    programs.assert_match(results, programs.train_on_digits(amp=flow.float16), tolerance=2**-10)
    assert [result["device"] for result in results] == ["cuda", "cuda:1"]
    assert all(result["on_compute_stream"] == [compute_stream] * 8 for result in results)


def count_a_steady_step():
    graph = parallel(classifier("cuda"))
    for _ in range(40):
        graph(*batch())
    graph.flush()
    with cuda_on_cpu.installed_device().counting() as counts:
        graph(*batch())
    other = flow.ones(1, device=f"cuda:{1 - rank()}")
    assert other.to(other.device).device == other.device != graph.device
    return counts.graph_launches, counts.launches, counts.allocations, counts.synchronizations


@pytest.mark.slow
def test_a_step_is_two_graphs_and_never_waits_for_the_device(tmp_path):
    assert run(tmp_path, count_a_steady_step, emulated_gpu=TWO_GPUS) == [(2, 0, 0, 0)] * 2


@pytest.mark.slow
def test_an_overflow_on_one_device_skips_the_step_on_all(tmp_path):
    results = run(tmp_path, programs.overflow_on_one_rank, emulated_gpu=TWO_GPUS, device="cuda")
    programs.assert_all_skip_together(results)


@pytest.mark.slow
def test_the_state_stays_the_same_whatever_one_rank_does_between_steps(tmp_path):
    first, second = run(tmp_path, programs.go_separate_ways, emulated_gpu=TWO_GPUS, device="cuda")
    assert first == second


def train_without_waiting(missing):
    """Plants a fault: one of the two streams does not wait for the other."""
    import cupy

    wait, compute = cupy.cuda.Stream.wait_event, get_backend("cuda").gpu.stream

    def wait_event(stream, event):
        if (stream is compute) != (missing == "after"):
            wait(stream, event)

    cupy.cuda.Stream.wait_event = wait_event
    return programs.train_on_digits(amp=flow.float16, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["before", "after"])
def test_the_imitation_shows_a_missing_wait(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(flow.config, "cpu_threads", flow.config.cpu_threads)
    job = attempt(tmp_path, train_without_waiting, emulated_gpu=TWO_GPUS, missing=missing)
    if job.status:  # Stale memory in the place of the flags.
        assert "has a bad label" in job.output, job.output
    else:
        with pytest.raises(AssertionError):
            programs.assert_match(job.results, programs.train_on_digits(amp=flow.float16), 2**-10)


def take_a_step(lacks):
    if lacks == "nccl":
        sys.modules["cupy_backends.cuda.libs.nccl"] = None
    programs.train_on_digits(amp=flow.float16, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lacks", "words"),
    [("gpus", "Ranks 0 and 1 are on the same GPU"), ("nccl", "pip install nvidia-nccl-cu1")],
)
def test_what_is_missing_is_named(tmp_path, lacks, words):
    emulated_gpu = ("--nccl",) if lacks == "gpus" else TWO_GPUS
    job = attempt(tmp_path, take_a_step, emulated_gpu=emulated_gpu, lacks=lacks)
    assert job.status != 0 and words in job.output, job.output
