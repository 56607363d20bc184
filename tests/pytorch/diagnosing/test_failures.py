"""Each known failure gets its verdict and culprit, and a fix that works in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import bfloat16, float16, nn
from torch.nn.functional import mse_loss

import amptutor as flow
from tests.pytorch.diagnosing import failures
from tests.pytorch.diagnosing.plain import fixed_steps, float32_step, plain_step, worst_error

OVERFLOW, PRECISION = "forward_overflow", "precision_loss"


class Case(NamedTuple):
    make: Callable
    dtype: torch.dtype
    verdict: str
    module: str
    kept: str  # the ops that the fix needs in float32
    trains: bool = False
    scale: float | None = None
    has_half_weights: bool = False

    @property
    def autocast(self):
        return None if self.has_half_weights else self.dtype

    def build(self):
        model, inputs = self.make()
        if self.has_half_weights:
            model = model.to(self.dtype)
            if self.make is not failures.timesteps:  # That model casts its own input.
                inputs = tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs)
        return model.train(self.trains), inputs

    def diagnose(self, model, inputs):
        return flow.pytorch.diagnose(model, inputs, dtype=self.autocast, loss_scale=self.scale)


CASES = [
    Case(failures.cosine_ties, bfloat16, PRECISION, "scores", "matmul"),
    Case(failures.vae, float16, OVERFLOW, "kl", "exp", trains=True, has_half_weights=True),
    Case(failures.focal_clamp, float16, OVERFLOW, "net.1", "sigmoid", trains=True, scale=1024.0),
    Case(failures.noisy_or, bfloat16, "backward_overflow", "head", "clamp", trains=True),
    Case(failures.chunked_backward, bfloat16, PRECISION, "head", "matmul", trains=True),
    Case(failures.policy_ratio, bfloat16, PRECISION, "net", "linear", trains=True),
    Case(failures.moe_top2, bfloat16, PRECISION, "router.gate", "linear"),
    Case(failures.moe_top1, bfloat16, PRECISION, "router", "to"),
    Case(failures.state_readout, float16, OVERFLOW, "readout", "to"),
    Case(failures.diffusion_decoder, float16, OVERFLOW, "4.conv", "conv2d"),
    Case(failures.timesteps, bfloat16, PRECISION, "", "to", has_half_weights=True),
    Case(failures.mask_minus_1e9, float16, "raises", "head", "masked_fill"),
    Case(failures.scores_before_scaling, float16, OVERFLOW, "1", "matmul"),
    Case(failures.norm_variance, float16, OVERFLOW, "1", "pow", has_half_weights=True),
    Case(
        failures.sigmoid_then_bce, float16, "raises", "head", "binary_cross_entropy", True, 1024.0
    ),
]


def harm(step, exact):
    """Scores are judged by their best matches too."""
    is_matrix = exact.output.ndim == 2
    changed = step.output.argmax(1) != exact.output.argmax(1) if is_matrix else torch.zeros(1)
    return max(worst_error(step, exact), float(changed.float().mean()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.make.__name__)
def test_a_failure_is_found_and_fixed(case):
    model, inputs = case.build()
    exact = float32_step(model, inputs)
    if case.verdict == "raises":
        with pytest.raises(RuntimeError):
            plain_step(model, inputs, case.autocast, case.scale)
    else:
        assert harm(plain_step(model, inputs, case.autocast, case.scale), exact) > 0.15

    report = case.diagnose(model, inputs)
    assert (report.verdict, report.culprit.module) == (case.verdict, case.module)
    assert report.culprit.source.file == failures.__file__
    assert [op.op for op in report.fix.needed] == case.kept.split()
    for step in fixed_steps(report, model, inputs, case.autocast, case.scale):
        assert harm(step, exact) < 0.05


def test_gradients_behind_a_saturated_softmax_ask_for_no_scale():
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in "qkv"})
    for name in "qk":
        model[name].weight.data *= 130
    model.forward = lambda x: mse_loss((model.q(x) @ model.k(x).mT / 4).softmax(-1) @ model.v(x), x)
    fix = flow.pytorch.diagnose(model, torch.randn(8, 8, 16), loss_scale=1024).fix
    assert ([op.op for op in fix.kept], fix.scale, fix.dtype) == (["matmul"], None, None)


def test_the_vae_is_healthy_under_cudas_rules_and_not_under_the_cpus():
    model, inputs = failures.vae()
    assert flow.pytorch.diagnose(model, inputs, loss_scale=1).verdict == "healthy"
    native = flow.pytorch.diagnose(model, inputs, loss_scale=1, rules="native")
    assert (native.verdict, native.culprit.name) == (OVERFLOW, "kl/exp_0")
