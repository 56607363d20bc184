"""Checks the shadows against a separate run in float32.

A shadow takes indices, branches and Python's numbers from the real run. Harm that goes that way
reaches both alike, and only a run that never saw half precision shows it.
"""

import math
from collections.abc import Callable, Iterator

import torch

from amptutor.diagnosis import trails
from amptutor.observe.measurements import Comparison
from amptutor.observe.replays import Detour, Replay
from amptutor.pytorch.diagnosing.running import Run

_MASKED = -1e4  # Code often masks with the lowest number of whatever dtype it has.
_MOST_FROM_TIES = 0.1  # a relative error
_FEW = 0.2  # a share of choices


def _are_comparable(run: Run, other: Run) -> bool:
    """Some random ops give other numbers in another dtype, and so does a row that is all masked."""
    if other.error is not None or run.forward.shadows.has_masked_rows:
        return False
    return len(run.draws) == len(other.draws) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0.05, equal_nan=True)
        for a, b in zip(run.draws, other.draws, strict=True)
    )


def _errors(run: Run, exact: Run) -> Iterator[tuple[str, float]]:
    for name, own in run.samples.items():
        if (true := exact.samples.get(name)) is None or true.shape != own.shape:
            yield name, 1.0
            continue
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
    if not names or not _are_comparable(run, exact):
        return 0.0
    own, true = (torch.cat([each.gradient_samples[n] for n in names]) for each in (run, exact))
    return float(((own - true).norm() / true.norm()).nan_to_num(0, 0))


def find_detour(
    replay: Replay, run: Run, exact: Run, run_again: Callable[[], Run]
) -> Detour | None:
    """`exact` is the run in float32, and `run_again` repeats it."""
    if not _are_comparable(run, exact):
        return None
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
        return None  # The model has a source of chance that cannot be rewound.
    return Detour(_causes(replay, run, exact, result), result, error)
