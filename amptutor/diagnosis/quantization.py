"""Judges a step under its recipe, and searches for a recipe that suits every batch.

The other verdicts are reached without the recipe, whose error would drown that of half precision.
Here each layer's matmuls are judged alone, and then the step's results, which may amplify them.
"""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from amptutor.amp.recipes.recipe import Recipe, quantizers_of
from amptutor.diagnosis import scales, trails, verdicts
from amptutor.diagnosis.layer_errors import Limits, MatmulError, excess, limits_of, measure_layer
from amptutor.observe.operands import LayerOperands
from amptutor.observe.replays import Batch, Replay, Replayer, Settings

# From coarse to fine. A scale that is made anew, and for fewer values, loses fewer of them.
_FINER = {4: ("nvfp4",), 8: ("fp8_tensorwise", "fp8_rowwise", "mxfp8")}
_MOST_TRIMS = 8


class Assessment(NamedTuple):
    """One batch under a recipe."""

    replay: Replay
    errors: tuple[MatmulError, ...]  # in the order of the layers
    limits: Limits  # for the step's results
    spoiled: str | None  # a result that is too far off, or a parameter whose gradient is not finite
    without_history: bool  # whether delayed scaling is at its first step

    @property
    def over_limit(self) -> list[MatmulError]:
        """The worst first. Of those that are about as bad, the earliest harms the later ones."""
        over = [entry for entry in self.errors if entry.is_over_limit]
        forward = [entry for entry in over if entry.matmul == "output"]
        backward = [entry for entry in over[::-1] if entry.matmul != "output"]
        return sorted([*forward, *backward], key=lambda e: -round(min(e.error, 1), 1) / e.limit)

    @property
    def is_healthy(self) -> bool:
        return not self.over_limit and self.spoiled is None

    @property
    def suspects(self) -> list[MatmulError]:
        """The matmuls to blame, the likeliest first."""
        trail: set[str] = set()
        if self.spoiled is not None and self.spoiled not in self.replay.program.gradients:
            trail = {jump.name for jump in trails.jumps_before(self.replay, self.spoiled)}
        return self.over_limit or sorted(
            self.errors, key=lambda e: (e.matmul != "output", e.op not in trail, -excess(e))
        )


def spoiled_result(replay: Replay, limit: float) -> str | None:
    results = trails.results(replay)
    for name in (*results, *trails.predictions(replay)):
        tensor, is_scalar = replay.tensors[name], replay.program.by_name[name].type.size == 1
        # Near its optimum, any rounding may double a loss.
        if (tensor.has_faults and name in results) or tensor.error * (
            min(tensor.peak, 1) if is_scalar else 1
        ) > limit:
            return name
    return next(iter(scales.overflowing_parameters(replay)), None)


def depends_on_loss_scale(recipes: Sequence[Recipe]) -> bool:
    """Whether a gradient is quantized with no scale of its own, or with that of earlier steps."""
    gradients = (q for r in recipes for q in (r.grad_output, r.grad_output_for_grad_weight) if q)
    return any(q.scale in (None, "delayed") and q.elements.exponent_bits < 8 for q in gradients)


def _measure(layer: LayerOperands) -> list[MatmulError]:
    """An empty history means the scale 1, for one step. That must not hide the steps after it."""
    if layer.recipe is None:
        return []
    errors = measure_layer(layer, layer.recipe)
    filled = {operand: history for operand, history in layer.histories.items() if history.any()}
    if len(filled) == len(layer.histories):
        return errors
    later = measure_layer(replace(layer, histories=filled), layer.recipe)
    return [max(pair, key=excess) for pair in zip(errors, later, strict=True)]


class RecipeJudge:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self._assessments: dict[tuple[Batch, Settings], Assessment] = {}

    def assess(self, batch: Batch, settings: Settings) -> Assessment:
        if (batch, settings) not in self._assessments:
            layers, replay = (
                self.replayer.operands(batch, settings),
                self.replayer.replay(batch, settings),
            )
            errors = (entry for layer in layers for entry in _measure(layer))
            limits = max(limits_of(each, "output") for each in self.replayer.recipes(settings))
            is_new = any(not h.any() for layer in layers for h in layer.histories.values())
            self._assessments[batch, settings] = Assessment(
                replay, tuple(errors), limits, spoiled_result(replay, limits.output), is_new
            )
        return self._assessments[batch, settings]

    def failure(self, settings: Settings) -> Assessment | None:
        """The first batch that the recipe harms."""
        if not self.replayer.recipes(settings):
            return None
        assessed = (self.assess(batch, settings) for batch in self.replayer.batches)
        return next((each for each in assessed if not each.is_healthy), None)

    def worst(self, settings: Settings) -> Assessment:
        """The first batch that fails, or else the one that comes closest."""
        assessed = (self.assess(batch, settings) for batch in self.replayer.batches)
        return self.failure(settings) or max(
            assessed, key=lambda each: max(map(excess, each.errors), default=0.0)
        )

    def _presets(self, settings: Settings, recipe: Recipe, *, wider: bool) -> Iterator[Settings]:
        bits = min(quantizer.elements.bits for quantizer in quantizers_of(recipe).values())
        if wider:
            names = _FINER[8] if bits < 8 else ()
        else:
            names = _FINER.get(bits, ())
            names = names[names.index(recipe.name) + 1 :] if recipe.name in names else names
        for name in names:
            yield settings._replace(recipe=Recipe.preset(name).replace(exclude=recipe.exclude))

    def _leaving_out(self, settings: Settings, recipe: Recipe) -> tuple[Settings, list[str]]:
        """As few layers as do it. If `use_recipe` is at fault, the settings still fail."""

        def without(layers: Sequence[str]) -> Settings:
            names = dict.fromkeys([*recipe.exclude, *map(glob.escape, layers)])
            return settings._replace(recipe=recipe.replace(exclude=tuple(names)))

        layers: list[str] = []
        while failure := self.failure(without(layers)):
            suspects = list(
                dict.fromkeys(e.layer for e in failure.suspects if e.layer not in layers)
            )
            if not suspects:
                return without(layers), layers
            # With no layer over its limit, each round guesses twice as many.
            layers += suspects if failure.over_limit else suspects[: len(layers) or 1]
        for layer in layers[::-1][:_MOST_TRIMS]:
            fewer = [name for name in layers if name != layer]
            layers = layers if self.failure(without(fewer)) else fewer
        return without(layers), layers

    def _trials(self, settings: Settings, failure: Assessment) -> Iterator[Settings]:
        if self.replayer.can_scale and scales.overflowing_parameters(failure.replay):
            yield settings._replace(scale=settings.scale / 4)  # It was at the edge of overflow.
        if (recipe := settings.recipe) is None:
            return
        yield from self._presets(settings, recipe, wider=False)
        fewer, layers = self._leaving_out(settings, recipe)
        is_most = 2 * len(layers) > len({entry.layer for entry in failure.errors})
        if is_most:
            yield from self._presets(settings, recipe, wider=True)
        removed = settings._replace(recipe=None)
        yield removed if self.replayer.recipes(fewer) == self.replayer.recipes(removed) else fewer

    def find_fix(self, settings: Settings) -> Settings | None:
        """Tries finer scales, then leaving layers out, and where those are most, more bits."""
        if (failure := self.failure(settings)) is None:
            return settings
        return next((s for s in self._trials(settings, failure) if self._suits(s, settings)), None)

    def _suits(self, trial: Settings, settings: Settings) -> bool:
        plain = trial.without_recipes()
        if (
            trial.scale != settings.scale
            and verdicts.judge(self.replayer, plain).verdict != "healthy"
        ):
            return False
        return self.failure(trial) is None

    def in_place_of_use_recipe(self, settings: Settings) -> str | None:
        """A preset that would suit the layers which no setting of the graph's can reach."""
        for name in _FINER[8]:
            trial = settings._replace(recipe=Recipe.preset(name), overrides_recipes=True)
            if self.failure(trial) is None:
                return name
        return None
