"""The fix's PyTorch code is run in PyTorch.

That is under CPU autocast, which makes matrix products half just as CUDA autocast does.
"""

import copy
import io
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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
    assert "set_dtypes(model.get_submodule('up'), {'linear': torch.float32})" in code
    assert "fix.other_code['PyTorch']" in str(report)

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


def fix_for(model, x):
    return flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x).fix


def test_a_fixed_model_can_be_copied_and_saved():
    model, x = Loud(), torch.randn(4, 8)
    code = fix_for(model, x).other_code["PyTorch"]
    exec(code, {"model": model})
    exec(code, {"model": Loud()})  # It defines its classes again, as a cell that is run twice does.
    file = io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.autocast("cpu", dtype=torch.float16):
        expected = model(x)
        with torch.no_grad():
            model.up.weight.neg_()
        for other in copies:
            output = other(x)
            assert torch.equal(output, expected) and output.isfinite().all()
            output.sum().backward()
            assert other.up.weight.grad is not None and model.up.weight.grad is None


class MatmulFlops(TorchDispatchMode):
    half = total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.total += result.numel() * args[-2].shape[-1]
            self.half += result.numel() * args[-2].shape[-1] * (result.dtype is torch.float16)
        return result


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.query, self.out = attend, nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.out(self.attend(self.query(x), x))


def on_two_lines(query, x):
    weights = (query @ query.T / 16).softmax(dim=-1)
    return weights @ x


def on_one_line(query, x):
    return (query @ query.T / 16).softmax(dim=-1) @ x


@pytest.mark.parametrize("attend", [on_two_lines, on_one_line])
def test_the_stated_cost_is_that_of_the_pytorch_code(attend):
    model, x = Attention(attend), 40 * torch.randn(32, 256)
    fix = fix_for(model, x)
    exec(fix.other_code["PyTorch"], {"model": model})
    with torch.autocast("cpu", dtype=torch.float16), MatmulFlops() as flops:
        assert model(x).isfinite().all()
    stated = float(re.findall(r"runs ([\d.]+)% of \w+ FLOPs", fix.text)[-1])
    assert stated == pytest.approx(100 * flops.half / flops.total, abs=0.3) and stated > 85
    assert ("keeps 1 more op" in fix.text) == (attend is on_one_line)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.T

    @staticmethod
    def backward(ctx, grad):
        return (grad + grad.T) @ ctx.saved_tensors[0]


def in_a_function(query, x):
    return Square.apply(query).softmax(dim=-1) @ x


def in_place(query, x):
    scores = query @ query.T
    scores.mul_(1e-5)
    return scores.softmax(dim=-1) @ x


def in_a_composite(query, x):
    return torch.einsum("ik,jk->ij", query, query).softmax(dim=-1) @ x


@pytest.mark.parametrize("attend", [in_a_function, in_place, in_a_composite])
def test_the_code_reaches_each_kind_of_op(attend):
    model, x = Attention(attend), 40 * torch.randn(4, 256)
    expected = model(x)
    exec(fix_for(model, x).other_code["PyTorch"], {"model": model})
    with torch.autocast("cpu", dtype=torch.float16):
        output = model(x)
    output.float().mean().backward()
    assert (output - expected).norm() < 1e-2 * expected.norm()
    assert model.query.weight.grad.isfinite().all()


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
    found = ["model"], [graph.explain(x)._step.uncast]
    policy = flow.amp.Policy.preset("pytorch").replace(keep_fp32=["matmul_0"])
    code = pytorch_code(*found, policy, flow.bfloat16, scale=None, half_flops=None)[0]["PyTorch"]
    assert "# Outside the model" in code and "matmul in: return y @ y.T" in code
    variables = {}
    exec(code.replace('"cuda"', '"cpu"'), variables)
    with variables["autocast"]:
        assert model(x).dtype is torch.bfloat16 and model(x).isfinite().all()
