"""Ways of calling `flow.pytorch.diagnose`, and what its report holds."""

import json
import os

import pytest
import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import amptutor as flow
from amptutor.pytorch.diagnosing import progress
from tests.pytorch.diagnosing import failures
from tests.pytorch.diagnosing.failures import linear
from tests.pytorch.diagnosing.snippets import SNIPPETS, Net


def test_the_plan_has_autocasts_own_casts_and_reasons():
    model = nn.Sequential(linear(8, 8), nn.ReLU(), nn.LayerNorm(8)).eval()
    plan = flow.pytorch.diagnose(model, torch.randn(4, 8)).plan
    product, relu, norm = (op for op in plan.ops if op.op in ("linear", "relu", "layer_norm"))
    assert [str(op.dtype) for op in (product, relu, norm)] == ["float16", "float16", "float32"]
    assert [op.module for op in (product, relu, norm)] == ["0", "1", "2"]
    assert product.reason == "CUDA's autocast runs linear in float16."
    assert "takes the dtype of its input" in relu.reason
    assert len(plan.casts) == 4  # the input, the weight and the bias; then back, for the norm


def test_an_edit_is_the_users_line_as_it_should_be(tmp_path):
    attention, inputs = failures.mask_minus_1e9()
    report = flow.pytorch.diagnose(attention.eval(), inputs)
    (edit,) = report.fix.edits
    assert edit.line == edit.source.code
    assert edit.replacement == "scores = scores.float().masked_fill(padding[:, None, :], -1e9)"
    assert "finfo" in report.fix.text and "not tested" in report.fix.text
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "raises"
    with pytest.raises(ValueError, match="other modules"):
        report.fix.apply(linear(2, 2))


def test_a_fix_covers_every_batch():
    model = nn.Sequential(linear(8, 8, std=1.0), nn.LayerNorm(8), linear(8, 2)).eval()
    calm, wild = torch.randn(4, 8), 1e5 * torch.randn(3, 8)
    report = flow.pytorch.diagnose(model, calm, more_batches=[wild])
    assert (report.verdict, report.batch, report.culprit.module) == ("forward_overflow", 1, "0")
    assert report.fix.edits == ()  # The only line is PyTorch's own.
    with flow.pytorch.cuda_autocast():
        assert report.fix.apply(model)(wild).isfinite().all()


def test_a_fix_may_leave_nothing_in_half():
    report = flow.pytorch.diagnose(linear(8, 8).eval(), 1e6 * torch.randn(4, 8))
    assert report.fix.half_flops == (1, 0)


def test_trouble_in_the_loss_function():
    model, x = nn.Sequential(linear(8, 1), nn.Sigmoid()), torch.randn(4, 8)
    report = flow.pytorch.diagnose(
        model, x, loss_fn=lambda p: F.binary_cross_entropy(p, torch.ones(4, 1)), loss_scale=128
    )
    assert report.verdict == "raises"
    with flow.pytorch.cuda_autocast():
        assert report.fix.loss_fn(model(x)).isfinite()


def test_healthy_says_when_no_gradient_was_judged():
    model, x = linear(8, 8), torch.randn(4, 8)
    assert "Pass loss_fn=" in flow.pytorch.diagnose(model, x).warnings[0]
    assert flow.pytorch.diagnose(model, x, backward=False).warnings == ()


def test_a_model_that_cannot_run_gives_its_own_exception():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        flow.pytorch.diagnose(linear(8, 8), torch.randn(4, 7))


def test_a_nan_in_the_input_is_not_amp():
    report = flow.pytorch.diagnose(linear(2, 2).eval(), torch.tensor([[1, torch.nan]]))
    assert report.verdict == "not_amp" and "already holds inf or NaN" in report.evidence[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_submodule():
    model = nn.Sequential(linear(8, 8, std=1e5), torch.jit.script(nn.LayerNorm(8))).eval()
    report = flow.pytorch.diagnose(model, torch.randn(4, 8))
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "0")


def test_inside_the_callers_own_autocast():
    model, x = linear(8, 8), torch.randn(4, 8)
    with flow.pytorch.cuda_autocast(torch.bfloat16), torch.no_grad():
        before = model(x)
        report = flow.pytorch.diagnose(model, x, loss_fn=torch.sum, loss_scale=2**30)
        assert torch.equal(model(x), before)
    assert report.verdict == "scale_too_high"
    with pytest.warns(UserWarning, match="(?s)belongs in your loop:.*scaler ="):
        report.fix.apply(model)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": torch.float32}, ValueError, "dtype must be"),
        ({"rules": "gpu"}, ValueError, "rules"),
        ({"loss_scale": 0}, ValueError, "loss_scale"),
        ({"backward": True}, ValueError, "Pass loss_fn="),
        ({"loss_fn": torch.relu}, ValueError, "one element"),
        ({"optimizer": "adam"}, TypeError, "Optimizer"),
        ({"kwargs": torch.ones(1)}, TypeError, "one tuple"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        flow.pytorch.diagnose(linear(8, 8), torch.randn(4, 8), **options)


def test_progress_in_a_script_and_in_a_notebook(monkeypatch, capsys):
    model, x, shown = linear(2, 2).eval(), torch.randn(1, 2), []
    monkeypatch.setattr(progress, "PATIENCE", -1)
    flow.pytorch.diagnose(model, x)
    assert capsys.readouterr().err.startswith("Diagnosing: in run 1")

    monkeypatch.setattr(progress, "notebook_shell", object)
    monkeypatch.setattr(InteractiveShell, "initialized", lambda: True)
    monkeypatch.setattr(
        "IPython.core.display_functions.publish_display_data", lambda **each: shown.append(each)
    )
    flow.pytorch.diagnose(model, x)
    assert [each.get("update", False) for each in shown] == [False] + [True] * (len(shown) - 1)
    assert shown[-1]["data"] == {"text/plain": ""} and not capsys.readouterr().err


def test_healthy_says_when_no_separate_run_could_check_it():
    def with_noise(layer, x):
        return layer(x) + torch.tensor(list(os.urandom(8))) / 50

    report = flow.pytorch.diagnose(Net(with_noise, linear(8, 8)).eval(), torch.randn(4, 8))
    assert report.verdict == "healthy"
    assert "chance that cannot be rewound" in report.warnings[0]


def test_healthy_says_when_scores_tie_at_one():
    model, inputs = SNIPPETS["a_binary_classifier_that_is_sure"].build()
    report = flow.pytorch.diagnose(model, inputs, dtype=torch.bfloat16)
    assert report.verdict == "healthy"
    assert "To rank by them, use the logits" in report.warnings[0]


@pytest.mark.parametrize(
    ("event", "dtype", "warns"),
    [
        (lambda h: torch.rand_like(h) < 1e-4, torch.bfloat16, True),
        (lambda h: torch.rand_like(h) < 1e-4, torch.float16, True),
        (
            lambda h: torch.rand(h.numel(), dtype=h.dtype).view_as(h).float() > 0.999,
            torch.bfloat16,
            True,
        ),
        (lambda h: torch.full((8,), 1e-3).ge(torch.empty_like(h).uniform_()), torch.bfloat16, True),
        (lambda h: torch.rand_like(h) < 0.1, torch.bfloat16, False),
        (lambda h: torch.rand_like(h) < 0.01, torch.float16, False),
        (lambda h: torch.rand_like(h, dtype=torch.float32) < 1e-4, torch.bfloat16, False),
    ],
)
def test_a_rare_event_from_half_random_numbers_warns(event, dtype, warns):
    model = Net(lambda layer, x: (h := layer(x)).masked_fill(event(h), 0), linear(8, 8)).eval()
    report = flow.pytorch.diagnose(model, torch.randn(4, 8), dtype=dtype)
    assert sum("Draw them with dtype=torch.float32" in w for w in report.warnings) == warns


@pytest.mark.parametrize(
    ("gate", "is_healthy"),
    [
        (lambda h: torch.sigmoid(h - 30), True),
        (lambda h: F.silu(h - 30), True),
        (lambda h: torch.sigmoid(h - 18), False),  # In float32, Adam would open it.
        (lambda h: torch.sigmoid(h) * 1e-12, False),  # The gate is open, and not what starves it.
    ],
)
def test_gradients_behind_a_shut_gate_may_vanish(gate, is_healthy):
    def gated(layers, x):
        return (layers[0](x) + gate(layers[1](x)) * layers[2](x)).float().square().mean()

    torch.manual_seed(0)
    model = Net(gated, nn.ModuleList(nn.Linear(8, 8) for _ in range(3)))
    report = flow.pytorch.diagnose(model, torch.randn(16, 8), loss_scale=1024)
    assert (report.verdict == "healthy") == is_healthy


def test_a_converged_fit_is_told_that_it_may_need_no_fix():
    model, x = nn.Linear(8, 1), torch.randn(32, 8)
    target = model(x).detach()
    report = flow.pytorch.diagnose(
        model, x, dtype=torch.bfloat16, loss_fn=lambda output: F.mse_loss(output, target)
    )
    assert report.verdict == "precision_loss"
    assert any("only if the loss must fall further" in line for line in report.evidence)


def test_an_overflow_that_came_with_the_data():
    report = flow.pytorch.diagnose(linear(8, 8).eval(), torch.full((4, 8), 1e5).half())
    assert report.verdict == "not_amp"
    assert "half precision is the cause after all" in report.warnings[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: {"loss": x.mean(), "logits": layer(x)},
        lambda layer, x: (x, torch.distributions.Normal(layer(x), 1.0, validate_args=False)),
    ],
    ids=["beside a loss", "in a distribution"],
)
def test_every_result_is_looked_at(function):
    report = flow.pytorch.diagnose(Net(function, linear(8, 8)).eval(), 1e6 * torch.randn(4, 8))
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "layer")
    assert report.fix is not None


def test_healthy_says_when_only_an_input_has_a_gradient():
    model, x = linear(8, 1).requires_grad_(False), torch.randn(1, 8, requires_grad=True)
    assert "are not judged" in flow.pytorch.diagnose(model, x, backward=True).warnings[0]
