"""Turns finished steps into events and alerts, and keeps the evidence of the first bad one."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from amptutor.observe.events import StepEvent
from amptutor.pytorch.autocasting import follows_cuda
from amptutor.pytorch.diagnosing.state import rounds_to_nearest
from amptutor.pytorch.watching import mistakes
from amptutor.pytorch.watching import readback as readbacks
from amptutor.pytorch.watching.alerts import Alert, HeadroomTrend, Kind, ScaleTrend, called, located
from amptutor.pytorch.watching.evidence import Evidence
from amptutor.pytorch.watching.naming import Subject, find_tensor, module_of
from amptutor.pytorch.watching.ranges import HALF, Peak, dtype_name
from amptutor.pytorch.watching.readback import ScalarReadback, is_finite, is_plain
from amptutor.pytorch.watching.sampling import Sampling, Schedule
from amptutor.pytorch.watching.state import Buffers, HalfWeights, WeightGuard
from amptutor.pytorch.watching.step import WatchedStep, by_name
from amptutor.pytorch.watching.tape import ForwardPass, TapedCall, TapedResult, outputs_in
from amptutor.pytorch.watching.updates import LostUpdates

_MOST_ALERTS_OF_A_KIND = 5  # Forty layers that fail alike are one piece of news.
_JUDGED = (*HALF, torch.float32)


def _all_finite(numbers: Iterable[float]) -> bool:
    return all(map(math.isfinite, numbers))


class Monitor:
    def __init__(self, model: Any, every: int | None, tell: Callable[..., None]) -> None:
        """`tell` gets each `StepEvent`, `Alert` and note, and each sample's (step, headroom)."""
        self.subject, self.sampling, self._tell = Subject(model), Sampling(every), tell
        self.alerts: list[Alert] = []
        self.evidence: Evidence | None = None
        self.latest: WatchedStep | None = None
        self.device, self.dtype = torch.device("cpu"), None
        self.has_cuda_rules = self.has_seen_a_call = False
        self.scaler: Any = None  # one that is enabled
        self._pending: deque[tuple[WatchedStep, ScalarReadback]] = deque()
        self._outputs: deque[tuple[int, TapedCall, ScalarReadback]] = (
            deque()
        )  # of calls with no gradients
        self._headroom = HeadroomTrend()
        self._clipping, self._stale_casts = mistakes.ClippedWhileScaled(), mistakes.StaleCasts()
        self._vanishing = mistakes.VanishingGradients()
        self._scales: WeakKeyDictionary[Any, ScaleTrend] = WeakKeyDictionary()  # by scaler
        self._buffers, self._half_weights, self._guard = Buffers(), HalfWeights(), WeightGuard()
        self._updates = self._groups = 0
        self.next_scale: float | None = None
        self._is_delivering = False
        # With no training, calls take the place of steps: they too may carry a state.
        self._calls, self._call_schedule, self._is_inference = 0, Schedule(every), False

    def _has_alerted(self, kind: Kind) -> bool:
        return any(alert.kind == kind for alert in self.alerts)

    def _alert(self, alert: Alert) -> None:
        alike = [earlier.module for earlier in self.alerts if earlier.kind == alert.kind]
        if alert.module not in alike and len(alike) < _MOST_ALERTS_OF_A_KIND:
            self.alerts.append(alert)
            self._tell(alert)

    def note_call(self, call: TapedCall) -> None:
        if call.is_watched:
            self._call, self.device, self.has_seen_a_call = call, call.device, True
            if call.autocast is not None:
                self.dtype, self.has_cuda_rules = call.autocast, follows_cuda()

    def before_forward(self, step: int, *, is_training: bool) -> None:
        if self._is_inference or not is_training:
            self.close_sample()
        self.close_sample(before=step)
        if self.sampling.is_open:
            return
        self._is_inference, schedule = not is_training, self.sampling.schedule
        if self._is_inference:
            step, schedule = self._calls, self._call_schedule
            self._calls += 1
        if schedule.is_due(step):
            self.deliver(wait=True)
            self.subject.refresh()
            self._check_buffers(step, self.latest)
            self.sampling.open(step)

    def close_sample(self, before: float = math.inf) -> None:
        sampling, step = self.sampling, self.sampling.step
        if step is None or step >= before:
            return
        sampling.step = None
        schedule = self._call_schedule if self._is_inference else sampling.schedule
        self._report_ranges(step)  # if the step did not end
        schedule.sampled(step, self._headroom.steps_left)
        lost = sampling.updates.judge()
        if sampling.updates.wants_next_step or self._half_weights.wants_next_step:
            schedule.ask_for_next()
        if lost and not self._has_alerted("update_lost"):
            self._report_lost(step, lost[0])

    def _report_ranges(self, step: int) -> None:
        peaks = self.sampling.ranges.peaks(self.subject.paths)
        if not peaks or self._is_inference:
            return
        if self.dtype is None:  # The weights are half, or autocast is inside the model's call.
            self.dtype = getattr(torch, next(iter(peaks.values())).dtype)
        self._tell((step, {module: peak.headroom for module, peak in peaks.items()}))
        for alert in list(self._headroom.add(step, peaks)):
            self._alert(alert)

    def _report_lost(self, step: int, lost: LostUpdates) -> None:
        module, what = self.subject.paths.innermost(lost.modules), "a carried state"
        if found := find_tensor(lost.storage, self.subject.model):
            module = module_of(found[0])
            what = repr(found[0]) + ("" if found[1] else " (of a model that is not being trained)")
        op = Peak(module, lost.op, lost.source, lost.dtype, math.nan)
        text = (
            f"Updates to {what} round away in {lost.dtype}: {located(op)} misses by "
            f"{lost.share:.0%} of what it should change. Keep that state in float32."
        )
        seen = self.latest or WatchedStep(step, [ForwardPass(TapedResult(self._call, None), None)])
        self._trouble(seen, Alert(step, module, "update_lost", text), culprit=op)

    def before_update(self, step: WatchedStep, optimizer: Any, weights: list[Any]) -> None:
        if self.sampling.step == step.number:
            self._half_weights.before_update(optimizer)
        if self._has_alerted("not_finite") or not weights:
            return
        needs_guard = self.subject.has_float16_weights
        if step.scaler is None and not needs_guard:
            is_late = readbacks.is_asynchronous(weights[0].device)
            needs_guard = is_late or not _all_finite(ScalarReadback(step.checks()).read().values())
        if needs_guard:
            self._guard.before_update(weights)

    def end_step(self, step: WatchedStep) -> None:
        checks, self.latest = step.checks(), step
        self.scaler = step.scaler or self.scaler
        self._guard.after_step([check for key, check in checks.items() if _must_hold(key, step)])
        self._pending.append((step, step.read_later(checks)))
        is_sampled = self.sampling.step == step.number and not self._is_inference
        if is_sampled:
            self._report_ranges(step.number)
        self.deliver(wait=is_sampled)
        if is_sampled:
            self._look_for_mistakes(step)

    def _mistake(self, number: int, text: str | None) -> None:
        if text:
            self._alert(Alert(number, "", "loop", text))

    def _look_for_mistakes(self, step: WatchedStep) -> None:
        casts, is_inside = self.sampling.weight_casts, step.updates_in_autocast
        self._mistake(step.number, self._stale_casts.add(casts, updates_in_autocast=is_inside))
        if step.is_still_scaled():
            self._mistake(step.number, mistakes.UNSCALED_STEP)
        elif self.scaler is None and self.dtype == torch.float16 and self._vanishing.wants_more:
            size = step.largest_gradient(self.subject.weights)
            self._mistake(step.number, self._vanishing.add(size))

    def check_output(self, step: int, call: TapedCall, output: Any) -> None:
        """For a call with no gradients, such as a teacher's. A mask's -inf is no fault."""
        floats = (t for t in outputs_in(output) if is_plain(t) and t.dtype in _JUDGED and t.numel())
        # A loss and the logits come first. The rest may be a cache of every layer.
        peaks = {place: tensor.amax() for place, tensor in enumerate(itertools.islice(floats, 2))}
        if peaks and self.evidence is None:
            number = self._calls - 1 if self._is_inference else step
            self._outputs.append((number, call, ScalarReadback(peaks)))
            self.deliver(wait=False)

    def _report_output(self, number: int, call: TapedCall, value: float) -> None:
        self._check_buffers(number, self.latest)
        if self.evidence is not None:  # The cause is known already.
            return
        is_watched = call.function in self.subject.paths
        model = self.subject.model if is_watched else call.function
        step = WatchedStep(number, [ForwardPass(TapedResult(call, None), None)])
        call.is_watched, dtype = True, call.autocast or self.dtype
        evidence = self.evidence = Evidence(
            model, step, 0, dtype, self.has_cuda_rules or follows_cuda()
        )
        with torch.inference_mode(False):
            evidence.keep({}, {})
            fault = evidence.first_fault()
        name = type(call.function).__name__
        text = f"With no gradients, the output of the {name} holds {value} ({call.source})."
        text += f" The first inf or NaN comes from {located(fault)}." if fault else ""
        evidence.alert = Alert(number, fault.module if fault else "", "output", text)
        evidence.broken = "output"
        self._alert(evidence.alert)

    def check_unfinished(self, step: WatchedStep) -> None:
        if not self._has_alerted("not_finite"):
            self._pending.append((step, step.read_later(step.checks())))
            self.deliver(wait=False)

    def deliver(self, *, wait: bool) -> None:
        if self._is_delivering:  # A hook has read the recording.
            return
        try:
            self._is_delivering = True
            while self._pending and (wait or self._pending[0][1].is_ready()):
                step, readback = self._pending.popleft()
                values = readback.read()
                event = self._event(step, values) if step.optimizers else None
                if event is not None:
                    self._tell(event)
                self._judge(step, values, event)
            while self._outputs and (wait or self._outputs[0][2].is_ready()):
                number, call, readback = self._outputs.popleft()
                bad = [value for value in readback.read().values() if not value < math.inf]
                if bad and self.evidence is None:
                    self._report_output(number, call, bad[0])
        finally:
            self._is_delivering = False

    def _event(self, step: WatchedStep, values: dict[Any, float]) -> StepEvent:
        numbers = by_name(values)
        losses, norms, lrs = numbers["loss"], numbers["norm"], numbers["lrs"]
        (scale, next_scale), skipped = numbers["scale"], any(numbers["found_inf"])
        self._updates += not skipped
        self._groups = max(self._groups, len(lrs))  # An optimizer may be gone by now.
        self.next_scale = next_scale if step.scaler is not None else None
        return StepEvent(
            step=step.number,
            updates=self._updates,
            loss=sum(losses) if losses else math.nan,
            loss_scale=scale,
            next_loss_scale=next_scale,
            lr=float(values["lr", 0]),
            lrs=(*lrs, *[math.nan] * (self._groups - len(lrs))),
            skipped=skipped,
            grad_norm=math.hypot(*norms) if norms else math.nan,
        )

    def _judge(self, step: WatchedStep, values: dict[Any, float], event: StepEvent | None) -> None:
        broken = [k for k, v in values.items() if _must_hold(k, step) and not math.isfinite(v)]
        is_news = bool(broken) and not self._has_alerted("not_finite")
        if is_news:
            kind, place = broken[0]
            self._report_not_finite(step, kind, place, values[kind, place])
        if event is None:
            return self._check_buffers(step.number, step) if is_news else None
        self._mistake(step.number, self._clipping.add(event))
        # Under a loss that is NaN the scale falls too, and that is no further news.
        collapse = step.scaler and self._scales.setdefault(step.scaler, ScaleTrend()).add(event)
        if collapse and not broken and not self._has_alerted("scale"):
            module, where = self._bad_gradient(step)
            text = f"{collapse} The loss is finite, but {where} overflows at every scale tried."
            self._trouble(step, Alert(step.number, module, "scale", text))
        if is_news:
            self._check_buffers(step.number, step)
        if self.sampling.step == step.number and event.skipped:
            self._half_weights.forget()
        elif self.sampling.step == step.number:
            for module, text in self._half_weights.stuck(self.subject.model, event.lr):
                self._report_stuck(step, module, text)

    def _report_stuck(self, step: WatchedStep, module: str, text: str) -> None:
        """PyTorch's own optimizers round to the nearest. Another may only be saving up."""
        for optimizer in step.optimizers:
            if not rounds_to_nearest(optimizer):
                return self._tell(
                    "Many half weights do not move in a step. That is fine if "
                    f"{type(optimizer).__name__} uses master weights, Kahan summation or "
                    "stochastic rounding, which one step does not show. The diagnosis tests it."
                )
        if not self._has_alerted("update_lost"):
            self._trouble(step, Alert(step.number, module, "update_lost", text))

    def _report_not_finite(self, step: WatchedStep, kind: str, place: int, value: float) -> None:
        evidence = self.collect(step, place if kind == "loss" else None, is_kept=True)
        if kind == "loss":
            fault = evidence.first_fault()
            module, text = fault.module if fault else "", f"The loss is {value}."
            text += f" The first inf or NaN comes from {located(fault)}." if fault else ""
        elif kind == "norm":
            module, where = self._bad_gradient(step)
            text = (
                f"The loss is finite, but {where} has a norm of {value}, and no scaler skipped "
                "the update."
            )
        else:
            named = self.subject.model.named_parameters()
            name = next((n for n, w in named if is_plain(w) and not is_finite(w)), "")
            module = module_of(name)
            text = (
                f"The update turned {name!r} into inf or NaN, from finite gradients. The "
                "optimizer's state and epsilon do not fit float16: keep the weights in float32."
            )
        self._guard = WeightGuard()
        evidence.alert, evidence.broken = Alert(step.number, module, "not_finite", text), kind
        if self._needs_evidence(step.number):
            self.evidence = evidence
        self._alert(evidence.alert)

    def _bad_gradient(self, step: WatchedStep) -> tuple[str, str]:
        """The backward pass runs from the last layer, so the last bad gradient was the first."""
        norms = ScalarReadback(
            {k: v for each in step.norms.values() for k, v in each.items()}
        ).read()
        for name, weight in reversed(list(self.subject.model.named_parameters())):
            if not math.isfinite(norms.get(id(weight), 0)):
                return module_of(name), f"the gradient of {name!r}"
        return "", "a gradient"

    def _check_buffers(self, number: int, step: WatchedStep | None) -> None:
        if self._has_alerted("state_poisoned"):
            return
        for name in self._buffers.poisoned(self.subject.model):
            text = (
                f"The buffer {name!r} of {called(module_of(name))} holds inf or NaN. A skipped "
                "step does not undo that. Training may look fine, but evaluation reads it: reset "
                "it, or go back to a checkpoint."
            )
            self._trouble(step, Alert(number, module_of(name), "state_poisoned", text))

    def _needs_evidence(self, number: int) -> bool:
        """That of the first trouble is kept. But a failed training matters more than an output."""
        first = self.evidence.alert if self.evidence else None
        return first is None or (first.kind == "output" and first.step < number)

    def _trouble(self, step: WatchedStep | None, alert: Alert, culprit: Peak | None = None) -> None:
        if step is not None and self._needs_evidence(alert.step):
            self.evidence = self.collect(
                step, None if alert.kind == "scale" else -1, is_kept=True, as_it_is=True
            )
            self.evidence.alert, self.evidence.culprit = alert, culprit
        self._alert(alert)

    def collect(
        self, step: WatchedStep, place: int | None, *, is_kept: bool, as_it_is: bool = False
    ) -> Evidence:
        model = self.subject.model
        evidence = Evidence(model, step, place, self.dtype, self.has_cuda_rules)
        evidence.scaler, evidence.scale = self.scaler, self.next_scale
        if is_kept and as_it_is:
            evidence.keep({}, {})
        elif is_kept:
            evidence.keep(self._guard.kept, self._buffers.sound)
        return evidence

    @property
    def precision(self) -> str:
        name = dtype_name(self.dtype) if self.dtype in HALF else "float32"
        return name + ", scaled" * bool(self.scaler) if self.has_seen_a_call else "PyTorch"


def _must_hold(key: tuple[str, int], step: WatchedStep) -> bool:
    """Gradients that overflow under a scaler are how it finds its scale."""
    return key[0] in ("loss", "weights") or (key[0] == "norm" and step.scaler is None)
