"""What all widgets share: their script and style files, and two forms that need no kernel.

One is the HTML file that `save` writes; see `saving/replies.py`. The other is a picture.
A saved notebook cannot hold a live widget, and JupyterLab shows an error for one whose kernel is
gone, whatever else the output has. So a widget is displayed as two outputs: its picture, and the
live view. A style sheet in the first shows whichever of the two is of use.

    class Meter(StaticPicture, anywidget.AnyWidget):
        _esm = script("meter.js")
        _css = stylesheet("meter.css")

        def _picture(self) -> bytes:
            return to_png(...)

Put `StaticPicture` on the outermost widget, and the class `amp` on a child of anywidget's `el`
(or, with `add_class`, on an ipywidgets box), which brings in the colors of `viz.theme`.
"""

import base64
import html
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.display import DisplayHandle, display

from amptutor.support.files import replacing
from amptutor.viz.theme import css_variables
from amptutor.widgets.saving.page import page
from amptutor.widgets.saving.replies import Saved
from amptutor.widgets.static_files import read

_Bundle = tuple[dict[str, Any], dict[str, Any]]  # An output's data, and its metadata.

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# Where styles are not trusted, as on GitHub, the picture is followed by the live view's plain text.
# In JupyterLab, a widget's output is a panel, which has no element in it if the model is gone.
_SAVED_VIEW = """\
<div class="amp-saved-{id}">{picture}
<p class="amp-rerun" style="display: none">{invitation}</p>
<style>
:root:has(.amp-live-{id}:not({dead})) :is(.amp-saved-{id}, {saved}) {{ display: none; }}
{saved} + {widget}:not(:has(> .lm-Panel > :not({dead}))) {{ display: none; }}
{saved}:has(+ * > .lm-Panel) .amp-rerun {{ display: block !important; font-style: italic; }}
</style></div>"""


def script(*names: str) -> str:
    """Files of `static/`, joined into one JavaScript module: a widget cannot import a file."""
    before, export, after = read(*names).partition("\nexport default ")
    return f"{before}\nconst ownExport = {after}\n{read('host.js')}" if export else before


def stylesheet(*names: str) -> str:
    """The theme's colors and the shared styles, followed by these files of `static/`."""
    return css_variables() + read("shared.css", *names)


class StaticPicture:
    """A mix-in that puts a PNG beside the live view. List it before the widget's base class."""

    model_id: str
    add_class: Callable[[str], object]
    _picture_width: int | None = None  # In CSS pixels; None shows one image pixel on each.
    _displays: tuple[DisplayHandle, ...] = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the widget as one .html file, which any browser opens with no Python."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError(
                f"A widget is saved as a web page, so the file's name must end in .html, "
                f"but got {os.fspath(path)!r}."
            )
        with replacing(path) as temporary:
            temporary.write_bytes(page(self, self._saved(), text=self._picture_text()).encode())

    def _saved(self) -> Saved:
        """What the saved file needs in the kernel's place."""
        return Saved()

    def _picture(self) -> bytes | None:
        """The widget's present state as a PNG, or None while there is nothing to show."""
        raise NotImplementedError

    def _picture_text(self) -> str:
        """What a reader sees who has neither widgets nor pictures."""
        return f"{type(self).__name__} (run this cell in JupyterLab to see it live)"

    def _refresh_picture(self) -> None:
        """Bring the PNG up to date wherever the widget is displayed.

        Drawing it takes a while, so call this when work ends, and not on each click.
        """
        if self._displays:
            data, metadata = self._saved_view()
            for handle in self._displays:
                handle.update(data, raw=True, metadata=metadata)

    def _repr_mimebundle_(self, **options: Any) -> _Bundle:
        """Both views in one, for a caller that takes a single output."""
        (live, metadata), (picture, sizes) = self._live_view(), self._picture_view()
        return live | picture, metadata | sizes

    def _ipython_display_(self) -> None:
        if not self._displays:
            self._page_id = self.model_id  # A closed widget has no model, and keeps its picture.
            self.add_class(f"amp-live-{self._page_id}")
        # A cell's value has no display id, and only an output with one can be updated later.
        handle = DisplayHandle()
        data, metadata = self._saved_view()
        handle.display(data, raw=True, metadata=metadata)
        self._displays = (*self._displays, handle)
        data, metadata = self._live_view()
        display(data, raw=True, metadata=metadata)

    def _invitation(self) -> str:
        return f"Run this cell, and those above it, to use the live {type(self).__name__}."

    def _live_view(self) -> _Bundle:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        # In Colab, anywidget's own bundle carries metadata without which nothing is rendered.
        inherited = getattr(super(), "_repr_mimebundle_", lambda: None)()
        metadata = dict(inherited[1]) if isinstance(inherited, tuple) else {}
        return {"text/plain": self._invitation(), _WIDGET_VIEW: view}, metadata

    def _picture_view(self) -> _Bundle:
        data, png = {"text/plain": self._picture_text()}, self._picture()
        if png is None:
            return data, {}
        data["image/png"] = base64.b64encode(png).decode("ascii")
        return data, {"image/png": {"width": self._picture_width}} if self._picture_width else {}

    def _saved_view(self) -> _Bundle:
        """The picture, also as HTML that steps aside while the widget is live."""
        data, metadata = self._picture_view()
        text = html.escape(data["text/plain"])
        picture = f"<pre>{text}</pre>"
        if "image/png" in data:
            width = f' width="{self._picture_width}"' if self._picture_width else ""
            picture = f'<img src="data:image/png;base64,{data["image/png"]}" alt="{text}"{width}>'
        data["text/html"] = _SAVED_VIEW.format(
            id=self._page_id,
            picture=picture,
            invitation=html.escape(self._invitation()),
            dead=".jupyter-widgets-disconnected",
            saved=f".jp-OutputArea-child:has(> * > .amp-saved-{self._page_id})",
            widget=".jp-OutputArea-child:has(> .lm-Panel)",
        )
        return data, metadata
