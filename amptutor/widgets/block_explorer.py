"""A tensor under each recipe: its blocks, their scales, and who pays for an outlier."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import anywidget
import numpy as np
import traitlets

from amptutor.amp.recipes.presets import PRESETS
from amptutor.amp.recipes.recipe import OPERANDS, Recipe, as_recipe
from amptutor.formats.dtypes import HostArray, float32
from amptutor.formats.quantizer import Quantizer
from amptutor.frontend import conversion
from amptutor.observe.blocks import LayerOperand, Outlier, QuantizedOperand
from amptutor.observe.operands import as_matrix
from amptutor.observe.sources import source_of
from amptutor.support.checks import check_choice, check_integer, check_number
from amptutor.viz import blocks as view
from amptutor.viz.figures import display_width, to_png
from amptutor.widgets.base import StaticPicture, script, stylesheet
from amptutor.widgets.saving.replies import Request, Saved, record

_OUTLIER_STOPS = 7  # The powers of ten above the tensor's amax that the slider offers.


@dataclass(frozen=True)
class _Choices:
    """The front end sends all of these with each request, so no reply depends on an earlier one."""

    layer: str
    operand: str
    recipe: str  # a key of the explorer's recipes
    outlier: float | None = None
    outlier_at: tuple[int, int] = (0, 0)
    corner: tuple[int, int] = (0, 0)  # of the part of a large matrix that the maps show

    def as_message(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}


class BlockExplorer(StaticPicture, anywidget.AnyWidget):
    """A tensor as a heat map, with a recipe's blocks, their scales, and what is flushed or clipped.

    `source` is a tensor or an array, or a graph followed by the inputs of a call. The graph's next
    step is run with no recipe and changes nothing; `layer` names one of its linear layers.
    `operand` is a field of `amp.Recipe`, such as "weight" or "grad_output". `recipe` is a preset's
    name, a `Recipe` or a `Quantizer`; by default the graph's own, or else "fp8_tensorwise".
    `outlier` is a value to write at `outlier_at`, a row and a column, in this tensor only.

    These keywords are also attributes that can be set.
    """

    _esm = script("dom.js", "controls.js", "blocks.js")
    _css = stylesheet("controls.css", "blocks.css")

    _frame = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        source: object,
        *inputs: Any,
        layer: str | None = None,
        operand: str = "input",
        recipe: Recipe | Quantizer | str | None = None,
        outlier: float | None = None,
        outlier_at: tuple[int, int] = (0, 0),
        **keyword_inputs: Any,
    ) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        self._operands: dict[str, dict[str, LayerOperand]] = {}
        for each in _read(source, inputs, keyword_inputs):
            self._operands.setdefault(each.layer, {})[each.name] = each
        layer = next(iter(self._operands)) if layer is None else self._find_layer(layer)
        self._recipes = {name: Recipe.preset(name) for name in PRESETS}
        own = {name: each["input"].recipe for name, each in self._operands.items()}
        names = {name: self._add_recipe(each) for name, each in own.items() if each}
        opening = names.get(layer) or next(iter(names.values()), "fp8_tensorwise")
        choices = _Choices(
            layer, self._check_operand(layer, operand), self._add_recipe(recipe or opening)
        )
        choices = replace(choices, outlier=_check_outlier(outlier))
        choices = self._with_outlier_at(choices, outlier_at)
        super().__init__()
        self._shown = QuantizedOperand(self._operands[layer][operand], self._recipes[opening])
        self._rows: dict[str, tuple[str, ...]] = {}
        self._show(choices)
        self.on_msg(self._on_message)

    # The controls

    @property
    def layer(self) -> str | None:
        """The linear layer's op name, or None for a tensor. A module's path can be assigned."""
        return self._choices.layer or None

    @layer.setter
    def layer(self, name: str) -> None:
        self._set(layer=self._find_layer(name))

    @property
    def operand(self) -> str:
        return self._choices.operand

    @operand.setter
    def operand(self, name: str) -> None:
        self._set(operand=self._check_operand(self._choices.layer, name))

    @property
    def recipe(self) -> Recipe:
        return self._shown.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | Quantizer | str) -> None:
        self._set(recipe=self._add_recipe(recipe))

    @property
    def outlier(self) -> float | None:
        return self._choices.outlier

    @outlier.setter
    def outlier(self, value: float | None) -> None:
        self._set(outlier=_check_outlier(value))

    @property
    def outlier_at(self) -> tuple[int, int]:
        return self._choices.outlier_at

    @outlier_at.setter
    def outlier_at(self, place: tuple[int, int]) -> None:
        self._set(**vars(self._with_outlier_at(self._choices, place)))

    # The results. The added outlier is in none of the first three.

    @property
    def flushed(self) -> float:
        """The share of the nonzero values that become zero."""
        lost = self._shown.losses()
        return lost.flushed / max(lost.total, 1)

    @property
    def clipped(self) -> float:
        """The share of the nonzero values that, times their scale, are beyond the format."""
        lost = self._shown.losses()
        return lost.clipped / max(lost.total, 1)

    @property
    def error(self) -> float:
        """The L2 distance of the quantized values from the true ones, relative to their norm."""
        return self._shown.error

    @property
    def values(self) -> HostArray:
        """The matrix that is quantized: with the outlier, and rotated if the recipe says so."""
        return self._shown.values.copy()

    @property
    def quantized(self) -> HostArray:
        """`values`, as the matmul sees them."""
        return self._shown.quantized.copy()

    @property
    def scales(self) -> HostArray:
        """What each block is multiplied by, arranged as the blocks are."""
        return self._shown.scales.copy()

    def _find_layer(self, name: object) -> str:
        layers = list(self._operands)
        if layers == [""]:
            raise ValueError("A tensor has no layers. Pass a graph and a batch to choose one.")
        for layer in layers:
            paths = (layer, layer.partition("/")[0])
            if name in (*paths, *(path.partition(".")[2] or path for path in paths)):
                return layer
        close = difflib.get_close_matches(str(name), layers, n=8, cutoff=0)
        raise ValueError(
            f"layer must name a linear layer of the graph, but got {name!r}. "
            f"The nearest are: {', '.join(close)}."
        )

    def _check_operand(self, layer: str, name: object) -> str:
        name = check_choice("operand", name, tuple(OPERANDS))
        if name not in self._operands[layer]:
            raise ValueError(
                f"{name!r} is an operand of {OPERANDS[name].matmul}, which this step does not "
                f"compute for {layer}. Choose one of: {', '.join(self._operands[layer])}."
            )
        return name

    def _add_recipe(self, given: Recipe | Quantizer | str) -> str:
        """Its name in the table, where it gets a row if it has none."""
        if isinstance(given, str) and given in self._recipes:
            return given
        recipe = Recipe.uniform(given) if isinstance(given, Quantizer) else as_recipe(given)
        if recipe is None:
            raise TypeError("recipe must be a preset's name, such as 'mxfp8', or a Recipe.")
        recipe = recipe.replace(exclude=())  # The question is what it would do to this layer.
        if recipe not in self._recipes.values():
            count = len(self._recipes) - len(PRESETS)
            self._recipes = self._recipes | {f"custom {count + 1}" if count else "custom": recipe}
        return next(name for name, each in self._recipes.items() if each == recipe)

    def _with_outlier_at(self, choices: _Choices, place: object) -> _Choices:
        """The maps move to it."""
        shape = self._operands[choices.layer][choices.operand].matrix.shape
        if not isinstance(place, tuple | list) or len(place) != 2:
            raise TypeError(f"outlier_at must be a row and a column, but got {place!r}.")
        at = [check_integer("Each index of outlier_at", index) for index in place]
        if not all(-size <= index < size for index, size in zip(at, shape, strict=True)):
            raise ValueError(
                f"outlier_at is {tuple(at)}, but the matrix has {shape[0]} rows and {shape[1]} "
                "columns. All leading axes of a tensor count as rows."
            )
        row, column = at[0] % shape[0], at[1] % shape[1]
        corner = (row - row % view.WINDOW[0], column - column % view.WINDOW[1])
        return replace(choices, outlier_at=(row, column), corner=corner)

    def _set(self, **changes: Any) -> None:
        self._show(replace(self._choices, **changes))
        self._refresh_picture()

    def _on_message(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        places: dict[str, Any] = {name: tuple(message[name]) for name in ("outlier_at", "corner")}
        self._show(_Choices(**message | places))

    def _show(self, choices: _Choices) -> None:
        """What does not fit another layer or operand gives way to the nearest that does."""
        operands = self._operands[choices.layer]
        alike = (
            o
            for name, o in operands.items()
            if OPERANDS[name].tensor == OPERANDS[choices.operand].tensor
        )
        operand = operands.get(choices.operand) or next(alike, operands["input"])
        rows, columns = operand.matrix.shape
        at = (min(choices.outlier_at[0], rows - 1), min(choices.outlier_at[1], columns - 1))
        window = view.Window.at(choices.corner, operand.matrix.shape)
        corner = (window.rows.start, window.columns.start)
        outlier = None if choices.outlier is None else Outlier(*at, choices.outlier)

        before, recipe = self._shown, self._recipes[choices.recipe]
        is_same = before.operand is operand and before.outlier == outlier
        if not is_same or before.recipe != recipe:
            self._shown = QuantizedOperand(operand, recipe, outlier)
        # The other recipes keep only their rows: nine copies of a large weight would add up.
        known = self._rows if is_same else {}
        self._rows = {
            name: known.get(name) or view.table_row(name, replace(self._shown, recipe=each))
            for name, each in self._recipes.items()
        }
        self._choices = replace(choices, operand=operand.name, outlier_at=at, corner=corner)
        self._frame = self._make_frame()

    @property
    def _window(self) -> view.Window:
        return view.Window.at(self._choices.corner, self._shown.values.shape)

    def _outlier_stops(self) -> list[float | None]:
        matrix = self._shown.operand.matrix
        amax = float(np.abs(matrix[np.isfinite(matrix)]).max(initial=0)) or 1.0
        first = math.floor(math.log10(amax)) + 1
        powers = {float(f"1e{k}") for k in range(first, first + _OUTLIER_STOPS)}
        stops = {stop for stop in powers if stop < float32.format.largest}
        return [None, *sorted(stops | {self.outlier} - {None}, key=abs)]  # type: ignore[arg-type]

    def _make_frame(self) -> dict[str, Any]:
        shown, window = self._shown, self._window
        blocks, operands = view.blocks_in(shown, window), self._operands[self._choices.layer]
        arrays = {"values": shown.values[window], "quantized": shown.quantized[window]}
        arrays |= {"scales": shown.scales[blocks], "amaxes": shown.amaxes[blocks]}
        stops = self._outlier_stops()
        return {
            "choices": self._choices.as_message(),
            "layers": [layer for layer in self._operands if layer],
            "operands": [[name, view.operand_label(name)] for name in OPERANDS if name in operands],
            "stops": [[stop, "none" if stop is None else view.number(stop)] for stop in stops],
            "shape": list(shown.operand.matrix.shape),
            "window": [[part.start, part.stop] for part in window],
            "sides": list(view.sides(shown.operand)),
            "edges": list(map(view.edges, window, shown.block)),
            "maps": [
                vars(each) | {"levels": each.levels.tobytes()} for each in view.maps(shown, window)
            ],
            "shades": view.SHADES,
            "marks": {str(level): list(mark) for level, mark in view.MARKS.items()},
            "arrays": {name: array.astype("<f4").tobytes() for name, array in arrays.items()},
            "table": [list(row) for row in view.table(self._rows.values())],
            "explanation": view.explanation(shown),
            "verdict": view.verdict(shown),
        }

    def _title(self) -> str:
        rows, columns = self._shown.operand.matrix.shape
        name = f"{self.layer or 'A tensor'}: {view.operand_label(self.operand)}"
        return f"{name} ({rows}×{columns}), under {self._choices.recipe}."

    def _picture(self) -> bytes:
        figure = view.plot_blocks(
            self._title(),
            self._shown,
            self._window,
            view.table(self._rows.values()),
            self._choices.recipe,
        )
        self._picture_width = display_width(figure)
        return to_png(figure)

    def _picture_text(self) -> str:
        return f"{self._title()} {view.verdict(self._shown)}"

    def _saved(self) -> Saved:
        choices, stops, names = self._choices, self._outlier_stops(), list(self._recipes)

        def requests() -> Iterator[Request]:
            for outlier in stops:
                for name in names:
                    wish = replace(choices, recipe=name, outlier=outlier)
                    yield Request("send", wish.as_message(), is_absolute=True)

        limit = "Switch recipe, and size the outlier. Moving it, or another tensor, needs Python."
        return Saved(limit, replies=record(self, requests))


def _check_outlier(value: object) -> float | None:
    if value is None:
        return None
    largest = float32.format.largest
    return float(check_number("outlier", value, at_least=-largest, at_most=largest))


def _read(source: object, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[LayerOperand]:
    if not (isinstance(source, list | tuple) or hasattr(source, "shape")):
        refusal = (
            "Expected a tensor, an array, or an nn.Graph and a batch, but got {}. Wrap a model in "
            "nn.TrainGraph(model, loss_fn, optimizer), or pass a tensor such as model.fc1.weight."
        )
        if operands := source_of(source, refusal).operands((inputs, keywords)):
            return operands
        raise ValueError(
            "This graph has no nn.Linear or functional.linear, which are all that a recipe "
            "quantizes. To see another tensor, pass it in the place of the graph."
        )
    if inputs or keywords:
        got = f"the keyword {next(iter(keywords))!r}" if keywords else "more arguments after it"
        raise TypeError(
            f"A tensor needs no batch, but got {got}. The options are keywords: operand, recipe, "
            "outlier and outlier_at."
        )
    tensor = conversion.as_tensor(getattr(source, "detach", lambda: source)())
    if not tensor.numel():
        raise ValueError(f"The tensor is empty: its shape is {tuple(tensor.shape)}.")
    matrix = as_matrix(tensor.float().numpy())
    return [LayerOperand(matrix, name) for name in OPERANDS]
