"""One number in float32, bfloat16 and float16, with bits that can be flipped."""

import numbers
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import anywidget
import traitlets

from amptutor.formats.floats import Float, roundings
from amptutor.formats.number_text import Number, nearest_float, parse_number
from amptutor.viz import floats as view
from amptutor.viz.figures import display_width, to_png
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.saving.replies import Request, Saved, record

_EXAMPLES = {
    "0.1": "No binary format holds a tenth",
    "1 - 1e-4": "A small update to a weight of 1",
    "257": "bfloat16 holds the integers up to 256",
    "2049": "float16 holds the integers up to 2048",
    "65504": "The largest float16",
    "65520": "The first number that overflows float16",
    "2^-24": "The smallest float16",
    "1e-8": "A small gradient",
}


class FloatExplorer(StaticPicture, anywidget.AnyWidget):
    """The bits of a number in each format, how it was rounded, and its neighbors.

    `value` is a number, or text with plain arithmetic such as "1/3" or "2^-24".
    """

    _esm = script("dom.js", "controls.js", "floats.js")
    _css = stylesheet("controls.css", "floats.css")

    _examples = traitlets.List(list(_EXAMPLES.items())).tag(sync=True)
    _frame = traitlets.Dict().tag(sync=True)

    def __init__(self, value: float | str = 0.1) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        text, number = _read(value)
        super().__init__()
        self._show(text, number)
        self.on_msg(self._on_message)

    @property
    def value(self) -> float:
        """The number that is shown, before any rounding."""
        return nearest_float(self._roundings[0].wanted)

    @value.setter
    def value(self, value: float | str) -> None:
        self._show(*_read(value))
        self._refresh_picture()

    def _show(self, text: str, number: Number, pattern: Float | None = None) -> None:
        self._text, self._roundings = text, roundings(number, pattern)
        formats = [
            asdict(view.describe(rounding))
            | {"canStep": [rounding.stored.neighbor(way) is not None for way in (-1, 1)]}
            for rounding in self._roundings
        ]
        self._frame = {"text": text, "error": "", "formats": formats, "colors": view.FIELD_COLORS}

    def _on_message(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        if "text" in message:
            try:
                self._show(message["text"], parse_number(message["text"]))
            except ValueError as error:
                self._frame = self._frame | {"text": message["text"], "error": str(error)}
            return
        stored = self._roundings[message["format"]].stored
        pattern = (
            stored.flipped(message["flip"])
            if "flip" in message
            else stored.neighbor(message["step"])
        )
        if pattern is not None:
            self._show(*_read(pattern.value), pattern)

    def _picture(self) -> bytes:
        figure = view.plot_floats(self._text, self._roundings)
        self._picture_width = display_width(figure)
        return to_png(figure)

    def _picture_text(self) -> str:
        described = map(view.describe, self._roundings)
        return f"{self._text} is " + ", ".join(f"{d.stored} in {d.name}" for d in described)

    def _saved(self) -> Saved:
        def requests() -> Iterator[Request]:
            for text in _EXAMPLES:
                yield Request("send", {"text": text}, is_absolute=True)
            for number, row in enumerate(self._frame["formats"]):
                bits = range(len("".join(row["fields"].values())))
                for wish in [{"step": -1}, {"step": 1}, *({"flip": bit} for bit in bits)]:
                    yield Request("send", {"format": number} | wish)

        limit = "Pick an example, and change one bit of it. Any other number needs Python."
        return Saved(limit, replies=record(self, requests))


def _read(value: object) -> tuple[str, Number]:
    if isinstance(value, str):
        return value, parse_number(value)
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"value must be one number, or text such as '1/3', but got {value!r}.")
    if isinstance(value, int):
        return _read(str(value))
    number = float(value)  # type: ignore[arg-type]
    return repr(number).removesuffix(".0"), number
