"""The coloring as a film for the explorer: a scene, with the look of each card at each step."""

from collections import Counter
from typing import Any, NamedTuple

from amptutor.ir.decisions import Coloring
from amptutor.observe.steps import ObservedStep
from amptutor.support.tables import counted
from amptutor.viz.geometry import frame_title, lay_out
from amptutor.viz.labels import Overlay
from amptutor.viz.quantizers import recipe_names
from amptutor.viz.scene import Card, Link, Scene, conversion, forward_name, tone_of
from amptutor.viz.theme import darkened

# The set that each sweep grows, and the sets that still matter when it ends. The first one wins.
_GROWS = ("reach", "black", "candidate", "half", "half", "half")
_SHOWS = (
    ("reach",),
    ("black", "reach"),
    ("black", "candidate"),
    ("black", "half", "candidate"),
    ("black", "half"),
    ("black", "half"),
)
_BAR_ORDER = ("half", "candidate", "float32", "black", "reach", "open", "other")


class Chapter(NamedTuple):
    title: str
    sentence: str
    states: dict[str, str] | None  # By op; None once each has its dtype.
    added: frozenset[str] = frozenset()
    tally: str = ""
    overlay: Overlay | None = None  # Its paints replace the precision fills.


def chapters(step: ObservedStep, overlay: Overlay | None) -> list[Chapter]:
    """A step that was observed as it ran has no coloring to watch, only its result."""
    if step.policy is not None and overlay is None:
        *steps, last = steps_of(step.coloring)
        if recipes := recipe_names(step.layer_recipes.values()):
            last = last._replace(
                tally=f"The recipe {recipes} then quantizes the linear layers' operands."
            )
        return [*steps, last]
    sentence = "Each op in the precision that it ran in, and the casts between them."
    result = [Chapter("Precision", sentence, None)]
    if overlay is not None:
        sentence = f"{overlay.title}. A folded box shows the worst op in it."
        result.append(Chapter("Diagnosis", sentence, None, overlay=overlay))
    return result


def steps_of(coloring: Coloring) -> list[Chapter]:
    """The classes, the sweeps, and last the casts."""
    classes = Chapter("Classes", "The policy gives each op a class; no op has a precision yet.", {})
    if coloring.dtype is None:
        sentence = "AMP is off for this graph, so each op keeps its dtype. Pick a preset to try it."
        return [classes, Chapter("No casts", sentence, None)]
    steps = [classes]
    if coloring.algorithm == "per_op":
        sentence = (
            "No sweeps: white ops take half, black ops float32, and the rest their widest input."
        )
        states = {n: "half" if d.is_half else "float32" for n, d in coloring.decisions.items()}
        steps.append(Chapter("Op by op", sentence, states))
    sets: dict[str, set[str]] = {name: set() for name in _GROWS}
    for number, sweep in enumerate(coloring.sweeps):
        sets[_GROWS[number]].update(sweep.added)
        states = {op: name for name in reversed(_SHOWS[number]) for op in sets[name]}
        title = f"{number + 1} {sweep.title}"
        tally = f"Adds {counted(len(sweep.added), 'op')}."
        steps.append(Chapter(title, sweep.description, states, frozenset(sweep.added), tally))
    opening = "The other ops stay float32, and a" if coloring.sweeps else "A"
    sentence = (
        f"{opening} cast goes on each edge whose ends differ: "
        "one for each value, shared by its consumers."
    )
    return [*steps, Chapter("Casts", sentence, None)]


def film(scene: Scene, step: ObservedStep, overlay: Overlay | None = None) -> dict[str, Any]:
    """All that graph.js needs to draw any step without asking again."""
    coloring, steps = step.coloring, chapters(step, overlay)
    paints = {card: overlay.paint_of(card) for card in scene.cards} if overlay else {}
    geometry = lay_out(scene, {card for card, paint in paints.items() if paint and paint.note})
    bundles: dict[tuple[Card, Card], list[Link]] = {}
    for link in scene.links:
        bundles.setdefault((link.source, link.target), []).append(link)
    drawn: set[str] = set()
    links = []
    for (source, target), route in geometry.routes.items():
        bundle = bundles[source, target]
        casts = {cast.name for link in bundle for cast in link.casts}
        texts = {conversion(link.value, link.casts) for link in bundle if link.value and link.casts}
        new = casts - drawn
        text = texts.pop() if len(texts) == 1 == len(new) else counted(len(new), "cast")
        links.append(
            {
                "source": source.item.key,
                "target": target.item.key,
                "phase": source.item.phase,
                "route": route,
                "cast": text if new else "",
                "sharesCast": bool(casts and not new),
            }
        )
        drawn |= casts
    several = len(scene.hierarchy.columns) > 1
    return {
        "size": geometry.size,
        "steps": [_chapter(chapter) for chapter in steps],
        "frames": [
            {"key": frame.key, "kind": frame.kind, "title": frame_title(frame), "box": box}
            for frame, box in geometry.frames.items()
            if several or frame.kind != "column"
        ],
        "cards": [
            _card(card, steps, coloring) | {"box": box} for card, box in geometry.cards.items()
        ],
        "links": links,
    }


def _paint(fill: str) -> list[str]:
    return [fill, darkened(fill)]


def _chapter(chapter: Chapter) -> dict[str, Any]:
    legend = chapter.overlay.legend if chapter.overlay else ()
    return {
        "title": chapter.title,
        "sentence": chapter.sentence,
        "tally": chapter.tally,
        "isFinished": chapter.states is None,
        "legend": [[_paint(fill), words] for fill, words in legend],
    }


def _card(card: Card, steps: list[Chapter], coloring: Coloring) -> dict[str, Any]:
    return {
        "key": card.item.key,
        "kind": "section" if card.item.kind == "section" else card.kind,
        "phase": card.item.phase,
        "name": card.nodes[0].name if card.kind == "op" else card.item.label,
        "owner": card.owner,
        "label": card.label,
        "opClass": card.op_class,
        "forced": card.forced,
        "note": card.note,
        "size": counted(len(card.nodes), "op"),
        "casts": counted(len(card.hidden_casts), "cast") if card.hidden_casts else "",
        "hasRegion": card.has_region,
        "rows": [
            {
                "label": r.label,
                "text": r.text,
                "isCast": bool(r.casts),
                "isQuantization": r.is_quantization,
            }
            for r in card.rows
        ],
        "looks": _looks(card, steps, coloring),
    }


def _looks(card: Card, steps: list[Chapter], coloring: Coloring) -> list[dict[str, Any]]:
    """For each step, a state for the fill and the same in words. A folded card has shares too."""
    dtypes = Counter(node.dtype for node in card.nodes)
    if card.kind == "folded":
        final = _folded_look(card.tones, Counter({str(dtype): n for dtype, n in dtypes.items()}))
        final |= {"state": card.tone} if card.item.kind == "section" else {}
    else:
        text = next((str(dtype) for dtype in dtypes if tone_of(dtype) == card.tone), "")
        final = {"state": card.tone, "text": text}
    if card.kind == "value":
        return [final] * len(steps)

    names = [forward_name(node, coloring) for node in card.nodes if node.phase == "forward"]
    spelled = {"half": str(coloring.dtype), "open": ""}
    looks = []
    for step in steps:
        if step.overlay is not None:
            look = final | {"state": "blank"}
            if paint := step.overlay.paint_of(card):
                note = paint.note.strip().replace("\n", ": ")
                look |= {"state": "painted", "paint": _paint(paint.fill), "note": note}
        elif step.states is None:
            look = final
        elif card.kind == "folded" and names:
            states = Counter(step.states.get(name, "open") for name in names)
            words = Counter({spelled.get(s, s): n for s, n in states.items() if s != "open"})
            look = _folded_look(states, words)
        else:
            state = step.states.get(names[0], "open") if names else "open"
            look = {"state": state, "text": spelled.get(state, state)}
        looks.append(look if step.added.isdisjoint(names) else look | {"isNew": True})
    return looks


def _folded_look(states: Counter[Any], words: Counter[str]) -> dict[str, Any]:
    return {
        "state": next(iter(states)) if len(states) == 1 else "mixed",
        "text": ", ".join(f"{number:,} {word}" for word, number in words.most_common(2)),
        "shares": sorted(states.items(), key=lambda share: _BAR_ORDER.index(share[0])),
    }
