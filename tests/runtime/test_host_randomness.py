"""A trace freezes numbers that the host draws, and says so."""

import itertools
import random

import numpy as np
import pytest

import amptutor as flow
from tests.engine import FunctionGraph
from tests.runtime.guarded import X, three_calls

pytestmark = pytest.mark.filterwarnings("error")


NO_SEED, SYSTEM = None, random.SystemRandom()
GENERATOR, NUMBERS = np.random.default_rng(0), itertools.count()
NEXT_NUMBER = NUMBERS.__next__


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * random.random(),
        lambda x: x + np.random.randn(1),
        lambda x: x * GENERATOR.uniform(),
        lambda x: x * np.random.default_rng().uniform(),
        lambda x: x * np.random.default_rng(seed=None).uniform(),
        lambda x: x * np.random.default_rng(NO_SEED).uniform(),
        lambda x: x * SYSTEM.random(),
        lambda x: x * next(NUMBERS),
        lambda x: x * NEXT_NUMBER(),
        lambda x: x * sum(itertools.islice(NUMBERS, 1)),
    ],
)
def test_numbers_that_the_host_draws_warn_once_at_their_line(build):
    graph = FunctionGraph(build)
    with pytest.warns(UserWarning, match=r"uses the same ones(.|\n)*lambda x: x [*+]") as heard:
        three_calls(graph)
    assert len(heard) == 1 and graph.explain().warnings


def test_pytorchs_generator_too():
    torch = pytest.importorskip("torch")
    with pytest.warns(UserWarning, match="PyTorch's generator"):
        FunctionGraph(lambda x: x * torch.rand(1))(X)


def test_pytorchs_generator_is_seen_and_restored_where_build_does_not_name_torch():
    torch = pytest.importorskip("torch")
    beta, before = torch.distributions.Beta(0.4, 0.4), torch.get_rng_state()
    graph = FunctionGraph(lambda x: x * beta.sample().item())
    with pytest.warns(UserWarning, match="PyTorch's generator"):
        graph.explain(X)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.warns(UserWarning, match="PyTorch's generator") as heard:
        three_calls(graph)
    assert len(heard) == 1


def test_a_generator_with_a_seed_of_its_own_is_a_constant():
    assert (
        len(set(three_calls(FunctionGraph(lambda x: x * np.random.default_rng(0).uniform())))) == 1
    )


def test_graphs_draw_their_own_numbers_and_a_seed_repeats_them():
    def two_graphs():
        flow.manual_seed(3)
        graphs = [FunctionGraph(lambda: flow.randn(2)) for _ in range(2)]
        return [graph().tolist() for graph in graphs]

    first, second = two_graphs()
    assert first != second and two_graphs() == [first, second]
