"""The look of a drawing's cards and legend, as Graphviz's HTML-like labels.

Color is never the only cue: a card also spells its dtype, and a cast what it converts.
"""

import html
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from amptutor.ir.decisions import Coloring
from amptutor.support.tables import counted
from amptutor.viz.scene import Card, CardRow, Tone, printable, shape_text, tone_of
from amptutor.viz.theme import LIGHT


def blend(color: str, other: str, share: float) -> str:
    """`share` of one "#rrggbb" color, and the rest of the other."""
    pairs = zip(bytes.fromhex(color[1:]), bytes.fromhex(other[1:]), strict=True)
    return "#" + bytes(round(share * a + (1 - share) * b) for a, b in pairs).hex()


STROKES: dict[Tone, str] = {
    "half": blend(LIGHT.orange, LIGHT.ink, 0.88),
    "float32": LIGHT.blue,
    "other": LIGHT.muted,
}
FILLS: dict[Tone, str] = {
    "half": blend(LIGHT.orange, LIGHT.paper, 0.45),
    "float32": blend(LIGHT.sky, LIGHT.paper, 0.25),
    "other": LIGHT.panel,
}
CAST = blend(LIGHT.purple, "#3d0a5c", 0.35)
QUANTIZATION = blend(LIGHT.green, "#04303a", 0.45)
REGION = blend(LIGHT.green, LIGHT.ink, 0.8)
SECONDARY = blend(LIGHT.muted, LIGHT.ink, 0.6)  # Muted, but legible on every fill.
_WARNING = blend(LIGHT.alert, LIGHT.ink, 0.8)

CLASS_MEANINGS = {
    "white": "always half",
    "black": "float32, and taints gray ops after it",
    "gray": "half only between white ops",
    "clear": "follows a half neighbor",
    "unlisted": "float32; stops both colors",
}
PER_OP_MEANINGS = dict.fromkeys(CLASS_MEANINGS, "takes its widest input's dtype") | {
    "white": "always half",
    "black": "always float32",
}
# A class looks like its name in both themes, so these colors are used for nothing else.
_WHITE, _GRAY, _BLACK = SAME_IN_THE_DARK = "#fefefe", "#b8bec7", "#101214"
_BADGES = {  # Text color, and the attributes of the box.
    "white": (_BLACK, f'bgcolor="{_WHITE}" color="{LIGHT.ink}" style="rounded"'),
    "black": (_WHITE, f'bgcolor="{_BLACK}" color="{LIGHT.ink}" style="rounded"'),
    "gray": (_BLACK, f'bgcolor="{_GRAY}" color="{LIGHT.muted}" style="rounded"'),
    "clear": (LIGHT.ink, f'color="{LIGHT.muted}" style="rounded"'),
    "unlisted": (SECONDARY, 'color="transparent"'),
}
_BARS = {"half": LIGHT.orange, "float32": LIGHT.sky, "other": LIGHT.border}
_BAR_WIDTH = 150
QUANTIZATION_MEANING = "a quantization: format, block, axis"
BAR_MEANING = "its ops: half, then float32, then others"


class Paint(NamedTuple):
    """Another look for one op. A card of several ops takes the paint with the highest `rank`."""

    fill: str  # "#rrggbb", light enough for dark text.
    note: str = ""
    rank: float = 0
    outlined: bool = False


@dataclass(frozen=True)
class Overlay:
    """Paints by op name, which replace the precision fills, and the legend that explains them."""

    paints: Mapping[str, Paint]
    title: str
    legend: Sequence[tuple[str, str]]  # A fill and its meaning.
    reveal: Sequence[str] = ()  # Ops whose modules are unfolded, whatever the depth.
    facts: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)  # By op.

    def paint_of(self, card: Card) -> Paint | None:
        paints = [self.paints[node.name] for node in card.nodes if node.name in self.paints]
        return max(paints, key=lambda paint: paint.rank, default=None)


def class_meanings(coloring: Coloring) -> Mapping[str, str]:
    return CLASS_MEANINGS if coloring.algorithm == "sweep" else PER_OP_MEANINGS


def escaped(text: str) -> str:
    """Graphviz reads entities in a label, and also escapes such as \\N."""
    return html.escape(printable(text)).replace("\\", "\\\\")


def text(words: str, *, size: float = 9, color: str = SECONDARY, bold: bool = False) -> str:
    inner = escaped(words) or " "  # An empty element is a syntax error.
    return (
        f'<font point-size="{size}" color="{color}">{f"<b>{inner}</b>" if bold else inner}</font>'
    )


def _table(rows: Sequence[str], attributes: str = 'border="0"', padding: int = 1) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    spacing = f'cellborder="0" cellspacing="0" cellpadding="{padding}"'
    return f"<table {attributes} {spacing}>{body}</table>"


def _cell(content: str, align: str = "left", attributes: str = "") -> str:
    return f'<td align="{align}" {attributes}>{content}</td>'


def _wide(content: str) -> str:
    return _cell(content, attributes='colspan="2"')


def _chip(content: str, attributes: str, width: int = 0) -> str:
    return _table([f'<td width="{width}">{content}</td>'], f'border="1" {attributes}')


def _badge(op_class: str) -> str:
    color, attributes = _BADGES[op_class]
    return _chip(text(op_class, size=8, color=color), attributes, width=34)


def _cast_chip(words: str, color: str = CAST) -> str:
    content = text(f" {words} ", size=8, color=LIGHT.paper, bold=True)
    return _chip(content, f'bgcolor="{color}" color="{color}" style="rounded"')


def _swatch(fill: str, stroke: str, style: str = "rounded") -> str:
    return _chip(text("", size=8), f'bgcolor="{fill}" color="{stroke}" style="{style}"', width=34)


def _bar(tones: Counter[Tone], width: int = _BAR_WIDTH) -> str:
    cells = [
        f'<td bgcolor="{_BARS[tone]}" height="5" '
        f'width="{max(2, round(width * tones[tone] / tones.total()))}"></td>'
        for tone in FILLS
        if tones[tone]
    ]
    return _table(["".join(cells)], padding=0)


def _row(row: CardRow) -> str:
    fate = text(row.text, size=8)
    if row.casts or row.is_quantization:
        fate = _cast_chip(row.text, CAST if row.casts else QUANTIZATION)
    return _wide(_table([_cell(text(f"{row.label}  ")) + _cell(fate, "right")], padding=0))


def card_label(card: Card, paint: Paint | None) -> str:
    title = text(card.label, size=10.5, color=LIGHT.ink, bold=True)
    if card.owner:
        title = text(f"{card.owner}  ", size=10.5) + title
    if card.kind == "value":
        kind = "".join(f"  {node.dtype}  {shape_text(node.shape)}" for node in card.nodes)
        rows = [_wide(title + text(kind))]
    elif card.kind == "folded":
        rows = _folded_rows(card, title)
    else:
        shape = shape_text(card.nodes[0].shape) if card.kind == "op" else ""
        kind = text(card.dtypes, color=LIGHT.ink) + text(f"  {shape}")
        if card.op_class:
            rows = [_cell(title + text("   ") + kind + text(" ")) + _cell(_badge(card.op_class))]
        else:
            rows = [_wide(title + text("   ") + kind)]
        rows += map(_row, card.rows)
        if card.note:
            rows.append(_wide(text(card.note, color=LIGHT.ink)))
        if card.forced:
            rows.append(_wide(text("kept in float32, as if black", color=REGION, bold=True)))
    if paint and paint.note:
        rows += [_wide(text(line, color=LIGHT.ink, bold=True)) for line in paint.note.splitlines()]
    return f"<{_table(rows)}>"


def _folded_rows(card: Card, title: str) -> list[str]:
    size = counted(len(card.nodes), "op")
    rows = [_cell(title + text("   ")) + _cell(text(size), "right")]
    if card.item.kind == "section":
        return [*rows, _wide(text(card.note))] if card.note else rows
    dtypes = Counter(node.dtype for node in card.nodes)
    order = sorted(dtypes, key=lambda dtype: list(FILLS).index(tone_of(dtype)))
    mix = text(", ".join(f"{dtypes[dtype]:,} {dtype}" for dtype in order) + "  ", color=LIGHT.ink)
    casts = _cast_chip(counted(len(card.hidden_casts), "cast")) if card.hidden_casts else text("")
    if len(card.tones) > 1:
        rows.append(_wide(_bar(card.tones)))
    rows.append(_cell(mix) + _cell(casts, "right"))
    rows += map(_row, card.rows)
    if card.has_region:
        rows.append(_wide(text("has an auto_cast region", color=REGION, bold=True)))
    return rows


def legend_label(
    summary: Sequence[str],
    fills: tuple[str, Sequence[tuple[str, str, str]]],
    classes: Mapping[str, str],
    *,
    marks: Mapping[str, bool],
    warnings: Sequence[str],
) -> str:
    """`fills` is a heading and each fill's color, stroke and meaning. `marks` says what occurs."""

    def heading(words: str) -> list[str]:
        return ['<td colspan="2" height="5"></td>', _wide(text(words, color=LIGHT.ink, bold=True))]

    def entry(sign: str, meaning: str) -> str:
        return _cell(sign) + _cell(text(f" {meaning}"))

    rows = [_wide(text(summary[0], size=11, color=LIGHT.ink, bold=True))]
    rows += [_wide(text(line)) for line in summary[1:]]
    rows += heading(fills[0])
    rows += [entry(_swatch(fill, stroke), meaning) for fill, stroke, meaning in fills[1]]
    if classes:
        rows += heading("Label: the op's class")
        rows += [entry(_badge(name), meaning) for name, meaning in classes.items()]
    signs = {
        "cast": (_cast_chip("a → b"), "a cast that AMP inserted"),
        "quantization": (_cast_chip("E4M3", QUANTIZATION), QUANTIZATION_MEANING),
        "module": (_swatch(LIGHT.panel, LIGHT.border), "a module"),
        "folded": (_swatch(LIGHT.paper, LIGHT.muted, "solid"), "folded; a larger depth opens it"),
        "bar": (_table([_cell(_bar(Counter(FILLS.keys()), 33))], padding=3), BAR_MEANING),
        "region": (_swatch(LIGHT.paper, REGION, "dashed"), "an auto_cast region"),
        "gradient": (text("   ∂", size=11, color=LIGHT.ink, bold=True), "the gradient of"),
    }
    if present := [entry(*signs[name]) for name in signs if marks[name]]:
        rows += [*heading("Marks"), *present]
    for warning in warnings:
        rows += heading("Warning")
        lines = textwrap.wrap(warning.partition("\n")[0], 48)  # The rest is a file's long path.
        rows += [_wide(text(line, color=_WARNING)) for line in lines]
    return f"<{_table(rows, padding=2)}>"
