import csv
import os
import signal
import subprocess
import sys

import pytest

from amptutor.cli import main
from tests.browser.jupyterlab import ROOT

SCRIPT = """
import os, signal, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from sizes import WIDTH

print(sys.argv[1:], __name__, torch.get_num_threads())
os.chdir("..")
model = torch.nn.ModuleDict({{"<b>": torch.nn.Linear(WIDTH, 1)}})
model.forward = lambda x: model["<b>"](x)
optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", init_scale=8)
for step in range(4):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.full((2, WIDTH), 1e5 if step == 2 else 1.0)).float().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
{ending}
"""


def write_script(folder, ending):
    (folder / "sizes.py").write_text("WIDTH = 4")
    (folder / "train.py").write_text(SCRIPT.format(ending=ending))


def assert_written(folder):
    with open(folder / "steps.csv") as file:
        assert [row["skipped"] for row in csv.DictReader(file)] == ["0", "0", "1", "0"]
    page = (folder / "report.html").read_text()
    assert "data:image/png" in page and "forward_overflow" in page and "Step 2." in page
    assert "&#x27;&lt;b&gt;&#x27;" in page and "<script" not in page and 'src="http' not in page
    return page


@pytest.mark.filterwarnings("ignore:Step 2")
@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        pytest.param("", 0, "1 alert.", marks=pytest.mark.slow),
        pytest.param("sys.exit(7)", 7, "1 alert.", marks=pytest.mark.slow),
        pytest.param("sys.exit('No data.')", 1, "No data.\n", marks=pytest.mark.slow),
        pytest.param("raise KeyboardInterrupt", 130, "KeyboardInterrupt", marks=pytest.mark.slow),
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{script}", line 19'),
    ],
)
def test_however_the_script_ends(ending, status, words, tmp_path, monkeypatch, capsys):
    write_script(tmp_path, ending)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delitem(sys.modules, "sizes", raising=False)
    assert main(["watch", "--out", "out", "train.py", "--out", "-h", "--", "x"]) == status
    output = capsys.readouterr()
    assert (
        output.out.startswith("['--out', '-h', '--', 'x'] __main__") and output.out.count("\n") == 1
    )
    assert words.format(script=tmp_path / "train.py") in output.err
    assert "amptutor: Step 2: The loss is" in output.err  # although such warnings are ignored
    assert_written(tmp_path / "out")


@pytest.mark.slow
def test_a_process_that_is_terminated_and_sets_its_threads_first(tmp_path):
    write_script(tmp_path, "signal.raise_signal(signal.SIGTERM)")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    environment.pop("MKL_NUM_THREADS", None)
    command = [sys.executable, "-m", "amptutor", "watch", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, "[] __main__ 1\n"), done.stderr
    assert "amptutor: Step 2: The loss is" in done.stderr
    assert "exited with status 143" in assert_written(tmp_path / "amptutor-watch")


def test_a_script_that_trains_nothing_or_does_not_parse(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for text, status in [("pass", 0), ("for", 1)]:
        (tmp_path / "idle.py").write_text(text)
        assert main(["watch", "idle.py"]) == status
        assert "No optimizer stepped" in (tmp_path / "amptutor-watch" / "report.html").read_text()
    assert "SyntaxError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs a script"),
        (["python", "a.py"], "no file"),
        (["--every", "0", __file__], "--every"),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    assert main(["watch", *arguments]) == 2
    assert words in capsys.readouterr().err


LONG_SCRIPT = """
import torch

model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD([model.weight], lr=0.5)
for step in range(60):
    if step == 40:
        optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)], "lr": 0.25})
    model.zero_grad()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""


@pytest.mark.filterwarnings("ignore:The run has passed")
def test_the_csv_of_a_thinned_run_has_every_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("amptutor.pytorch.watching.thinning.MOST_ROWS", 16)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "train.py").write_text(LONG_SCRIPT)
    assert main(["watch", "--out", str(tmp_path / "out"), str(tmp_path / "train.py")]) == 0
    with open(tmp_path / "out" / "steps.csv") as file:
        rows = [(row["step"], row["lr_0"], row["lr_1"]) for row in csv.DictReader(file)]
    assert rows == [(str(step), "0.5", "nan" if step < 40 else "0.25") for step in range(60)]
    assert sorted(os.listdir(tmp_path / "out")) == ["report.html", "steps.csv"]
    assert "60 steps" in capsys.readouterr().err
    assert "60 steps, 0 skipped" in (tmp_path / "out" / "report.html").read_text()
