"""Plain PyTorch confirms each snippet's trouble, and that the fix ends it."""

import pytest

import amptutor as flow
from tests.pytorch.diagnosing.plain import fixed_steps, float32_step, plain_step, worst_error
from tests.pytorch.diagnosing.snippets import HEALTHY, SNIPPETS

pytestmark = pytest.mark.slow
UNFIXED = (HEALTHY, "not_amp")


def diagnosed(snippet):
    model, inputs = snippet.build()
    report = flow.pytorch.diagnose(model, inputs, dtype=snippet.autocast, loss_scale=snippet.scale)
    assert report.verdict == snippet.verdict, report
    return report, model, inputs


def harm(step, exact):
    """One list of scores is judged by its order too."""
    if exact.output.shape[1:] != (1,):
        return worst_error(step, exact)
    best = [set(each.output.flatten().topk(10).indices.tolist()) for each in (step, exact)]
    return max(worst_error(step, exact), len(best[0] - best[1]) / 10)


@pytest.mark.parametrize("name", [n for n, s in SNIPPETS.items() if s.verdict not in UNFIXED])
def test_trouble_is_found_and_fixed(name):
    snippet = SNIPPETS[name]
    report, model, inputs = diagnosed(snippet)
    exact = float32_step(model, inputs)
    if snippet.verdict == "raises":
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            plain_step(model, inputs, snippet.autocast, snippet.scale)
    else:
        assert harm(plain_step(model, inputs, snippet.autocast, snippet.scale), exact) > 0.15
    assert len(report.fix.needed) <= 4
    for step in fixed_steps(report, model, inputs, snippet.autocast, snippet.scale):
        assert harm(step, exact) < 0.05


@pytest.mark.parametrize("name", [n for n, s in SNIPPETS.items() if s.verdict in UNFIXED])
def test_half_precision_is_not_blamed_unjustly(name):
    report = diagnosed(SNIPPETS[name])[0]
    assert report.fix is None
    assert not any("No separate float32 run" in warning for warning in report.warnings)
