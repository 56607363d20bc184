"""Rebuilds the tutorials' stored outputs: `make notebooks`, or `make notebooks ARGS="03 04"`.

A reader with no kernel sees only these, and the repository keeps every version of them. So they
are made small and free of whatever differs between two runs, and a file that would not change is
left alone.
"""

import base64
import contextlib
import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from tests.site.runs import keeping

ROOT = Path(__file__).resolve().parents[2]
TUTORIALS = ROOT / "tutorials"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# It starts only where a word does, or the search would be quadratic in an embedded picture.
_CELL_FILE = re.compile(r"(?<![^\s\"'>(])[^\s\"'>(]*ipykernel_\d+[/\\]\d+\.py")


def find_notebooks(*prefixes):
    """All tutorials, or those whose names start with one of `prefixes`."""
    paths = sorted(TUTORIALS.glob("*.ipynb"))
    names = tuple(Path(prefix).name for prefix in prefixes)
    for name in names:
        if not any(path.name.startswith(name) for path in paths):
            known = ", ".join(path.stem for path in paths)
            raise SystemExit(f"No tutorial's name starts with {name!r}. There are: {known}")
    return [path for path in paths if not names or path.name.startswith(names)]


def execute(path):
    """The notebook with fresh outputs, from a real kernel on the CPU. Raises if a cell does."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder, keeping(path, notebook), _unpaced(notebook):
        client = NotebookClient(
            notebook,
            kernel_name="python3",
            timeout=600,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        )
        settings = {
            "CUDA_VISIBLE_DEVICES": "",
            "IPYTHONDIR": folder,
            "OMP_NUM_THREADS": "1",  # BLAS sums in another order on more threads.
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": str(ROOT),
        }
        client.execute(cwd=folder, env=os.environ | settings)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
        for output in cell.get("outputs", []):
            _tidy(output)
    return notebook


@contextlib.contextmanager
def _unpaced(notebook):
    """A lesson slows its training down for the reader, and here nobody watches."""
    sources = [cell.source for cell in notebook.cells]
    for cell in notebook.cells:
        cell.source = re.sub(r"(?m)^(STEPS_PER_SECOND = )\d+$", r"\1None", cell.source)
    yield
    for cell, source in zip(notebook.cells, sources, strict=True):
        cell.source = source


def _tidy(output):
    if "text" in output:
        output.text = _without_paths(output.text)
    data = output.get("data", {})
    # A view of a widget whose kernel is gone shows an error, where the PNG would show the widget.
    data.pop(_WIDGET_VIEW, None)
    if "image/png" in data:
        data["image/png"] = _with_palette(data["image/png"])
        for other_picture in ("image/svg+xml", "text/html"):
            data.pop(other_picture, None)
            output.metadata.pop(other_picture, None)
    for kind, content in data.items():
        if kind != "image/png" and isinstance(content, str):
            data[kind] = _without_paths(content)


def _without_paths(text):
    text = _CELL_FILE.sub("cell", text).replace(f"{ROOT}{os.sep}", "")
    text = re.sub(r"[\w./\\:-]*site-packages[/\\]", "", text)
    return re.sub(r" at 0x[0-9a-f]{6,}", "", text)


def _with_palette(encoded):
    """Charts have few colors, and take a third of the bytes as a palette image."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGBA")
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    buffer = io.BytesIO()
    reduced = opaque.quantize(colors=256, method=Image.Quantize.MAXCOVERAGE)
    reduced.save(buffer, format="png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode("ascii")


def main(prefixes):
    for path in find_notebooks(*prefixes):
        start = time.perf_counter()
        content = (nbformat.writes(execute(path)) + "\n").encode()
        changed = content != path.read_bytes()
        if changed:
            path.write_bytes(content)
        outcome = "rebuilt" if changed else "unchanged"
        seconds = time.perf_counter() - start
        print(f"{path.name}: {outcome}, {len(content) // 1000} KB, {seconds:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
