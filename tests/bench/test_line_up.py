"""Who races, with which settings, and what the headline makes of their times."""

import json
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import amptutor as flow
from amptutor.amp.recipes.presets import PRESETS
from amptutor.bench import contenders, pytorch, race
from amptutor.bench.comparisons import compare
from amptutor.bench.worker import Contestant
from amptutor.bench.workloads import WORKLOADS, Workload
from amptutor.cli import main

TINY = partial(flow.models.CausalTransformer, 11, max_length=5, width=8, depth=1, heads=2)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_language_model_trains_alike_on_both_sides(compiled, monkeypatch):
    # Tracing is what can fail on borrowed `forward` code. Generating C++ would add a minute.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    tiny = Workload("", TINY, (3, 5), vocabulary=11)
    ours = contenders.training(tiny, flow.float32, "cpu", first_call=0)
    theirs = pytorch.training(tiny, half=None, captured=False, device="cpu", compiled=compiled)
    for _ in range(2):
        assert ours.step().item() == pytest.approx(theirs.step().item(), rel=1e-5)


def test_pytorch_has_channels_last_and_its_fused_optimizer():
    contender = pytorch.training(WORKLOADS["cnn"], half="bfloat16", captured=False, device="cpu")
    seen = {}

    def note_layout(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels > 1:
            seen[module] = inputs[0].stride(1), module.weight.stride(1), inputs[0].dtype

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(note_layout),
        register_optimizer_step_pre_hook(lambda sgd, *_: seen.update(fused=sgd.defaults["fused"])),
    ):
        contender.step()
    assert list(seen.values()) == [(1, 1, torch.bfloat16)] * 2 + [True]


FAULTS_AFTER_A_RACE = """
import multiprocessing, resource, torch
from amptutor.bench.worker import Contestant, serve

ours, theirs = multiprocessing.Pipe()
ours.send(0)
serve(theirs, "mlp", Contestant("PyTorch", "float32"), "cpu")
faults = []
for _ in range(20):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(10_000_000)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(min(faults))
"""


@pytest.mark.slow
def test_pytorch_keeps_the_pages_of_freed_activations():
    """By default, glibc maps these 40 MB anew each time. Other C libraries are left as they are."""
    faults = int(subprocess.check_output([sys.executable, "-c", FAULTS_AFTER_A_RACE]))
    assert faults == 0 or platform.libc_ver()[0] != "glibc"


@pytest.mark.parametrize(("capability", "halves"), [((7, 5), 1), ((8, 0), 2)])
def test_on_a_gpu_each_dtype_runs_eager_captured_and_compiled(capability, halves, monkeypatch):
    monkeypatch.setattr(race, "has_pytorch", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    labels = [entry.label for entry in race.line_up("gpt2", "cuda", "auto")]
    assert labels[: 3 * (1 + halves)] == [
        f"PyTorch {dtype}{note}"
        for note in ("", " (CUDA graph)", " (compiled, CUDA graph)")
        for dtype in ("float32", "float16", "bfloat16")[: 1 + halves]
    ]


def row(library, dtype, seconds, note="", kernels="Numba"):
    times = (seconds, (seconds, seconds), 1.0, seconds * 2**30)
    return race.Result("", kernels, 2.3, 0.0, *times, library, dtype, note, (seconds, seconds))


def test_the_headline_is_against_pytorchs_fastest_and_for_each_of_our_settings():
    theirs = [("float32", 20), ("bfloat16", 10), ("float32", 16, "compiled")]
    ours = [("float32", 10), ("float16", 12), ("bfloat16", 5), ("bfloat16", 1, "later")]
    rows = [row("PyTorch", *each) for each in theirs] + [row("amptutor", *each) for each in ours]
    assert compare(rows) == {
        "our fastest half step / PyTorch's fastest step": 0.5,
        "our float16 / PyTorch's fastest float32": 0.75,
        "our bfloat16 / our float32": 0.5,
        "peak memory, our half / our float32": 0.5,
        "our fastest half step / PyTorch's fastest step (later)": 0.1,
    }


def test_numpy_against_numba_is_not_taken_for_the_effect_of_amp():
    rows = [row("amptutor", "float32", 9, kernels="NumPy"), row("amptutor", "bfloat16", 3)]
    assert compare(rows) == {}


def test_a_cpu_is_not_given_the_gpus_workloads(capsys):
    assert main(["bench", "--device", "cpu", "--model", "gpt2", "--model", "resnet50-256"]) == 1
    assert capsys.readouterr().out.count("Not run: it needs a GPU.") == 2
    assert main(["bench", "--recipes", "--model", "maxout"]) == 2


@pytest.mark.slow
def test_without_a_compiler_the_race_goes_on_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    entries = [Contestant("PyTorch", "float32", compiled=True), Contestant("amptutor", "float32")]
    reasons = []
    (result,) = race.race("mlp", entries, "cpu", rounds=2, left_out=reasons.append)
    assert result.label == "amptutor float32" and len(reasons) == 1
    assert "(compiled) failed" in reasons[0] and "compiler" in reasons[0]


@pytest.mark.slow
def test_contenders_that_need_the_whole_gpu_run_one_after_another(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "mlp", WORKLOADS["mlp"]._replace(needs_gpu=True))
    entries = [Contestant("amptutor", dtype) for dtype in ("no such dtype", "float16", "float32")]
    reasons = []
    results = race.race("mlp", entries, "cpu", rounds=2, left_out=reasons.append)
    assert [result.dtype for result in results] == ["float16", "float32"] and len(reasons) == 1


@pytest.mark.slow
def test_every_preset_races_the_plain_step(tmp_path):
    path = tmp_path / "bench.json"
    options = ["--recipes", "--model", "mlp", "--kernels", "numpy", "--rounds", "2"]
    assert main(["bench", "--device", "cpu", *options, "--json", str(path)]) == 0
    plain, *others = json.loads(path.read_text())["workloads"]["mlp"]
    assert plain["ratio"] == 1 and len({row["first_loss"] for row in others}) >= 5
    assert [row["note"].split(", ")[0] for row in others] == list(PRESETS)
