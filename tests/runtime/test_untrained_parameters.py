"""A graph warns of parameters that it uses, and that nothing trains or saves."""

import pytest

import amptutor as flow
from amptutor import nn
from tests.runtime.guarded import X, module

pytestmark = pytest.mark.filterwarnings("error")


def training(model, parameters):
    return nn.TrainGraph(model, nn.functional.mse_loss, flow.optim.SGD(parameters, lr=0.1))


def test_a_swapped_layer_is_in_no_optimizer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    graph = training(model, model.parameters())
    graph(X, X)
    model[1] = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match=r"no optimizer trains: model\.1\.weight, model\.1\.bias"):
        graph(X, X)


def test_a_layer_in_a_plain_list_is_neither_trained_nor_saved():
    model = module(
        lambda self, x: self.rest[0](self.first(x)), first=nn.Linear(1, 1), rest=[nn.Linear(1, 1)]
    )
    graph = training(model, model.parameters())
    with pytest.warns(UserWarning, match="no optimizer trains.*ModuleList"):
        graph(X, X)
    with pytest.warns(UserWarning, match="not complete"):
        graph.state_dict()


def test_parameters_that_another_graph_trains_or_that_are_frozen_are_no_mistake():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    graphs = [training(model, layer.parameters()) for layer in (model[0], model[1])]
    assert [graph.explain(X, X).warnings for graph in graphs] == [(), ()]


def test_a_replaced_optimizer_trains_nothing():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    graph = training(model, model.parameters())
    graph(X, X)
    graph = training(model, model[1].parameters())
    with pytest.warns(UserWarning, match=r"no optimizer trains: model\.0\.weight, model\.0\.bias"):
        graph(X, X)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda groups: groups.append({"params": [flow.zeros(1)]}),
        lambda groups: groups[0]["params"].append([flow.zeros(1)]),
    ],
)
def test_a_bad_edit_to_another_optimizer_does_not_matter(spoil):
    other, model = flow.optim.SGD(nn.Linear(1, 1).parameters()), nn.Linear(1, 1)
    spoil(other.param_groups)
    assert training(model, model.parameters()).explain(X, X).warnings == ()
