"""Where a learner is in the `ColoringExplorer`, and what each control does to that.

An `Exploration` never changes. Each action returns the next one, so one that fails loses nothing.
"""

from __future__ import annotations

import glob
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from amptutor.amp.markers import Place
from amptutor.amp.policy import Policy, class_of, matches, paths_of
from amptutor.amp.presets import PRESETS
from amptutor.amp.recipes.presets import PRESETS as RECIPE_PRESETS
from amptutor.amp.recipes.recipe import excluding_entries
from amptutor.ir.decisions import colored_inputs
from amptutor.observe.steps import ObservedStep
from amptutor.support.tables import counted
from amptutor.viz.details import describe
from amptutor.viz.hierarchy import Group, Hierarchy, Unit, ancestors, walk
from amptutor.viz.labels import BAR_MEANING, QUANTIZATION_MEANING, Overlay, class_meanings
from amptutor.viz.scene import Card, Scene, opened_around, opened_at_first
from amptutor.widgets.search import find
from amptutor.widgets.what_if import NO_RECIPE, RESULT, WhatIf

_MOST_CARDS = 1200  # A layout of more would keep the learner waiting.


def _family(key: str) -> str:
    """All calls of a module, and their gradients, fold together."""
    return re.sub(r"^gradient:|@\d+", "", key)


def _counts(step: ObservedStep) -> tuple[int, int, int]:
    nodes = step.stages["colored"].nodes
    ops = [node for node in nodes if node.is_user_op]
    return len(ops), sum(op.dtype.is_half for op in ops), sum(n.is_inserted_cast for n in nodes)


@dataclass(frozen=True)
class Exploration:
    base: ObservedStep  # The graph as it is.
    step: ObservedStep  # As it would be.
    hierarchy: Hierarchy
    scene: Scene
    opened: frozenset[str]
    changes: WhatIf = field(default_factory=WhatIf)
    whole_step: bool = False
    selected: str | None = None  # The key of a unit or a group.
    query: str = ""
    overlay: Overlay | None = None  # A diagnosis's findings.

    @staticmethod
    def start(base: ObservedStep, overlay: Overlay | None = None) -> Exploration:
        focus = overlay.reveal if overlay else ()
        hierarchy = Hierarchy.of(base, "colored", *focus[:1])
        opened = opened_at_first(hierarchy, focus)
        scene = Scene(hierarchy, base.coloring, opened)
        families = frozenset(map(_family, opened))
        start = Exploration(base, base, hierarchy, scene, families, overlay=overlay)
        return start.reveal(focus[0]) if focus else start

    @property
    def can_change(self) -> bool:
        """A diagnosis's measurements hold only for the settings that they were made under."""
        return self.base.policy is not None and self.overlay is None

    # Looking.

    def select(self, key: str | None) -> Exploration:
        return replace(self, selected=key)

    def move(self, by: int) -> Exploration:
        """Selects the next or the previous card."""
        cards = self.scene.cards
        if not cards:
            return self
        place = 0 if self.card is None else max(0, min(cards.index(self.card) + by, len(cards) - 1))
        return self.select(cards[place].item.key)

    def reveal(self, name: str) -> Exploration:
        """Selects a node by its name, and unfolds what hides it."""
        if name not in self.hierarchy.unit_of:
            return self
        opened = self.opened | set(map(_family, opened_around(self.hierarchy, [name])))
        return self._opening(opened).select(self.hierarchy.unit_of[name].key)

    def search(self, query: str) -> Exploration:
        """Goes to the first hit, unless the selection is one."""
        after = replace(self, query=query)
        return (
            after
            if any(unit.key == self.selected for unit in after.matches)
            else after.next_match(1)
        )

    def next_match(self, by: int) -> Exploration:
        keys = [unit.key for unit in self.matches]
        if not keys:
            return self
        place = keys.index(self.selected) + by if self.selected in keys else min(by, 0)
        return self.reveal(self.matches[place % len(keys)].nodes[0].name)

    def unfold(self, key: str | None = None) -> Exploration:
        """Unfolds a group; by default the selected one."""
        group = self.hierarchy.groups.get(key or (self.card.item.key if self.card else ""))
        if group is None:
            return self
        after = self._opening(self.opened | {_family(group.key)})
        inside = [card.item.key for card in after.scene.cards if group in ancestors(card.item)]
        return after.select(inside[0]) if inside and self.selected == group.key else after

    def fold(self, key: str | None = None) -> Exploration:
        """Folds a group; by default the one around the selection."""
        group = self.hierarchy.groups.get(key) if key else self._around_selection
        if group is None:
            return self
        return self._opening(self.opened - {_family(group.key)}).select(group.key)

    def unfold_all(self) -> Exploration:
        modules = (group for group in self.hierarchy.groups.values() if group.phase == "forward")
        return self._opening(self.opened | {_family(group.key) for group in modules})

    def fold_all(self) -> Exploration:
        return self._opening(frozenset())

    def show(self, whole_step: bool) -> Exploration:
        return replace(self, whole_step=whole_step)._showing(self.step)

    # Trying.

    def set_preset(self, name: str) -> Exploration:
        return self._trying(preset=name or None)

    def set_recipe(self, name: str) -> Exploration:
        """With no recipe, there is nothing to leave layers out of."""
        has_one = replace(self.changes, recipe_name=name or None).recipe(self.base) is not None
        return self._trying(
            recipe_name=name or None, excluded=self.changes.excluded if has_one else {}
        )

    def exclude(self, entry: str, on: bool) -> Exploration:
        others = {name: out for name, out in self.changes.excluded.items() if name != entry}
        was_on = self.base.recipe is not None and glob.escape(entry) in self.base.recipe.exclude
        return self._trying(excluded=others | ({entry: on} if on != was_on else {}))

    def set_class(self, op: str, op_class: str) -> Exploration:
        others = replace(
            self.changes, classes={k: v for k, v in self.changes.classes.items() if k != op}
        )
        nodes = self.step.uncast.nodes
        definition = next(node.definition for node in nodes if node.op == op and node.definition)
        is_change = class_of(others.policy(self.base), definition) != op_class
        return self._trying(classes={**others.classes, **({op: op_class} if is_change else {})})

    def keep(self, entry: str, on: bool) -> Exploration:
        others = {name: kept for name, kept in self.changes.kept.items() if name != entry}
        was_on = (
            glob.escape(entry) in replace(self.changes, kept=others).policy(self.base).keep_fp32
        )
        return self._trying(kept=others | ({entry: on} if on != was_on else {}))

    def mark(self, op: str, place: int, color: str | None) -> Exploration:
        """Puts a marker on an op's result or on one of its inputs. No color takes it away."""
        key: Place = op if place == RESULT else (op, place)
        others = {other: value for other, value in self.changes.markers.items() if other != key}
        is_change = dict(WhatIf().policy(self.base).markers).get(key) != color
        return self._trying(markers=others | ({key: color} if is_change else {})).reveal(op)

    def reset(self) -> Exploration:
        return replace(self, changes=WhatIf())._showing(self.base)

    def _trying(self, **changes: Any) -> Exploration:
        what_if = replace(self.changes, **changes)
        return replace(self, changes=what_if)._showing(what_if.apply(self.base))

    def _showing(self, step: ObservedStep) -> Exploration:
        step = step.whole() if self.whole_step else step
        stage = "train_step" if self.whole_step else "colored"
        hierarchy = Hierarchy.of(step, stage, *(self.overlay.reveal[:1] if self.overlay else ()))
        return replace(self, step=step, hierarchy=hierarchy)._opening(self.opened)

    def _opening(self, opened: frozenset[str]) -> Exploration:
        if self.scene.hierarchy is self.hierarchy and opened == self.opened:
            return self
        keys = {key for key in self.hierarchy.groups if _family(key) in opened}
        scene = Scene(self.hierarchy, self.step.coloring, keys)
        if len(scene.cards) > _MOST_CARDS:
            raise ValueError(
                f"That would show {len(scene.cards):,} boxes, and at most {_MOST_CARDS:,} can be "
                "laid out quickly. Unfold one module at a time, or search for an op."
            )
        return replace(self, scene=scene, opened=opened)

    # What the panels say.

    @cached_property
    def card(self) -> Card | None:
        """The selected card, or the folded one that hides it."""
        units = (unit for unit in self._units if unit.key == self.selected)
        item = self.hierarchy.groups.get(self.selected or "") or next(units, None)
        around = [] if item is None else [*ancestors(item), item]
        return next((card for card in self.scene.cards if card.item in around), None)

    @cached_property
    def matches(self) -> list[Unit]:
        return find(self.query, self._units, self.hierarchy, self.step)

    @property
    def _units(self) -> list[Unit]:
        columns = [frame for frame in self.scene.frames if frame.kind == "column"]
        return [item for column in columns for item in walk(column) if isinstance(item, Unit)]

    @property
    def _around_selection(self) -> Group | None:
        around = [] if self.card is None else ancestors(self.card.item)
        return next((group for group in reversed(around) if group.can_fold), None)

    def panels(self) -> dict[str, Any]:
        """All that coloring.js shows beside the graph."""
        coloring, base = self.step.coloring, self.base
        (ops, half, casts), (_, half_before, casts_before) = map(_counts, (self.step, self.base))
        own = next((name for name in PRESETS if Policy.preset(name) == base.policy), "custom")
        details = self._details(self.card) if self.card else None
        keys = [unit.key for unit in self.matches]
        found = counted(len(keys), "hit") if self.query.strip() else ""
        return {
            "canTrain": base.trains,
            "wholeStep": self.whole_step,
            "halfName": str(coloring.dtype or "half"),
            "ops": ops,
            "half": [half, half - half_before],
            "casts": [casts, casts - casts_before],
            "backwardCasts": sum(
                node.phase == "backward" and self.hierarchy.is_amp_cast(node)
                for node in self.hierarchy.program.nodes
            ),
            "ownPolicy": own if base.coloring.dtype else "AMP off",
            "presets": list(PRESETS) if self.can_change else [],
            "preset": self.changes.preset or "",
            **self._recipe_panel(),
            "classes": class_meanings(coloring),
            "barMeaning": BAR_MEANING,
            "warnings": () if self.overlay else self.step.warnings,  # A report lists its own.
            "culprit": self.overlay.reveal[0] if self.overlay and self.overlay.reveal else None,
            "selected": self.card.item.key if self.card else None,
            "details": details,
            "lit": self._keys(details["path"] if details else []),
            "query": self.query,
            "matches": self._keys([unit.nodes[0].name for unit in self.matches]),
            "found": f"{keys.index(self.selected) + 1} of {found}"
            if self.selected in keys
            else found,
        }

    def _recipe_panel(self) -> dict[str, Any]:
        own, has_linear = self.base.recipe, any(n.op == "linear" for n in self.step.uncast.nodes)
        offered = [NO_RECIPE] * bool(own) + list(RECIPE_PRESETS)
        return {
            "ownRecipe": own.name if own else NO_RECIPE,
            "recipes": offered if self.can_change and has_linear else [],
            "recipe": self.changes.recipe_name or "",
            "quantizations": list(self.hierarchy.count_quantizations()),
            "quantizationMeaning": QUANTIZATION_MEANING,
        }

    def _keys(self, names: list[str]) -> list[str]:
        cards = [self.scene.card_of(name) or self.scene.card_of(f"{name}#0") for name in names]
        return list(dict.fromkeys(card.item.key for card in cards if card))

    def _details(self, card: Card) -> dict[str, Any]:
        details = describe(card, self.hierarchy, self.step)
        around, name = self._around_selection, details["op"]
        details["canUnfold"] = card.kind == "folded"
        if around is not None:
            details |= {"around": around.label, "aroundKey": around.key}
        if self.overlay is not None and card.kind != "folded":
            details["facts"][:0] = self.overlay.facts.get(name, ())
        if self.step.policy is None or not self.can_change:
            return details
        if place := self.changes.marked(self.base).places.get(name):
            return details | {"addedMarker": (place, RESULT) if isinstance(place, str) else place}
        if name is not None or (card.item.kind == "module" and card.nodes):
            details["keep"] = self._keep_box(card, name, self.step.policy)
            details["exclude"] = self._exclude_box(card, name)
        if name is not None:
            program = self.step.uncast
            node = program.by_name[name]
            assert node.definition is not None
            floats = colored_inputs(node, program)
            places = [(RESULT, "its result")] if node.dtype.is_floating_point else []
            for number, (role, value) in enumerate(zip(node.roles, node.inputs, strict=True)):
                places += [(number, f"its input {role}")] if value in floats else []
            op_class = class_of(self.step.policy, node.definition)
            details |= {"opType": node.op, "opClass": op_class, "places": places}
        return details

    def _exclude_box(self, card: Card, op: str | None) -> dict[str, Any] | None:
        """For a linear layer, or a module that has one. `by` is as for `_keep_box`."""
        recipe, nodes = self.step.recipe, self.step.uncast.by_name
        layers = [node for node in ([nodes[op]] if op else card.nodes) if node.op == "linear"]
        if recipe is None or not layers:
            return None
        entry = op or card.item.label
        paths = paths_of(layers[0] if op else layers[0]._replace(name=entry, module=entry))
        entries = sorted(excluding_entries(recipe, paths))
        by = [f"exclude has {each!r}" for each in entries if each != glob.escape(entry)]
        is_on = bool(entries)
        if op and "recipe" in dict(layers[0].attributes):
            by, is_on = ["use_recipe decides for it"], op not in self.step.layer_recipes
        return {"entry": entry, "on": is_on, "by": by[0] if by else ""}

    def _keep_box(self, card: Card, op: str | None, policy: Policy) -> dict[str, Any]:
        """`by` names what keeps it in float32 already, where this box could not undo that."""
        entry = op or card.item.label
        node = (
            self.step.uncast.by_name[op] if op else card.nodes[0]._replace(name=entry, module=entry)
        )
        entries = [each for each in policy.keep_fp32 if matches(each, node)]
        by = [f"keep_fp32 has {each!r}" for each in entries if each != glob.escape(entry)]
        if op and node.region and not node.region.enable:
            by.append("it is inside auto_cast(enable=False)")
        return {"entry": entry, "on": bool(entries or by), "by": by[0] if by else ""}
