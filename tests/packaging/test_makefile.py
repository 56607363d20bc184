"""What the make targets would install, read from a dry run with a made-up nvidia-smi."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs `make`")


def extras_installed_by(target, tmp_path, *, nvidia_smi):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    program.chmod(0o755)
    command = ["make", "--dry-run", target, f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}"]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    plan = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return re.findall(r'--editable "\.\[?([\w-]*)\]?"', plan)


@pytest.mark.parametrize(
    ("nvidia_smi", "lab", "test"),
    [
        ("exit 127", "", "test-cuda"),
        ("echo 'NVIDIA-SMI has failed. Make sure that the driver runs.'; exit 9", "", "test-cuda"),
        ("echo 470.256.02", "", "test-cuda"),
        ("echo 550.54.15; echo 550.54.15", "cuda12", "test-cuda12"),
        ("echo 580.65.06", "cuda13", "test-cuda"),
    ],
)
def test_the_driver_chooses_the_cuda_extra(tmp_path, nvidia_smi, lab, test):
    assert extras_installed_by("lab", tmp_path, nvidia_smi=nvidia_smi) == [lab]
    assert extras_installed_by("test", tmp_path, nvidia_smi=nvidia_smi) == ["test", test]
    assert {lab, test} - {""} <= set(PROJECT["optional-dependencies"])


def test_learners_do_not_get_pytorch():
    extras = PROJECT["optional-dependencies"]
    requirements = PROJECT["dependencies"] + extras["cuda12"] + extras["cuda13"]
    assert not [line for line in requirements if line.startswith(("torch", "amptutor"))]
