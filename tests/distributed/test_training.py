"""Several real MPI processes train as one."""

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.distributed import rank, world_size
from tests.distributed import programs
from tests.distributed.jobs import needs_mpi, run
from tests.distributed.programs import parallel
from tests.engine import batch, bits, classifier, minimizing, weights

pytestmark = needs_mpi


@pytest.fixture(autouse=True)
def threads_restored(monkeypatch):
    monkeypatch.setattr(flow.config, "cpu_threads", flow.config.cpu_threads)


@pytest.mark.parametrize(
    ("ranks", "settings", "tolerance"),
    [
        (2, {"amp": None}, 2e-6),
        (3, {"amp": None, "accumulation": 2}, 2e-6),
        (2, {"amp": flow.float16}, 2**-10),
        (2, {"amp": flow.bfloat16}, 2**-7),
        (2, {"amp": None, "kernels": "numba", "convolutional": True}, 2e-6),
    ],
    ids=str,
)
def test_ranks_on_shares_match_one_process_on_the_whole_batch(tmp_path, ranks, settings, tolerance):
    alone = programs.train_on_digits(**settings)
    assert alone["loss"][-1] < alone["loss"][0] - 0.03
    results = run(tmp_path, programs.train_on_digits, ranks=ranks, **settings)
    programs.assert_match(results, alone, tolerance)


@pytest.mark.parametrize(("ranks", "kernels"), [(2, "numpy"), (3, "numpy"), (2, "numba")])
def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, ranks, kernels):
    results = run(tmp_path, programs.overflow_on_one_rank, ranks=ranks, kernels=kernels)
    programs.assert_all_skip_together(results)


def test_the_state_stays_the_same_whatever_one_rank_does_between_steps(tmp_path):
    first, second = run(tmp_path, programs.go_separate_ways)
    assert first == second and first[1] < 10


def straddle_the_choice_of_kernels():
    from amptutor import backends

    graph, x_and_y = parallel(classifier()), batch(seed=rank(), rows=8 + 400 * rank())
    backends.NUMBA_PAYS_FROM = 10_000
    for _ in range(3):
        graph(*x_and_y)
    return graph._parts.executor.latest.kernels, bits(graph.state_dict())


def test_if_one_ranks_batch_calls_for_numba_all_use_it(tmp_path):
    first, second = run(tmp_path, straddle_the_choice_of_kernels)
    assert first == second and first[0] == "Numba"


def forget_the_switch():
    with pytest.warns(UserWarning, match="Each rank trains this graph by itself"):
        classifier()(*batch())


def test_a_forgotten_switch_is_pointed_out(tmp_path):
    assert run(tmp_path, forget_the_switch) == [None, None]


def statistics_and_masks():
    flow.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Dropout(p=0.5))
    model.unused = nn.Parameter(flow.full((2,), float(rank())), requires_grad=False)

    class Graph(nn.Graph):
        def build(self, x):
            output = self.model(x)
            output.sum().backward()
            return output

    graph = parallel(Graph())
    graph.model = model
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.0))
    x = batch(rows=64)[0] + 10 * rank()
    return graph(x).numpy(), model[0].running_mean.numpy(), model.unused.tolist()


def test_each_rank_normalizes_and_drops_for_itself_and_running_statistics_are_averaged(tmp_path):
    (first, mean, unused), (second, _, also_unused) = run(tmp_path, statistics_and_masks)
    np.testing.assert_allclose(mean, batch(rows=64)[0].mean(axis=0) + 5, rtol=1e-6)
    assert 0.35 < np.mean((first == 0) == (second == 0)) < 0.65
    both = (first != 0) & (second != 0)
    np.testing.assert_allclose(first[both], second[both], atol=1e-4)
    np.testing.assert_array_equal(first, statistics_and_masks()[0])
    assert unused == also_unused == [0, 0]


def one_update(dtype, gradient):
    model = weights(w=flow.zeros(2, dtype=dtype))
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)
    graph = parallel(minimizing(lambda x: (model.w * x).sum(), model, sgd))
    graph(flow.full((2,), gradient, dtype=dtype))
    return model.w.tolist()


@pytest.mark.parametrize(("dtype", "gradient"), [(flow.float16, 60000.0), (flow.float64, 0.1)])
def test_the_sum_is_never_narrower_than_float32_or_the_gradients(tmp_path, dtype, gradient):
    assert run(tmp_path, one_update, dtype=dtype, gradient=gradient) == [[-gradient] * 2] * 2


def shares():
    data = flow.data.Dataset(x=np.arange(11.0), y=np.arange(11))
    by_epochs, whole = data.batches(batch_size=2), data.batches(batch_size=4, shard=False)
    assert (len(by_epochs), repr(by_epochs), world_size()) == (3, "<3 batches of 2>", 2)
    flow.manual_seed(0)
    accuracy = flow.data.digits()[1].accuracy(flow.models.MLP(sizes=[64, 10]))
    return [y.tolist() for _, y in by_epochs], [y.tolist() for _, y in whole], accuracy


def test_each_rank_gets_its_share_of_every_batch_but_evaluates_on_everything(tmp_path):
    (first, whole, accuracy), (second, *same) = run(tmp_path, shares)
    assert same == [whole, accuracy]
    assert [a + b for a, b in zip(first, second, strict=True)] == [
        *whole[:2],
        [*whole[2], whole[2][0]],
    ]
    assert accuracy == flow.data.digits()[1].accuracy(flow.models.MLP(sizes=[64, 10]))


def two_graphs_in_turns():
    first, second = (weights(w=flow.full((3,), float(rank() + 1))) for _ in range(2))
    graphs = [
        parallel(minimizing(lambda x: (first.w * second.w * x).sum(), own, sgd, other=other))
        for own, other in ((first, second), (second, first))
        for sgd in [flow.optim.SGD(own.parameters(), lr=0.125)]
    ]
    for graph in graphs * 2:
        graph(np.full(3, 2 * rank(), np.float32))
    return bits([first.w, second.w]), first.w[0].item()


def test_two_graphs_share_their_models(tmp_path):
    results = run(tmp_path, two_graphs_in_turns)
    assert results[0] == results[1] and results[0][1] == 0.875 - (1 - 0.875 / 8) / 8


def delayed_scaling_and_stochastic_rounding():
    model = nn.Linear(4, 3).to(flow.bfloat16)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, weight_rounding="stochastic")
    delayed = flow.amp.Recipe.preset("fp8_delayed")
    by_chance = delayed.grad_output.replace(rounding="stochastic")
    recipe = delayed.replace(grad_output_for_grad_weight=by_chance)
    graph = parallel(nn.TrainGraph(model, nn.functional.cross_entropy, optimizer, recipe=recipe))
    for amaxes in [(1, 5), (3, 2)]:
        graph(flow.full((8, 4), amaxes[rank()], dtype=flow.bfloat16), np.arange(8) % 3)
    saved = graph.state_dict()
    return saved["graph.amax_histories"]["model/linear_0/input"].tolist()[:3], bits(saved)


def test_ranks_agree_on_the_largest_amax_and_on_how_weights_are_rounded(tmp_path):
    first, second = run(tmp_path, delayed_scaling_and_stochastic_rounding)
    assert first == second and first[0] == [3, 5, 0]
