import csv
import itertools
import re
from xml.etree import ElementTree

import pytest

import amptutor as flow
from amptutor.cli import main
from amptutor.cli.demo import DEMOS


def demo(capsys, folder, *options):
    """Run the demo, and return the accuracy that it printed and the rows that it wrote."""
    assert main(["demo", "--device", "cpu", "--out", str(folder), *options]) == 0
    accuracy = re.search(r"(?s) on cpu\n.*Test accuracy: ([\d.]+)%", capsys.readouterr().out)
    with (folder / "steps.csv").open(newline="") as file:
        return float(accuracy[1]), list(csv.DictReader(file))


def labels(path):
    return " ".join(ElementTree.parse(path).getroot().itertext())


def test_the_default_demo_learns_and_shows_the_scaler_at_work(tmp_path, capsys):
    folder = tmp_path / "new" / "folder"
    accuracy, rows = demo(capsys, folder)
    assert accuracy > 95
    assert len(rows) == 1000
    scales = [float(row["loss_scale"]) for row in rows]
    assert scales[:4] == [2.0**24, 2.0**23, 2.0**22, 2.0**21]
    later = list(itertools.pairwise(scales[100:]))
    assert sum(b > a for a, b in later) >= 3 and sum(b < a for a, b in later) >= 3
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "cross_entropy" in labels(folder / "graph.svg")


def test_each_dtype_computes_in_its_own_precision(tmp_path, capsys):
    losses = {}
    for dtype in ("float32", "float16", "bfloat16"):
        _, rows = demo(capsys, tmp_path, "--dtype", dtype, "--steps", "1")
        assert len(rows) == 1
        assert float(rows[0]["loss_scale"]) == (2.0**24 if dtype == "float16" else 1)
        losses[dtype] = float(rows[0]["loss"])
    half, brain = (abs(losses[dtype] - losses["float32"]) for dtype in ("float16", "bfloat16"))
    assert 0 < half < brain < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in DEMOS if name != "mlp"])
def test_each_model_learns(model, tmp_path, capsys):
    accuracy, rows = demo(capsys, tmp_path, "--model", model)
    assert accuracy > 90
    assert len(rows) == DEMOS[model].steps


def test_a_run_that_ends_while_calibrating_says_so(tmp_path, capsys):
    assert main(["demo", "--steps", "2", "--out", str(tmp_path)]) == 0
    assert "Nothing was learned" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "1 or more, got '0'"),
        ("--steps 1e3", "1 or more, got '1e3'"),
        ("--dtype float8", "invalid choice"),
        ("--model vgg", "mlp"),
    ],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *options.split()])
    assert message in capsys.readouterr().err


def test_a_bad_folder_is_found_before_training(tmp_path, capsys):
    (tmp_path / "file").write_text("kept")
    assert main(["demo", "--out", str(tmp_path / "file")]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Name another folder with --out" in printed.err


def test_a_home_folder_that_does_not_exist_is_one_line(capsys):
    assert main(["demo", "--steps", "1", "--out", "~nosuchuser/x"]) == 1
    assert "no home folder for ~nosuchuser" in capsys.readouterr().err


def test_asking_for_cuda_never_gives_the_cpu(tmp_path, capsys):
    status = main(["demo", "--device", "cuda", "--steps", "1", "--out", str(tmp_path)])
    printed = capsys.readouterr()
    if flow.cuda.is_available():
        assert status == 0 and "on cuda" in printed.out
    else:
        assert (status, printed.out) == (1, "")
        assert re.match(r"amptutor: .*(CuPy|driver|GPU)", printed.err)
