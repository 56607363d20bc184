import subprocess
import sys

import pytest

from amptutor import doctor
from amptutor.cli import main
from tests.browser.jupyterlab import ROOT


def test_with_no_command_it_lists_the_commands():
    output = subprocess.check_output([sys.executable, "-m", "amptutor"], cwd=ROOT, text=True)
    assert all(f"    {command} " in output for command in ("lab", "demo", "doctor"))


def test_help_on_lab_starts_no_server(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["lab", "--port", "9000", "--help"])
    assert "go to Jupyter" in " ".join(capsys.readouterr().out.split())


def test_the_doctors_verdict_is_the_exit_status(monkeypatch):
    monkeypatch.setattr(doctor, "main", lambda: 3)
    assert main(["doctor"]) == 3
