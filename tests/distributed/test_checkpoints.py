"""One rank writes, and any number of ranks resume."""

import math
import os
import time

import numpy as np
import pytest

import amptutor as flow
from amptutor.distributed import rank, world_size
from amptutor.ranks import writing
from tests.distributed.jobs import needs_mpi, run
from tests.distributed.programs import parallel
from tests.engine import batch, bits, classifier, full_graph

pytestmark = needs_mpi


def save_in_every_way():
    writing.PATIENCE_SECONDS = math.inf  # None of this may need it.
    written, replace = [], os.replace
    os.replace = lambda old, new: (written.append(new.name), replace(old, new))
    graph = parallel(full_graph())
    graph(*batch(seed=rank()))
    for _ in range(700 if rank() == 0 else 0):  # More notes than MPI sends unasked.
        writing.write_once("many", lambda: None)
    time.sleep(0.5 * rank())
    graph(*batch(seed=rank()))
    if rank() == 0:
        flow.save(graph.state_dict(), "guarded")
    flow.save(graph.state_dict(), "shared")
    assert bits(flow.load("shared")) == bits(graph.state_dict())
    flow.save({"rank": rank()}, f"own_{rank()}")
    if rank() == 1:
        flow.save({}, "alone")
    return written


def test_rank_0_writes_what_all_save_and_no_other_file_is_lost(tmp_path):
    written = run(tmp_path, save_in_every_way)
    assert written == [["guarded", "shared", "own_0"], ["own_1", "alone"]]


def train(steps, *, make=full_graph, load=None, save=None, loaders=range(3)):
    flow.manual_seed(rank() if load is None else 99)
    graph = parallel(make())
    if load is not None and rank() in loaders:
        graph.load_state_dict(flow.load(load))
    for step in steps:
        graph(*(np.split(part, world_size())[rank()] for part in batch(seed=step, rows=12)))
    if save is not None:
        flow.save(graph.state_dict(), save)
    return graph.state_dict()


def test_on_as_many_ranks_the_resume_is_exact_even_if_only_rank_0_loads(tmp_path):
    straight, _ = run(tmp_path, train, steps=range(14))
    run(tmp_path, train, steps=range(9), save="saved")
    resumed = run(tmp_path, train, steps=range(9, 14), load="saved", loaders=[0])
    assert bits(resumed) == [bits(straight)] * 2


def plain():
    return classifier(amp=None, scaler=flow.amp.GradScaler(growth_interval=4))


@pytest.mark.parametrize("ranks", [None, 3])
def test_on_another_number_of_ranks_it_goes_on_within_rounding(tmp_path, ranks):
    run(tmp_path, train, make=plain, steps=range(3), save="saved")
    resumed, *_ = run(tmp_path, train, ranks=ranks, make=plain, steps=range(3, 6), load="saved")
    straight = train(range(6), make=plain)
    for key in ("graph.counters", "graph.scaler"):
        assert resumed[key] == straight[key]
    for name, value in straight["model"].items():
        np.testing.assert_allclose(resumed["model"][name].numpy(), value.numpy(), atol=1e-6)
