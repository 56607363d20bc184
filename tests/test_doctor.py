"""`amptutor doctor`, on a machine with no GPU and on the emulated GPU."""

import json
import re
import sys

import pytest

from amptutor import doctor
from amptutor.backends.cuda import discovery
from amptutor.cli import main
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
    monkeypatch.setattr(discovery, "installed_cupys", list)
    doctor.main()
    status, detail = findings(capsys.readouterr().out)[subject]
    assert status == "missing" and detail.endswith(command)


def test_a_gpu_that_cannot_be_used_is_a_failure(monkeypatch, capsys):
    def refuse(device):
        raise DeviceError("It is too old.")

    monkeypatch.setattr(doctor, "get_backend", refuse)
    assert doctor.main() == 1
    assert findings(capsys.readouterr().out)["GPU"] == ("FAILED", "It is too old.")


def test_the_full_run_accepts_nothing_without_a_gpu(no_gpu, tmp_path, capsys):
    assert main(["doctor", "--full", "--json", str(tmp_path / "report.json")]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["full"], report["finished"], report["passed"]) == (True, True, False)
    saved = {row["subject"]: (row["status"], row["detail"]) for row in report["checks"]}
    assert saved == findings(capsys.readouterr().out) and saved["GPU"][0] == "FAILED"


def test_a_bad_path_fails_before_any_check(tmp_path, capsys):
    assert main(["doctor", "--json", str(tmp_path / "absent" / "report.json")]) == 1
    output = capsys.readouterr()
    assert output.out == "" and "does not exist" in output.err


@pytest.mark.slow
def test_it_carries_on_after_an_exception_and_after_a_fault_that_lasts(tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text("""
import os, sys
from amptutor import doctor
from amptutor.cli import main
from amptutor.support.errors import DeviceError

def comparisons(backend):
    def fail(*arguments):
        raise DeviceError("an illegal address")
    def ruin():
        backend.synchronize = backend.download = fail
        fail()
    return [("bug", lambda: 1 / 0), ("fault", ruin), ("later", backend.synchronize),
            ("crash", lambda: os._exit(7))]

doctor._comparisons = comparisons
doctor._COMMAND = [sys.executable, "-m", "tests.cuda_on_cpu", __file__, "doctor"]
sys.exit(main(sys.argv[1:]))
""")
    child = cuda_on_cpu.run(script, "doctor")
    found = findings(child.stdout)
    assert child.returncode == 1 and "ZeroDivisionError" in found["bug"][1], child.stderr
    assert (found["fault"], found["later"][0]) == (("FAILED", "an illegal address"), "ok")
    assert found["the remaining checks"][1].endswith("status 7.")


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
