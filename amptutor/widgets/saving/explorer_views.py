"""What a saved `ColoringExplorer` can show. static/saved_coloring.js moves between these views.

A setting is a preset, with the forward pass or the whole step. A view is a setting with some
modules unfolded: a layout, and the panels for each card in it. There are too many ways to fold a
model to lay them all out, so the nearest come first until a budget is spent.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from amptutor.support.errors import GraphError
from amptutor.viz.hierarchy import ancestors
from amptutor.viz.story import film
from amptutor.widgets import search
from amptutor.widgets.exploration import Exploration, _family

_MOST_VIEWS, _MOST_CARDS = 120, 2500  # For the views that are not essential.

_Setting = tuple[str, bool]


def explorer_views(now: Exploration, code_of: Callable[[Exploration], str]) -> dict[str, Any]:
    start = replace(now, selected=None, query="")
    settings: dict[_Setting, dict[str, Any]] = {}
    described: dict[_Setting, dict[str, Any]] = {}
    for view in _views(start):
        preset, whole_step = setting = _setting(view)
        if setting not in settings:
            outline = _outline(view) | {"preset": preset, "wholeStep": whole_step}
            settings[setting] = outline | {"code": code_of(view), "views": []}
        settings[setting]["views"].append(_view(view, described.setdefault(setting, {})))
    return {
        "settings": list(settings.values()),
        "selected": now.selected,
        "query": now.query,
        "spellings": search.SPELLINGS,
        "canReset": not replace(now.changes, preset=None),
    }


def _setting(view: Exploration) -> _Setting:
    return view.changes.preset or "", view.whole_step


def _tried(*actions: Callable[[], Exploration]) -> Iterator[Exploration]:
    """The live explorer refuses some too, such as a view of too many cards."""
    for action in actions:
        with suppress(GraphError, ValueError):
            yield action()


def _views(start: Exploration) -> Iterator[Exploration]:
    """Each setting as it opens, and each preset unfolded. Then the nearest other foldings."""
    panels = start.panels()
    presets = ["", *panels["presets"]] if panels["presets"] else []
    firsts = [start, *_tried(*(partial(start.set_preset, name) for name in presets))]
    if panels["canTrain"]:
        firsts += [*_tried(*(partial(each.show, not start.whole_step) for each in firsts))]
    seen: set[object] = set()

    def is_new(view: Exploration) -> bool:
        before = len(seen)
        seen.add((_setting(view), view.opened))
        return len(seen) > before

    firsts = list(filter(is_new, firsts))
    extremes = list(filter(is_new, _tried(start.fold_all, start.unfold_all)))
    alike = (each.unfold_all for each in firsts if each.whole_step == start.whole_step)
    yield from [*firsts, *extremes, *filter(is_new, _tried(*alike))]

    views = cards = 0
    # A reader who has changed the preset is less likely to fold, so those have their turn later.
    waiting = deque([start, *extremes, *firsts[1:]])
    while waiting:
        for view in filter(is_new, _foldings(waiting.popleft())):
            views, cards = views + 1, cards + len(view.scene.cards)
            if views > _MOST_VIEWS or cards > _MOST_CARDS:
                return
            waiting.append(view)
            yield view


def _foldings(view: Exploration) -> Iterator[Exploration]:
    unfolds = [
        partial(view.unfold, card.item.key) for card in view.scene.cards if card.kind == "folded"
    ]
    folds = [partial(view.fold, frame.key) for frame in view.scene.frames if frame.can_fold]
    for after in _tried(view.fold_all, *unfolds, *folds, view.unfold_all):
        yield after.select(None)


def _outline(view: Exploration) -> dict[str, Any]:
    """What does not depend on folding: what lies in what, and what a search looks through."""
    hierarchy = view.hierarchy
    texts = search.texts(view._units, hierarchy, view.step)
    return {
        "groups": [
            {
                "key": group.key,
                "around": [outer.key for outer in ancestors(group)],
                "family": _family(group.key),
                "isForward": group.phase == "forward",
                "canFold": group.can_fold,
            }
            for group in hierarchy.groups.values()
        ],
        "units": [
            {
                "key": unit.key,
                "around": [outer.key for outer in ancestors(unit)],
                "names": [node.name for node in unit.nodes],
                "text": texts.get(unit, ""),
            }
            for unit in view._units
        ],
    }


def _view(view: Exploration, described: dict[str, Any]) -> dict[str, Any]:
    """`described` has what a click on each card changes. Only the lit path differs by view."""
    panels, cards = view.panels(), []
    for key in (card.item.key for card in view.scene.cards):
        if key not in described:
            after = without_paths(view.select(key).panels())
            described[key] = {name: new for name, new in after.items() if new != panels[name]}
        cards.append(described[key] | {"lit": view._keys(described[key]["details"]["path"])})
    return {
        "opened": sorted(view.opened),
        "film": film(view.scene, view.step, view.overlay),
        "panels": panels,
        "cards": cards,
    }


def without_paths(panels: dict[str, Any]) -> dict[str, Any]:
    """The file goes to other people, who need not learn the names of its author's folders."""
    details = panels["details"]
    if not details or "source" not in details:
        return panels
    source = details["source"] | {"file": details["source"]["place"]}
    return panels | {"details": details | {"source": source}}
