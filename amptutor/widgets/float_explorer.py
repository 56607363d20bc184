"""One number in several formats, with bits that can be flipped."""

import numbers
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import anywidget
import traitlets

from amptutor.formats.dtypes import DType
from amptutor.formats.floats import FORMATS, RECIPE_FORMATS, Float, roundings
from amptutor.formats.number_text import Number, nearest_float, parse_number
from amptutor.support.checks import check_choice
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
_NARROW_EXAMPLES = {
    "e5m2": {"57344": "The largest E5M2"},
    "e4m3": {"17": "E4M3 holds the integers up to 16", "500": "E4M3 ends at 448"},
    "e2m1": {"2.5": "E2M1 holds only 0, 0.5, 1, 1.5, 2, 3, 4 and 6"},
}
_FORMATS: dict[str, DType | str] = {str(each): each for each in (*FORMATS, *RECIPE_FORMATS)}


class FloatExplorer(StaticPicture, anywidget.AnyWidget):
    """The bits of a number in each format, how it was rounded, and its neighbors.

    `value` is a number, or text with plain arithmetic such as "1/3" or "2^-24". `formats` are
    those to show: by default "float32", "bfloat16" and "float16". The others are "tf32", "e5m2",
    "e4m3", "e2m1" and "e8m0".
    """

    _esm = script("dom.js", "controls.js", "floats.js")
    _css = stylesheet("controls.css", "floats.css")

    _frame = traitlets.Dict().tag(sync=True)

    def __init__(
        self, value: float | str = 0.1, *, formats: Iterable[DType | str] = FORMATS
    ) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        text, number = _read(value)
        chosen = _read_formats(formats)
        super().__init__()
        self._formats = chosen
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

    @property
    def formats(self) -> tuple[str, ...]:
        """The names of the formats that are shown."""
        return tuple(map(str, self._formats))

    @formats.setter
    def formats(self, formats: Iterable[DType | str]) -> None:
        self._show_formats(formats)
        self._refresh_picture()

    def _show_formats(self, formats: Iterable[DType | str]) -> None:
        self._formats = _read_formats(formats)
        self._show(self._text, self._roundings[0].wanted)

    def _show(self, text: str, number: Number, pattern: Float | None = None) -> None:
        self._text, self._roundings = text, roundings(number, pattern, self._formats)
        formats = [
            asdict(view.describe(rounding))
            | {"canStep": [rounding.stored.neighbor(way) is not None for way in (-1, 1)]}
            for rounding in self._roundings
        ]
        examples = dict(_EXAMPLES)
        for name in self.formats:
            examples |= _NARROW_EXAMPLES.get(name, {})
        self._frame = {
            "text": text,
            "error": "",
            "formats": formats,
            "colors": view.FIELD_COLORS,
            "examples": list(examples.items()),
            "choices": list(_FORMATS),
        }

    def _on_message(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        if "toggle" in message:
            if chosen := set(self.formats) ^ {message["toggle"]}:
                self._show_formats(name for name in _FORMATS if name in chosen)
            return
        if "text" in message:
            try:
                self._show(message["text"], parse_number(message["text"]))
            except ValueError as error:
                self._frame = self._frame | {"text": message["text"], "error": str(error)}
            return
        if message["format"] >= len(self._roundings):  # The row has gone since the click.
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
            for text, _ in self._frame["examples"]:
                yield Request("send", {"text": text}, is_absolute=True)
            for number, row in enumerate(self._frame["formats"]):
                bits = range(len("".join(row["fields"].values())))
                for wish in [{"step": -1}, {"step": 1}, *({"flip": bit} for bit in bits)]:
                    yield Request("send", {"format": number} | wish)

        limit = (
            "Pick an example, and change one bit of it. Any other number or format needs Python."
        )
        return Saved(limit, replies=record(self, requests))


def _read_formats(formats: Iterable[DType | str]) -> tuple[DType | str, ...]:
    listed = (
        list(formats)
        if isinstance(formats, Iterable) and not isinstance(formats, str)
        else [formats]
    )
    if not listed:
        raise ValueError("formats must name at least one format, such as ['float32', 'e4m3'].")
    names = (check_choice("Each format", str(each).lower(), tuple(_FORMATS)) for each in listed)
    return tuple(_FORMATS[name] for name in dict.fromkeys(names))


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
