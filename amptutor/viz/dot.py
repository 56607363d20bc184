"""A scene as a Graphviz graph. Nodes are numbered, so a user's names appear in labels only."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

import graphviz

from amptutor.ir.decisions import Coloring
from amptutor.ir.program import Node
from amptutor.observe.steps import ObservedStep
from amptutor.support.tables import counted
from amptutor.viz import labels
from amptutor.viz.hierarchy import Group, Unit, ancestors
from amptutor.viz.labels import CAST, FILLS, REGION, STROKES, Overlay, Paint
from amptutor.viz.quantizers import recipe_names
from amptutor.viz.scene import (
    COLUMN_TITLES,
    Card,
    Link,
    Scene,
    Tone,
    conversion,
    decision_for,
    shortened,
    tone_of,
)
from amptutor.viz.theme import LIGHT

_FONT = "DejaVu Sans"  # For PNG and PDF. An SVG is set by `lettering`.
_MANY_CARDS = 300
_MOST_NAMES = 8


def new_digraph(scene: Scene) -> graphviz.Digraph:
    """Columns that stand side by side, in the order of the text, with their tops level."""
    graph = graphviz.Digraph("amptutor")
    graph.attr(pack="14", packmode="array_it8")
    if len(scene.cards) > _MANY_CARDS:
        graph.attr(nslimit="1", mclimit="0.2")  # Some crooked edges, for a tenth of the time.
    return graph


def new_clusters(scene: Scene) -> dict[Group, graphviz.Digraph]:
    return {frame: graphviz.Digraph(f"cluster_{n}") for n, frame in enumerate(scene.frames)}


def nest(graph: graphviz.Digraph, clusters: dict[Group, graphviz.Digraph]) -> None:
    """Puts each cluster into the one around it. Call it last: `subgraph` copies."""
    for frame in sorted(clusters, key=lambda frame: -len(ancestors(frame))):
        (clusters[frame.parent] if frame.parent else graph).subgraph(clusters[frame])


def to_digraph(scene: Scene, step: ObservedStep, overlay: Overlay | None) -> graphviz.Digraph:
    coloring = step.coloring
    graph = new_digraph(scene)
    graph.attr(bgcolor=LIGHT.paper, fontname=_FONT, nodesep="0.22", ranksep="0.22", pad="0.12")
    graph.attr("node", fontname=_FONT, shape="box", style="rounded,filled", margin="0.1,0.035")
    graph.attr("node", width="0", height="0", penwidth="1.1")
    graph.attr("edge", arrowsize="0.55", penwidth="1.2")
    clusters = new_clusters(scene)
    for frame, cluster in clusters.items():
        cluster.attr(labeljust="l", **_frame_style(frame, scene))

    names = {card: f"n{number}" for number, card in enumerate(scene.cards)}
    for card, name in names.items():
        assert card.item.parent is not None
        clusters[card.item.parent].node(name, **_card_style(card, coloring, overlay))

    # A cast is one node however many ops share it, in the innermost frame that has them all.
    casts: dict[tuple[Card, str], tuple[str, list[Card]]] = {}
    edges: dict[tuple[str, str], tuple[Node | None, str]] = {}
    bundles = _bundles(scene)
    for link in scene.links:
        stops = [(names[link.source], link.value)]
        for cast in link.casts:
            cast = bundles.get(cast.name, [cast])[0]
            name, ends = casts.setdefault((link.source, cast.name), (f"c{len(casts)}", []))
            ends.append(link.target)
            stops.append((name, cast))
        for (tail, value), (head, _) in pairwise([*stops, (names[link.target], None)]):
            edges[tail, head] = value, link.source.item.phase
    nodes = scene.hierarchy.program.by_name
    for (source, cast_name), (name, ends) in casts.items():
        cast = nodes[cast_name]
        alike = bundles.get(cast_name, [cast])
        noun = f"{len(alike):,} casts" if alike[1:] else "cast"
        words = f"{noun}  {conversion(nodes[cast.inputs[0]], [cast])}"
        clusters[_common_frame([source, *ends])].node(
            name,
            label=f"<{labels.text(words, color=LIGHT.paper, bold=True)}>",
            tooltip=_tooltip(each.name for each in alike[:_MOST_NAMES]),
            color=CAST,
            fillcolor=CAST,
            margin="0.1,0.045",
        )
    _nest_with_legend(graph, clusters, names, _legend(scene, step, overlay))
    for (tail, head), (value, phase) in edges.items():
        color = STROKES[tone_of(value.dtype) if value and not overlay else "other"]
        add_edge(graph, tail, head, phase, value, color=color)
    stack_update(graph, scene, names)
    return graph


def _bundles(scene: Scene) -> dict[str, list[Node]]:
    """By a cast's name, all that do the same between the same cards. They get one pill.

    PyTorch casts a value anew for each consumer, and a folded module can hold dozens of those.
    """
    links: dict[str, list[Link]] = {}
    for link in scene.links:
        for cast in link.casts:
            links.setdefault(cast.name, []).append(link)
    alike: dict[Hashable, list[Node]] = {}
    for own in links.values():
        first = own[0]
        if first.value and all(len(link.casts) == 1 for link in own):
            ends = frozenset((link.source, link.target) for link in own)
            alike.setdefault((ends, conversion(first.value, first.casts)), []).extend(first.casts)
    return {cast.name: casts for casts in alike.values() if casts[2:] for cast in casts}


def add_edge(
    graph: graphviz.Digraph, tail: str, head: str, phase: str, value: Node | None, **style: str
) -> None:
    """Labels and masks give way, so that the floats run straight."""
    style["weight"] = "4" if value is None or value.dtype.is_floating_point else "1"
    if phase == "backward":  # Gradients climb, so that each lies near its forward op.
        graph.edge(head, tail, dir="back", **style)
    else:
        graph.edge(tail, head, **style)


def stack_update(graph: graphviz.Digraph, scene: Scene, names: dict[Card, str]) -> None:
    """Puts the parts of the update one under the other, so that it fits beside the rest."""
    parts: dict[Group | Unit, list[Card]] = {}
    for card in scene.cards:
        if card.item.phase == "update":
            parts.setdefault([*ancestors(card.item), card.item][1], []).append(card)
    sources: dict[Card, set[Card]] = {}
    for link in scene.links:
        sources.setdefault(link.target, set()).add(link.source)
    for upper, lower in pairwise(parts.values()):
        for card in lower:
            if sources.get(card, set()).isdisjoint(lower):
                graph.edge(names[upper[-1]], names[card], style="invis", weight="50")


def _nest_with_legend(
    graph: graphviz.Digraph,
    clusters: dict[Group, graphviz.Digraph],
    names: dict[Card, str],
    label: str,
) -> None:
    """Under the update while that is folded, since three columns fill a page; else at the right."""
    update = [frame for frame in clusters if frame.phase == "update"]
    last = [name for card, name in names.items() if card.item.key == "section:commit"]
    if len(update) == 1 and last:
        clusters[update[0]].node("legend", label=label, shape="plain", style="")
        nest(graph, clusters)
        graph.edge(last[0], "legend", style="invis", minlen="3")
    else:
        nest(graph, clusters)
        with graph.subgraph(name="cluster_legend") as legend:
            legend.attr(style="invis", margin="6")
            legend.node("legend", label=label, shape="plain", style="")


def _common_frame(cards: Sequence[Card]) -> Group:
    levels = zip(*(ancestors(card.item) for card in cards), strict=False)
    shared: list[Group] = [frames[0] for frames in levels if len(set(frames)) == 1]
    return shared[-1]


def _tooltip(lines: Iterable[str]) -> str:
    # Graphviz reads a tooltip's escapes twice, so a zero-width space must end each backslash.
    safe = (labels.escaped(line).replace("\\\\", "\\\\\u200b") for line in lines)
    return str(graphviz.nohtml("\\n".join(safe)))


def _frame_style(frame: Group, scene: Scene) -> dict[str, str]:
    if frame.kind == "column":
        title = labels.text(COLUMN_TITLES[frame.phase], size=12, color=LIGHT.ink, bold=True)
        several = len(scene.hierarchy.columns) > 1
        return {"label": f"<{title}>" if several else "", "color": "transparent", "margin": "4"}
    if frame.kind == "region":
        title = labels.text(frame.label, color=REGION, bold=True)
        style = {"style": "rounded,dashed", "color": REGION, "penwidth": "1.6"}
    else:
        title = labels.text(shortened(frame.label), bold=True)
        is_odd = sum(outer.can_fold for outer in ancestors(frame)) % 2
        fill = LIGHT.paper if is_odd else LIGHT.panel
        style = {"style": "rounded,filled", "color": LIGHT.border, "fillcolor": fill}
        style["penwidth"] = "0.8"
    return style | {"label": f"<{title}>", "margin": "8", "tooltip": _tooltip([frame.label])}


def _card_style(card: Card, coloring: Coloring, overlay: Overlay | None) -> dict[str, str]:
    style = {"color": STROKES[card.tone], "fillcolor": FILLS[card.tone]}
    lines = [card.item.label]
    if card.kind == "folded":
        style |= {"shape": "box3d", "style": "filled", "margin": "0.12,0.07"}
        if card.tones["half"] and card.tones["float32"]:
            style |= {"color": LIGHT.muted, "fillcolor": LIGHT.paper}
    elif card.nodes:
        decision = decision_for(card.nodes[0], coloring)
        lines = [
            *(node.name for node in card.nodes[:_MOST_NAMES]),
            *([decision.reason] if decision else []),
            *(f"{each.operand}: {each.explanation}" for each in card.quantizations),
        ]
    if card.kind == "value":
        style["fillcolor"] = LIGHT.paper

    paint: Paint | None = None
    if overlay is not None:
        paint = overlay.paint_of(card)
        style |= {"color": LIGHT.muted, "fillcolor": paint.fill if paint else LIGHT.paper}
        if paint and paint.outlined:
            style |= {"color": LIGHT.ink, "penwidth": "2.6"}
    return style | {"label": labels.card_label(card, paint), "tooltip": _tooltip(lines)}


def _legend(scene: Scene, step: ObservedStep, overlay: Overlay | None) -> str:
    coloring, nodes = step.coloring, scene.hierarchy.program.nodes
    ops = [node for node in nodes if node.is_user_op]
    casts = [node for node in nodes if scene.hierarchy.is_amp_cast(node)]
    if coloring.dtype is None:
        summary = ["AMP is off", counted(len(ops), "op")]
    else:
        in_half = sum(node.dtype is coloring.dtype for node in ops)
        summary = [f"{in_half:,} of {counted(len(ops), 'op')} in {coloring.dtype}"]
        backward = sum(cast.phase == "backward" for cast in casts)
        summary.append(counted(len(casts) - backward, "cast"))
        if backward:
            summary[-1] += f" forward, {backward:,} backward"

    forward, backward = scene.hierarchy.count_quantizations()
    if forward or backward:
        counts = counted(forward, "quantization") + f" forward, {backward:,} backward" * bool(
            backward
        )
        summary += [f"Recipe: {recipe_names(step.layer_recipes.values())}", counts]

    if overlay is None:
        shown = {node.dtype for card in scene.cards for node in card.nodes}
        halves = sorted(map(str, {d for d in (*shown, coloring.dtype) if d and d.is_half}))
        meanings: dict[Tone, str] = {"half": " or ".join(halves), "float32": "float32"}
        if any(card.tone == "other" and card.kind != "value" for card in scene.cards):
            meanings["other"] = "another dtype"
        entries = [(FILLS[tone], STROKES[tone], words) for tone, words in meanings.items() if words]
        fills = "Fill: the precision", entries
    else:
        fills = overlay.title, [(fill, LIGHT.muted, words) for fill, words in overlay.legend]

    classes = labels.class_meanings(coloring)
    used = {card.op_class for card in scene.cards}
    kinds = {frame.kind for frame in scene.frames} | {card.kind for card in scene.cards}
    marks = {name: name in kinds for name in ("module", "folded", "region", "gradient")}
    marks["quantization"] = bool(forward or backward)
    return labels.legend_label(
        summary,
        fills,
        {name: meaning for name, meaning in classes.items() if name in used},
        marks=marks | {"cast": bool(casts), "bar": any(card.has_bar for card in scene.cards)},
        warnings=step.warnings,
    )
