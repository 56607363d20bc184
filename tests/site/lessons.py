"""A notebook and its latest run, as a Markdown page with its pictures and widgets beside it."""

import base64
import html
import re
import shutil

import nbformat

from tests.site import runs
from tests.tutorials.rebuild import _without_paths

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_EXERCISE_NOTE = "Checking an answer needs Python. The notebook does it when you run this cell."
_LONGEST_OPEN_SETUP = 15  # In lines.


def fenced(kind, text, fence="`"):
    fence *= max([3, *(len(run) + 1 for run in re.findall(f"{fence}+", text))])
    return f"{fence}{kind}\n{text.rstrip()}\n{fence}"


def raw(markup):
    return fenced("{raw} html", markup)


def frame(source, title):
    """A saved widget. In a frame, its styles and the theme's cannot reach each other."""
    return raw(f'<iframe class="widget" src="{source}" title="{html.escape(title)}"></iframe>')


class LessonPage:
    """`folder` is copied into the site beside the page, and gets the files that it shows."""

    def __init__(self, path, folder):
        self.path, self.folder, self.file_count = path, folder, 0
        self.outputs, self.widgets = runs.outputs_of(path)

    def markdown(self):
        (self.folder / self.path.stem).mkdir(parents=True)
        shutil.copy(self.path, self.folder)
        outputs, parts = iter(self.outputs), []
        for cell in nbformat.read(self.path, as_version=4).cells:
            is_code = cell.cell_type == "code"
            parts += self._code(cell, next(outputs)) if is_code else [_prose(cell.source)]
        title, _, rest = "\n\n".join(parts).partition("\n")
        offer = (
            f'<p class="notebook"><a href="{self.path.name}" download>Download the notebook</a> '
            '<a href="../README.html">How to run it</a></p>'
        )
        return f"{title}\n\n{raw(offer)}\n{rest}\n"

    def _code(self, cell, outputs):
        tags = cell.metadata.get("tags", [])
        if "install-amptutor" in tags:
            return []
        code = fenced("python", cell.source)
        if "exercise" in tags:
            return [code, raw(f'<p class="needs-python">{_EXERCISE_NOTE}</p>')]
        shown = list(filter(None, map(self._output, outputs)))
        if "setup" in tags and len(cell.source.splitlines()) > _LONGEST_OPEN_SETUP:
            summary = "Imports, and the code for this output" if shown else "Imports and helpers"
            code = f"<details><summary>{summary}</summary>\n\n{code}\n\n</details>"
        return shown if cell.source.startswith("SourceFile(") else [code, *shown]

    def _output(self, output):
        data = output.get("data", {"text/plain": output.get("text", "")})
        widget = re.search(r'class="amp-saved-(\w+)"', data.get("text/html", ""))
        if widget and widget[1] in self.widgets:
            source = self._file("html", self.widgets[widget[1]].read_bytes())
            return frame(source, re.search(r"<title>(\w+)", self.widgets[widget[1]].read_text())[1])
        if _WIDGET_VIEW in data and data[_WIDGET_VIEW]["model_id"] in self.widgets:
            return None  # The second of a widget's two outputs.
        if "text/html" in data:
            return raw(f'<div class="output">{_without_paths(data["text/html"])}</div>')
        if "text/markdown" in data:
            return data["text/markdown"]
        if "image/png" in data:
            source = self._file("png", base64.b64decode(data["image/png"]))
            width = output["metadata"].get("image/png", {}).get("width")
            size = f' width="{width}"' if width else ""
            image = f'<img class="chart" src="{source}"{size} alt="What the code above plots">'
            return raw(f'<div class="output"><a href="{source}">{image}</a></div>')
        text = _without_paths(data.get("text/plain", "")).rstrip()
        kind = "columns" if re.search(r"\S {2,}\S", text) else "sentences"  # Only these may wrap.
        return text and raw(f'<pre class="output {kind}">{html.escape(text)}</pre>')

    def _file(self, suffix, content):
        self.file_count += 1
        name = f"{self.path.stem}/{self.file_count}.{suffix}"
        (self.folder / name).write_bytes(content)
        return name


def _prose(text):
    return re.sub(r"(\A|\n\n)(?=\*\*Predict\.\*\*)", r"\1{.predict}\n", text)
