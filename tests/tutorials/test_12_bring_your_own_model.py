"""The claims of the notebook on PyTorch models. Its real weights do not depend on a seed."""

import math
import sys

import pytest

from amptutor.lessons import bring_your_own_model as exercises
from tests.tutorials.rebuild import TUTORIALS
from tests.tutorials.running import Lesson, run_lesson

NOTEBOOK = TUTORIALS / "12_bring_your_own_model.ipynb"


def energy(*lines):
    body = "".join(f"\n        {line}" for line in lines)
    return f"class Energy(torch.nn.Module):\n    def forward(self, x):{body}"


WRONG_ANSWERS = {
    "check_pattern": [
        ("pattern = 'encoder.*.wo'", "starts with the graph's"),
        ("pattern = '*.wo'", "also keeps `model.decoder"),
        ("pattern = 'model.encoder.block.6.*.wo'", "leaves `model.encoder.block.0"),
    ],
    "check_energy": [
        ("", "casts a matmul's inputs down"),
        (
            energy(
                "y = x @ x.T", "with torch.autocast('cuda', enabled=False):", "    return y.float()"
            ),
            "before it enters your region",
        ),
        (energy("return (x / 100) @ x.T"), "no longer"),
    ],
}


@pytest.mark.slow
@pytest.mark.xdist_group("tutorials-seed-0")
def test_the_claims():
    lesson = run_lesson(NOTEBOOK, 0)
    dtypes = {op.op: str(op.dtype) for op in lesson.block_plan.ops}
    assert (dtypes["gelu"], dtypes["add"]) == ("float16", "float32")
    assert math.isnan(lesson.float16_loss)
    assert sum(op.op == "linear" for op in lesson.report.plan.ops) == 145
    assert lesson.report.culprit.module == "model.encoder.block.6.layer.1.DenseReluDense.wo"
    assert len(lesson.report.fix.kept) == 2
    for loss in (lesson.cured_loss, lesson.pytorch_cured_loss):
        assert loss == pytest.approx(lesson.float32_loss, rel=5e-3)


def test_a_missing_package_gets_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="%pip install transformers$"):
        Lesson(NOTEBOOK)


def test_a_model_that_cannot_be_fetched_gets_the_command(tmp_path):
    import transformers

    name = "google/flan-t5-small"
    with (
        pytest.raises(OSError, match=f"hf download {name} --local-dir"),
        exercises.downloading(name),
    ):
        transformers.AutoConfig.from_pretrained(name, cache_dir=tmp_path, local_files_only=True)
