"""Checks the shadows against a separate run in float32.

A shadow takes indices, branches and Python's numbers from the real run. Harm that goes that way
reaches both alike, and only a run that never saw half precision shows it.
"""

import math
from collections.abc import Callable, Iterator

import torch

from amptutor.diagnosis import trails
from amptutor.ir.op import Trait
from amptutor.ir.program import Program
from amptutor.observe.measurements import Comparison
from amptutor.observe.replays import Detour, Replay
from amptutor.pytorch.diagnosing.running import Run

_MASKED = -1e4  # Code often masks with the lowest number of whatever dtype it has.
_MOST_FROM_TIES = 0.1  # a relative error
_FEW = 0.2  # a share of choices
_SORTS = ("sort", "argsort", "topk")
_MANY_SWITCHED = 0.05  # the share of an op's gradient that rounding turns on or off
_FAR_GRADIENT = 0.25  # a relative error, of all parameters together


class IncomparableError(Exception):
    """Says why the separate run is no check on this one."""


def _is_sorted(run: Run, result: str) -> bool:
    """Whether it is a list in the order of some scores, in which neighbors swap harmlessly."""
    program = Program(tuple(run.forward.nodes.values()), run.outputs, run.losses)
    found = trails.nearest(program, [result], lambda node: node.is_contraction or node.op in _SORTS)
    return any(program.by_name[name].op in _SORTS for name in found)


def _errors(run: Run, exact: Run) -> Iterator[tuple[str, float]]:
    for name, own in run.samples.items():
        if (true := exact.samples.get(name)) is None or true.shape != own.shape:
            yield name, 1.0
            continue
        if _is_sorted(run, name):
            own, true = own.sort().values, true.sort().values
        counts = true.isfinite() & (torch.maximum(own, true) > _MASKED)
        size = float(true[counts].norm())
        if true.numel() == 1 and size < 1:  # A small loss has few digits left in any case.
            size = min(max(20 * size, 0.05), 1)
        distance = float((own - true)[counts].norm())
        yield name, distance / size if size and math.isfinite(distance) else float(distance != 0)


def _differs(own: Comparison, exact: Comparison, limit: float) -> bool:
    if max(own.low, exact.low) < _MASKED:
        return False
    norms = math.sqrt(own.reference_squares), math.sqrt(exact.reference_squares)
    ends = abs(own.high - exact.high) + abs(own.low - exact.low)
    return abs(norms[0] - norms[1]) > limit * norms[1] or ends > limit * exact.peak


def _causes(replay: Replay, run: Run, exact: Run, result: str) -> tuple[str, ...]:
    """What went wrong before the first op at which the two runs part."""
    program, tensors, theirs = replay.program, replay.tensors, exact.forward
    order = {node.name: place for place, node in enumerate(program.nodes)}
    parting = (
        name
        for name in run.forward.called
        if name in tensors
        and name in theirs.tensors
        and program.by_name[name].source == theirs.nodes[name].source
        and _differs(tensors[name], theirs.tensors[name], trails.tolerance(replay).output)
    )
    first = next(parting, result)
    read = [name for name, place in run.forward.read_by_python if place <= order[first]]
    before = trails.ancestors(program, [first, *read], lambda node: node.inputs)
    overflows = [
        node.name
        for node in before
        if (tensor := tensors.get(node.name))
        and tensor.has_faults
        and (tensor.is_wild or node.is_contraction)
    ]
    if overflows:
        return tuple(trails.sources(replay, overflows))
    chosen = ((node.name, replay.choices.get(node.name)) for node in before)
    shares = {name: c.changed / c.total for name, c in chosen if c and c.changed}
    rounded = [name for name in read if name in tensors and tensors[name].error]
    if shares and (max(shares.values()) > _FEW or not rounded):
        return (max(shares, key=shares.__getitem__),)
    return (rounded[-1] if rounded else first,)


def gradient_error(run: Run, exact: Run) -> float:
    """It includes what a clamp's mask does to them, which the shadows share with the real run."""
    names = run.gradient_samples.keys() & exact.gradient_samples.keys()
    if not names:
        return 0.0
    own, true = (torch.cat([each.gradient_samples[n] for n in names]) for each in (run, exact))
    return float(((own - true).norm() / true.norm()).nan_to_num(0, 0))


def find_detour(
    replay: Replay, run: Run, exact: Run, run_again: Callable[[], Run]
) -> Detour | None:
    """`exact` is the run in float32, and `run_again` repeats it."""
    # Any rounding decides a few near ties, and each replaces a part of the result.
    few = [c for c in replay.choices.values() if not c.is_implied and c.changed <= _FEW * c.total]
    ties = 3 * math.sqrt(sum(c.changed / c.total for c in few))
    if sum(c.changed for c in few) > 1:
        ties = min(ties, _MOST_FROM_TIES)
    limit = trails.tolerance(replay).output + ties
    result, error = max(_errors(run, exact), key=lambda found: found[1], default=("", 0.0))
    is_resized = (
        result in exact.samples and exact.samples[result].shape != run.samples[result].shape
    )
    if error <= limit or (ties and is_resized):
        return None
    if any(noise > error / 10 for _, noise in _errors(run_again(), exact)):
        raise IncomparableError("the model has a source of chance that cannot be rewound")
    return Detour(_causes(replay, run, exact, result), result, error)


def switched_op(replay: Replay, run: Run) -> str | None:
    """An op, such as a clamp or a relu, whose gradient rounding turns on or off in many places."""
    shares = dict(run.changed_masks)
    for node in replay.program.nodes:
        is_kink = node.phase == "backward" and node.has(Trait.MASKS)
        if is_kink and node.origin and node.name in replay.tensors:
            inputs = replay.compared_inputs(node.name)
            arriving = (n for n in inputs if replay.program.by_name[n].phase == "backward")
            before = max((replay.tensors[name].error for name in arriving), default=0.0)
            # Each switched element is entirely wrong, so their share is about the error squared.
            share = replay.tensors[node.name].error ** 2 - before**2
            shares[node.origin] = max(share, shares.get(node.origin, 0))
    found = next((name for name, share in shares.items() if share > _MANY_SWITCHED), None)
    return None if found is None or trails.uses_batch_statistics(replay, found) else found


def gradient_detour(replay: Replay, run: Run, exact: Run, op: str) -> Detour | None:
    """Switching is harmless where the gradients were small anyway, so their total decides."""
    if gradient_error(run, exact) < _FAR_GRADIENT:
        return None
    names = (
        run.gradient_samples.keys()
        & exact.gradient_samples.keys()
        & replay.program.gradients.keys()
    )
    distances = {
        n: float((run.gradient_samples[n] - exact.gradient_samples[n]).norm())
        for n in sorted(names)
    }
    worst = max(distances, key=distances.__getitem__)
    size = float(exact.gradient_samples[worst].norm())
    return Detour((op,), worst, distances[worst] / size if size else 1.0)
