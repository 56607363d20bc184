"""Judges gradients, and finds the loss scales at which they neither overflow nor vanish.

Their distance from the reference says little: a healthy ResNet-50's is 21%. What counts is whether
a parameter's gradient holds an inf, and what share of its norm has become zero, or whether its
error leaps at one op.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from amptutor.diagnosis.trails import JUMP, Jump, ancestors, nearest, tolerance
from amptutor.ir.op import Trait
from amptutor.ir.program import Node
from amptutor.observe.replays import Replay, Replayer, Settings

HEAVY_UNDERFLOW = 0.1  # of a parameter's gradient norm
_FAR_SUM, _FAR_GRADIENT = 0.1, 0.2  # relative errors
# What a saturated softmax or gate lets through: a hundredth of Adam's epsilon moves no weight.
_NEGLIGIBLE = 1e-10
_GATES, _SHUT = ("sigmoid", "silu"), 1e-6
_HIGHEST = 127  # A scale is a float32.


def overflowing_parameters(replay: Replay) -> list[str]:
    compared = ((p, replay.tensors.get(g)) for p, g in replay.program.gradients.items())
    return [parameter for parameter, tensor in compared if tensor and tensor.has_faults]


def _flushed_share(replay: Replay, name: str) -> float:
    tensor = replay.tensors.get(name)
    return tensor.share(tensor.flushed_squares) if tensor else 0.0


def _backward_path(replay: Replay, parameter: str) -> list[Node]:
    program = replay.program

    def follow(node: Node) -> list[str]:
        return [name for name in node.inputs if program.by_name[name].phase == "backward"]

    return ancestors(program, [program.gradients[parameter]], follow)


def _is_noise(replay: Replay, gradient: str) -> bool:
    """Whether it is a sum that cancels, as for a bias before a norm or an attention key's."""
    program = replay.program
    (name,) = nearest(program, [gradient], lambda node: node.op != "cast")
    node = program.by_name[name]
    if node.roles != ("grad",) or node.inputs[0] not in replay.tensors:
        return False
    return (
        replay.tensors[gradient].reference_squares
        < 1e-8 * replay.tensors[node.inputs[0]].reference_squares
    )


def _is_behind_saturation(replay: Replay, parameter: str) -> bool:
    """Whether its gradient passes a softmax, or a gate that is shut in float32 too."""
    nodes, path = replay.program.by_name, _backward_path(replay, parameter)
    if any(node.op.startswith("softmax") for node in path):
        return True
    met = {name for node in path for name in (*node.inputs, node.origin) if name in nodes}
    makers = nearest(replay.program, met, lambda n: n.op != "cast" and not n.has(Trait.VIEW))
    gates = (name for name in makers if nodes[name].op in _GATES and nodes[name].phase == "forward")
    return any(name in replay.tensors and replay.tensors[name].peak < _SHUT for name in gates)


def _gradients_that_matter(replay: Replay) -> dict[str, str]:
    tensors = replay.tensors
    gradients = {p: g for p, g in replay.program.gradients.items() if g in tensors}
    largest = max((tensors[name].peak for name in gradients.values()), default=0.0)
    limit = _NEGLIGIBLE * min(1.0, 100 * largest)
    return {
        parameter: gradient
        for parameter, gradient in gradients.items()
        if not (tensors[gradient].peak < limit and _is_behind_saturation(replay, parameter))
    }


def starved_parameters(replay: Replay) -> dict[str, float]:
    """Those that lose much of their gradient's norm to underflow, the worst first."""
    starved = {}
    for parameter, gradient in _gradients_that_matter(replay).items():
        tensor = replay.tensors[gradient]
        share = tensor.share(tensor.zeroed_squares)
        if share > HEAVY_UNDERFLOW and not _is_noise(replay, gradient):
            # A relu that rounding has switched off zeroes gradients too, at any scale.
            flushed = max(_flushed_share(replay, n.name) for n in _backward_path(replay, parameter))
            if flushed > (0 if share > 0.9 else HEAVY_UNDERFLOW / 10):
                starved[parameter] = share
    return dict(sorted(starved.items(), key=lambda item: -item[1]))


def idle_parameters(replay: Replay) -> list[str]:
    """Those whose gradient is all but zero, for whatever reason, though float32 gives them one."""
    compared = ((p, g, replay.tensors.get(g)) for p, g in replay.program.gradients.items())
    return [
        parameter
        for parameter, gradient, tensor in compared
        if tensor and tensor.peak > _NEGLIGIBLE and tensor.share(tensor.zeroed_squares) > 0.99
        if not _is_noise(replay, gradient)
    ]


def first_flush(replay: Replay, parameter: str) -> str:
    """The first gradient on the way to this parameter's that loses about as much as any."""
    shares = {n.name: _flushed_share(replay, n.name) for n in _backward_path(replay, parameter)}
    enough = max(shares.values()) / 2
    return next(name for name, share in shares.items() if share >= enough)


def gradient_jump(replay: Replay) -> tuple[Jump, str] | None:
    """Where a gradient's error leaps, and the parameter that this reaches."""
    nodes, tensors, rounding = replay.program.by_name, replay.tensors, tolerance(replay).rounding
    gradients = {p: g for p, g in replay.program.gradients.items() if g in tensors}
    sizes = {p: tensors[g].reference_squares / nodes[g].type.size for p, g in gradients.items()}
    typical = statistics.median(filter(None, sizes.values())) if any(sizes.values()) else math.inf
    for parameter, gradient in _gradients_that_matter(replay).items():
        # A gradient that is tiny beside the others is a sum that cancels, and is all noise.
        if tensors[gradient].error < _FAR_SUM or sizes[parameter] < 1e-2 * typical:
            continue
        for node in _backward_path(replay, parameter):
            if node.name in tensors and node.has(Trait.SUMS | Trait.SCALES):
                inputs = [
                    n for n in replay.compared_inputs(node.name) if nodes[n].phase == node.phase
                ]
                before = max((tensors[name].error for name in inputs), default=math.inf)
                error = min(tensors[node.name].error, 2 * tensors[gradient].error)
                far = _FAR_SUM if node.has(Trait.SUMS) else _FAR_GRADIENT
                if error > far and (factor := error / max(before, rounding)) > JUMP:
                    return Jump(node.name, before, factor), parameter
    return None


class ScaleRange(NamedTuple):
    """Exponents of two. `highest` is under `floor` if even the lowest allowed scale overflows."""

    floor: int
    lowest: int | None  # None if every scale that does not overflow underflows
    highest: int

    @property
    def usable(self) -> tuple[float, float] | None:
        return None if self.lowest is None else (2.0**self.lowest, 2.0**self.highest)


def _last_true(holds: Callable[[int], bool], guess: int, first: int, last: int) -> int:
    """For a test that holds up to some number and fails beyond; `first - 1` if it never holds.

    Each test is a replay. So this starts at the guess, and strides twice as far each time.
    """
    good, bad, stride = first - 1, last + 1, 1
    trial = min(max(guess, first), last)
    while bad - good > 1:
        if holds(trial):
            good, trial = trial, trial + stride
        else:
            bad, trial = trial, trial - stride
        stride *= 2
        if not good < trial < bad:
            trial = (good + bad) // 2
    return good


def predicted_range(replay: Replay) -> tuple[int, int]:
    """The lowest and the highest usable exponent, as the reference's sizes suggest."""
    low, high = -_HIGHEST, _HIGHEST
    wanted = {
        n for g in replay.program.gradients.values() for n in replay.program.by_name[g].inputs
    }
    for node in replay.program.nodes:
        tensor = replay.tensors.get(node.name)
        if node.phase == "backward" and tensor and tensor.peak:
            high = min(
                high, math.floor(math.log2(node.dtype.format.largest) - math.log2(tensor.peak))
            )
            if (
                node.name in wanted
                and tensor.reference_squares
                and not _is_noise(replay, node.name)
            ):
                typical = math.sqrt(tensor.reference_squares / node.type.size)
                low = max(
                    low, math.ceil(math.log2(1.5 * node.dtype.format.smallest) - math.log2(typical))
                )
    return low, high


def lowest_allowed(replayer: Replayer) -> float:
    rule = replayer.scaler_rule
    return rule.min_scale if rule else min(1.0, replayer.settings.scale)


def find_scales(replayer: Replayer, settings: Settings) -> ScaleRange:
    """The powers of two that suit every batch. A replay stands behind both ends."""
    floor = math.ceil(math.log2(lowest_allowed(replayer)))
    guesses = [predicted_range(replay) for replay in replayer.replays(settings)]

    def happens(problem: Callable[[Replay], object], exponent: int) -> bool:
        trial = settings._replace(scale=2.0**exponent)
        return any(problem(replayer.replay(batch, trial)) for batch in replayer.batches)

    low, high = max(guess[0] for guess in guesses), min(guess[1] for guess in guesses)
    highest = _last_true(lambda k: not happens(overflowing_parameters, k), high, floor, _HIGHEST)
    lowest = _last_true(lambda k: happens(starved_parameters, k), low - 1, floor, highest) + 1
    return ScaleRange(floor, lowest if lowest <= highest else None, highest)
