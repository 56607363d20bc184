"""The claims of the notebook on PyTorch models. Its real weights do not depend on a seed."""

import math
import sys

import pytest

from amptutor.lessons import bring_your_own_model as exercises
from tests.tutorials.rebuild import TUTORIALS
from tests.tutorials.running import run_lesson

NOTEBOOK = TUTORIALS / "12_bring_your_own_model.ipynb"


def energy(*lines):
    body = "".join(f"\n        {line}" for line in lines)
    return f"class Energy(torch.nn.Module):\n    def forward(self, x):{body}"


OFF = "with torch.autocast({}, enabled=False):"
HERE = OFF.format("x.device.type")
RIGHT_ANSWERS = {
    "check_module_pattern": [
        "pattern = 'encoder.block.*.layer.1.DenseReluDense.wo'",
        "pattern = 'enc*wo'",
        "pattern = 'encoder.block.[0-7].*.wo'",
    ],
    "check_energy": [
        energy(OFF.format("'cuda'"), "    x = x.to(torch.float32)", "    return x @ x.t()"),
        energy("return x.double() @ x.double().T"),
        energy("return (x.float()[:, None] * x.float()).sum(-1)"),
        energy("return ((x / 256) @ (x / 256).T).float() * 256**2"),
    ],
}
WRONG_ANSWERS = {
    "check_module_pattern": [
        ("pattern = 'model.encoder.*.wo'", "picks no module"),
        ("pattern = 'wo'", "a whole name"),
        ("pattern = '*.wo'", "also picks `decoder"),
        ("pattern = 'encoder.*o'", "SelfAttention.o`"),
        ("pattern = 'encoder.*.DenseReluDense'", "also picks"),
        ("pattern = 'encoder.block.6.*.wo'", "leaves out `encoder.block.0"),
    ],
    "check_energy": [
        ("", "casts a matmul's inputs down"),
        (energy(HERE, "    return x @ x.T"), "does not widen what is half"),
        (energy("y = x @ x.T", HERE, "    return y.float()"), "unless the matmul is in a region"),
        (energy(HERE, "    x = x.float()", "return x @ x.T"), "unless the matmul is in a region"),
        (energy(HERE, "    return (x.float() @ x.float().T).half()"), "makes float16"),
        (energy(HERE, "    return (x.float() @ x.float().T).to(x.dtype)"), "to cast back"),
        (energy(HERE, "    return x.float().T @ x.float()"), "2 by 2"),
        (energy("return (x / 100) @ x.T"), "no longer"),
        (energy("return (x @ x.T).clamp(max=65504)"), "no longer"),
    ],
}
# The released notebook's `report` is that of an import.
RELEASED_CONTEXT = """
from collections import OrderedDict

class Imported(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = flow.from_torch(model, example_args=(torch.ones(1, 2),))

    def build(self, x):
        return self.model(x)

def named(**modules):
    return torch.nn.Sequential(OrderedDict(modules))

def stack():
    return named(block=named(wi=torch.nn.Linear(2, 2), wo=torch.nn.Linear(2, 2)))

report = flow.diagnose(Imported(named(encoder=stack(), decoder=stack())), torch.ones(1, 2))
"""


@pytest.mark.slow
@pytest.mark.xdist_group("tutorials-seed-0")
def test_the_claims():
    lesson = run_lesson(NOTEBOOK, 0)
    dtypes = {op.op: str(op.dtype) for op in lesson.block_report.plan.ops}
    assert (dtypes["gelu"], dtypes["add"]) == ("float16", "float32")
    assert lesson.dtypes["pytorch"] == lesson.dtypes["default"] == dtypes
    assert set(lesson.dtypes["all_half"].values()) == {"float16"}

    report = lesson.report
    assert math.isnan(lesson.float16_loss) and math.isnan(lesson.loss_of(lesson.model, half=True))
    linears = {op.name for op in report.plan.ops if op.op == "linear"}
    too_large = [t.name for t in report.tensors if t.name in linears and t.headroom < 1]
    assert (len(linears), len(too_large), len(lesson.headrooms)) == (145, 2, 8)
    assert too_large == [name for name, headroom in lesson.headrooms.items() if headroom < 1]
    assert [op.name for op in report.fix.needed] == too_large and report.fix.close
    assert report.culprit.module == "encoder.block.6.layer.1.DenseReluDense.wo"
    for loss in (lesson.applied_loss, lesson.pasted_loss):
        assert loss == pytest.approx(lesson.float32_loss, rel=5e-3)


def test_a_released_copy_that_lacks_a_package_gets_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="%pip install transformers$"):
        exercises.need_packages("torch", "transformers")


def test_a_model_that_cannot_be_fetched_gets_the_command(tmp_path):
    import transformers

    name = "google/flan-t5-small"
    with (
        pytest.raises(OSError, match=f"hf download {name} --local-dir"),
        exercises.downloading(name),
    ):
        transformers.AutoConfig.from_pretrained(name, cache_dir=tmp_path, local_files_only=True)
