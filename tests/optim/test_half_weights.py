import numpy as np
import pytest

import amptutor as flow
from tests.engine import HALVES, minimizing, weights


def after_tiny_updates(rounding, dtype, mode, kind=flow.optim.SGD):
    """200 steps of 1e-4 down from 1.5. Each is under half the gap between two half numbers."""
    model = weights(w=np.full(2000, 1.5, np.float32)).to(dtype)
    optimizer = kind(model.parameters(), lr=1e-4, weight_rounding=rounding)
    graph = minimizing(lambda: model.w.float().sum(), model, optimizer)
    for _ in range(200):
        if mode == "graph":
            graph()
        else:
            model.w.grad = flow.ones_like(model.w)
            optimizer.step()
    return model.w.float().numpy()


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("dtype", HALVES)
def test_tiny_updates_are_lost_only_when_rounded_to_the_nearest(dtype, mode):
    assert (after_tiny_updates("nearest", dtype, mode) == 1.5).all()
    by_chance = after_tiny_updates("stochastic", dtype, mode)
    assert by_chance.mean() == pytest.approx(1.48, abs=1e-3)
    assert len(set(by_chance)) > 3
    compensated = after_tiny_updates("kahan", dtype, mode)
    np.testing.assert_allclose(compensated, 1.48, atol=dtype.format.epsilon)


@pytest.mark.parametrize("kind", [flow.optim.Adam, flow.optim.AdamW, flow.optim.RMSprop])
def test_every_optimizer_takes_the_setting(kind):
    assert after_tiny_updates("nearest", flow.bfloat16, "graph", kind).mean() == 1.5
    assert after_tiny_updates("kahan", flow.bfloat16, "graph", kind).mean() < 1.49


def test_the_compensation_has_the_weights_dtype():
    model = weights(w=[1.0]).to(flow.bfloat16)
    saved = flow.optim.SGD(model.parameters(), weight_rounding="kahan").state_dict()
    assert saved["state"][0]["compensation"].dtype is flow.bfloat16


def test_the_setting_is_checked():
    model = weights(w=[1.0])
    with pytest.raises(ValueError, match="stochastic"):
        flow.optim.SGD(model.parameters(), weight_rounding="random")
    with pytest.warns(UserWarning, match="no effect on float32"):
        flow.optim.SGD(model.parameters(), weight_rounding="kahan").step()
