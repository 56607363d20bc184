"""The variant of a compiled step that also reports its peaks, for the steps that are sampled."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from amptutor.compiler.pipeline import resume
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.members import Members
from amptutor.runtime.replica import SharedAt

# None for a step that has no half activation.
_variants: WeakKeyDictionary[CompiledStep, CompiledStep | None] = WeakKeyDictionary()


def with_peaks(
    step: CompiledStep, read_members: Callable[[], Members], next_call: int, shared_at: SharedAt
) -> CompiledStep:
    """It goes on from `step`'s own compilation: `build` might not trace the same way twice."""
    if step not in _variants:
        plain = step.compilation
        measured = resume(plain.at(plain.stage, with_peaks=True), until="peaks")
        _variants[step] = (
            None
            if measured.program is plain.program
            else CompiledStep(measured, read_members(), step.signature, next_call, shared_at)
        )
    return _variants[step] or step
