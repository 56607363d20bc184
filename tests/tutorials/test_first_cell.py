"""The cell that installs amptutor, in a real kernel whose environment lacks it."""

import functools
import http.server
import os
import site
import subprocess
import threading
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.tutorials.first_cell import SOURCE, TAG
from tests.tutorials.running import code_of, tags
from tests.tutorials.test_notebooks import each_lesson

WHEEL = "amptutor-0.1.0-py3-none-any.whl"


@each_lesson
def test_each_lesson_starts_with_it(path):
    first = code_of(path)[0]
    assert (first.source, tags(first), first.outputs) == (SOURCE, [TAG], [])


def test_it_does_nothing_where_amptutor_is_there(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_wheel(tmp_path)
    exec(SOURCE, {"get_ipython": lambda: pytest.fail("It called pip.")})
    assert capsys.readouterr() == ("", "")


def write_wheel(folder):
    """Like ours in that an extra would bring CuPy. With no index, asking for that would fail."""
    info = "amptutor-0.1.0.dist-info"
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("amptutor/__init__.py", "installed = True")
        wheel.writestr(
            f"{info}/METADATA",
            "Metadata-Version: 2.1\nName: amptutor\nVersion: 0.1.0\nProvides-Extra: cuda12\n"
            "Requires-Dist: cupy-cuda12x; extra == 'cuda12'\n",
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def run_on_a_new_machine(tmp_path):
    """Runs cells in `tmp_path / "content"`, and gives each one's text."""
    venv.create(tmp_path / "venv")
    python = str(tmp_path / "venv/bin/python")
    find = "import site; print(site.getsitepackages()[0])"
    packages = Path(subprocess.check_output([python, "-c", find], text=True).strip())
    # It borrows our pip and our kernel, and all else but amptutor.
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "amptutor" not in entry.name and entry.suffix not in (".pth", ".dist-info"):
            (packages / entry.name).symlink_to(entry)
    (tmp_path / "content").mkdir()

    def run(*sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
        manager = KernelManager(kernel_name="python3")
        manager.kernel_spec.argv[0] = python
        settings = {"PIP_NO_INDEX": "1", "PYTHONPATH": "", "IPYTHONDIR": str(tmp_path)}
        NotebookClient(notebook, km=manager, allow_errors=True).execute(
            cwd=tmp_path / "content", env=os.environ | settings, cleanup_kc=True
        )
        return [
            "".join(output.get("text") or output.ename for output in cell.outputs)
            for cell in notebook.cells
        ]

    return run


IMPORT = "import amptutor; print(amptutor.installed)"


@pytest.mark.slow
def test_it_asks_for_a_wheel_and_installs_an_uploaded_one_once(run_on_a_new_machine, tmp_path):
    (tmp_path / "content/amptutor").mkdir()  # A clone of the repository.
    write_wheel(tmp_path)
    upload = f"import shutil; _ = shutil.copy('../{WHEEL}', '.')"
    asked, _, _, again, imported = run_on_a_new_machine(SOURCE, upload, SOURCE, SOURCE, IMPORT)
    assert "Upload amptutor's wheel" in asked and "Traceback" not in asked
    assert (again, imported) == ("", "True\n")


@pytest.mark.slow
def test_it_installs_from_a_url_and_never_by_name(run_on_a_new_machine, tmp_path):
    write_wheel(tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = ["amptutor", f"http://127.0.0.1:{server.server_port}/{WHEEL}"]
        cells = [SOURCE.replace('WHEEL_URL = ""', f"WHEEL_URL = {url!r}") for url in urls]
        by_name, _, imported = run_on_a_new_machine(*cells, IMPORT)
        server.shutdown()
    assert "pip could not install amptutor" in by_name and "from versions" not in by_name
    assert imported == "True\n"
