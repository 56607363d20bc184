"""An edit to an optimizer acts as in PyTorch, eagerly and in a graph, or is refused."""

import collections
import warnings

import pytest
import torch

import amptutor as flow
from tests.engine import minimizing, weights

EDITS = {
    "append": lambda sgd, a, b: sgd.param_groups[0]["params"].append(b),
    "replace": lambda sgd, a, b: sgd.param_groups[0].update(params=[b]),
    "clear": lambda sgd, a, b: sgd.state.clear(),
    "pop": lambda sgd, a, b: sgd.state.pop(a),
    "assign": lambda sgd, a, b: setattr(sgd, "state", collections.defaultdict(dict)),
    "a slot": lambda sgd, a, b: sgd.state[a].update(momentum_buffer=a.detach() * 4),
}


def eager(library, edit):
    a, b = (library.nn.Parameter(library.zeros(1)) for _ in range(2))
    sgd = library.optim.SGD([a], lr=1.0, momentum=0.5)
    for step in range(3):
        a.grad = b.grad = None
        (a + b).sum().backward()
        sgd.step()
        if not step:
            edit(sgd, a, b)
    return a.item(), b.item()


@pytest.mark.filterwarnings("ignore:The loss depends on parameters")
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_acts_as_in_pytorch(edit):
    model = weights(a=[0.0], b=[0.0])
    sgd = flow.optim.SGD([model.a], lr=1.0, momentum=0.5)
    graph = minimizing(lambda: (model.a + model.b).sum(), model, sgd)
    graph()
    edit(sgd, model.a, model.b)
    graph()
    graph()
    assert (model.a.item(), model.b.item()) == eager(flow, edit) == eager(torch, edit)


def test_bad_edits_name_their_cause():
    model = weights(a=[0.0])
    sgd = flow.optim.SGD(model.parameters(), momentum=0.5)
    model.a.sum().backward()
    sgd.state[model.a]["momentum_buffer"] = flow.zeros(3)
    with pytest.raises(ValueError, match=r"must have shape \(1,\)"):
        sgd.step()
    sgd.param_groups[0]["params"].append(model.a)
    with pytest.raises(ValueError, match="listed twice"):
        sgd.step()
    sgd.param_groups.append({"params": []})
    with pytest.raises(TypeError, match="add_param_group"):
        sgd.step()


def test_options_act_or_say_that_they_do_not():
    def adam(**options):
        return flow.optim.Adam([{"params": weights(a=0.0).parameters(), **options}])

    for options in ({"maximize": True}, {"do_bias_correction": False}):
        with pytest.raises(ValueError, match="Adam does not support"):
            adam(**options)
    with pytest.warns(UserWarning, match="'lr_scale' is only stored"):
        adam(lr_scale=0.1)
    with warnings.catch_warnings(action="error"):
        assert adam(name="head", maximize=False, fused=True).param_groups[0]["name"] == "head"
