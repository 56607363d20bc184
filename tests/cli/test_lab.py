import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import nbformat
import pytest

from amptutor.cli import main
from amptutor.cli.lab import HOW_TO, find_tutorials, split_arguments
from amptutor.cli.tutorial_copies import refresh_copies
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
    assert refresh_copies(source, mine) == ([], [], [])
    assert (mine / "a.ipynb").stat().st_mode & 0o200

    (mine / "a.ipynb").write_text("my notes")
    (mine / "b.ipynb").unlink()
    assert refresh_copies(source, mine) == ([], [Path("a.ipynb")], [])
    files = {p.relative_to(mine).as_posix(): p.read_text() for p in mine.rglob("*") if p.is_file()}
    del files[".amptutor-tutorials.json"]
    assert files == {name: name for name in names} | {"a.ipynb": "my notes"}


def write_notebook(path, *sources, was_run=False):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    notebook = nbformat.v4.new_notebook(cells=cells)
    if was_run:
        cells[0].update(execution_count=7, outputs=[nbformat.v4.new_output("stream", text="1")])
        notebook.cells.append(nbformat.v4.new_code_cell(""))
        notebook.metadata.language_info = {"name": "python", "version": "3.99"}
    path.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, path)


def test_a_new_version_replaces_all_but_edited_copies(tmp_path):
    source, mine = tmp_path / "source", tmp_path / "mine"
    edited, run, untouched = paths = [Path(f"{n}.ipynb") for n in ("edited", "run", "untouched")]
    for path in paths:
        write_notebook(source / path, "old\nlesson")
    refresh_copies(source, mine)
    write_notebook(mine / edited, "old\nlesson", "my_answer = 1")
    write_notebook(mine / run, "old\nlesson", was_run=True)
    assert refresh_copies(source, mine) == ([], [edited], [])
    assert nbformat.read(mine / run, as_version=4).cells[0].execution_count == 7

    for version in ("new", "newer"):
        for path in paths:
            write_notebook(source / path, version)
        assert refresh_copies(source, mine) == ([run, untouched], [], [edited])
        assert (mine / run).read_bytes() == (source / run).read_bytes()
    assert "my_answer" in (mine / edited).read_text()

    (mine / ".amptutor-tutorials.json").write_text("[damaged")
    write_notebook(source / run, "newest")
    assert refresh_copies(source, mine) == ([], [], [edited, run])


def test_a_copy_from_the_first_release_is_known_without_a_record(tmp_path):
    index = Path("00_index.ipynb")
    write_notebook(tmp_path / "source" / index, "new")
    (tmp_path / index).write_bytes((Path(__file__).parent / "first_index.ipynb").read_bytes())
    assert refresh_copies(tmp_path / "source", tmp_path).updated == [index]


def test_an_unknown_users_home_gets_advice(capsys):
    assert main(["lab", "~no-such-user/course"]) == 1
    assert "Give its full path" in capsys.readouterr().err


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
