"""`amptutor doctor`, on a machine with no GPU and on the emulated GPU."""

import re
import sys

import pytest

from amptutor import doctor
from amptutor.backends.cuda import discovery
from amptutor.support.errors import DeviceError
from tests import cuda_on_cpu


def findings(output):
    lines = re.findall(r"^(ok|missing|FAILED) +(.{26})(.*)$", output, flags=re.MULTILINE)
    return {subject.strip(): (status, detail) for status, subject, detail in lines}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(discovery, "driver_version", lambda: 0)
    monkeypatch.setattr(doctor, "get_backend", lambda device: discovery.find_gpu(index=0))


def test_having_no_gpu_is_no_failure(no_gpu, capsys):
    assert doctor.main() == 0
    found = findings(capsys.readouterr().out)
    assert list(found) == ["Python", "Graphviz", "Jupyter", "CuPy", "NVIDIA driver", "GPU"]
    assert [found[subject][0] for subject in ("Python", "Graphviz", "Jupyter")] == ["ok"] * 3
    assert found["GPU"][0] == "missing" and "no NVIDIA driver" in found["GPU"][1]


@pytest.mark.parametrize(
    ("module", "subject", "command"),
    [
        ("pygraphviz", "Graphviz", "pip install graphviz pygraphviz"),
        ("anywidget", "Jupyter", "pip install jupyterlab ipywidgets anywidget"),
        ("cupy", "CuPy", 'pip install "amptutor[cuda12]"'),
    ],
)
def test_each_lack_comes_with_its_command(no_gpu, monkeypatch, capsys, module, subject, command):
    monkeypatch.setitem(sys.modules, module, None)
    doctor.main()
    status, detail = findings(capsys.readouterr().out)[subject]
    assert status == "missing" and detail.endswith(command)


def test_a_gpu_that_cannot_be_used_is_a_failure(monkeypatch, capsys):
    def refuse(device):
        raise DeviceError("It is too old.")

    monkeypatch.setattr(doctor, "get_backend", refuse)
    assert doctor.main() == 1
    assert findings(capsys.readouterr().out)["GPU"] == ("FAILED", "It is too old.")


def test_a_wrong_result_is_a_failure():
    code = """
import itertools, sys
from amptutor import doctor
from amptutor.kernels.scalars import FUNCTIONS
FUNCTIONS["minimum"] = FUNCTIONS["minimum"]._replace(cuda="fmin{f}({0}, {1})")  # It drops NaN.
comparisons = doctor._comparisons
doctor._comparisons = lambda backend: itertools.islice(comparisons(backend), 2)
sys.exit(doctor.main())
"""
    child = cuda_on_cpu.run("-c", code)
    found = findings(child.stdout)
    assert child.returncode == 1 and "not a GPU" in found["GPU"][1], child.stderr
    assert found["arithmetic in float16"][0] == "FAILED"
    assert found["arithmetic in float16"][1].endswith("but NumPy gives nan")
    assert found["reductions in float16"] == ("ok", "agrees with NumPy")


@pytest.mark.slow
def test_a_sound_device_passes():
    child = cuda_on_cpu.run("-m", "amptutor", "doctor")
    found = findings(child.stdout)
    assert child.returncode == 0, child.stdout + child.stderr
    assert {status for status, _ in found.values()} == {"ok"}
    assert {"convolutions in bfloat16", "training in float16"} <= set(found)


@pytest.mark.slow
def test_wrong_tensor_cores_are_a_failure_although_results_are_right():
    child = cuda_on_cpu.run("--wrong-mma", "-m", "amptutor", "doctor")
    failed = {
        name: text for name, (status, text) in findings(child.stdout).items() if status != "ok"
    }
    assert child.returncode == 1
    assert list(failed) == ["products in float16", "products in bfloat16"]
    assert all("tensor cores" in text for text in failed.values())
