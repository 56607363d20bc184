"""Puts a finding into sentences: what happened, the numbers that show it, and what comes next."""

import math
import textwrap
from collections.abc import Sequence

from amptutor.diagnosis import scales, trails
from amptutor.diagnosis.verdicts import Finding
from amptutor.ir.op import Trait
from amptutor.ir.program import OUTPUT, PARAMETER, Node
from amptutor.observe.replays import Replay, Replayer, StateFault
from amptutor.support.tables import counted

SUMMARIES = {
    "healthy": "No harm comes from overflow or underflow, and no op loses precision.",
    "not_amp": "This goes wrong in float32 too, so mixed precision is not the cause.",
    "forward_overflow": "The forward pass makes an inf or NaN that float32 does not.",
    "raises": "PyTorch raises an error in half precision that it does not in float32.",
    "update_lost": "Half precision cannot hold the update to a weight or to other state.",
    "state_poisoned": "State holds inf or NaN that an earlier step left there.",
    "scale_too_high": "The gradients overflow at this loss scale, and fit at a lower one.",
    "backward_overflow": "No allowed loss scale keeps the gradients from both overflow and zero.",
    "gradient_underflow": "Gradients that matter become zero, and would survive a higher scale.",
    "precision_loss": "Everything is finite, but the result is far from float32's.",
    "quantization_loss": "The recipe loses more than its format's rounding explains.",
}
_MOST_NOTES, _MOST_NAMES = 3, 4


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{number(round(100 * share, 0))}%" if share >= 0.1 else f"{100 * share:.2g}%"


def scale_text(scale: float) -> str:
    exponent = math.log2(scale)
    return f"2^{exponent:.0f}" if exponent.is_integer() and scale != 1 else number(scale)


def listed(names: Sequence[str]) -> str:
    shown = list(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def wrapped(text: str, first: str = "") -> str:
    indent = " " * len(first)
    return textwrap.fill(
        text,
        width=100,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def subject(replay: Replay, name: str) -> str:
    """A tensor as the user can recognize it, for use inside a sentence."""
    node = replay.program.by_name[name]
    if name in replay.program.gradients:
        return f"the gradient of {name}"
    if name in replay.program.losses:
        return "the loss"
    if node.op == OUTPUT:
        outputs = replay.program.outputs
        return f"output {outputs.index(name)}" if len(outputs) > 1 else "the output"
    if node.is_inserted_cast:
        return f"the cast of {node.inputs[0]} to {node.dtype}"
    if node.phase == "backward":
        return f"the backward pass of {replay.blamed_op(node, past_views=True)} ({name})"
    return name


def _bad_leaves(replay: Replay, node: Node) -> list[str]:
    sentences = []
    for leaf in (replay.program.by_name[name] for name in dict.fromkeys(node.inputs)):
        if leaf.definition is None and leaf.dtype.is_floating_point:
            bad = replay.nonfinite_in_leaf(leaf.name)
            fix = "Load an earlier checkpoint." * (leaf.op == PARAMETER)
            places = counted(bad, "place")
            text = f"The {leaf.op} {leaf.name} already holds inf or NaN, in {places}."
            sentences += [f"{text} {fix}".strip()] * bool(bad)
    return sentences


def _suspects(node: Node, value: float) -> str:
    """What usually lies behind an inf or NaN that this op makes even in float32."""
    if node.phase == "forward":
        if node.has(Trait.MASKS) and value == -math.inf:
            return "If that is a mask, look for a row that it hides entirely, or for 0 times it."
        if node.has(Trait.CLASS_LOSS) and math.isnan(value):
            return "Look for a batch in which every target is ignored: its mean is 0 / 0."
    return (
        "Look for a division by zero, a log or root of zero or less, or values that outgrow "
        "float32, as they do when a learning rate is too high."
    )


def _not_amp(finding: Finding) -> list[str]:
    replay, cause = finding.replay, finding.causes[0]
    assert finding.victim is not None
    node, tensor = replay.program.by_name[cause], replay.tensors[cause]
    value = tensor.reference_max if tensor.reference_is_wild else tensor.reference_min
    made = f"In float32, {subject(replay, cause)} makes {'NaN' if math.isnan(value) else value}"
    first = _bad_leaves(replay, node) or [f"{made} from finite inputs. {_suspects(node, value)}"]
    return [*first, f"It reaches {subject(replay, finding.victim)} with or without AMP."]


def _overflow(replay: Replay, name: str) -> list[str]:
    node, tensor = replay.program.by_name[name], replay.tensors[name]
    scale = replay.settings.scale if node.phase == "backward" else 1.0
    peak, limit = tensor.peak * scale, node.dtype.format.largest
    made = (
        f"It begins in {subject(replay, name)}, where {number(tensor.faults)} of "
        f"{counted(node.type.size, 'value')} became inf or NaN."
    )
    if peak > limit:
        extreme = max(tensor.high, tensor.low, key=abs)
        true = f"In float32 they reach {number(extreme)}"
        scaled = f", or {number(extreme * scale)} at a scale of {scale_text(scale)}" * (scale != 1)
        return [made, f"{true}{scaled}, and {node.dtype} ends at {number(limit)}."]
    return [
        made,
        f"In float32 they reach only {number(tensor.peak)}. So rounding had already moved an "
        "input to where this op has no finite value, as when an epsilon becomes 0."
        + " Or a value inside the op overflowed."
        * node.is_contraction,
    ]


def distance(replay: Replay, name: str) -> str:
    tensor, what = replay.tensors[name], subject(replay, name)
    if replay.program.by_name[name].type.size == 1 and not tensor.has_faults:
        return f"{what} is {tensor.own_max:.6g}, where float32 has {tensor.reference_max:.6g}"
    return f"{what} is {percent(tensor.error)} away from float32's"


def _forward_overflow(finding: Finding) -> list[str]:
    replay = finding.replay
    assert finding.victim is not None
    sentences = _overflow(replay, finding.causes[0])
    if finding.absorber:
        error = percent(replay.tensors[finding.absorber].error)
        sentences.append(
            f"{finding.absorber} turns them into finite values that are {error} off, so no NaN "
            f"shows, but {distance(replay, finding.victim)}."
        )
    else:
        sentences.append(f"That reaches {subject(replay, finding.victim)}.")
    return sentences


def _starvation(replay: Replay) -> list[str]:
    starved = scales.starved_parameters(replay)
    if not starved:
        return []
    parameter, share = next(iter(starved.items()))
    name = scales.first_flush(replay, parameter)
    node, tensor = replay.program.by_name[name], replay.tensors[name]
    typical = math.sqrt(tensor.reference_squares / node.type.size)
    others = f", and {counted(len(starved) - 1, 'other parameter')} over 10%" * (len(starved) > 1)
    return [
        f"At a scale of {scale_text(replay.settings.scale)}, {parameter} loses {percent(share)} of "
        f"its gradient's norm{others}.",
        f"It begins in {subject(replay, name)}, whose values are about {number(typical)} before "
        f"scaling. The smallest {node.dtype} above zero is {number(node.dtype.format.smallest)}.",
    ]


def _gradients(finding: Finding) -> list[str]:
    replay = finding.replay
    if not (bad := scales.overflowing_parameters(replay)):
        return _starvation(replay)
    reached = (
        f"At a scale of {scale_text(replay.settings.scale)}, inf or NaN reaches the gradients of "
        f"{len(bad)} of {counted(len(replay.program.gradients), 'parameter')}."
    )
    return [reached, *_overflow(replay, finding.causes[0])]


def _raises(finding: Finding) -> list[str]:
    replay, cause = finding.replay, finding.causes[0]
    messages = [" ".join(text.split()) for text in dict.fromkeys(replay.raised.values())]
    sentences = [f"In half precision: {text}" for text in messages[:_MOST_NOTES]]
    if cause not in replay.raised:
        sentences += ["An inf or NaN comes before that.", *_overflow(replay, cause)]
    elif len(replay.raised) > 1:
        sentences.append(f"{counted(len(replay.raised), 'op')} raise, and {cause} is the first.")
    return [*sentences, "In float32 the step runs."]


def _state_fault(fault: StateFault) -> str:
    places = counted(fault.amount, "place")
    return {
        "poisoned": f"{fault.subject} holds inf or NaN, in {places}.",
        "refused": f"GradScaler refuses to unscale the float16 gradient of {fault.subject}.",
        "overflows": f"In {fault.dtype}, the step writes inf or NaN to {fault.subject} ({places}).",
        "vanishes": f"In {fault.dtype}, {fault.subject} becomes 0 in {places} where it is not.",
        "lost": f"{percent(fault.amount)} of the update to {fault.subject} rounds away: "
        f"{fault.dtype} ignores a change under {percent(fault.dtype.format.epsilon / 4)}.",
    }[fault.problem]


def _state(finding: Finding) -> list[str]:
    sentences = [_state_fault(fault) for fault in finding.faults[:_MOST_NOTES]]
    if more := len(finding.faults[_MOST_NOTES:]):
        sentences.append(f"There is more of the kind, in {counted(more, 'other tensor')}.")
    if finding.verdict == "state_poisoned":
        sentences.append(
            "A scaler skips the update of a step that overflows, but not its writes to buffers. "
            "Batch norm's statistics then spoil eval mode, while training looks fine."
            if finding.faults[0].name not in finding.replay.program.gradients
            else "The next update carries that into the weights."
        )
    return sentences


def _at_the_floor(replay: Replay, loss: str, leap: str) -> list[str]:
    """One step cannot tell a fit that is good enough from one that must go on, so both are said."""
    nodes, tensor = replay.program.by_name, replay.tensors[loss]
    is_tiny = nodes[loss].type.size == 1 and 0 <= tensor.reference_max < tensor.own_max < 1e-3
    is_residual = nodes[leap].op.startswith(("mse", "l1_loss", "smooth_l1", "huber", "sub"))
    error = max((replay.tensors[name].error for name in trails.predictions(replay)), default=1.0)
    if not (is_tiny and is_residual and error < trails.tolerance(replay).output):
        return []
    return [
        f"The predictions are only {percent(error)} off. If the fit has converged, rounding is "
        "most of what is left of its loss: you need the fix only if the loss must fall further."
    ]


def _precision_loss(finding: Finding) -> list[str]:
    replay = finding.replay
    assert finding.victim is not None
    if choices := replay.choices.get(finding.victim):
        what, share = subject(replay, finding.victim), percent(choices.changed / choices.total)
        if choices.is_implied:
            return [
                f"{choices.changed:,} of the {choices.total:,} top places in {what} ({share}) "
                "go to other entries than in float32, which matters if these are scores. Yet only "
                f"{percent(replay.tensors[finding.victim].error)} separates the two."
            ]
        return [
            f"{choices.changed:,} of the {choices.total:,} results of {what} ({share}) differ "
            "from float32's. Values that differ there are rounded to a tie, or change places."
        ]
    if finding.victim in replay.program.gradients and (found := scales.gradient_jump(replay)):
        gradient = replay.tensors[replay.program.gradients[finding.victim]]
        return [
            f"A gradient's error leaps in {subject(replay, found[0].name)}: from "
            f"{percent(found[0].before)} to {percent(replay.tensors[found[0].name].error)}. In the "
            f"end, the gradient of {finding.victim} is {percent(gradient.error)} off."
        ]
    jump = trails.largest_jump(replay, finding.victim)
    after = percent(replay.tensors[jump.name].error)
    sentences = [
        f"The error grows most in {subject(replay, jump.name)}: from {percent(jump.before)} to "
        f"{after}. In the end, {distance(replay, finding.victim)}."
    ]
    if jump.factor <= trails.JUMP:
        return [*sentences, "That is no leap: the error builds up over many ops."]
    sentences += _at_the_floor(replay, finding.victim, jump.name)
    for name in replay.compared_inputs(jump.name):
        nodes, tensor = replay.program.by_name, replay.tensors[name]
        source = nodes[nodes[name].inputs[0]] if nodes[name].is_inserted_cast else nodes[name]
        dtype = nodes[name].dtype if nodes[name].dtype.is_half else source.dtype
        if dtype.is_half and nodes[name].type.size:
            own, reference = (tensor.own_max, tensor.reference_max)
            sentences.append(
                f"Its input {source.name} was rounded to {dtype}: its largest value is "
                f"{own:.6g} for {reference:.6g}."
            )
    return sentences


def _detour(finding: Finding) -> list[str]:
    replay, detour, cause = finding.replay, finding.detour, finding.causes[0]
    assert detour is not None
    result = (
        f"The model then takes another index, branch or constant than in a separate float32 run, "
        f"and {subject(replay, detour.result)} ends {percent(detour.error)} away from that run's."
    )
    if finding.verdict == "forward_overflow":
        return [*_overflow(replay, cause), result]
    return [f"It begins in {subject(replay, cause)}.", result]


def _healthy(finding: Finding) -> list[str]:
    replay = finding.replay
    worst = max(trails.results(replay), key=lambda name: replay.tensors[name].error, default=None)
    if worst is None or not any(node.dtype.is_half for node in replay.program.nodes):
        return ["No result depends on half precision, and no inf or NaN spoils one."]
    return [f"No inf or NaN spoils a result, and {distance(replay, worst)}."]


def evidence(finding: Finding) -> list[str]:
    if finding.faults or finding.detour:
        return _state(finding) if finding.faults else _detour(finding)
    tell = {
        "healthy": _healthy,
        "not_amp": _not_amp,
        "forward_overflow": _forward_overflow,
        "precision_loss": _precision_loss,
        "raises": _raises,
    }
    return tell.get(finding.verdict, _gradients)(finding)


def scale_range(span: scales.ScaleRange, below: Replay | None) -> list[str]:
    """`below` is a replay at the highest scale that does not overflow, if it starves."""
    if span.usable:
        low, high = map(scale_text, span.usable)
        return [f"Loss scales from {low} to {high} neither overflow nor underflow."]
    if span.highest < span.floor:
        return [f"Even a loss scale of {scale_text(2.0**span.floor)} overflows."]
    return _starvation(below) if below else []


def scaler_reaction(
    finding: Finding, replayer: Replayer, span: scales.ScaleRange | None
) -> list[str]:
    """What the next training step will do about it."""
    replay, rule, scale = finding.replay, replayer.scaler_rule, replayer.settings.scale
    if span is not None:
        overflows = finding.verdict in ("scale_too_high", "backward_overflow")
        overflows = overflows and scale > 2.0**span.highest
    else:
        gradients = (replay.tensors.get(name) for name in replay.program.gradients.values())
        overflows = any(t and (t.has_faults or t.reference_has_faults) for t in gradients)
    if not overflows:
        if finding.verdict == "healthy":
            return []
        grows = rule and finding.verdict == "gradient_underflow"
        return [
            "The gradients are finite, so nothing stops this step from being applied."
            + (
                f" The scale grows only every {rule.growth_interval:,} steps."
                if rule and grows
                else ""
            )
        ]
    if rule is None:
        return [
            "No GradScaler checks the gradients, so this step writes inf or NaN to the weights."
        ]
    if finding.verdict == "scale_too_high" and span is not None:
        skips = math.ceil((span.highest - math.log2(scale)) / math.log2(rule.backoff_factor))
        return [f"The scaler gets there by itself, after skipping about {counted(skips, 'step')}."]
    if span is not None and span.highest >= span.floor:
        return ["The scaler will back off until nothing overflows, and train on what is left."]
    end = f"its floor of {scale_text(rule.min_scale)}" if replayer.scaler_has_floor else "0"
    return [f"The scaler will skip such steps and back off, down to {end}. No scale can fix this."]


def notes(finding: Finding) -> list[str]:
    """What a healthy run should know: its harmless infinities, and where it is tight."""
    replay, sentences = finding.replay, []
    forward = [n for n in replay.program.nodes if n.phase == "forward" and n.name in replay.tensors]
    faulty = [node.name for node in forward if replay.tensors[node.name].has_faults]
    for name in trails.sources(replay, faulty)[:_MOST_NOTES]:
        sentences.append(f"An inf in {subject(replay, name)} changes no result.")
    sized = [n for n in forward if n.dtype.is_half and n.name not in faulty]
    sized = [n for n in sized if replay.tensors[n.name].low != -n.dtype.format.largest]  # masks
    if tightest := max(sized, key=lambda n: replay.tensors[n.name].peak, default=None):
        peak, limit = replay.tensors[tightest.name].peak, tightest.dtype.format.largest
        if limit / 4 < peak <= limit:
            sentences.append(
                f"Headroom is short in {subject(replay, tightest.name)}: it reaches "
                f"{number(peak)} of {number(limit)}."
            )
    if far := trails.far_from_reference(replay):
        sentences.append(
            f"Note that {distance(replay, far[-1])}, with no op to blame. Batch norm amplifies "
            "any rounding a little in each layer, the more so in a small batch and before training."
        )
    return sentences


def own_casts(finding: Finding) -> list[str]:
    """For trouble that no policy can reach, because the model's code asks for half itself."""
    replay = finding.replay
    traced = replay.step.uncast
    starts = [finding.culprit] if finding.culprit else []

    def makes_half(node: Node) -> bool:
        return node.dtype.is_half and (node.op == "cast" or node.definition is None)

    sentences = []
    for node in (traced.by_name[name] for name in trails.nearest(traced, starts, makes_half)):
        where = f" ({node.source})" if node.source else ""
        sentences.append(
            f"{node.name}{where} is {node.dtype} by your own code, which no policy overrides. "
            "The float32 reference shows no such trouble."
        )
    return sentences[:_MOST_NOTES]
