"""Hands a step of a watched run to `flow.pytorch.diagnose`, as a model, its inputs and a loss."""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from amptutor import pytorch
from amptutor.diagnosis.report import Report
from amptutor.diagnosis.wording import number
from amptutor.formats.dtypes import DType
from amptutor.observe.plan import PlannedOp
from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.preserving import named_state
from amptutor.pytorch.diagnosing.running import OwnStep
from amptutor.pytorch.watching.alerts import Alert
from amptutor.pytorch.watching.evidence import Evidence, unfollowed_fault
from amptutor.pytorch.watching.naming import named_tensors
from amptutor.pytorch.watching.ranges import HALF, Peak
from amptutor.pytorch.watching.readback import is_finite, is_plain
from amptutor.pytorch.watching.tape import TapedCall, TapedResult, TapePlayback, calls_behind

_MOST_PASSES = 64
_NO_LOSS = (
    "The loop's loss could not be followed from the model's output, or there was none yet. The "
    "replay covers the forward pass only."
)
_GAP = (
    "At {} the loop uses a value that was not followed, such as a penalty on the weights or the "
    "result of an autograd.Function. The replay takes it as a constant."
)
_RUINED = (
    "The model's weights hold inf or NaN by now, which no fix undoes. Go back to a checkpoint, or "
    "start again."
)
_UNFOLLOWED = (
    "The inf or NaN is in a value that the loop made without calling a module, such as a penalty "
    "on the weights, and that it uses at {}. Watching does not follow how such a value is made. "
    "Compute it in a module's forward, or pass it in loss_fn to flow.pytorch.diagnose."
)
_NOT_REPEATED = (
    "The step did not go wrong in the same way when it was run again, so there is no verdict. It "
    "may depend on a global, on a generator of its own, on code that has changed since, or on "
    "another rank's batch. Stop the loop before that step, and call flow.pytorch.diagnose with "
    "its batch. The alert was: {}"
)
_LEFT_BEHIND = (
    "{} holds NaN. If the failed step wrote that in place, it has spoiled this replay, and half "
    "precision may be the cause after all."
)
# The verdicts that can explain an inf or NaN, by where the run saw it.
_IN_FORWARD = {"forward_overflow", "not_amp", "raises", "state_poisoned"}
_LATER = _IN_FORWARD | {"backward_overflow", "scale_too_high", "update_lost"}
_EXPLANATIONS = {"loss": _IN_FORWARD, "output": _IN_FORWARD, "norm": _LATER, "weights": _LATER}


def _finish(playback: TapePlayback, calls: list[TapedCall], result: TapedResult) -> Any:
    playback.play(calls, as_recorded=False)
    value = playback.value(result)
    return value.float().sum() if value.dim() and result.place is not None else value


def _as_a_call(model: Any, calls: list[TapedCall], result: TapedResult) -> tuple[Any, Any, Any]:
    """The model's positional and keyword arguments, and the loss function."""
    main = next((call for call in calls if call.function is model), None)
    before = calls_behind(TapedResult(main, None))[:-1] if main else []
    if main is None or any(call.is_watched for call in before):
        return OwnStep(lambda: _finish(TapePlayback(), calls, result)), None, None
    inputs = TapePlayback()
    with torch.no_grad():
        inputs.play(before, as_recorded=True)
    after = [call for call in calls if call is not main and call not in before]

    def loss_fn(output: Any) -> Any:
        playback = TapePlayback(inputs)
        playback.take(main, output)
        return _finish(playback, after, result)

    needs_loss_fn = after or result.place is not None
    args, kwargs = inputs.arguments(main)
    return args, kwargs, loss_fn if needs_loss_fn else None


def _optimizer(evidence: Evidence) -> Any:
    """Only the updates of half weights can go wrong. Judging the others would cost memory."""
    step = evidence.step
    for optimizer in step.optimizers:
        if any(w.dtype in HALF for group in optimizer.param_groups for w in group["params"]):
            if evidence.alert is None or evidence.alert.kind != "not_finite":
                return optimizer
            fresh = copy.copy(optimizer)  # Its state is NaN by now.
            fresh.state = defaultdict(dict)
            return fresh
    return None


def _scaler(evidence: Evidence) -> Any:
    """The run's scaler, as it was at the step."""
    step, scaler, scale = evidence.step, evidence.scaler, evidence.scale
    if step.scaler is not None:
        scaler, scale = step.scaler, float(step.scale if evidence.alert else step.next_scale)
    if scaler is None or scale is None:
        return scaler
    factors = scaler.get_growth_factor(), scaler.get_backoff_factor()
    return torch.amp.GradScaler("cpu", scale, *factors, scaler.get_growth_interval())


def diagnose(evidence: Evidence, alerts: Sequence[Alert]) -> Report:
    """With accumulation or several losses, of the latest pass that shows any trouble."""
    if not evidence.results:
        raise RuntimeError(
            "The model's call in that step was not seen, so it cannot be run again. Call "
            "flow.pytorch.diagnose(model, batch) with a batch of your own."
        )
    explanations = _EXPLANATIONS.get(evidence.broken or "")
    for result in evidence.results[:_MOST_PASSES]:
        report = _diagnose_pass(evidence, result, alerts)
        if report.verdict != "healthy" and (explanations is None or report.verdict in explanations):
            return report
    if explanations:
        unseen = _unseen(evidence, evidence.results[0])
        raise RuntimeError(" ".join([_NOT_REPEATED.format(evidence.alert), *unseen]))
    return report


def _unseen(evidence: Evidence, result: TapedResult) -> list[str]:
    needs_loss = evidence.culprit is None and evidence.broken != "output"
    gaps = [_GAP.format(call.source) for call in calls_behind(result) if call.gaps]
    return [_NO_LOSS] * (needs_loss and result.place is None) + gaps[:1]


def _diagnose_pass(evidence: Evidence, result: TapedResult, alerts: Sequence[Alert]) -> Report:
    model, calls = evidence.model, calls_behind(result)
    dtype = next((call.autocast for call in calls if call.autocast is not None), None)
    has_loss = result.place is not None
    with evidence.rewound(calls), torch.enable_grad():
        if (forward := internals.forward_without_accelerate(model)) is not None:
            # `rewound` puts its wrapper back.
            model.forward, dtype = forward, dtype or evidence.dtype
        with evidence.rules():
            args, kwargs, loss_fn = _as_a_call(model, calls, result)
        report: Report = pytorch.diagnose(
            model,
            args,
            kwargs,
            dtype=dtype,
            loss_fn=loss_fn,
            backward=has_loss,
            loss_scale=_scaler(evidence),
            optimizer=_optimizer(evidence) if has_loss else None,
            rules="cuda" if evidence.has_cuda_rules else "native",
        )
        spoiled = _holding_nan(model) if report.verdict == "not_amp" else []
    if report.verdict == "not_amp" and (source := unfollowed_fault(calls)):
        raise RuntimeError(_UNFOLLOWED.format(source))
    report = _with_what_the_run_showed(_if_diverging(report, evidence), evidence)
    warnings = [*_unseen(evidence, result), *map(_LEFT_BEHIND.format, spoiled[:1])]
    if report.verdict == "healthy":
        warnings += [f"This replay is healthy, but the run has an alert. {a}" for a in alerts]
    if evidence.alert and not all(map(is_finite, filter(is_plain, model.parameters()))):
        warnings.append(_RUINED)
    return dataclasses.replace(report, warnings=(*warnings, *report.warnings))


def _holding_nan(model: Any) -> list[str]:
    """Of the tensors that are plain attributes. No earlier values of those are kept."""
    tensors = named_state(model)
    names = sorted(tensors.keys() - named_tensors(model).keys())
    return [name for name in names if is_plain(tensors[name]) and tensors[name].isnan().any()]


def _if_diverging(report: Report, evidence: Evidence) -> Report:
    """Gradients may be finite, and yet too large to square for their norm."""
    if evidence.broken != "norm" or report.verdict in _LATER:
        return report
    gradients = [tensor for tensor in report.tensors if tensor.phase == "backward"]
    bound = math.hypot(*(tensor.max_abs * math.sqrt(tensor.size) for tensor in gradients))
    if bound**2 <= torch.finfo(torch.float32).max:
        return report
    peak = number(max(tensor.max_abs for tensor in gradients))
    text = (
        f"In float32 too the gradients reach {peak}, and their norm overflows. The run is "
        "diverging: lower the learning rate."
    )
    return dataclasses.replace(report, verdict="not_amp", culprit=None, evidence=(text,), fix=None)


def _with_what_the_run_showed(report: Report, evidence: Evidence) -> Report:
    alert = evidence.alert
    if alert is None:
        return report
    if evidence.culprit is not None and report.verdict in ("healthy", "precision_loss"):
        return _lost_over_steps(report, alert, evidence.culprit)
    seen = f"This is step {alert.step} of the run, the first that went wrong."
    return dataclasses.replace(report, evidence=(seen, *report.evidence))


class _ReportOfSeveralSteps(Report):
    def _without_fix(self) -> str:
        return (
            "Make that state in float32, and keep it there. This is not tested: the state belongs "
            "to the loop, and only the model's step can be run again."
        )


def _lost_over_steps(report: Report, alert: Alert, culprit: Peak) -> Report:
    """One step cannot show that a small loss repeats, nor what the loop does after the step."""
    members = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    members.update(verdict="update_lost", culprit=_planned(culprit), fix=None)
    own = [f"The step by itself is {report.verdict}.", *report.evidence]
    members.update(evidence=(str(alert), *(own if report.verdict != "healthy" else [])))
    return _ReportOfSeveralSteps(**members)


def _planned(op: Peak) -> PlannedOp:
    return PlannedOp(
        name=f"{op.module}/{op.op}".removeprefix("/"),
        op=op.op,
        module=op.module,
        source=op.source,
        op_class="gray",
        dtype=DType[op.dtype],
        shape=(),
        should_auto_cast=True,
        reason=f"The state that it updates is kept in {op.dtype}.",
    )
