"""Would fp8 work for my model? Each linear layer's error under each recipe, as a table."""

import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amptutor.amp.recipes.presets import PRESETS
from amptutor.amp.recipes.recipe import (
    Recipe,
    as_recipe,
    excluding_entries,
    quantizers_of,
    unmatched_message,
)
from amptutor.diagnosis.layer_errors import MatmulError, excess, measure_layer
from amptutor.diagnosis.quantization_wording import describe_error, describe_loss, error_text
from amptutor.diagnosis.wording import wrapped
from amptutor.observe.operands import LayerOperands
from amptutor.observe.sources import source_of
from amptutor.support.source import warn
from amptutor.support.tables import counted, format_table

Recipes = Iterable[Recipe | str] | Mapping[str, Recipe | str] | Recipe | str | None
# One batch cannot judge delayed scaling, whose trouble lies between steps.
_USUAL = tuple(name for name in PRESETS if name != "fp8_delayed")
_CELL = "padding: 3px 10px; text-align: right; white-space: nowrap;"
_OVER = "background: #f2ab63; color: #1f2328; font-weight: 600"


@dataclass(frozen=True)
class RecipeTable:
    """Each linear layer's error under each recipe. It prints, and a notebook shows it."""

    layers: tuple[str, ...]
    errors: Mapping[str, tuple[MatmulError, ...]]  # by recipe: one for each matmul of each layer
    notes: tuple[str, ...] = ()

    def _of(self, recipe: str) -> tuple[MatmulError, ...]:
        if recipe not in self.errors:
            raise ValueError(f"The table has no {recipe!r}, but {', '.join(self.errors)}.")
        return self.errors[recipe]

    def worst(self, recipe: str, layer: str | None = None) -> MatmulError | None:
        """The matmul that is nearest its limit, or furthest over. None if none is quantized."""
        if layer is not None and layer not in self.layers:
            raise ValueError(f"The table has no layer {layer!r}, but {', '.join(self.layers)}.")
        entries = (entry for entry in self._of(recipe) if layer in (None, entry.layer))
        return max(entries, key=excess, default=None)

    def over_limit(self, recipe: str) -> list[str]:
        """The layers to leave out of that recipe."""
        return list(dict.fromkeys(e.layer for e in self._of(recipe) if e.is_over_limit))

    def _rows(self) -> list[tuple[str, list[MatmulError | None]]]:
        return [(name, [self.worst(each, name) for each in self.errors]) for name in self.layers]

    def _findings(self) -> list[str]:
        findings = []
        for recipe in self.errors:
            if (over := self.over_limit(recipe)) and (worst := self.worst(recipe)):
                findings.append(
                    f"{recipe} is over its limit (!) in {counted(len(over), 'layer')}. "
                    f"{describe_error(worst)} {describe_loss(worst)}"
                )
        return [*(findings or ["No layer is over its format's limit."]), *self.notes]

    def __repr__(self) -> str:
        rows = [(name, *map(_cell, entries)) for name, entries in self._rows()]
        table = format_table(("layer", *self.errors), rows)
        return "\n\n".join([table, "\n".join(wrapped(text, "- ") for text in self._findings())])

    def _repr_html_(self) -> str:
        def cell(entry: MatmulError | None) -> str:
            if entry is None:
                return f'<td style="{_CELL}">-</td>'
            hint = html.escape(f"{describe_error(entry)} {describe_loss(entry)}")
            style = _CELL + _OVER * entry.is_over_limit
            return f'<td title="{hint}" style="{style}">{_cell(entry)}</td>'

        def title(name: str) -> str:
            return f'<th style="{_CELL}">{html.escape(name)}</th>'

        heading = "".join(map(title, ("layer", *self.errors)))
        rows = "".join(
            f"<tr>{title(name)}{''.join(map(cell, entries))}</tr>" for name, entries in self._rows()
        )
        findings = "".join(f"<li>{html.escape(text)}</li>" for text in self._findings())
        table = f"<table><thead><tr>{heading}</tr></thead><tbody>{rows}</tbody></table>"
        return (
            f'<div class="mathjax_ignore" style="overflow-x: auto">{table}<ul>{findings}</ul></div>'
        )


def _cell(entry: MatmulError | None) -> str:
    if entry is None:
        return "-"
    return error_text(entry) + " !" * entry.is_over_limit


def named_recipes(recipes: Recipes) -> dict[str, Recipe]:
    """By the titles of their columns."""
    if recipes is None:
        recipes = _USUAL
    if isinstance(recipes, Mapping):
        pairs = [(str(name), recipe) for name, recipe in recipes.items()]
    elif isinstance(recipes, Iterable) and not isinstance(recipes, str):
        pairs = [("", recipe) for recipe in recipes]
    else:
        pairs = [("", recipes)]
    named: dict[str, Recipe] = {}
    for title, given in pairs:
        if (recipe := as_recipe(given)) is None:
            raise TypeError("recipes takes presets' names and amp.Recipe objects, but not None.")
        title = title or recipe.name
        named[f"{title} ({len(named) + 1})" if title in named else title] = recipe
    if not named:
        raise ValueError("recipes is empty. Leave it out for the presets, or pass ['mxfp8'].")
    return named


def tabulate(
    layers: Sequence[LayerOperands], recipes: Mapping[str, Recipe], notes: Sequence[str] = ()
) -> RecipeTable:
    """`notes` say what the source has left out."""
    if not layers:
        raise ValueError(
            "No linear layer ran, and a recipe quantizes nothing else: no convolution or matmul."
        )
    for layer in layers:
        for name, tensor in layer.tensors.items():
            if not np.isfinite(tensor).all():
                raise ValueError(
                    f"The {name} of {layer.name} holds inf or NaN with no recipe at all. "
                    "Use diagnose to find the cause first."
                )
    errors = {}
    for title, recipe in recipes.items():
        matched = [excluding_entries(recipe, layer.paths) for layer in layers]
        for entry in set(recipe.exclude).difference(*matched):
            warn(unmatched_message(entry, (layer.name for layer in layers)))
        kept = (layer for layer, entries in zip(layers, matched, strict=True) if not entries)
        errors[title] = tuple(entry for layer in kept for entry in measure_layer(layer, recipe))

    notes = ["Each cell is the error of the matmul that is worst for its limit.", *notes]
    if not any("grad_output" in layer.tensors for layer in layers):
        notes.append("No gradient was computed, so this judges inference, and not training.")
    if any(q.scale == "delayed" for r in recipes.values() for q in quantizers_of(r).values()):
        notes.append("Delayed scaling is at its best here: its history holds this very batch.")
    return RecipeTable(tuple(layer.name for layer in layers), errors, tuple(notes))


def _joined(parts: Sequence[RecipeTable]) -> RecipeTable:
    """Each matmul as it is in its worst micro-batch."""
    errors = {
        title: tuple(
            max(same, key=excess) for same in zip(*(p.errors[title] for p in parts), strict=True)
        )
        for title in parts[0].errors
    }
    return RecipeTable(parts[0].layers, errors, parts[0].notes)


def compare_recipes(
    graph: object, /, *inputs: Any, recipes: Recipes = None, **keyword_inputs: Any
) -> RecipeTable:
    """Each linear layer's error under each recipe, for the operands of the graph's next call.

    That call is replayed with AMP off and no recipe, at the graph's loss scale. `recipes` are names
    and `amp.Recipe` objects, in a list or by title; by default, all presets but delayed scaling.
    No state changes, and no hook is called.
    """
    source = source_of(
        graph,
        "compare_recipes takes an nn.Graph, but got {}. Wrap a model in nn.TrainGraph(model, "
        "loss_fn, optimizer). For a PyTorch model, use flow.pytorch.compare_recipes.",
    )
    named = named_recipes(recipes)
    with source.replayer([(inputs, keyword_inputs)]) as replayer:
        settings = replayer.settings.without_recipes()._replace(dtype=None)
        return _joined([tabulate(replayer.operands(b, settings), named) for b in replayer.batches])
