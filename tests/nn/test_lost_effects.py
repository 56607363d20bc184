"""Eager habits that a trace would silently get wrong are refused, and their fixes work."""

import copy

import numpy as np
import pytest

import amptutor as flow
from amptutor import GraphError, nn
from tests.engine import FunctionGraph, minimizing, weights


def descending(loss_fn, model):
    return minimizing(loss_fn, model, flow.optim.SGD(model.parameters(), lr=0.25))


@pytest.mark.parametrize("write_first", [True, False])
def test_writing_to_a_trained_parameter(write_first):
    model = weights(w=2.0, other=1.0)

    def loss():
        early = model.w * model.other
        with flow.no_grad():
            model.w.copy_(model.w.clamp(max=1.0))
        return model.w * model.other if write_first else early

    with pytest.raises(GraphError, match=r"writes to model\.w.*between calls"):
        descending(loss, model)()
    assert (model.w.item(), model.other.item()) == (2, 1)


def test_a_frozen_parameter_may_follow_a_trained_one():
    model = weights(w=2.0, average=0.0)
    model.average.requires_grad_(False)

    def loss():
        model.average.copy_((model.average + model.w.detach()) / 2)
        return model.w * 1

    descending(loss, model)()
    assert (model.w.item(), model.average.item()) == (1.75, 1)


@pytest.mark.parametrize("first", [True, False])
def test_freezing_a_parameter_for_one_of_its_uses(first):
    model = weights(w=2.0, other=1.0)

    def loss():
        early = model.w.requires_grad_(first) * model.other
        return early + model.w.requires_grad_(not first) * 3

    with pytest.raises(GraphError, match=r"requires_grad of model\.w.*\.detach\(\)"):
        descending(loss, model)()


def test_freezing_a_parameter_for_all_of_its_uses():
    model = weights(w=2.0, other=1.0)

    def loss():
        product = model.w.requires_grad_(False) * model.other
        model.w.requires_grad_(True)
        return product

    descending(loss, model)()
    assert (model.w.item(), model.other.item()) == (2, 0.5)


def test_a_tensor_computed_from_parameters_outside_build():
    model = weights(w=[[2.0]])
    model.tied = model.w.T
    graph = descending(lambda: (model.w @ model.tied).sum(), model)
    with pytest.warns(UserWarning, match="computed from trainable tensors outside build"):
        graph()
    model.tied = model.tied.detach()
    assert graph().item() == 1.5 * 2


def test_a_trained_parameter_as_an_input():
    model = weights(w=2.0, other=1.0)
    graph = descending(lambda value: model.other * value, model)
    with pytest.raises(GraphError, match="Inputs are data and get no gradient"):
        graph(model.w)
    assert graph(model.w.detach()).item() == 2


@pytest.mark.parametrize("owner", ["module", "graph"])
def test_carrying_a_value_in_a_plain_attribute(owner):
    def build():
        holder.total += 1

    graph = FunctionGraph(build, model=nn.Module())
    holder = graph if owner == "graph" else graph.model
    holder.total = flow.zeros(())
    with pytest.raises(GraphError, match="attribute total.*register_buffer"):
        graph()
    assert holder.total.item() == 0


@pytest.mark.parametrize(("start", "value"), [(0, 0.5), (False, 2), ([0.0, 0.0], 1.0)])
def test_a_buffer_is_not_assigned_what_it_cannot_hold(start, value):
    model = nn.Module()
    model.register_buffer("kept", flow.tensor(start))
    graph = FunctionGraph(lambda x: setattr(model, "kept", x), model=model)
    with pytest.raises(GraphError, match="buffer kept.*keeps its shape and dtype"):
        graph(flow.tensor(value))


@pytest.mark.parametrize("copier", [flow.Tensor, copy.deepcopy, np.from_dlpack])
def test_copying_a_parameter_in_build(copier):
    model = weights(w=[2.0])
    with pytest.raises(GraphError, match="The copy would never change"):
        FunctionGraph(lambda x: x * copier(model.w), model=model)([1.0])


def test_reading_a_rate_in_build():
    sgd = flow.optim.SGD(weights(w=2.0).parameters(), lr=0.5)
    schedule = flow.optim.lr_scheduler.ExponentialLR(sgd, gamma=0.5)
    for read in (schedule.get_last_lr, lambda: sgd.param_groups[0]["lr"]):
        with pytest.raises(GraphError, match="A learning rate was read"):
            FunctionGraph(read)()
    assert "lr=0.5" in FunctionGraph(lambda: repr(sgd))()


def test_a_later_scheduler_is_not_advanced_twice():
    model = weights(w=2.0)
    sgd = flow.optim.SGD(model.parameters(), lr=0.5)
    warmup = flow.optim.lr_scheduler.WarmUpLR(sgd)
    graph = minimizing(lambda: model.w * 1, model, sgd, lr_sch=warmup)
    later = flow.optim.lr_scheduler.ExponentialLR(sgd, gamma=0.5)
    graph()
    with pytest.raises(GraphError, match="advances its scheduler by itself"):
        later.step()
    assert later.last_step == 1


def test_a_list_of_inputs_and_labels_of_one_shape_is_a_pair():
    x, y = FunctionGraph(lambda pair: tuple(pair))(
        [np.ones(2, np.float32), np.array([1, 2**24 + 1])]
    )
    assert (x.dtype, y.tolist()) == (flow.float32, [1, 2**24 + 1])


def test_an_augmented_assignment_to_a_frozen_parameter_warns():
    average = nn.Parameter([1.0], requires_grad=False)
    with pytest.warns(UserWarning, match="only rebinds the name"):
        average *= 0.5


def test_deleting_an_attribute_of_the_graph_compiles_again():
    graph = FunctionGraph(lambda x: x * getattr(graph, "factor", 1), factor=2)
    assert graph([1.0]).item() == 2
    del graph.factor
    assert graph([1.0]).item() == 1
