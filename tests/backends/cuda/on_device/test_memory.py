"""`cuda.synchronize` and the memory counters."""

import gc

import amptutor as flow
from amptutor import cuda
from tests.engine import FunctionGraph


def settled():
    gc.collect()
    cuda.reset_peak_memory_stats()
    return cuda.memory_allocated()


def test_the_counters_follow_the_tensors():
    start = settled()
    x = flow.ones(1000, device="cuda")
    half = x.half()
    assert cuda.memory_allocated() - start == 6000
    del x
    assert (cuda.memory_allocated(0) - start, cuda.max_memory_allocated() - start) == (2000, 6000)
    cuda.reset_peak_memory_stats("cuda")
    assert cuda.max_memory_allocated() - start == 2000
    del half
    assert cuda.memory_allocated() == start


def test_a_graphs_arena_counts_for_as_long_as_it_lives():
    x = flow.ones(4096, device="cuda")
    start = settled()
    graph = FunctionGraph(lambda x: x.sum())
    graph(x)
    assert cuda.memory_allocated() - start >= 4 * 4096  # It holds a copy of the input.
    del graph
    assert settled() == start


def test_the_pool_keeps_freed_memory_until_it_is_emptied():
    settled()
    flow.zeros(1 << 20, device="cuda")
    assert cuda.max_memory_reserved() >= cuda.max_memory_allocated() >= 4 << 20
    cuda.empty_cache()
    assert (
        cuda.memory_allocated() <= cuda.memory_reserved() <= cuda.max_memory_reserved() - (4 << 20)
    )


def test_synchronize_waits_for_queued_work(backend):
    flow.ones(1000, device="cuda").half()
    cuda.synchronize()
    assert backend.gpu.stream.done
