"""What an import keeps, what it refuses, and what it warns about."""

import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import amptutor as flow
from amptutor.pytorch.importing import aten
from tests.pytorch.importing.comparing import Function, Inference, assert_close

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    label: str


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Dropout(p=0.5))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.blocks[0].bias.requires_grad = False
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("offset", torch.arange(4.0), persistent=False)

    def hide(self, hidden, keep):
        return hidden.masked_fill(~keep[..., None], 0)

    def forward(self, ids, *, keep, gain=1.0):
        self.calls += 1
        hidden = self.blocks(self.table(ids) + self.offset)
        return Result(self.head(self.hide(hidden, keep)) * gain, "tags")


def tagger_inputs(rows=3):
    ids = torch.randint(5, (rows, 6))
    return ids, ids > 0


def test_names_ties_buffers_and_flags_are_kept():
    model, (ids, keep) = Tagger(), tagger_inputs()
    imported = flow.from_torch(model, example_args=(ids,), example_kwargs={"keep": keep})
    assert isinstance(imported, flow.nn.Module)
    assert list(imported.state_dict()) == list(model.state_dict())
    assert imported.head.weight is imported.table.weight
    assert [(n, p.requires_grad) for n, p in imported.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]
    assert repr(imported) == repr(model)
    assert imported.calls.item() == model.calls.item() == 0
    Inference(imported)(ids, keep=keep)
    imported(ids, keep=keep)
    assert (imported.calls.item(), model.calls.item()) == (2, 0)
    with pytest.raises(flow.GraphError, match="pass the PyTorch submodule"):
        imported.blocks[0](flow.ones(4))


def test_ops_carry_the_lines_and_modules_of_the_pytorch_code():
    ids, keep = tagger_inputs()
    imported = flow.from_torch(Tagger(), example_args=(ids,), example_kwargs={"keep": keep})
    policy = flow.amp.Policy.preset("pytorch").replace(keep_fp32=["model.blocks.0"])
    ops = {op.name: op for op in Inference(imported, policy=policy).explain(ids, keep=keep).ops}
    assert {op.source.file for op in ops.values()} == {__file__}
    assert ops["model.blocks.0/linear_0"].source.code.startswith("hidden = self.blocks(")
    assert ops["model/masked_fill_0"].source.code.startswith("return hidden.masked_fill(")
    assert ops["model.blocks.0/linear_0"].dtype is flow.float32
    assert ops["model.head/linear_0"].dtype is flow.float16


def test_other_shapes_arguments_and_modes_are_exported_again():
    model, (ids, keep) = Tagger(), tagger_inputs()
    imported = flow.from_torch(model, example_args=(ids,), example_kwargs={"keep": keep})
    assert imported.training
    first, second = (imported(ids, keep=keep).scores.numpy() for _ in range(2))
    assert not np.array_equal(first, second)

    counterpart, (ids, keep) = copy.deepcopy(imported).eval(), tagger_inputs(rows=2)
    result = counterpart(ids.numpy(), gain=3.0, keep=keep.numpy())
    assert model.training and result.label == "tags" and result[0] is result["scores"]
    assert_close(result.scores, model.eval()(ids, keep=keep, gain=3.0).scores)

    model.half()
    with pytest.raises(flow.GraphError, match="Call from_torch again"):
        imported(ids, keep=keep)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        before = self.mean
        self.mean = 0.5 * self.mean + x
        return before, self.mean


def test_a_buffer_that_is_assigned_is_updated():
    x = torch.ones(2)
    imported = flow.from_torch(Average(), example_args=(x,))
    graph = Inference(imported)
    results = [imported(x), graph(x), imported(x)]
    assert [(a[0].item(), b[0].item()) for a, b in results] == [(0, 1), (1, 1.5), (1.5, 1.75)]


def test_a_bfloat16_model_stays_bfloat16():
    model, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    result = flow.from_torch(model, example_args=(x,))(x)
    assert result.dtype is flow.bfloat16
    assert_close(result.float(), model(x).float(), tolerance=1e-2)


class Careful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x)
        with torch.autocast("cuda", enabled=False):
            wide = self.second(hidden.float())
            with torch.autocast("cuda"):
                inner = wide @ wide.T
        with torch.no_grad():
            frozen = hidden.tanh()
        return hidden.to(x.device).relu(), inner, frozen, wide.half()


def test_casts_regions_and_no_grad_are_kept():
    x = torch.randn(3, 4)
    imported = flow.from_torch(Careful(), example_args=(x,))
    ops = Inference(imported).explain(x).ops
    assert [(op.op, str(op.dtype), op.should_auto_cast) for op in ops] == [
        ("linear", "float16", True),
        ("cast", "float32", False),
        ("linear", "float32", False),
        ("transpose", "float32", True),
        ("matmul", "float16", True),
        ("tanh", "float16", True),  # These two take `hidden` itself, and not its float32 copy.
        ("relu", "float16", True),
        ("cast", "float16", True),
    ]
    assert [result.requires_grad for result in imported(x)] == [True, True, False, True]
    assert torch.autocast.__enter__.__module__.startswith("torch.")


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.linear(x.to(x.dtype))
        if hidden.dtype == torch.float16:
            hidden = hidden.clamp(min=-1000, max=1000)
        weights = hidden.softmax(dim=-1)
        lowest = torch.finfo(weights.dtype).min
        back = weights.type_as(hidden)
        with torch.autocast("cuda", enabled=False):
            doubled = hidden * 2
        if torch.is_autocast_enabled():
            doubled = doubled / 2
        other = self.linear(x)
        other += x
        return back.clamp(min=lowest), doubled, other


def test_lines_that_depend_on_a_half_dtype_are_named_once():
    with pytest.warns(UserWarning, match="may run differently") as caught:
        imported = flow.from_torch(Guarded(), example_args=(torch.randn(3, 4),))
    (warning,) = caught
    named = [line for line in str(warning.message).splitlines() if line.startswith("  at ")]
    assert all(line.startswith(f"  at {__file__}:") for line in named)
    assert {line.split(": ", 1)[1] for line in named} == {
        "if hidden.dtype == torch.float16:",
        "doubled = hidden * 2",
        "if torch.is_autocast_enabled():",
    }
    for rows in (2, 3):
        x = torch.randn(rows, 4)
        report = flow.diagnose(Inference(imported), x)
        assert report.verdict == "healthy" and "if hidden.dtype == torch.float16:" in str(report)
        assert sum(text.startswith("The import of this Guarded") for text in report.warnings) == 3


@pytest.mark.parametrize(
    ("register", "path"),
    [
        (lambda model: model[0].weight.register_hook(torch.neg), "0.weight"),
        (lambda model: model[0].bias.register_post_accumulate_grad_hook(print), "0.bias"),
        (lambda model: model[0].register_full_backward_hook(print), "0"),
        (lambda model: model.register_full_backward_pre_hook(print), "the model itself"),
    ],
)
def test_backward_hooks_are_named(register, path):
    model = nn.Sequential(nn.Linear(in_features=2, out_features=2))
    register(model)
    with pytest.warns(UserWarning, match=rf"Backward hooks are not imported.* on {path}\.$"):
        flow.from_torch(model, example_args=(torch.ones(2),))


def test_a_backward_hook_that_forward_registers_is_named():
    class Reversing(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            if hidden.requires_grad:
                hidden.register_hook(torch.neg)
            return hidden * 2

    with pytest.warns(UserWarning, match=r"hook, which is not imported.\n.*hidden.register_hook"):
        flow.from_torch(Reversing(in_features=2, out_features=2), example_args=(torch.ones(2),))


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class Exotic(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves = nn.Sequential(Bessel(), nn.ReLU(), Bessel())

    def forward(self, x):
        determinant = self.waves(x).det()
        return determinant, x.to(torch.uint8), x[x > 0]


def test_all_unsupported_ops_are_listed_in_one_error():
    with pytest.raises(flow.GraphError) as caught:
        flow.from_torch(Exotic(), example_args=(torch.ones(2, 2),))
    listed = [line for line in str(caught.value).splitlines() if line.startswith("- ")]
    assert listed == [
        "- aten.special_bessel_j0.default, in waves.0, waves.2: it needs prims::bessel_j0.default",
        "- aten.det.default, in the model itself: it needs aten._linalg_det.default",
        "- aten.to.dtype, in the model itself: it makes a tensor of torch.uint8",
        "- aten.index.Tensor, in the model itself: "
        "its result is sparse, or has a shape that depends on values",
    ]
    assert "determinant = self.waves(x).det()" in str(caught.value)


def test_settings_belong_to_the_import():
    model, x = nn.Sequential(nn.Dropout(p=0.5), nn.LeakyReLU(0.1)), -torch.ones(100)
    imported = flow.from_torch(model, example_args=(x,))
    graph = Inference(imported, amp=None)
    assert imported[0].p == 0.5 and set(graph(x).tolist()) == {0, np.float32(-0.2)}
    imported[0].p, imported[1].negative_slope = 0.0, 0.5
    assert set(imported(x).tolist()) == set(graph(x).tolist()) == {-0.5}
    assert (model[0].p, model[1].negative_slope) == (0.5, 0.1)

    model[1].negative_slope = 0.25
    with pytest.warns(UserWarning, match="1.negative_slope = 0.25, but the import is a copy"):
        assert set(imported(x[:3]).tolist()) == {-0.5}
    with pytest.raises(flow.GraphError, match="cannot be replaced by a GELU"):
        setattr(imported, "1", flow.nn.GELU())


def behind_autograd(x):
    x.detach().clamp_(min=0)
    return x


def under_no_grad(x):
    with torch.no_grad():
        x.clamp_(min=0)
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x @ torch.ones(5, 5), "runs on these arguments in PyTorch"),
        (lambda x: x + 1 if torch.compiler.is_exporting() else x, "output is off by 1.41"),
        (lambda x: torch.autograd.grad(x.sum(), x), "differentiates in its forward"),
        (behind_autograd, "behind autograd's back"),
        (lambda x: x.data.clamp_(min=0) + x, "behind autograd's back"),
        (torch.vmap(torch.sin), "torch.vmap"),
        (under_no_grad, "writes under no_grad"),
    ],
)
def test_what_an_export_cannot_keep_is_an_error(function, words):
    with pytest.raises(flow.GraphError, match=words):
        flow.from_torch(Function(function, shape=()), example_args=(torch.ones(2),))


@pytest.mark.parametrize(
    ("wrong", "words"), [(lambda x: x * 1.01, "is off by"), (lambda x: x / 0, "inf or NaN")]
)
def test_a_wrong_translation_fails_the_check_also_in_train_mode(wrong, words, monkeypatch):
    monkeypatch.setitem(aten.TRANSLATIONS, "relu", wrong)
    model = nn.Sequential(nn.Dropout(p=0.5), nn.ReLU())
    with pytest.raises(flow.GraphError, match=f"does not match PyTorch(.|\n)*{words}"):
        flow.from_torch(model, example_args=(torch.ones(4),))


def test_bad_arguments():
    x, layer = torch.ones(2), nn.Linear(2, 2)
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        flow.from_torch(flow.nn.Linear(2, 2), example_args=(x,))
    with pytest.raises(ValueError, match="needs an example"):
        flow.from_torch(layer)
    with pytest.raises(TypeError, match="example_kwargs"):
        flow.from_torch(layer, example_args={"input": x})
    with pytest.raises(TypeError, match="but got a set"):
        flow.from_torch(layer, example_args=(x, {1}))
    with pytest.raises(ValueError, match="weight is on meta"):
        flow.from_torch(nn.Linear(2, 2, device="meta"), example_args=(x,))
    with pytest.raises(ValueError, match="Call the model once"):
        flow.from_torch(nn.LazyLinear(2), example_args=(x,))


def test_pytorch_is_optional():
    code = """
import sys
import amptutor
assert "torch" not in sys.modules
sys.modules["torch"] = None
amptutor.from_torch(object())
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "amptutor[torch]"' in child.stderr.splitlines()[-1]
