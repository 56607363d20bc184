"""Searches for settings under which every batch is healthy.

A replay is dear, and after its first NaN it says nothing. But the reference has each tensor's true
size, so all the ops that would overflow can be named at once. A replay then tests that guess,
and whatever it still finds makes the next one.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from amptutor.diagnosis import scales, trails, verdicts
from amptutor.diagnosis.verdicts import Finding
from amptutor.formats.dtypes import HALVES
from amptutor.ir.op import Trait
from amptutor.ir.program import Node
from amptutor.observe.replays import Replay, Replayer, Settings
from amptutor.observe.steps import ObservedStep
from amptutor.support.errors import GraphError

MARGIN = 2.0  # An op with less headroom than this may overflow on the next batch.
_SIBLING_MARGIN = 64.0  # for other layers of a line that has overflowed in one
_ROUNDS = 8
_FEW_OPS, _MANY_OPS = 6, 24
_COLLAPSED_SCALE, _USUAL_EXPONENT = 2.0**10, 16


class Candidate(NamedTuple):
    settings: Settings
    needed: tuple[str, ...] = ()  # the ops to keep in float32, which fail in half
    close: tuple[str, ...] = ()  # and those that nearly overflow


def _keeping(settings: Settings, names: Iterable[str]) -> Settings:
    return settings._replace(kept=tuple(dict.fromkeys(names)))


def _ops_to_keep(step: ObservedStep, node: Node) -> list[str]:
    """The half ops that must become float32 for this tensor to."""
    forward = step.forward
    if node.is_inserted_cast and node.dtype.is_half:
        names = [step.blamed_op(forward.by_name[name]) for name in forward.consumers[node.name]]
    else:
        names = [step.blamed_op(node)]
    decisions = step.coloring.decisions
    return [n for n in names if n and decisions[n].is_half and forward.by_name[n].op != "cast"]


def _is_too_large(replay: Replay, name: str) -> bool:
    tensor, dtype = replay.tensors.get(name), replay.program.by_name[name].dtype
    return tensor is not None and dtype.is_half and tensor.peak > dtype.format.largest


def _out_of_range(
    replay: Replay, step: ObservedStep, guilty: Collection[str], margin: float
) -> list[str]:
    """The ops of `step` that hold in half what, by the reference in `replay`, does not fit."""
    dtype = step.coloring.dtype
    if dtype is None:  # Nothing is half any more.
        return []
    limit, nodes = dtype.format.largest / margin, step.forward.by_name
    finding = verdicts.forward_overflow(replay)
    # An overflow that has been seen to do no harm excuses the same line in the other layers.
    harmless = {
        (node.op, node.source)
        for node in replay.program.nodes
        if node.is_user_op
        and not node.is_contraction
        and (tensor := replay.tensors.get(node.name))
        and tensor.has_faults
        and not any(replay.tensors[n].has_faults for n in replay.compared_inputs(node.name))
        and not (finding and node.name in finding.causes)
    }
    is_excused: dict[str, bool] = {}  # for each tensor that is too large
    found: list[str] = []
    for node in step.forward.nodes:
        tensor = replay.tensors.get(node.name)
        if tensor is None and node.is_inserted_cast:
            tensor = replay.tensors.get(node.inputs[0])
        if tensor is None or tensor.peak <= limit or not node.dtype.is_floating_point:
            continue
        large_inputs = [name for name in node.inputs if name in is_excused]
        is_mask = tensor.high <= limit and not node.is_contraction
        is_excused[node.name] = node.name not in guilty and (
            (node.op, node.source) in harmless
            or (all(is_excused[name] for name in large_inputs) if large_inputs else is_mask)
        )
        if node.dtype.is_half and not is_excused[node.name]:
            # An op that is not white may follow its input into float32 by itself.
            may_follow = any(nodes[n].dtype.is_half and not is_excused[n] for n in large_inputs)
            decisions = step.coloring.decisions
            names = _ops_to_keep(step, node)
            found += [n for n in names if not may_follow or decisions[n].treated_as == "white"]
    return found


class _Search:
    def __init__(self, replayer: Replayer, base: Settings) -> None:
        self.replayer, self.base = replayer, base
        self.needed: dict[str, None] = {}
        self.close: dict[str, None] = {}
        self.guessed: list[str] = []
        self.guilty: set[str] = set()
        self.reach = 1

    @property
    def settings(self) -> Settings:
        return _keeping(self.base, [*self.needed, *self.close])

    def _keep_out_of_range(
        self, replays: list[Replay], kept: dict[str, None], margin: float
    ) -> None:
        """An op in float32 hands its large values on, so this colors again until all fit."""
        while True:
            settings, count = self.settings, len(kept)
            for replay in replays:
                step = self.replayer.step(replay.batch, settings)
                kept |= dict.fromkeys(_out_of_range(replay, step, self.guilty, margin))
            if len(kept) == count:
                return

    def _keep_siblings(self, replays: list[Replay]) -> None:
        """The same op of the same line in other layers, where it is heading the same way."""

        def family(node: Node) -> object:
            return node.op, node.source, re.sub(r"\d+", "", node.module)

        for replay in replays:
            nodes = replay.step.forward.by_name
            failing = {family(nodes[name]) for name in self.needed if name in nodes}
            for name, tensor in replay.tensors.items():
                node = nodes.get(name)
                if node and node.is_user_op and node.dtype.is_half and family(node) in failing:
                    is_near = tensor.peak * _SIBLING_MARGIN > node.dtype.format.largest
                    self.close |= {name: None} if is_near and name not in self.needed else {}

    def _guess_upstream(self, step: ObservedStep, names: Sequence[str]) -> None:
        """These ops are float32 already, so the damage was in their inputs."""
        forward = step.forward

        def can_be_kept(node: Node) -> bool:
            if self.replayer.explores and node.has(Trait.VIEW):
                return False  # It has the dtype of the op that made its memory.
            return node.is_user_op and bool(_ops_to_keep(step, node))

        names = [name for name in names if name in forward.by_name]
        for _ in range(self.reach):
            inputs = [source for name in names for source in forward.by_name[name].inputs]
            names = trails.nearest(forward, inputs, can_be_kept)
            self.needed |= dict.fromkeys(names)
            self.guessed += names
        self.reach *= 2

    def _make_room_for_scale(self, replays: list[Replay]) -> None:
        """Keeps the ops whose gradients overflow at the scale that the smallest ones need."""
        exponent = max(scales.predicted_range(replay)[0] for replay in replays)
        scale = max(2.0 ** min(exponent, 127), scales.lowest_allowed(self.replayer))
        for replay in replays:
            for node in replay.program.nodes:
                tensor = replay.tensors.get(node.name)
                is_half_gradient = node.phase == "backward" and node.dtype.is_half
                if is_half_gradient and tensor and tensor.peak * scale > node.dtype.format.largest:
                    self.needed |= dict.fromkeys(_ops_to_keep(replay.step, node))

    def extend(self, finding: Finding) -> bool:
        """Keeps more ops in float32, if there are any that could help."""
        if finding.faults:
            before, stored = self.base, (n for fault in finding.faults for n in fault.to_widen)
            self.base = before._replace(
                widened=tuple(dict.fromkeys([*before.widened, *stored])),
                resets_state=before.resets_state or finding.verdict == "state_poisoned",
            )
            return self.base != before
        count, settings = len(self.needed), self.settings
        replays = self.replayer.replays(settings)
        findings = [finding]
        if finding.verdict == "forward_overflow" and not finding.detour:
            findings = list(filter(None, map(verdicts.forward_overflow, replays)))
        for each in findings:
            self.guilty.update(each.causes)
            for name in each.causes:
                node = each.replay.program.by_name[name]
                names = [n for n in _ops_to_keep(each.replay.step, node) if n not in self.needed]
                self.needed |= dict.fromkeys(names)
                if self.replayer.explores and not _is_too_large(each.replay, name):
                    self.guessed += names * (each.verdict != "raises")
        if finding.verdict == "forward_overflow":
            self._keep_out_of_range(replays, self.needed, 1.0)
            if self.replayer.explores and len(self.needed) > len(self.guessed):
                self._keep_siblings(replays)
            self._keep_out_of_range(replays, self.close, MARGIN)
        if finding.verdict == "backward_overflow":
            self._make_room_for_scale(replays)
        if len(self.needed) == count:
            self._guess_upstream(finding.replay.step, [finding.culprit or ""])
        return len(self.needed) > count

    def _distance(self, settings: Settings) -> float:
        replays = self.replayer.replays(settings)
        return max(*map(trails.distance, replays), *map(self.replayer.unseen_error, replays))

    def improve(self, fixed: Settings) -> Settings:
        """The first healthy guess may only just be healthy. This goes on while that pays well."""
        replay = self.replayer.replay(self.replayer.batches[0], fixed)
        if not self.guessed or self._distance(fixed) < max(trails.tolerance(replay).output, 0.02):
            return fixed
        before, self.reach = (dict(self.needed), list(self.guessed)), 1
        for _ in range(2):
            step = self.replayer.step(replay.batch, self.settings)
            self._guess_upstream(step, list(self.needed))
            settings, finding = _with_fitting_scale(self.replayer, self.settings)
            if finding.verdict == "healthy" and 3 * self._distance(settings) < self._distance(
                fixed
            ):
                return settings
        self.needed, self.guessed = before
        return fixed

    def trim(self, fixed: Settings) -> Settings:
        """Drops each of the latest guesses that the fix can do without."""
        explores, most, limit = self.replayer.explores, _FEW_OPS, math.inf
        if explores and self.guessed:
            replay = self.replayer.replay(self.replayer.batches[0], fixed)
            most = _MANY_OPS
            limit = max(2 * self._distance(fixed), trails.tolerance(replay).output, 0.02)
        for name in dict.fromkeys(reversed(self.guessed[-most:])):
            del self.needed[name]
            settings, finding = _with_fitting_scale(self.replayer, self.settings)
            if finding.verdict == "healthy" and (not explores or self._distance(settings) <= limit):
                fixed = settings
            else:
                self.needed[name] = None
        return fixed


def _with_fitting_scale(replayer: Replayer, settings: Settings) -> tuple[Settings, Finding]:
    """Changes the scale if that is the trouble, and says what is then found."""
    finding = verdicts.judge(replayer, settings)
    if finding.verdict not in ("scale_too_high", "gradient_underflow"):
        return settings, finding
    if not replayer.can_scale_with(settings):
        return settings, finding
    span = scales.find_scales(replayer, settings)
    assert span.lowest is not None
    # Some way under the top, since the next batch's gradients may be larger.
    exponent = max(span.highest - 2, (span.lowest + span.highest + 1) // 2)
    settings = settings._replace(scale=2.0**exponent)
    return settings, verdicts.judge(replayer, settings)


def _with_restarted_scale(replayer: Replayer, settings: Settings) -> Settings:
    """A forward overflow drives a dynamic scale down, and it takes thousands of steps to regrow."""
    is_dynamic = replayer.can_scale and replayer.scaler_rule is not None
    has_collapsed = settings.scale == replayer.settings.scale < _COLLAPSED_SCALE
    if not (is_dynamic and has_collapsed):
        return settings
    exponent = min(scales.find_scales(replayer, settings).highest - 2, _USUAL_EXPONENT)
    restarted = settings._replace(scale=2.0**exponent)
    is_higher = restarted.scale > settings.scale
    return (
        restarted
        if is_higher and verdicts.judge(replayer, restarted).verdict == "healthy"
        else settings
    )


def _with_other_dtype(replayer: Replayer, base: Settings) -> Candidate | None:
    other = next(half for half in reversed(HALVES) if half is not base.dtype)
    trial = base._replace(dtype=other, widened=replayer.half_weights or base.widened)
    try:
        settings, finding = _with_fitting_scale(replayer, trial)
    except GraphError:  # The model's own casts, such as `.half()`, then meet the other format.
        return None
    return Candidate(settings) if finding.verdict == "healthy" else None


def _with_ops_in_float32(search: _Search) -> Candidate | None:
    replayer = search.replayer
    for _ in range(_ROUNDS):
        settings, finding = _with_fitting_scale(replayer, search.settings)
        if finding.verdict == "healthy":
            settings = search.improve(settings) if replayer.explores else settings
            settings = _with_restarted_scale(replayer, search.trim(settings))
            return Candidate(settings, tuple(search.needed), tuple(search.close))
        if finding.verdict == "not_amp" or (search.base.dtype is None and not finding.faults):
            return None
        # Half weights allow no loss scale, and no op in float32 makes up for that.
        is_starved = finding.verdict == "gradient_underflow" and replayer.half_weights
        if is_starved or not search.extend(finding):
            return None
        # Gradients that span more than the format does are better served by a wider one.
        is_sweeping = finding.verdict == "backward_overflow" and len(search.needed) > _FEW_OPS
        is_sweeping |= replayer.explores and len(search.guessed) > _MANY_OPS
        if is_sweeping and (fix := _with_other_dtype(replayer, search.base)):
            return fix
    return None


def find_fix(replayer: Replayer, settings: Settings) -> Candidate | None:
    """Tries another scale, ops in float32, float32 master weights, then the other half format."""
    search = _Search(replayer, settings)
    fix = _with_ops_in_float32(search)
    if fix is None and replayer.half_weights:
        search = _Search(replayer, search.base._replace(widened=replayer.half_weights))
        fix = _with_ops_in_float32(search)
    if fix is None and search.base.dtype is not None:
        fix = _with_other_dtype(replayer, search.base)
    return fix


def rounding_op(finding: Finding, candidate: Candidate) -> str | None:
    """The op that the fix has to widen, if the finding's culprit only amplifies its error."""
    if finding.culprit is None or finding.culprit in candidate.needed or finding.faults:
        return None
    if _is_too_large(finding.replay, finding.causes[0]):
        return None
    forward = finding.replay.step.forward
    found = trails.nearest(forward, [finding.culprit], lambda node: node.name in candidate.needed)
    return found[-1] if found else None
