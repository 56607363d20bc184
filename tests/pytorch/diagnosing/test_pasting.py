"""The code that a report shows runs where it is pasted, and is the fix."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.diagnosing.failures import linear


def paste(call, **names):
    """Diagnoses in a notebook that has just these names, and none for the report."""
    notebook = {"flow": flow, "__name__": "__main__", **names}
    code = eval(f"flow.pytorch.diagnose({call}).fix.code", notebook)
    for module, imported in re.findall(r"from (amptutor\S*) import (.*)", code):
        assert module == "amptutor.pytorch"
        assert set(imported.split(", ")) <= set(flow.pytorch.__all__)
    exec(code, notebook)
    return notebook


def test_the_model_has_its_own_name():
    net, other, x = linear(8, 8).eval(), linear(8, 8), 1e6 * torch.randn(4, 8)
    paste("nets['large'], x", nets={"large": net}, model=other, x=x)
    with flow.pytorch.cuda_autocast():
        assert net(x).isfinite().all()
        assert other(x).dtype == torch.float16


def test_a_model_with_no_name_is_not_taken_for_another():
    with pytest.raises(NameError, match="my_model"):
        paste("make(), x", make=linear(8, 8).eval, model=linear(8, 8), x=1e6 * torch.randn(4, 8))


@pytest.mark.parametrize("given", ["criterion", "lambda p: criterion(p)"])
def test_a_fix_in_the_loss(given):
    def criterion(p):
        return F.binary_cross_entropy(p, torch.ones(4, 1))

    net, x = nn.Sequential(linear(8, 1), nn.Sigmoid()), torch.randn(4, 8)
    notebook = paste(f"net, x, loss_fn={given}, loss_scale=128", net=net, x=x, criterion=criterion)
    with flow.pytorch.cuda_autocast():
        if given == "criterion":
            assert notebook["criterion"](net(x)).isfinite()
        else:
            with notebook["fixed_ops"]:
                assert criterion(net(x)).isfinite()


def test_the_new_scaler_replaces_the_old_one_and_is_enabled():
    old, net = torch.amp.GradScaler("cpu", init_scale=2.0**30), linear(8, 1)
    notebook = paste("net, x, loss_scale=gs", net=net, x=torch.randn(1, 8), gs=old)
    assert notebook["gs"].is_enabled()
    assert 1 < notebook["gs"].get_scale() < 2.0**16


def test_master_weights_take_the_optimizers_state_along():
    net, x = linear(8, 1).bfloat16(), torch.randn(1, 8).bfloat16()
    adam = torch.optim.Adam(net.parameters(), lr=1e-6)
    net(x).backward()
    adam.step()
    notebook = paste("net, x, dtype=None, optimizer=adam", net=net, x=x, adam=adam, autocast=len)
    before = net.weight.detach().clone()
    with notebook["my_autocast"]:
        loss = net(x)
    loss.backward()
    adam.step()
    assert (net.weight != before).all()
    assert notebook["autocast"] is len
