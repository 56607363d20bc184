"""Puts what a recipe does to a step into sentences."""

from amptutor.diagnosis import scales, trails
from amptutor.diagnosis.layer_errors import MatmulError, excess
from amptutor.diagnosis.quantization import Assessment, spoiled_result
from amptutor.diagnosis.wording import distance, listed, number, percent, subject
from amptutor.support.tables import counted

_FIRST_STEP = (
    "Delayed scaling has no amax on record for some tensors, so their scale is 1, as in its first "
    "step. Their matmuls are also measured with this batch's amax, and the larger error counts. "
    "To judge the later steps in full, diagnose again after one."
)


def describe_loss(entry: MatmulError) -> str:
    """Which operand of the matmul loses most, and how."""
    losses = [f"{percent(entry.flushed)} of its nonzero values become zero"] * (
        entry.flushed > 0.01
    )
    if entry.clipped:
        losses.append(f"{percent(entry.clipped)} of its values are clipped")
    return (
        f"Its operand {entry.operand} loses most: {' and '.join(losses) or 'it is only rounded'}. "
        f"That operand's amax is {number(entry.amax)}, and its median {number(entry.median)}."
    )


def error_text(entry: MatmulError) -> str:
    return percent(entry.error) if entry.error < 9.99 else ">999%"


def describe_error(entry: MatmulError) -> str:
    return (
        f"The {entry.matmul} of {entry.layer} is {error_text(entry)} off, and the limit for the "
        f"recipe's format is {percent(entry.limit)}."
    )


def _spoiled(found: Assessment, name: str) -> str:
    replay = found.replay
    if name in replay.program.gradients or replay.tensors[name].has_faults:
        return f"An inf or NaN reaches {subject(replay, name)} with the recipe, and not without it."
    return f"In the end, {distance(replay, name)}."


def evidence(found: Assessment) -> list[str]:
    replay, sentences = found.replay, []
    if found.is_healthy:
        if worst := max(found.errors, key=excess, default=None):
            sentences.append(f"No matmul is over its limit. {describe_error(worst)}")
        if results := trails.results(replay):
            result = max(results, key=lambda name: replay.tensors[name].error)
            sentences.append(f"No inf or NaN spoils a result, and {distance(replay, result)}.")
        return sentences + [_FIRST_STEP] * found.without_history
    for worst in found.suspects[:1]:
        sentences += [describe_error(worst), describe_loss(worst)]
    if (others := len({entry.layer for entry in found.over_limit}) - 1) > 0:
        sentences.append(f"A matmul is also over its limit in {counted(others, 'other layer')}.")
    if found.spoiled is not None:
        sentences.append(_spoiled(found, found.spoiled))
    if not found.over_limit:
        sentences.append(
            "No layer is over its limit alone: later ops amplify or add up the errors."
        )
    return sentences + [_FIRST_STEP] * found.without_history


def _usually(error: float) -> str:
    return f"Rounding alone usually stays under {percent(error)}."


def warnings(found: Assessment) -> list[str]:
    """For a healthy step that loses more than rounding does."""
    return _large_error(found) + _idle(found)


def _idle(found: Assessment) -> list[str]:
    """No verdict: one changed choice, as of an expert, does this too, and only for that batch."""
    if not (idle := scales.idle_parameters(found.replay)):
        return []
    return [
        f"With the recipe, the gradient of {listed(idle)} is zero, and in float32 it is not. If "
        "that is so in most batches, nothing is learned there: leave out the layers that feed it."
    ]


def _large_error(found: Assessment) -> list[str]:
    worst = max(found.errors, key=lambda entry: entry.error / entry.usual, default=None)
    if worst is not None and worst.error > worst.usual:
        return [f"{describe_error(worst)} {_usually(worst.usual)} {describe_loss(worst)}"]
    result = spoiled_result(found.replay, found.limits.usual)
    return [f"{_spoiled(found, result)} {_usually(found.limits.usual)}"] if result else []


def use_recipe_note(preset: str | None) -> str:
    tested = f" With {preset!r} in its place, a replay is healthy." if preset else ""
    return f"The recipe comes from use_recipe in your own code, which no setting overrides.{tested}"
