"""Healthy models are called healthy, and what is measured in them is what PyTorch gives."""

import pytest
import torch

import amptutor as flow
from tests.pytorch.diagnosing.plain import error, fixed_steps, float32_step, plain_step
from tests.pytorch.diagnosing.zoo import ZOO

pytestmark = pytest.mark.slow
SCALE = 1024.0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in ZOO if name != "convnext"])
def test_a_healthy_model_is_healthy(name, dtype):
    model, inputs = ZOO[name]()
    scale = SCALE if dtype == torch.float16 else None
    report = flow.pytorch.diagnose(model, inputs, dtype=dtype, loss_scale=scale)
    assert report.verdict == "healthy", report
    assert {tensor.phase for tensor in report.tensors if tensor.dtype.is_half} == {
        "forward",
        "backward",
    }
    loss = plain_step(model, inputs, dtype, scale).output
    assert f"the loss is {loss:.3g}"[:-1] in report.evidence[0]


def test_convnexts_layer_scale_starves_its_blocks():
    model, inputs = ZOO["convnext"]()
    exact, name = (
        float32_step(model, inputs),
        "net.convnext.encoder.stages.0.layers.0.pwconv1.weight",
    )
    own = plain_step(model, inputs, torch.float16, SCALE)
    assert error(own.gradients[name], exact.gradients[name]) > 0.25

    report = flow.pytorch.diagnose(model, inputs, loss_scale=SCALE)
    assert report.verdict in ("gradient_underflow", "backward_overflow")
    for step in fixed_steps(report, model, inputs, torch.float16, SCALE):
        assert error(step.gradients[name], exact.gradients[name]) < 0.1
