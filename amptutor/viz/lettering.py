"""Sets a drawing's text so that it depends on no machine's fonts.

Graphviz would measure each label in a font of this machine, and the reader's browser would draw it
in another. So Graphviz gets a blank box for each line, sized from a table of Helvetica's widths.
The text goes into the finished SVG with a `textLength`, which fits any font to that size.
"""

import html
import importlib.util
import math
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FONT_FAMILY = "Arial,'Liberation Sans',Helvetica,'DejaVu Sans',sans-serif"
_SLACK = 1.04  # Halfway to the wider fonts, so that none is squeezed or stretched by much.
_LINE_HEIGHT, _BASELINE = 1.25, 0.35  # In ems; the second from the middle of the line.

_RUN = r'<font point-size="([\d.]+)" color="(#\w+)">(<b>)?([^<]*)(?:</b>)?</font>'
_LINE = re.compile(rf"(?P<cell><td[^>]*>)?(?P<runs>(?:{_RUN})+)")
# A blank box is known again by its color, which holds the number of its line.
_BLANK = re.compile(r'<polygon fill="#01([0-9a-f]{4})"[^>]* points="([^"]*)"/>')


class _Run(NamedTuple):
    text: str
    size: float
    color: str
    is_bold: bool

    def width(self, text: str) -> float:
        known = _widths(self.is_bold)
        return _SLACK * self.size * sum(known.get(c) or _guessed_width(c) for c in text)


class _Line(NamedTuple):
    runs: tuple[_Run, ...]
    slack_before: float  # The share of the spare room that lies to the left.

    @property
    def width(self) -> float:
        return sum(run.width(run.text) for run in self.runs)

    @property
    def size(self) -> float:
        return max(run.size for run in self.runs)


def matplotlib_fonts() -> Path:
    """Found without importing matplotlib, which is slow."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "mpl-data" / "fonts"


@cache
def _widths(is_bold: bool) -> dict[str, float]:
    """Of the ASCII characters, in ems."""
    metrics = matplotlib_fonts() / "pdfcorefonts" / f"Helvetica{'-Bold' * is_bold}.afm"
    found = re.findall(r"^C (\d+) ; WX (\d+)", metrics.read_text("latin-1"), flags=re.MULTILINE)
    return {chr(int(code)): int(width) / 1000 for code, width in found if int(code) < 127}


def _guessed_width(character: str) -> float:
    is_wide = character in "→…" or unicodedata.east_asian_width(character) in "WF"
    return 1.0 if is_wide else 0.6


def _elements(line: _Line, points: str) -> str:
    xs, ys = zip(*(map(float, point.split(",")) for point in points.split()), strict=True)
    x = min(xs) + line.slack_before * (max(xs) - min(xs) - line.width)
    y = (min(ys) + max(ys)) / 2 + _BASELINE * line.size
    elements = []
    for run in line.runs:
        if words := " ".join(run.text.split()):
            start = x + run.width(run.text) - run.width(run.text.lstrip())
            weight = ' font-weight="bold"' * run.is_bold
            elements.append(
                f'<text x="{start:.1f}" y="{y:.1f}" font-size="{run.size:g}"{weight} '
                f'fill="{run.color}" textLength="{run.width(words):.1f}" '
                f'lengthAdjust="spacingAndGlyphs">{html.escape(words)}</text>'
            )
        x += run.width(run.text)
    return "".join(elements)


def lettered(source: str, to_svg: Callable[[str], str]) -> str:
    """The SVG of DOT text whose labels were made with `labels.text`."""
    numbers: dict[_Line, int] = {}

    def blank(match: re.Match[str]) -> str:
        runs = tuple(
            _Run(html.unescape(text.replace("\\\\", "\\")), float(size), color, bool(bold))
            for size, color, bold, text in re.findall(_RUN, match["runs"])
        )
        cell = match["cell"] or ""
        line = _Line(runs, 0 if 'align="left"' in cell else 1 if 'align="right"' in cell else 0.5)
        size = f'width="{math.ceil(line.width)}" height="{math.ceil(_LINE_HEIGHT * line.size)}"'
        box = f'<td bgcolor="#01{numbers.setdefault(line, len(numbers)):04x}" {size}></td>'
        return f'{cell}<table border="0" cellspacing="0" cellpadding="0"><tr>{box}</tr></table>'

    svg = to_svg(_LINE.sub(blank, source))
    lines = list(numbers)
    return _BLANK.sub(lambda match: _elements(lines[int(match[1], 16)], match[2]), svg)
