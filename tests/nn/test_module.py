import copy
import pickle

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import nn
from tests.engine import bits


def tree(library):
    """The same model in either library: containers, a tied weight and both kinds of buffer."""
    nn = library.nn
    model = nn.Module()
    model.blocks = nn.ModuleList(
        [nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Linear(2, 3)]
    )
    model.blocks[1].weight = model.blocks[0][0].weight
    model.heads = nn.ModuleDict({"a": nn.Linear(3, 1, bias=False)})
    model.scales = nn.ParameterList([nn.Parameter(library.ones(2))])
    model.gain = nn.Parameter(library.ones(()))
    model.register_buffer("count", library.tensor(3))
    model.register_buffer("cache", library.ones(2), persistent=False)
    return model


def test_names_order_and_shapes_are_pytorchs():
    ours, theirs = tree(flow), tree(torch)
    for method in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(ours, method)())) == list(dict(getattr(theirs, method)()))
    ours.load_state_dict(theirs.state_dict())
    found, expected = ([(k, v.tolist()) for k, v in m.state_dict().items()] for m in (ours, theirs))
    assert found == expected


def test_loading_is_all_or_nothing():
    model, state = tree(flow), tree(flow).state_dict()
    before = bits(model.state_dict())
    with pytest.raises(flow.CheckpointError, match=r"scales.0 has shape \(2,\) here, but \(3,\)"):
        model.load_state_dict(state | {"scales.0": np.ones(3)})
    del state["gain"]
    with pytest.raises(flow.CheckpointError, match="Missing: gain. Unexpected: extra"):
        model.load_state_dict(state | {"extra": 1})
    assert bits(model.state_dict()) == before
    assert model.load_state_dict(state | {"extra": 1}, strict=False) == (["gain"], ["extra"])
    assert model.heads["a"].weight.tolist() == state["heads.a.weight"].tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_a_model_of_its_own_with_its_ties(duplicate, device):
    model = tree(flow).to(device, flow.bfloat16)
    counterpart = duplicate(model)
    assert bits(counterpart.state_dict()) == bits(model.state_dict())
    assert (
        counterpart.blocks[1].weight is counterpart.blocks[0][0].weight
        and counterpart.gain.requires_grad
    )
    nn.init.zeros_(counterpart.gain)
    assert (counterpart.gain + model.gain).item() == 1 and counterpart.gain.device == device


def test_modes_and_dtypes_reach_the_whole_tree():
    model = tree(flow)
    gain = model.gain
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    assert {t.dtype for t in model.half().state_dict().values()} == {flow.float16, flow.int64}
    assert model.gain is gain
    gain.backward()
    model.zero_grad(set_to_none=False)
    assert gain.grad.item() == 0
    model.zero_grad()
    assert gain.grad is None


def test_containers_index_slice_and_append():
    relu, tanh = nn.ReLU(), nn.Tanh()
    layers = nn.Sequential({"first": relu}).append(tanh)
    assert (len(layers), layers[-1], layers.first, list(layers[1:])) == (2, tanh, relu, [tanh])
    assert layers(flow.tensor([-1.0])).item() == 0
    assert repr(layers) == "Sequential(\n  (first): ReLU()\n  (1): Tanh()\n)"


def test_appending_never_replaces_a_layer():
    layers = nn.Sequential({"1": nn.ReLU()}).append(nn.Tanh()).extend([nn.Sigmoid()])
    assert [type(layer) for layer in layers] == [nn.ReLU, nn.Tanh, nn.Sigmoid]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "one by one"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "Pass instances"),
        (lambda: nn.Sequential(torch.nn.ReLU()), TypeError, "PyTorch's"),
        (lambda: setattr(nn.Linear(1, 1), "bias", flow.ones(1)), TypeError, "Assign nn.Parameter"),
        (lambda: nn.Module().add_module("a.b", nn.ReLU()), ValueError, "no dot"),
        (lambda: nn.Module()(1), NotImplementedError, "needs a forward"),
        (lambda: nn.Linear(1, 1).to(flow.int64), TypeError, "floating dtype"),
        (lambda: nn.Linear(1, 1).to("gpu"), flow.DeviceError, "'cuda'"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
