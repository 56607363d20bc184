"""A dry run of a new recording: finds all that cannot be imported, and all that AMP may change.

An export sees float32 only. Where the model's Python looks at a dtype, a real autocast run may go
another way. So the dry run is colored by PyTorch's rules, and each such line is reported if the
tensor that it looks at comes out half.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from amptutor.amp.policy import Policy
from amptutor.backends import CPU
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.setup import Counters, Setup
from amptutor.formats.dtypes import TensorType, float16
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.grad_mode import enable_grad
from amptutor.frontend.writes import Writes
from amptutor.pytorch.importing.exported import (
    READ_DTYPE,
    Caution,
    ExportedCall,
    ExportedOp,
    names_in,
)
from amptutor.pytorch.importing.playback import Playback
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

_MOST_MODULES = 4
# The export adds these after an op whose result has a size that depends on values.
_ON_SIZES = ("sym_", "_assert_scalar")


class _DryRun(Playback):
    """Goes on after a step that fails, with a tracer for its result."""

    def __init__(self, recording: ExportedCall, state: Mapping[str, Tensor]) -> None:
        super().__init__(recording, state, "cpu")
        self.failures: dict[tuple[str, str], list[ExportedOp]] = {}
        self.traced: list[
            tuple[ExportedOp, str, Any]
        ] = []  # with the first argument's node, and result

    def update(self, writes: Writes) -> None:
        pass

    def play(self, step: ExportedOp) -> Any:
        names = names_in((step.args, step.kwargs))
        try:
            return self._checked(step)
        except (NotImplementedError, ValueError, TypeError, IndexError, AttributeError) as error:
            # What follows from an earlier failure is not held against this op.
            follows = any(self.values[name] is None for name in names)
            is_unknown = isinstance(error, NotImplementedError) and "." in step.op
            if not follows or (is_unknown and not step.op.startswith(_ON_SIZES)):
                reason = str(error).partition("\n")[0]
                self.failures.setdefault((step.op, reason), []).append(step)
        trace = tracing.current.trace
        assert trace is not None
        return None if step.type is None else trace.add_input(step.result, step.type)

    def _checked(self, step: ExportedOp) -> Any:
        if step.problem:
            raise ValueError(step.problem)
        first = next((self.values[name] for name in names_in(step.args)), None)
        if step.writes and not step.has_grad and first.requires_grad:  # type: ignore[union-attr]
            raise ValueError("it writes under no_grad to a tensor that has a gradient")
        result = super().play(step)
        if step.type is not None and result._type != step.type:
            raise ValueError(f"it gives {result._type} here, but {step.type} in PyTorch")
        if isinstance(first, Tensor) and first._node is not None:
            self.traced.append((step, first._name, result))
        return result


def _refusal(failures: Mapping[tuple[str, str], list[ExportedOp]]) -> GraphError:
    lines = []
    for (op, reason), steps in failures.items():
        modules = list(dict.fromkeys(step.module or "the model itself" for step in steps))
        more = f" and {len(modules) - _MOST_MODULES} more" * (len(modules) > _MOST_MODULES)
        name = f"aten.{op}" if "." in op and "::" not in op else op
        where = f"in {', '.join(modules[:_MOST_MODULES])}{more}"
        lines.append(f"- {name}, {where}{f': {reason}' * bool(reason)}{locate(steps[0].source)}")
    return GraphError(
        "This model has ops that cannot be imported. Write them with other ops, or import the "
        "submodules that you want to study.\n" + "\n".join(lines)
    )


def _dtype_cautions(run: _DryRun, trace: tracing.Trace) -> Iterator[Caution]:
    blocks = (block for step in run.recording.steps for block in step.regions)
    half = next((block.dtype for block in blocks if block.dtype), float16)
    program, setup = trace.program(), Setup(Counters.start(), half, Policy.preset("pytorch"))
    try:  # It has no outputs, so pruning would leave nothing.
        unpruned = Compilation(setup, trace.bindings, program, stage="prune")
        nodes = resume(unpruned, "insert_casts").program.by_name
    except GraphError:  # A graph with AMP on will say why it cannot be colored.
        return

    def turns_half(name: str) -> bool:
        return nodes[name].dtype.is_half and not program.by_name[name].dtype.is_half

    for step, first, result in run.traced:
        node = getattr(result, "_node", None)
        if step.op == READ_DTYPE and turns_half(first):
            text = (
                "uses the dtype of a tensor that autocast makes half, and was imported for float32"
            )
        elif node is None or node.name == first or node.op == "cast":
            continue
        elif step.writes and turns_half(first) and not turns_half(node.name):
            text = "writes in place to a half tensor: the result is half in PyTorch, float32 here"
        elif node.region and not node.region.enable and any(map(turns_half, node.inputs)):
            text = (
                "takes a half tensor with autocast off: PyTorch leaves it half, we make it float32"
            )
        else:
            continue
        yield Caution(step.source, text)


def survey(
    recording: ExportedCall, state: Mapping[str, Tensor], input_types: Sequence[TensorType]
) -> list[Caution]:
    """Raises one error for all the unsupported ops, or returns the lines to warn about."""
    key = creation.tensor(0)
    trace = tracing.Trace(tracing.Bindings(CPU, random_key=(key, key)))
    with tracing.active(trace), enable_grad():
        run = _DryRun(recording, state)
        run.run([trace.add_input("input", kind) for kind in input_types])
    if run.failures:
        raise _refusal(run.failures)
    return list(dict.fromkeys([*recording.cautions, *_dtype_cautions(run, trace)]))
