"""A dtype that the model takes from a tensor follows that tensor, as under PyTorch's autocast."""

import math
import pickle

import pytest
import torch
from torch import nn

import amptutor as flow
from tests.pytorch.importing.comparing import Inference, assert_close

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


class AfterLinear(nn.Module):
    """Gives the function a tensor that autocast makes half, and one that it does not."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.linear(x), x)


def lowest(dtype):
    return torch.finfo(dtype).min


def followers(hidden, x):
    dtype, mask = hidden.dtype, x > 0
    limits = torch.finfo(dtype)
    added, copied, assigned = hidden.clone(), torch.empty_like(hidden), hidden.clone()
    added += x
    copied[:] = x
    assigned[mask] = limits.max
    narrowed = x
    if narrowed.dtype != hidden.dtype:
        narrowed = narrowed.to(hidden.dtype)
    return [
        *(narrowed, x.masked_fill(mask, max(lowest(x.dtype), limits.min, -1e38))),
        *(x.to(dtype), x.to(device=x.device, dtype=dtype), x.type(dtype), x.type_as(hidden)),
        *(x.to(hidden), mask.to(dtype), hidden.to(x.dtype), x.softmax(-1, dtype=dtype)),
        *(torch.ones_like(hidden), hidden.new_ones(2), torch.arange(3, dtype=dtype)),
        *(hidden.masked_fill(mask, lowest(dtype)), hidden.masked_fill(mask, -limits.max / 2)),
        *((1 - mask.to(dtype)) * limits.min, torch.where(mask, hidden, limits.min)),
        *(torch.full((2,), limits.min, dtype=dtype), torch.tensor(limits.eps), 0 * x + limits.tiny),
        *((1e9 * x).clamp(min=-1, max=limits.max - 1000), added, copied, assigned),
        *(x.to(torch.result_type(hidden, other)) for other in (hidden, x, mask, 2.0, x[0, 0])),
        *(x.sum(0, dtype=dtype), mask.sum(dtype=dtype), hidden.norm(dim=0, dtype=x.dtype)),
    ]


@pytest.mark.parametrize("half", ["float16", "bfloat16", None])
def test_dtypes_and_limits_are_those_of_autocast(half):
    model, x = AfterLinear(followers), torch.randn(3, 4)
    imported, dtype = flow.from_torch(model, example_args=(x,)), half and getattr(flow, half)
    with torch.autocast("cpu", dtype=getattr(torch, half or "float16"), enabled=bool(half)):
        expected = model(x)
    with flow.amp.auto_cast(enable=bool(half), dtype=dtype):
        eager = imported(x)
    graph = Inference(imported, amp=dtype)
    colored = graph.explain(x)._step.forward
    outputs = [colored.by_name[name] for name in colored.outputs]
    for number, (ours, traced, theirs) in enumerate(zip(eager, graph(x), expected, strict=True)):
        inner = colored.by_name[outputs[number].inputs[0]]
        inner = colored.by_name[inner.inputs[0]] if inner.is_inserted_cast else inner
        assert f"torch.{ours.dtype}" == f"torch.{inner.dtype}" == str(theirs.dtype), number
        for result in (ours, traced):
            assert_close(result.float(), theirs.float(), 1e-2, f"result {number}")


def test_a_cast_back_overflows_and_a_fix_that_widens_its_model_holds():
    model = AfterLinear(lambda h, x: h.float().square().type_as(h).float().mean() * 1e-5)
    x = 600 * torch.randn(4, 4)
    graph = Inference(flow.from_torch(model, example_args=(x,)))
    report = flow.diagnose(graph, x)
    assert report.verdict == "forward_overflow" and "type_as(h)" in report.culprit.source.code
    assert "follow the dtype of model.linear/linear_0" in report.culprit.reason
    exec(report.fix.code, {"graph": graph, "flow": flow})
    assert_close(graph(x), model(x), tolerance=1e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: x.softmax(-1, dtype=h.dtype),
        lambda h, x: torch.log_softmax(x, -1, h.dtype),
        lambda h, x: nn.functional.softmin(-x, -1, dtype=h.dtype),
        lambda h, x: torch.sum(input=x, dim=-1, dtype=h.dtype),
        lambda h, x: x.cumsum(-1, dtype=h.dtype)[:, -1],
        lambda h, x: x.prod(-1, dtype=h.dtype),
        lambda h, x: x.to(torch.result_type(h, h)).softmax(-1),
    ],
)
def test_an_op_with_a_dtype_casts_its_input_and_so_overflows(function):
    model, x = AfterLinear(lambda h, x: function(h, 1e5 * x)), torch.tensor([[-0.1, 1, -0.9, 0]])
    with torch.autocast("cpu", torch.float16):
        assert not model(x).isfinite().all()
    report = flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x)
    assert report.verdict == "forward_overflow"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_asking_for_autocasts_dtype_is_named(device):
    model, x = AfterLinear(lambda h, x: h + x.to(torch.get_autocast_dtype(device))), torch.eye(4)
    with pytest.warns(UserWarning, match="acts on a dtype that autocast sets.*\n.*get_autocast"):
        imported = flow.from_torch(model, example_args=(x,))
    assert "healthy, with" in str(flow.diagnose(Inference(imported), x))


@pytest.mark.parametrize(
    "hide",
    [
        lambda h, mask: h.masked_fill(mask, lowest(h.dtype)),
        lambda h, mask: h + mask.to(h.dtype) * lowest(h.dtype),
    ],
)
def test_a_row_that_is_all_masked_by_finfo_is_healthy(hide):
    model, x = AfterLinear(lambda h, x: hide(h, x > 0).softmax(-1) @ x), torch.randn(4, 4)
    x[0] = 1
    report = flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x)
    assert report.verdict == "healthy"
    assert not [text for text in report.warnings if "inf" in text.partition("\n")[0]]


def test_an_additive_attention_mask_is_cast_as_under_autocast():
    def function(hidden, x):
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, 1e5 * x)

    model, x = AfterLinear(function), torch.eye(4)
    with torch.autocast("cpu", torch.float16):
        assert not model(x).isfinite().any()
    report = flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x)
    assert report.verdict == "forward_overflow"


@pytest.mark.parametrize(
    "fill",
    [
        lambda hidden, x: hidden.masked_fill(x > 9, -1e9),
        lambda hidden, x: hidden.masked_fill_(x > 9, -1e9),
        lambda hidden, x: hidden.clamp(max=1e9),
    ],
)
def test_a_number_that_pytorch_refuses_is_the_verdict_and_is_fixed(fill):
    model, x = AfterLinear(fill), torch.randn(4, 4)
    with pytest.raises(RuntimeError, match="overflow"), torch.autocast("cpu", torch.float16):
        model(x)
    report = flow.diagnose(Inference(flow.from_torch(model, example_args=(x,))), x)
    assert report.verdict == "raises" and "PyTorch raises a RuntimeError here" in str(report)
    exec(report.fix.other_code["PyTorch"], {"model": model})
    with torch.autocast("cpu", torch.float16):
        assert model(x).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_training_half_weights_is_never_plainly_healthy(dtype):
    x = torch.ones(2, 4, dtype=dtype)
    imported = flow.from_torch(nn.Linear(4, 4, dtype=dtype), example_args=(x,))
    optimizer = flow.optim.AdamW(imported.parameters(), lr=1e-5)
    warnings = (
        flow.nn.TrainGraph(imported, flow.nn.functional.mse_loss, optimizer).explain(x, x).warnings
    )
    assert "is rounded away" in warnings[-1]
    assert ("can be NaN" in warnings[-1]) == (dtype is torch.float16)
    assert not Inference(imported, amp=None).explain(x).warnings


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: h if h.dtype is torch.float32 else -h,
        lambda h, x: h if h.dtype == x.dtype else -h,
        lambda h, x: h if h.dtype in {torch.float16, torch.bfloat16} else -h,
        lambda h, x: h * h.dtype.itemsize,
        lambda h, x: h * h.element_size(),
        lambda h, x: h * h.nbytes,
        lambda h, x: h if torch.result_type(h, 1) == torch.float32 else -h,
        lambda h, x: h * math.sqrt(torch.finfo(h.dtype).eps),
        lambda h, x: h if torch.finfo(h.dtype).eps > 1e-4 else -h,
        lambda h, x: nn.functional.layer_norm(h, (4,), eps=torch.finfo(h.dtype).eps),
    ],
)
def test_python_that_acts_on_a_dtype_is_named(function):
    with pytest.warns(UserWarning, match="acts on a dtype that autocast makes half.*\n.*lambda h"):
        flow.from_torch(AfterLinear(function), example_args=(torch.randn(3, 4),))


def test_a_question_that_has_one_answer_is_not_named():
    def function(h, x):
        assert h.dtype.is_floating_point and h.dtype != torch.int64 and x.dtype == torch.float32
        assert isinstance(h.dtype, torch.dtype) and h.dtype == h.relu().dtype
        return h.to(torch.promote_types(h.dtype, torch.float32))

    x = torch.randn(3, 4)
    assert not Inference(flow.from_torch(AfterLinear(function), (x,))).explain(x).warnings[1:]


def test_a_dtype_that_the_model_stores_acts_as_pytorchs_own_afterwards():
    seen = []

    def remember(hidden, x):
        seen.append(hidden.dtype)
        return hidden

    flow.from_torch(AfterLinear(remember), example_args=(torch.ones(2, 4),))
    assert seen[0] == torch.float32 and torch.ones(1).to(seen[0]).dtype is torch.float32
    assert pickle.loads(pickle.dumps(seen[0])) is torch.float32
