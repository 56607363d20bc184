"""What all widgets share: their script and style files, and a picture for readers with no kernel.

A saved notebook cannot hold a live widget, so a widget is displayed as two things at once: the
live view, which JupyterLab prefers, and a PNG, which GitHub and other static viewers fall back on.

    class Meter(StaticPicture, anywidget.AnyWidget):
        _esm = script("meter.js")
        _css = stylesheet("meter.css")

        def _picture(self) -> bytes:
            return to_png(...)

Put `StaticPicture` on the outermost widget, and the class `amp` on a child of anywidget's `el`
(or, with `add_class`, on an ipywidgets box), which brings in the colors of `viz.theme`.
"""

import base64
from importlib import resources
from typing import Any

from IPython.display import DisplayHandle

from amptutor.viz.theme import css_variables

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def script(*names: str) -> str:
    """Files of `static/`, joined into one JavaScript module: a widget cannot import a file."""
    folder = resources.files("amptutor.widgets") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def stylesheet(*names: str) -> str:
    """The theme's colors and the shared styles, followed by these files of `static/`."""
    return css_variables() + script("shared.css", *names)


class StaticPicture:
    """A mix-in that puts a PNG beside the live view. List it before the widget's base class."""

    model_id: str
    _picture_width: int | None = None  # In CSS pixels; None shows one image pixel on each.
    _displays: tuple[DisplayHandle, ...] = ()

    def _picture(self) -> bytes | None:
        """The widget's present state as a PNG, or None while there is nothing to show."""
        raise NotImplementedError

    def _picture_text(self) -> str:
        """What a reader sees who has neither widgets nor pictures."""
        return f"{type(self).__name__} (run this cell in JupyterLab to see it live)"

    def _refresh_picture(self) -> None:
        """Bring the PNG up to date wherever the widget is displayed.

        JupyterLab builds the live view anew when this happens, so call it when work ends, not on
        each click, and keep what the view must not forget in synchronized traits.
        """
        if self._displays:
            data, metadata = self._repr_mimebundle_()
            for handle in self._displays:
                handle.update(data, raw=True, metadata=metadata)

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data: dict[str, Any] = {
            "text/plain": self._picture_text(),
            _WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.model_id},
        }
        # In Colab, anywidget's own bundle carries metadata without which nothing is rendered.
        inherited = getattr(super(), "_repr_mimebundle_", lambda: None)()
        metadata = dict(inherited[1]) if isinstance(inherited, tuple) else {}
        png = self._picture()
        if png is not None:
            data["image/png"] = base64.b64encode(png).decode("ascii")
            if self._picture_width is not None:
                metadata["image/png"] = {"width": self._picture_width}
        return data, metadata

    def _ipython_display_(self) -> None:
        # A cell's value has no display id, and only an output with one can be updated later.
        handle = DisplayHandle()
        data, metadata = self._repr_mimebundle_()
        handle.display(data, raw=True, metadata=metadata)
        self._displays = (*self._displays, handle)
