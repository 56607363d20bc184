"""Keeps each notebook's latest run in build/runs/, so that the site need not run it again.

The site cannot use the stored outputs: they have neither the widgets nor the drawings as SVG.
"""

import contextlib
import functools
import gc
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[2]
RUNS = ROOT / "build" / "runs"


@functools.cache
def _package_digest():
    kinds = (".py", ".js", ".css")
    files = sorted(path for path in (ROOT / "amptutor").rglob("*") if path.suffix in kinds)
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _fingerprint(notebook):
    """All that the outputs depend on. A change to the prose needs no new run."""
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return hashlib.sha256(json.dumps([_package_digest(), code]).encode()).hexdigest()


def is_kept(path):
    run = RUNS / path.stem / "run.json"
    fingerprint = _fingerprint(nbformat.read(path, as_version=4))
    return run.is_file() and json.loads(run.read_text())["fingerprint"] == fingerprint


def outputs_of(path):
    """A list of outputs for each code cell, and the file of each widget by its model's id."""
    folder = RUNS / path.stem
    outputs = json.loads((folder / "run.json").read_text())["outputs"]
    return outputs, {file.stem: file for file in folder.glob("*.html")}


@contextlib.contextmanager
def keeping(path, notebook):
    """Execute `notebook` in this block. It gets one more cell meanwhile, to save its widgets."""
    fingerprint = _fingerprint(notebook)
    with tempfile.TemporaryDirectory() as folder:
        last = f"from {__name__} import save_widgets\nsave_widgets({folder!r})"
        notebook.cells.append(nbformat.v4.new_code_cell(last))
        yield
        notebook.cells.pop()
        outputs = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
        shutil.rmtree(RUNS / path.stem, ignore_errors=True)
        kept = shutil.copytree(folder, RUNS / path.stem)
        (kept / "run.json").write_text(json.dumps({"fingerprint": fingerprint, "outputs": outputs}))


def save_widgets(folder):
    """Runs in the notebook's kernel. Like its picture, a widget is saved as it ends up."""
    from amptutor.widgets.base import StaticPicture

    for widget in [each for each in gc.get_objects() if issubclass(type(each), StaticPicture)]:
        if widget._displays:
            widget.save(Path(folder, f"{widget._page_id}.html"))
