"""Where the explorer puts a scene's cards, frames and links, in CSS pixels.

Graphviz sees only blank boxes, whose sizes do not depend on dtypes or casts, and a link always
has room for a cast. So a new coloring moves nothing, and finds its layout in the cache.
"""

import json
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from amptutor.viz import engine
from amptutor.viz.dot import add_edge, nest, new_clusters, new_digraph, stack_update
from amptutor.viz.hierarchy import Group
from amptutor.viz.scene import COLUMN_TITLES, Card, Scene, shortened

Box = tuple[float, float, float, float]  # Left, top, width and height.
Point = tuple[float, float]

_POINTS_PER_INCH = 72  # One of Graphviz's points is taken as one pixel.
# These follow graph.js.
_TITLE_HEIGHT, _ROW_HEIGHT, _CHARACTER_WIDTH = 28, 20, 7
_BESIDE_TITLE = {"op": 158, "gradient": 96, "value": 88, "folded": 112}
_BESIDE_ROW = 140


class Geometry(NamedTuple):
    size: Point
    cards: dict[Card, Box]
    frames: dict[Group, Box]
    # From source to target: a start, three points for each cubic curve, and the arrow's tip.
    routes: dict[tuple[Card, Card], list[Point]]


def frame_title(frame: Group) -> str:
    return COLUMN_TITLES[frame.phase] if frame.kind == "column" else shortened(frame.label)


def _width(text: str) -> int:
    return _CHARACTER_WIDTH * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _size(card: Card, has_note: bool) -> tuple[int, int]:
    widths = [_width(card.owner + card.label) + _BESIDE_TITLE[card.kind]]
    for row in card.rows:
        beside = _width(row.text) * 6 // 7 + 40 if row.is_quantization else _BESIDE_ROW
        widths.append(_width(row.label) * 6 // 7 + beside)
    if card.item.kind == "section":
        return max(widths[0], _width(card.note) * 6 // 7), _TITLE_HEIGHT + _ROW_HEIGHT
    rows = len(card.rows) + (has_note or bool(card.note))
    if card.kind == "folded":
        return max(*widths, 236), _TITLE_HEIGHT + _ROW_HEIGHT * (rows + 1) + 8
    return max(*widths, 190 * bool(card.note)), _TITLE_HEIGHT + _ROW_HEIGHT * rows


@lru_cache(maxsize=16)
def _laid_out(source: str) -> Any:
    return json.loads(engine.render(source, "json0"))


def lay_out(scene: Scene, with_notes: Collection[Card] = ()) -> Geometry:
    """The cards `with_notes` get a line more."""
    sizes = {card: _size(card, card in with_notes) for card in scene.cards}
    graph, clusters = new_digraph(scene), new_clusters(scene)
    graph.attr(nodesep="0.6", ranksep="0.47")
    graph.attr("node", shape="box", fixedsize="true", label="")
    graph.attr("edge", arrowsize="0.6")
    for frame, cluster in clusters.items():
        cluster.attr(margin="0" if frame.kind == "column" else "10", label="")
        if frame.kind != "column" or len(scene.hierarchy.columns) > 1:
            # Room for the heading, and under it for a cast on the way in.
            room = 14 if frame.kind == "column" else 33
            blank = f'<td width="{_width(frame_title(frame)) + 12}" height="{room}"></td>'
            cluster.attr(label=f'<<table border="0" cellspacing="0"><tr>{blank}</tr></table>>')
    names = {card: f"n{number}" for number, card in enumerate(scene.cards)}
    for card, name in names.items():
        assert card.item.parent is not None
        width, height = (str(pixels / _POINTS_PER_INCH) for pixels in sizes[card])
        clusters[card.item.parent].node(name, width=width, height=height)
    nest(graph, clusters)
    pairs = {(link.source, link.target): link.value for link in scene.links}
    for number, ((source, target), value) in enumerate(pairs.items()):
        add_edge(graph, names[source], names[target], source.item.phase, value, id=str(number))
    stack_update(graph, scene, names)

    result = _laid_out(graph.source)
    left, bottom, right, top = map(float, result["bb"].split(","))
    placed = {item["name"]: item for item in result["objects"]}
    edges = {int(edge["id"]): edge["pos"] for edge in result.get("edges", []) if "id" in edge}

    def point(text: str) -> Point:
        x, y = map(float, text.split(",")[-2:])
        return round(x - left, 1), round(top - y, 1)

    def card_box(card: Card) -> Box:
        (x, y), (width, height) = point(placed[names[card]]["pos"]), sizes[card]
        return x - width / 2, y - height / 2, width, height

    def frame_box(frame: Group) -> Box:
        x0, y0, x1, y1 = map(float, placed[clusters[frame].name]["bb"].split(","))
        return x0 - left, top - y1, x1 - x0, y1 - y0

    def route(text: str) -> list[Point]:
        tip, *points = text.split()
        # A backward edge was given head first, and has its arrow at the start.
        return [*map(point, points if tip.startswith("e,") else points[::-1]), point(tip)]

    return Geometry(
        (right - left, top - bottom),
        {card: card_box(card) for card in scene.cards},
        {frame: frame_box(frame) for frame in scene.frames if frame.children},
        {pair: route(edges[number]) for number, pair in enumerate(pairs) if number in edges},
    )
