"""Follows damage backward through a replay, from where it shows to where it began.

The first inf of a run is often harmless: a mask, a log(0) that is thrown away, a cube that a tanh
saturates. So the search starts from a result that is wrong, and walks only along what fed it.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from amptutor.formats.dtypes import float16
from amptutor.ir.op import Trait
from amptutor.ir.program import Node, Program
from amptutor.observe.measurements import Comparison
from amptutor.observe.replays import Replay


class Tolerance(NamedTuple):
    """Relative errors. Real models' outputs stay under a fifth of `output`: 0.5% in float16."""

    rounding: float  # of one number
    output: float
    inner: float


# An op that multiplies the error by this much has lost precision, and not just added its rounding.
JUMP = 8.0


def tolerance(replay: Replay) -> Tolerance:
    """By the coarsest format of the forward pass."""
    halves = {float16, *(node.dtype for node in replay.step.forward.nodes if node.dtype.is_half)}
    rounding = max(half.format.epsilon for half in halves) / 2
    return Tolerance(rounding, output=10.24 * rounding, inner=min(61.44 * rounding, 0.2))


def ancestors(
    program: Program, starts: Iterable[str], follow: Callable[[Node], Iterable[str]]
) -> list[Node]:
    """`starts` and all that `follow` leads to from them, in the program's order."""
    reached = set(starts)
    for node in reversed(program.nodes):
        if node.name in reached:
            reached.update(follow(node))
    return [node for node in program.nodes if node.name in reached]


def nearest(program: Program, starts: Iterable[str], wanted: Callable[[Node], bool]) -> list[str]:
    """The wanted nodes that are met first on the way back from `starts`."""
    reached = ancestors(program, starts, lambda node: () if wanted(node) else node.inputs)
    return [node.name for node in reached if wanted(node)]


def results(replay: Replay) -> list[str]:
    """The outputs and losses. An argmax may flip on a tie, so its scores stand in for it."""
    roots = (*replay.program.outputs, *replay.program.losses)
    found = nearest(replay.program, roots, lambda node: node.dtype.is_floating_point)
    return [name for name in found if name in replay.tensors]


def predictions(replay: Replay) -> list[str]:
    """The last matmuls before each loss. A loss averages, and can hide that these are wrong."""
    nodes = replay.program.by_name
    losses = [name for name in results(replay) if nodes[name].type.size == 1]
    return [
        n
        for n in nearest(replay.program, losses, lambda node: node.is_contraction)
        if n in replay.tensors
    ]


def wrong_results(replay: Replay) -> list[str]:
    """The results whose finite elements are far from the reference's."""
    limit, wrong = tolerance(replay).output, []
    for name in results(replay):
        tensor = replay.tensors[name]
        # Near its optimum a loss is a small difference of large numbers, and few digits are left.
        is_small_loss = replay.program.by_name[name].type.size == 1 and tensor.peak < 1
        if tensor.error > (min(limit / (tensor.peak or 1), 0.5) if is_small_loss else limit):
            wrong.append(name)
    return wrong


def far_from_reference(replay: Replay) -> list[str]:
    """The wrong results, and the predictions that are further off than an inner tensor may be."""
    limit = tolerance(replay).inner
    far = [name for name in predictions(replay) if replay.tensors[name].error > limit]
    return [*wrong_results(replay), *far]


def uses_batch_statistics(replay: Replay, name: str) -> bool:
    """Such networks amplify any rounding a little in each layer, and train well all the same."""
    before = ancestors(replay.program, [name], lambda node: node.inputs)
    return any(
        node.has(Trait.BATCH_STATISTICS) and "running_mean" not in node.roles for node in before
    )


def sources(replay: Replay, starts: Iterable[str], *, in_reference: bool = False) -> list[str]:
    """Where the inf or NaN in `starts` was made, the likeliest place first."""

    def is_bad(tensor: Comparison) -> bool:
        return tensor.reference_has_faults if in_reference else tensor.has_faults

    def is_wild(name: str) -> bool:
        tensor = replay.tensors[name]
        return tensor.reference_is_wild if in_reference else tensor.is_wild

    def follow(node: Node) -> list[str]:
        bad = [name for name in replay.compared_inputs(node.name) if is_bad(replay.tensors[name])]
        if node.phase == "backward":  # A mask among its saved values has been harmless so far.
            gradients = [n for n in bad if replay.program.by_name[n].phase == "backward"]
            bad = gradients or bad
        return [name for name in bad if is_wild(name)] or bad

    found = [node for node in ancestors(replay.program, starts, follow) if not follow(node)]
    found.sort(key=lambda node: not (is_wild(node.name) or node.is_contraction))
    return [node.name for node in found]


def _only_rounding_shows(node: Node, tensor: Comparison, source: Comparison, size: int) -> bool:
    """Whether the error in a saturating op's finite inputs is enough to explain its own.

    If not, an inf stands where the reference has a moderate number, as after `tanh(scores / 1e5)`.
    """
    slope = math.sqrt(size) if node.has(Trait.CLASS_LOSS) else 1.0
    if node.has(Trait.EXPONENTIAL):
        slope = max(tensor.peak, tensor.own_max)
    explained = slope * math.sqrt(source.error_squares)
    return math.sqrt(tensor.error_squares) <= 3 * explained


def harmful_absorbers(replay: Replay, starts: Iterable[str]) -> dict[str, list[str]]:
    """The ops before `starts` that turn an inf into a finite, wrong number, with those inputs."""
    limit, found = tolerance(replay).output, {}
    for node in ancestors(replay.program, starts, lambda node: node.inputs):
        tensor = replay.tensors.get(node.name)
        if tensor is None or tensor.has_faults:
            continue
        inputs = {name: replay.tensors[name] for name in replay.compared_inputs(node.name)}
        bad = [name for name, source in inputs.items() if source.has_faults]
        if node.has(Trait.READS_MASKS):
            continue
        if node.has(Trait.SATURATES):
            nodes = replay.program.by_name
            bad = [
                name
                for name in bad
                if not _only_rounding_shows(node, tensor, inputs[name], nodes[name].type.size)
            ]
        if bad and tensor.error > max(limit, *(3 * source.error for source in inputs.values())):
            found[node.name] = bad
    return found


class Jump(NamedTuple):
    name: str
    before: float  # the error of its worst input
    factor: float


def jumps_before(replay: Replay, start: str) -> list[Jump]:
    """Walks back along the worst inputs, and notes how much the error grew at each op."""
    nodes, rounding = replay.program.by_name, tolerance(replay).rounding

    def absolute_error(name: str) -> float:
        return math.sqrt(replay.tensors[name].error_squares / nodes[name].type.size)

    jumps = []
    name: str | None = start
    while name is not None:
        weigh = absolute_error if nodes[name].has(Trait.SUMS) else lambda n: replay.tensors[n].error
        worst = max(replay.compared_inputs(name), key=weigh, default=None)
        before = replay.tensors[worst].error if worst else 0.0
        jumps.append(Jump(name, before, replay.tensors[name].error / max(before, rounding)))
        name = worst if before else None
    return jumps


def largest_jump(replay: Replay, start: str) -> Jump:
    return max(jumps_before(replay, start), key=lambda jump: jump.factor)


def changed_choices(replay: Replay) -> list[str]:
    """Those that differ in more than a few places. Any rounding decides some near ties."""
    found = []
    for name, choices in replay.choices.items():
        usual = choices.total * (0.08 if choices.is_implied else 0.02)
        if choices.changed > usual + 2 * math.sqrt(usual) + 1.5:
            found.append(name)
    return found


def distance(replay: Replay) -> float:
    """One number for how far a healthy replay still is from its reference."""
    tensors = replay.tensors
    gradients = [tensors[name] for name in replay.program.gradients.values() if name in tensors]
    squares = sum(tensor.reference_squares for tensor in gradients)
    errors = [math.sqrt(sum(t.error_squares for t in gradients) / squares) if squares else 0.0]
    errors += [tensors[n].error for n in results(replay) if replay.program.by_name[n].type.size > 1]
    # A changed choice replaces a part of the result entirely.
    errors += [math.sqrt(c.changed / c.total) for c in replay.choices.values() if not c.is_implied]
    return max(errors)
