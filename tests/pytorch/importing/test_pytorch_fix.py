"""The fix's PyTorch code is run in PyTorch.

That is under CPU autocast, which makes matrix products half just as CUDA autocast does.
"""

import pytest
import torch
from torch import nn

import amptutor as flow
from amptutor.pytorch.importing.pytorch_fix import pytorch_code
from tests.pytorch.importing.comparing import Inference

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


class Scores(nn.Module):
    def forward(self, pair):
        query, key = pair
        return (query @ key.T / 1000).softmax(dim=-1)


class Loud(nn.Module):
    """Both `up` and the product in `scores` overflow float16."""

    def __init__(self):
        super().__init__()
        self.embed, self.up, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.scores, self.norm = Scores(), nn.LayerNorm(8)
        with torch.no_grad():
            self.embed.weight *= 400
            self.up.weight *= 2000

    def forward(self, x):
        hidden = self.embed(x)
        return self.head(self.scores(pair=(hidden, hidden)) @ self.norm(self.up(hidden)))


def test_the_code_cures_the_model_in_pytorch():
    model, x = Loud(), torch.randn(4, 8)
    expected = model(x)
    with torch.autocast("cpu", dtype=torch.float16):
        assert not model(x).isfinite().all()

    imported = flow.from_torch(model, example_args=(x,))
    report = flow.diagnose(Inference(imported), x)
    assert report.verdict == "forward_overflow" and report.culprit.source.file == __file__
    assert {op.module for op in report.fix.kept} == {"model.scores", "model.up"}
    code = report.fix.other_code["PyTorch"]
    assert "keep_in_float32(model.get_submodule('up'))" in str(report)
    assert "matmul in: return (query @ key.T" in code

    exec(code, {"model": model})
    with torch.autocast("cpu", dtype=torch.float16):
        fixed = model(x)
    assert fixed.dtype is torch.float16
    torch.testing.assert_close(fixed.float(), expected, rtol=0, atol=1e-2)

    # The fixed model can be imported in its turn, and is then found healthy.
    assert (
        flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x).verdict == "healthy"
    )
    # Other rules than PyTorch's say nothing about PyTorch.
    assert not flow.diagnose(Inference(imported, policy="default"), x).fix.other_code


def test_the_scale_cures_the_gradients_in_pytorch():
    model, x, y = nn.Linear(8, 2), torch.randn(4, 8), torch.full((4, 2), 100.0)
    imported = flow.from_torch(model, example_args=(x,))
    graph = flow.nn.TrainGraph(
        imported,
        loss_fn=flow.nn.functional.mse_loss,
        optimizer=flow.optim.SGD(imported.parameters(), lr=0.1),
        scaler=flow.amp.GradScaler(init_scale=65536.0),
        amp=flow.float16,
        policy="pytorch",
    )
    report = flow.diagnose(graph, x, y)
    assert report.verdict == "scale_too_high"

    def is_finite(scaler):
        model.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        return all(parameter.grad.isfinite().all() for parameter in model.parameters())

    variables = {}
    exec(report.fix.other_code["PyTorch"].replace('"cuda"', '"cpu"'), variables)
    assert not is_finite(torch.amp.GradScaler("cpu", init_scale=65536.0))
    assert is_finite(variables["scaler"])


class Outside(Inference):
    def build(self, x):
        y = self.model(x)
        return y @ y.T


def test_a_dtype_and_ops_outside_the_model_are_given_too():
    model, x = nn.Linear(2, 2), torch.full((2, 2), 3e5)
    graph = Outside(flow.from_torch(model, example_args=(x,)))
    found = {"model": graph.model}, [graph.explain(x)._step.uncast]
    policy = flow.amp.Policy.preset("pytorch").replace(keep_fp32=["matmul_0"])
    code = pytorch_code(*found, policy, dtype=flow.bfloat16, scale=None)["PyTorch"]
    assert "# Outside the model" in code and "matmul in: return y @ y.T" in code
    variables = {}
    exec(code.replace('"cuda"', '"cpu"'), variables)
    with variables["autocast"]:
        assert model(x).dtype is torch.bfloat16 and model(x).isfinite().all()
