"""From a step source and its batches to a report."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from amptutor.diagnosis import scales, wording
from amptutor.diagnosis.fix import Fix, describe_fix
from amptutor.diagnosis.report import Report, tensor_reports
from amptutor.diagnosis.reported_step import ReportedStep
from amptutor.diagnosis.search import Candidate, find_fix, rounding_op
from amptutor.diagnosis.verdicts import Finding, judge
from amptutor.observe.plan import Plan
from amptutor.observe.ranges import Ranges
from amptutor.observe.replays import Replay, Replayer
from amptutor.observe.sources import Arguments, source_of

MOST_BATCHES = 1000
_BEFORE_GRADIENTS = ("state_poisoned", "not_amp", "raises", "forward_overflow")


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


def _scale_range(replayer: Replayer, finding: Finding) -> scales.ScaleRange | None:
    """None where the scale plays no part: the gradients are lost already, or are all float32."""
    if not replayer.can_scale or finding.verdict in _BEFORE_GRADIENTS:
        return None
    nodes = finding.replay.program.nodes
    if finding.verdict == "healthy" and not any(n.dtype.is_half for n in nodes):
        return None
    return scales.find_scales(replayer, replayer.settings)


def make_report(
    replayer: Replayer,
    ranges: Callable[[int], Ranges],
    describe: Callable[[Any, Candidate, Replay], Fix] = describe_fix,
) -> Report:
    """`ranges` gives those of a batch, by its number."""
    settings = replayer.settings
    finding = judge(replayer, settings)
    replay, span = finding.replay, _scale_range(replayer, finding)
    plan = Plan(replay.step)

    evidence = wording.evidence(finding)
    if replayer.batches[-1].number and finding.verdict != "healthy":
        evidence.insert(0, f"This is about batch {replay.batch.number}, counting from 0.")
    if span is not None:
        below = None
        if not span.usable and span.highest >= span.floor:
            highest = replayer.replays(settings._replace(scale=2.0**span.highest))
            below = next(filter(scales.starved_parameters, highest), None)
        evidence += wording.scale_range(span, below)
    if replayer.is_training and finding.verdict != "raises" and not finding.faults:
        evidence += wording.scaler_reaction(finding, replayer, span)

    fix, culprit = None, finding.culprit
    if finding.verdict == "healthy":
        evidence += wording.notes(finding)
    elif finding.verdict != "not_amp":
        if candidate := find_fix(replayer):
            fix = describe(replayer, candidate, replay)
            if replayer.explores and (rounding := rounding_op(finding, candidate)):
                evidence.insert(
                    0, f"The rounding in {rounding} does the harm. It shows in {culprit}."
                )
                culprit = rounding
        else:
            evidence += wording.own_casts(finding)
    return Report(
        verdict=finding.verdict,
        culprit=next((op for op in plan.ops if op.name == culprit), None),
        evidence=tuple(dict.fromkeys(evidence)),
        fix=fix,
        batch=replay.batch.number,
        scale=replay.settings.scale if replayer.is_training else None,
        usable_scales=span.usable if span else None,
        warnings=plan.warnings,
        tensors=tensor_reports(replay),
        plan=plan,
        _step_source=ReportedStep(replay.step, functools.partial(ranges, replay.batch.number)),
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
