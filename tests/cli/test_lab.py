import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from amptutor.cli import main
from amptutor.cli.lab import HOW_TO, copy_missing, find_tutorials, split_arguments
from tests.browser.jupyterlab import OFFLINE_FLAGS, private_environment, running_server


@pytest.mark.parametrize(
    ("line", "folder", "options"),
    [
        ("", "amptutor-tutorials", ""),
        ("mine", "mine", ""),
        ("--port 9000", "amptutor-tutorials", "--port 9000"),
        ("mine --port 9000 --no-browser", "mine", "--port 9000 --no-browser"),
        ("--port 9000 mine", "mine", "--port 9000"),
        ("--port=9000 mine", "mine", "--port=9000"),
        ("--no-browser mine", "mine", "--no-browser"),
    ],
)
def test_the_folder_is_told_apart_from_jupyters_options(line, folder, options):
    assert split_arguments(line.split(), switches={"no-browser"}) == (folder, options.split())


def test_two_folders_are_refused():
    with pytest.raises(SystemExit, match="expected one folder, got my and folder"):
        split_arguments(["my", "folder"], switches=set())


def test_copying_adds_what_is_missing_and_keeps_edits(tmp_path):
    source, mine = tmp_path / ".installed", tmp_path / "new" / "mine"
    names = ["a.ipynb", "b.ipynb", "same.ipynb", "images/c.png"]
    for name in [*names, ".ipynb_checkpoints/a.ipynb", "__pycache__/d.pyc"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
        (source / name).chmod(0o444)
    assert copy_missing(source, mine) == []
    assert (mine / "a.ipynb").stat().st_mode & 0o200

    (mine / "a.ipynb").write_text("my notes")
    (mine / "b.ipynb").unlink()
    assert copy_missing(source, mine) == [Path("a.ipynb")]
    files = {p.relative_to(mine).as_posix(): p.read_text() for p in mine.rglob("*") if p.is_file()}
    assert files == {name: name for name in names} | {"a.ipynb": "my notes"}


def test_a_folder_that_cannot_be_made_gets_advice(tmp_path, capsys):
    (tmp_path / "file").write_text("kept")
    assert main(["lab", str(tmp_path / "file")]) == 1
    assert "Name a folder that you can write to" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "kept"


def test_lab_serves_the_tutorials_behind_a_token(tmp_path):
    folder = tmp_path / "my tutorials"
    command = [sys.executable, "-m", "amptutor", "lab", *OFFLINE_FLAGS, str(folder)]
    command += ["--ServerApp.base_url", "/course/"]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with running_server(
        command, home=tmp_path, environment=private_environment(tmp_path)
    ) as server:
        url, token = server["url"], server["token"]
        assert url.startswith("http://127.0.0.1:") and url.endswith("/course/")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(f"{url}api/contents/{HOW_TO}")
        assert json.load(fetch(f"{url}api/contents/{HOW_TO}?token={token}"))["type"] == "notebook"
        assert f"/course/lab/tree/{HOW_TO}" in fetch(f"{url}?token={token}").url
    assert (folder / HOW_TO).read_bytes() == (find_tutorials() / HOW_TO).read_bytes()
