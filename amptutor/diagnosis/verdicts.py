"""Reads replays, and takes the first verdict that fits any of them."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from amptutor.diagnosis import scales, trails
from amptutor.observe.replays import Detour, Replay, Replayer, Settings, StateFault

Verdict = Literal[
    "state_poisoned",
    "not_amp",
    "raises",
    "forward_overflow",
    "update_lost",
    "scale_too_high",
    "backward_overflow",
    "gradient_underflow",
    "precision_loss",
    "quantization_loss",
    "healthy",
]


class Finding(NamedTuple):
    verdict: Verdict
    replay: Replay  # the one that shows it
    causes: tuple[str, ...] = ()  # the tensors where the damage began, the likeliest first
    victim: str | None = None  # the result, or the parameter, that it reached
    absorber: str | None = None  # the op that turned an inf into a finite, wrong number
    faults: tuple[StateFault, ...] = ()
    detour: Detour | None = None

    @property
    def culprit(self) -> str | None:
        replay, nodes = self.replay, self.replay.program.by_name
        return replay.blamed_op(nodes[self.causes[0]], past_views=True) if self.causes else None


def _state_finding(verdict: Verdict, replay: Replay, faults: list[StateFault]) -> Finding | None:
    """The culprit is the op that first reads the state."""
    if not faults:
        return None
    forward, name = replay.step.forward, faults[0].name
    owner = name.rpartition(".")[0]
    beside = [node.name for node in forward.nodes if node.is_user_op and node.module == owner]
    readers = forward.consumers.get(name) or beside
    return Finding(verdict, replay, tuple(readers[:1]), faults=tuple(faults))


def _poisoned(replay: Replay) -> Finding | None:
    faults = [fault for fault in replay.state_faults if fault.problem == "poisoned"]
    return _state_finding("state_poisoned", replay, faults)


def _refused(replay: Replay) -> Finding | None:
    faults = [fault for fault in replay.state_faults if fault.problem == "refused"]
    return _state_finding("raises", replay, faults)


def _update_lost(replay: Replay) -> Finding | None:
    return _state_finding("update_lost", replay, list(replay.state_faults))


def _raises(replay: Replay) -> Finding | None:
    """A check that trips over a NaN is not to blame for it."""
    if not replay.raised:
        return None
    first = next(iter(replay.raised))
    inputs = replay.program.by_name[first].inputs
    seen = trails.nearest(replay.program, inputs, lambda node: node.name in replay.tensors)
    bad = [name for name in seen if replay.tensors[name].has_faults]
    causes = trails.sources(replay, bad) if bad else replay.raised
    return Finding("raises", replay, tuple(causes), first)


def _bad_in_float32(replay: Replay) -> Finding | None:
    program, tensors = replay.program, replay.tensors
    victims = {}
    for name in trails.results(replay):
        # Scores that are masked with -inf are a fine output. A loss of -inf is not.
        is_scalar = program.by_name[name].type.size == 1
        if tensors[name].reference_is_wild or (is_scalar and tensors[name].reference_has_faults):
            victims[name] = name
    if not victims:
        gradients = ((g, p) for p, g in program.gradients.items() if g in tensors)
        victims = {g: p for g, p in gradients if tensors[g].reference_has_faults}
    if not victims:
        return None
    causes = trails.sources(replay, victims, in_reference=True)
    return Finding("not_amp", replay, tuple(causes), next(iter(victims.values())))


def forward_overflow(replay: Replay) -> Finding | None:
    tensors, limit = replay.tensors, trails.tolerance(replay).output
    reached = [name for name in trails.results(replay) if tensors[name].has_faults]
    changed = trails.wrong_results(replay)
    changed += [name for name in trails.predictions(replay) if tensors[name].error > limit]
    absorbers = trails.harmful_absorbers(replay, [*reached, *changed])
    absorbed = [name for inputs in absorbers.values() for name in inputs]
    if not reached and not absorbed:
        return None
    causes = tuple(trails.sources(replay, [*reached, *absorbed]))
    if reached:
        return Finding("forward_overflow", replay, causes, reached[0])
    return Finding("forward_overflow", replay, causes, changed[0], next(iter(absorbers)))


def _overflow(verdict: Verdict, replay: Replay) -> Finding | None:
    if not (parameters := scales.overflowing_parameters(replay)):
        return None
    causes = trails.sources(replay, [replay.program.gradients[name] for name in parameters])
    order = {node.name: position for position, node in enumerate(replay.program.nodes)}
    return Finding(verdict, replay, tuple(sorted(causes, key=order.__getitem__)), parameters[0])


def _underflow(verdict: Verdict, replay: Replay) -> Finding | None:
    if not (starved := scales.starved_parameters(replay)):
        return None
    worst = next(iter(starved))
    return Finding(verdict, replay, (scales.first_flush(replay, worst),), worst)


def _bad_gradients(replayer: Replayer, settings: Settings) -> Finding | None:
    replays = replayer.replays(settings)
    found = [_overflow("scale_too_high", replay) for replay in replays]
    found += [_underflow("gradient_underflow", replay) for replay in replays]
    finding = next(filter(None, found), None)
    if finding is None:
        return None
    if not replayer.can_scale_with(settings):
        is_overflow = finding.verdict == "scale_too_high"
        return finding._replace(verdict="backward_overflow") if is_overflow else finding
    span = scales.find_scales(replayer, settings)
    if span.usable:
        return finding
    # The op to blame is the one that keeps the scale down.
    capped = settings._replace(scale=2.0 ** min(span.highest + 1, 127))
    found = [_overflow("backward_overflow", replay) for replay in replayer.replays(capped)]
    return next(filter(None, found), finding._replace(verdict="backward_overflow"))


def _precision_loss(replay: Replay) -> Finding | None:
    for name in trails.far_from_reference(replay):
        jump = trails.largest_jump(replay, name)
        is_leap = replay.tensors[jump.name].error > trails.tolerance(replay).inner
        if (is_leap and jump.factor > trails.JUMP) or not trails.uses_batch_statistics(
            replay, name
        ):
            return Finding("precision_loss", replay, (jump.name,), name)
    return None


def _changed_choices(replay: Replay, *, implied: bool = False) -> Finding | None:
    names = (n for n in trails.changed_choices(replay) if replay.choices[n].is_implied == implied)
    name = next(names, None)
    return None if name is None else Finding("precision_loss", replay, (name,), name)


def _changed_rankings(replay: Replay) -> Finding | None:
    return _changed_choices(replay, implied=True)


def _detour(replayer: Replayer, replay: Replay) -> Finding | None:
    if (detour := replayer.detour(replay)) is None:
        return None
    cause = replay.tensors.get(detour.causes[0])
    verdict: Verdict = "forward_overflow" if cause and cause.has_faults else "precision_loss"
    return Finding(verdict, replay, detour.causes, detour.result, detour=detour)


def _imprecise_gradient(replay: Replay) -> Finding | None:
    if (found := scales.gradient_jump(replay)) is None:
        return None
    return Finding("precision_loss", replay, (found[0].name,), found[1])


def judge(replayer: Replayer, settings: Settings) -> Finding:
    replays = replayer.replays(settings)

    def first(*checks: Callable[[Replay], Finding | None]) -> Finding | None:
        return next(filter(None, (check(replay) for check in checks for replay in replays)), None)

    return (
        first(_poisoned, _bad_in_float32, _raises, forward_overflow, _refused, _update_lost)
        or _bad_gradients(replayer, settings)
        or first(_changed_choices, _precision_loss, _changed_rankings, _imprecise_gradient)
        or first(lambda replay: _detour(replayer, replay))
        or Finding("healthy", replays[0])
    )
