"""What one picture of a program shows: cards, frames and links, with some groups folded.

The Graphviz drawing and the live explorer both paint a `Scene`, so they always agree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from amptutor.formats.dtypes import DType, Shape, float32
from amptutor.ir.decisions import Coloring, Decision
from amptutor.ir.program import Node, Phase
from amptutor.support.tables import counted
from amptutor.viz.hierarchy import Group, Hierarchy, Row, Unit, ancestors, walk
from amptutor.viz.quantizers import Quantization, short_name

Tone = Literal["half", "float32", "other"]

_COMFORTABLE_CARDS = 40  # In one column. More than this is a long way to scroll.
_LONGEST_TEXT = 44

COLUMN_TITLES: dict[Phase, str] = {
    "forward": "Forward ↓",
    "backward": "Backward ↑",
    "update": "Update ↓",
}
_SECTION_NOTES = {
    "scaler": "unscale and check the gradients",
    "norm": "the norm of the gradients",
    "schedule": "the learning rate",
    "optimizer": "new master weights",
    "commit": "store, unless skipped",
    "graph": "counters",
    "buffers": "running statistics",
    "histories": "the amaxes of delayed scaling",
    "accumulation": "split the batch; average",
    "all_reduce": "average over the ranks",
}
# A step that is never skipped lacks these ops, and then these parts do less.
_WITHOUT_SKIPS = {
    "scaler": ("isfinite", "unscale the gradients"),
    "commit": ("where", "count the update"),
}


def tone_of(dtype: DType) -> Tone:
    return "half" if dtype.is_half else "float32" if dtype is float32 else "other"


def shortened(text: str) -> str:
    """One line of bounded length, with no character that XML forbids."""
    text = printable(text)
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[: half - 1]}…{text[-half:]}"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def conversion(value: Node, casts: Sequence[Node]) -> str:
    """Such as "float32 → float16"; just the dtype if there is no cast."""
    return " → ".join(str(node.dtype) for node in (value, *casts))


def forward_name(node: Node, coloring: Coloring) -> str:
    """An op's name in the coloring. Gradient accumulation repeats each op, with a number."""
    repeated = node.name.rpartition("#")[0]
    return repeated if repeated in coloring.decisions else node.name


def decision_for(node: Node, coloring: Coloring) -> Decision | None:
    return coloring.decisions.get(forward_name(node, coloring))


class CardRow(NamedTuple):
    label: str
    text: str
    casts: tuple[Node, ...]
    is_quantization: bool = False


@dataclass(eq=False)
class Card:
    """A unit, or a folded group."""

    item: Group | Unit
    nodes: list[Node]
    op_class: str = ""
    forced: bool = False  # Treated as black, whatever its class.
    rows: list[CardRow] = field(default_factory=list)
    hidden_casts: set[str] = field(default_factory=set)
    has_region: bool = False

    @property
    def kind(self) -> str:
        return "folded" if isinstance(self.item, Group) else self.item.kind

    @property
    def label(self) -> str:
        return shortened(self.item.label)

    @property
    def owner(self) -> str:
        return shortened(self.item.owner) if isinstance(self.item, Unit) else ""

    @property
    def note(self) -> str:
        """What a part of the update is for, or how many ops this one stands for."""
        if isinstance(self.item, Unit) and self.kind == "op" and len(self.nodes) > 1:
            if not self.item.repeats_for:
                return "over all the parameters"
            return f"alike for {counted(len(self.nodes), self.item.repeats_for)}"
        part = self.item.label.rstrip("_0123456789") if self.item.kind == "section" else ""
        if part in _WITHOUT_SKIPS:
            op, note = _WITHOUT_SKIPS[part]
            if all(node.op != op for node in self.nodes):
                return note
        return _SECTION_NOTES.get(part, "")

    @property
    def quantizations(self) -> list[Quantization]:
        return self.item.quantizations if isinstance(self.item, Unit) else []

    @property
    def has_bar(self) -> bool:
        return self.kind == "folded" and self.item.kind != "section" and len(self.tones) > 1

    @cached_property
    def tones(self) -> Counter[Tone]:
        return Counter(tone_of(node.dtype) for node in self.nodes)

    @property
    def tone(self) -> Tone:
        """A gradient's ops can differ, as in a norm layer; it shows as half if any of them is."""
        order: tuple[Tone, ...] = ("half", "float32")
        return next((tone for tone in order if self.tones[tone]), "other")

    @property
    def dtypes(self) -> str:
        return ", ".join(dict.fromkeys(str(node.dtype) for node in self.nodes))


class Link(NamedTuple):
    source: Card
    target: Card
    value: Node | None
    casts: tuple[Node, ...]


def _card_rows(unit: Unit) -> list[CardRow]:
    """A tensor that AMP could cast has a line of its own, so that casts can be counted."""
    lines: dict[tuple[str, str], list[Row]] = {}
    for row in unit.rows:
        own = "" if row.never_cast else row.value.name
        lines.setdefault((conversion(row.value, row.casts), own), []).append(row)
    return [
        CardRow(shortened(", ".join(dict.fromkeys(row.label for row in rows))), text, rows[0].casts)
        for (text, _), rows in lines.items()
    ] + [CardRow(each.label, each.text, (), is_quantization=True) for each in unit.quantizations]


def _folded_rows(quantizations: Sequence[Quantization]) -> list[CardRow]:
    """A line for each format and block, with how many operands are stored so."""
    kinds = Counter(short_name(each.quantizer) for each in quantizations)
    return [
        CardRow(f"{counted(count, 'operand')} as", kind, (), is_quantization=True)
        for kind, count in kinds.items()
    ]


class Scene:
    """`opened` has the keys of the groups that are unfolded."""

    def __init__(self, hierarchy: Hierarchy, coloring: Coloring, opened: Collection[str]) -> None:
        self.hierarchy = hierarchy
        self.frames: list[Group] = []  # Each comes after the one around it.
        self.cards: list[Card] = []
        self._card_of: dict[Unit, Card] = {}
        stack: list[Group | Unit] = [
            hierarchy.columns[phase]
            for phase in reversed(COLUMN_TITLES)
            if phase in hierarchy.columns
        ]
        while stack:
            item = stack.pop()
            if isinstance(item, Unit):
                self._add_unit(item, coloring)
            elif item.can_fold and item.key not in opened:
                self._add_folded(item)
            else:
                self.frames.append(item)
                stack += item.children[::-1]

        links: dict[tuple[Card, Card, tuple[str, ...]], Link] = {}
        for wire in hierarchy.wires:
            source, target = self._card_of[wire.source], self._card_of[wire.target]
            names = tuple(cast.name for cast in wire.casts)
            if source is target:
                source.hidden_casts.update(names)
            else:
                links.setdefault((source, target, names), Link(source, target, *wire[2:]))
        self.links = list(links.values())
        self._show_each_cast_once()

    def _show_each_cast_once(self) -> None:
        """Ops share casts, and the casts in a picture must add up to the count beside it."""
        shown = {cast.name for link in self.links for cast in link.casts}
        for card in self.cards:
            for place, row in enumerate(card.rows):
                if row.casts and row.casts[-1].name in shown:
                    text = f"{row.casts[-1].dtype}, by the same cast"
                    card.rows[place] = row._replace(text=text, casts=())
                shown.update(cast.name for cast in row.casts)
        for card in self.cards:
            card.hidden_casts -= shown
            shown |= card.hidden_casts

    def card_of(self, name: str) -> Card | None:
        """The card that shows a node, or holds it folded."""
        unit = self.hierarchy.unit_of.get(name)
        return None if unit is None else self._card_of[unit]

    def _add_unit(self, unit: Unit, coloring: Coloring) -> None:
        card = self._card_of[unit] = Card(unit, unit.nodes, rows=_card_rows(unit))
        if unit.kind == "op" and (decision := decision_for(unit.nodes[0], coloring)):
            card.op_class = decision.op_class
            card.forced = decision.treated_as == "black" != decision.op_class
        self.cards.append(card)

    def _add_folded(self, group: Group) -> None:
        card, quantizations = Card(group, []), []
        for item in walk(group):
            if isinstance(item, Unit):
                self._card_of[item] = card
                card.nodes += item.nodes if item.kind != "value" else []
                quantizations += item.quantizations
                card.hidden_casts.update(cast.name for row in item.rows for cast in row.casts)
            card.has_region |= item.kind == "region"
        card.rows = _folded_rows(quantizations)
        self.cards.append(card)


def opened_to(hierarchy: Hierarchy, depth: int | None) -> set[str]:
    """The groups to unfold for `depth` levels of modules; for None, as many as read comfortably.

    The parts of the update count as one level below the deepest module.
    """
    foldable = [group for group in hierarchy.groups.values() if group.can_fold]
    levels = {group: 1 + sum(outer.can_fold for outer in ancestors(group)) for group in foldable}
    deepest = max((levels[group] for group in foldable if group.phase != "update"), default=0)
    if depth is None:
        depth = 0
        while depth < deepest:
            before, after = _size(hierarchy, levels, depth), _size(hierarchy, levels, depth + 1)
            # A picture of one box that says "model" is of no use, however long the next one is.
            if after > _COMFORTABLE_CARDS and before > 5:
                break
            depth += 1
    return {
        group.key
        for group in foldable
        if levels[group] + (deepest if group.phase == "update" else 0) <= depth
    }


def _size(hierarchy: Hierarchy, levels: dict[Group, int], depth: int) -> int:
    """The number of cards in the forward column."""
    return sum(
        isinstance(child, Unit) or levels.get(child, 0) > depth
        for group in hierarchy.groups.values()
        if group.phase == "forward"
        and all(levels.get(outer, 0) <= depth for outer in (*ancestors(group), group))
        for child in group.children
    )


def opened_at_first(hierarchy: Hierarchy, focus: Sequence[str] = ()) -> set[str]:
    """What reads comfortably. With a focus in a large graph, only the way to that."""
    has_runs = any(group.kind == "run" for group in hierarchy.groups.values())
    around = opened_around(hierarchy, focus)
    return around if around and has_runs else around | opened_to(hierarchy, None)


def opened_around(hierarchy: Hierarchy, names: Iterable[str]) -> set[str]:
    """The groups to unfold so that these nodes can be seen."""
    units = [hierarchy.unit_of[name] for name in names if name in hierarchy.unit_of]
    return {group.key for unit in units for group in ancestors(unit)}
