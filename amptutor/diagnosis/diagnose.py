"""From a step source and its batches to a report."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from amptutor.diagnosis import quantization_wording, scales, wording
from amptutor.diagnosis.fix import Fix, describe_fix
from amptutor.diagnosis.layer_errors import MatmulError
from amptutor.diagnosis.quantization import RecipeJudge, depends_on_loss_scale
from amptutor.diagnosis.report import Report, tensor_reports
from amptutor.diagnosis.reported_step import ReportedStep
from amptutor.diagnosis.search import Candidate, find_fix, rounding_op
from amptutor.diagnosis.verdicts import Finding, Verdict, judge
from amptutor.observe.plan import Plan
from amptutor.observe.ranges import Ranges
from amptutor.observe.replays import Replay, Replayer, Settings
from amptutor.observe.sources import Arguments, source_of

MOST_BATCHES = 1000
_BEFORE_GRADIENTS = ("state_poisoned", "not_amp", "raises", "forward_overflow")


class _Conclusion(NamedTuple):
    verdict: Verdict
    replay: Replay
    culprit: str | None
    evidence: list[str]
    span: scales.ScaleRange | None
    fix: Fix | None = None
    warnings: Sequence[str] = ()
    matmuls: tuple[MatmulError, ...] = ()


def calls_of(args: tuple[Any, ...], kwargs: dict[str, Any], more_batches: Any) -> list[Arguments]:
    is_one_batch = isinstance(more_batches, Mapping | str) or hasattr(more_batches, "shape")
    if is_one_batch or not isinstance(more_batches, Iterable):
        raise TypeError(
            "more_batches must be a list of batches, such as [(x2, y2), (x3, y3)], "
            f"but got {type(more_batches).__name__}."
        )
    calls = [(args, kwargs)]
    for batch in itertools.islice(more_batches, MOST_BATCHES + 1):
        if kwargs and isinstance(batch, Mapping):
            calls.append((args, kwargs | dict(batch)))
        elif isinstance(batch, tuple | list) and len(batch) == len(args) > 1:
            calls.append((tuple(batch), kwargs))
        elif len(args) == 1:
            is_packed = isinstance(batch, tuple) and len(batch) == 1
            calls.append((batch if is_packed else (batch,), kwargs))
        else:
            form = f"a tuple of {len(args)} inputs" if args else "a dict of keyword inputs"
            raise TypeError(
                f"Each of more_batches must be {form}, like the first batch, but number "
                f"{len(calls)} is not. For one more batch, write more_batches=[(x2, y2)]."
            )
    if len(calls) > MOST_BATCHES + 1:
        raise ValueError(
            f"more_batches has more than {MOST_BATCHES:,} batches, and each is replayed several "
            "times. Pass a few, for example with itertools.islice(batches, 4)."
        )
    return calls


def _without_recipe(replayer: Replayer) -> Settings:
    settings = replayer.settings
    return settings.without_recipes() if replayer.recipes(settings) else settings


def _scale_range(replayer: Replayer, finding: Finding) -> scales.ScaleRange | None:
    """None where the scale plays no part: the gradients are lost already, or are all float32."""
    if not replayer.can_scale or finding.verdict in _BEFORE_GRADIENTS:
        return None
    nodes = finding.replay.program.nodes
    if finding.verdict == "healthy" and not any(n.dtype.is_half for n in nodes):
        return None
    return scales.find_scales(replayer, _without_recipe(replayer))


def _scale_evidence(replayer: Replayer, span: scales.ScaleRange) -> list[str]:
    below = None
    if not span.usable and span.highest >= span.floor:
        highest = replayer.replays(_without_recipe(replayer)._replace(scale=2.0**span.highest))
        below = next(filter(scales.starved_parameters, highest), None)
    return wording.scale_range(span, below)


def _which_batch(replayer: Replayer, replay: Replay) -> list[str]:
    sentence = f"This is about batch {replay.batch.number}, counting from 0."
    return [sentence] if replayer.batches[-1].number else []


def _about_half(
    replayer: Replayer, finding: Finding, fix: Callable[[Candidate, Replay], Fix]
) -> _Conclusion:
    """`finding` is of a replay with no recipe. A fix must also suit the recipe, or change it."""
    replay, span = finding.replay, _scale_range(replayer, finding)
    evidence = _which_batch(replayer, replay) * (finding.verdict != "healthy")
    evidence += wording.evidence(finding)
    if span is not None:
        evidence += _scale_evidence(replayer, span)
    if replayer.is_training and finding.verdict != "raises" and not finding.faults:
        evidence += wording.scaler_reaction(finding, replayer, span)
    found = _Conclusion(finding.verdict, replay, finding.culprit, evidence, span)
    if finding.verdict == "healthy":
        return found._replace(evidence=evidence + wording.notes(finding))
    if replayer.recipes(replayer.settings):
        evidence.append("The recipe is not the cause: these numbers are from a replay without it.")
    if finding.verdict == "not_amp":
        return found
    if (candidate := find_fix(replayer, _without_recipe(replayer))) is None:
        return found._replace(evidence=evidence + wording.own_casts(finding))
    if replayer.explores and (rounding := rounding_op(finding, candidate)):
        evidence.insert(
            0, f"The rounding in {rounding} does the harm. It shows in {found.culprit}."
        )
        found = found._replace(culprit=rounding)
    own = candidate.settings._replace(recipe=replayer.settings.recipe, overrides_recipes=False)
    if (settings := RecipeJudge(replayer).find_fix(own)) is None:
        return found._replace(evidence=[*evidence, quantization_wording.use_recipe_note(None)])
    return found._replace(fix=fix(candidate._replace(settings=settings), replay))


def _about_recipe(
    replayer: Replayer, without: Finding, fix: Callable[[Candidate, Replay], Fix]
) -> _Conclusion:
    """For a step that is healthy `without` its recipe."""
    settings, recipe_judge = replayer.settings, RecipeJudge(replayer)
    worst = recipe_judge.worst(settings)
    evidence = _which_batch(replayer, worst.replay) + quantization_wording.evidence(worst)
    found = _Conclusion("healthy", worst.replay, None, evidence, None, matmuls=worst.errors)
    if worst.is_healthy:
        is_free = not depends_on_loss_scale(replayer.recipes(settings))
        if span := _scale_range(replayer, without) if is_free else None:
            evidence += _scale_evidence(replayer, span)
        return found._replace(span=span, warnings=quantization_wording.warnings(worst))
    culprit = next((entry.op for entry in worst.suspects), None)
    found = found._replace(verdict="quantization_loss", culprit=culprit)
    if fixed := recipe_judge.find_fix(settings):
        return found._replace(fix=fix(Candidate(fixed), worst.replay))
    note = quantization_wording.use_recipe_note(recipe_judge.in_place_of_use_recipe(settings))
    return found._replace(evidence=[*evidence, note])


def make_report(
    replayer: Replayer,
    ranges: Callable[[int], Ranges],
    describe: Callable[[Any, Candidate, Replay], Fix] = describe_fix,
) -> Report:
    """`ranges` gives those of a batch, by its number."""
    settings = replayer.settings
    has_recipe = bool(replayer.recipes(settings))
    finding = judge(replayer, _without_recipe(replayer))
    conclude = _about_recipe if has_recipe and finding.verdict == "healthy" else _about_half
    found = conclude(replayer, finding, functools.partial(describe, replayer))
    replay = found.replay
    step = replayer.step(replay.batch, settings) if has_recipe else replay.step
    plan = Plan(step)
    return Report(
        verdict=found.verdict,
        culprit=next((op for op in plan.ops if op.name == found.culprit), None),
        evidence=tuple(dict.fromkeys(found.evidence)),
        fix=found.fix,
        batch=replay.batch.number,
        scale=replay.settings.scale if replayer.is_training else None,
        usable_scales=found.span.usable if found.span else None,
        warnings=(*found.warnings, *plan.warnings),
        tensors=tensor_reports(replay),
        plan=plan,
        _step_source=ReportedStep(step, functools.partial(ranges, replay.batch.number)),
        matmuls=found.matmuls,
    )


def diagnose(
    graph: object, /, *inputs: Any, more_batches: Any = (), **keyword_inputs: Any
) -> Report:
    """Replays the graph's next call beside a float32 reference, and says what is wrong.

    The inputs are those of a call. Each of `more_batches` is another such tuple, or a dict of
    keyword inputs. A fix is offered only if it suits them all. No state changes, no hook is called.
    """
    source = source_of(
        graph,
        "diagnose takes an nn.Graph, but got {}. Wrap a model in "
        "nn.TrainGraph(model, loss_fn, optimizer, amp=flow.float16), or in your own nn.Graph.",
    )
    calls = calls_of(inputs, keyword_inputs, more_batches)
    with source.replayer(calls) as replayer:
        return make_report(replayer, lambda number: source.ranges(calls[number]))
