"""A dry run of a new recording: finds all that cannot be imported, and all that AMP may change.

A step that has no translation gets PyTorch's decomposition here. And an export sees float32 only,
so where the model's Python acts on a dtype, a real autocast run may go another way. The dry run is
colored by PyTorch's rules, and each such line is reported if its answer would change.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from amptutor.ir.program import Node
from amptutor.pytorch.importing import aten
from amptutor.pytorch.importing.decomposing import decompose
from amptutor.pytorch.importing.exported import READ_DTYPE, Caution, ExportedCall, ExportedOp, Name
from amptutor.pytorch.importing.playback import Playback, look_up
from amptutor.pytorch.importing.randomness import RANDOM
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

_MOST_MODULES = 4
_DEEPEST = 12  # decompositions within decompositions
# The export adds these after an op whose result has a size that depends on values.
_ON_SIZES = ("sym_", "_assert_scalar")
_FAILURES = (NotImplementedError, ValueError, TypeError, IndexError, AttributeError)

Failures = dict[tuple[str, str], list[ExportedOp]]  # by op and reason


def _full_name(op: str) -> str:
    return f"aten.{op}" if "." in op and "::" not in op else op


def _is_random(step: ExportedOp) -> bool:
    return bool(look_up(RANDOM, step)) or step.name in aten.DROPOUT_RATES


def _new_trace() -> tracing.Trace:
    key = creation.tensor(0)
    return tracing.Trace(tracing.Bindings(CPU, random_key=(key, key)))


@dataclass
class _DryRun(Playback):
    """Goes on after a step that fails, with a tracer for its result."""

    depth: int = 0
    in_one_op: bool = False
    failures: Failures = field(default_factory=dict)
    # Each step as it is to be played, with the tensors that it read and its result.
    played: list[tuple[ExportedOp, list[Any], Any]] = field(default_factory=list)

    def update(self, writes: Writes) -> None:
        pass

    def complete(self, types: Sequence[TensorType], trace: tracing.Trace) -> None:
        """Gives the recording's steps the bodies that they need."""
        with tracing.active(trace), enable_grad():
            self.run([trace.add_input("input", kind) for kind in types])
        self.recording.steps = [step for step, _, _ in self.played]

    def play(self, step: ExportedOp) -> Any:
        inputs = [self.values[name] for name in step.reads]
        try:
            step, result = self._translated(step, inputs)
        except _FAILURES as error:
            # What follows from an earlier failure is not held against this op.
            if all(v is not None for v in inputs) and not step.op.startswith(_ON_SIZES):
                reason = str(error).partition("\n")[0]
                self.failures.setdefault((step.op, reason), []).append(step)
            trace = tracing.current.trace
            assert trace is not None
            result = None if step.type is None else trace.add_input(step.result, step.type)
        self.played.append((step, inputs, result))
        return result

    def _translated(self, step: ExportedOp, inputs: list[Any]) -> tuple[ExportedOp, Any]:
        if step.problem:
            raise ValueError(step.problem)
        if step.writes and not step.has_grad and inputs[0].requires_grad:
            raise ValueError("it writes under no_grad to a tensor that has a gradient")
        types = {
            name: getattr(v, "_type", None) for name, v in zip(step.reads, inputs, strict=True)
        }
        if step.body is not None:  # a custom backward, whose first input is the gradient
            self._complete_body(step.body, [step.type, *(v._type for v in inputs)], True)
            if any(map(_is_random, step.body.all_steps())):
                raise ValueError("its backward draws random numbers")
            return step, self._checked(step)
        try:
            return step, self._checked(step)
        except _FAILURES as error:
            is_last = self.depth >= _DEEPEST or step.is_formula
            if is_last or "." not in step.op or None in types.values():
                raise
            try:
                step = self._decomposed(step, types)
            except _FAILURES as second:
                raise second if isinstance(error, NotImplementedError) else error from None
        return step, self._checked(step)

    def _decomposed(self, step: ExportedOp, types: Mapping[Name, Any]) -> ExportedOp:
        step = decompose(step, types)
        assert step.body is not None
        kinds = [types[name] for name in step.body.inputs]
        if step.op_class is not None:
            kinds = [kind._replace(dtype=kind.dtype.compute) for kind in kinds]
        self._complete_body(step.body, kinds, step.op_class is not None)
        has_floats = any(kind.dtype.is_floating_point for kind in kinds)
        is_plain = has_floats and not any(map(_is_random, step.body.all_steps()))
        return step if is_plain and not self.in_one_op else replace(step, op_class=None)

    def _complete_body(self, body: ExportedCall, types: Sequence[Any], is_one_op: bool) -> None:
        run = _DryRun(body, {}, "cpu", depth=self.depth + 1)
        run.in_one_op = is_one_op or self.in_one_op
        run.complete(types, _new_trace())
        for op, reason in run.failures:
            raise ValueError(reason or f"it needs {_full_name(op)}")

    def _checked(self, step: ExportedOp) -> Any:
        result = super().play(step)
        if step.type is None or step.op == READ_DTYPE:
            return result
        ours, theirs = result._type, step.type
        if self.in_one_op:
            ours, theirs = (kind._replace(dtype=kind.dtype.compute) for kind in (ours, theirs))
        if ours != theirs:
            raise ValueError(f"it gives {ours} here, but {theirs} in PyTorch")
        return result


def _refusal(failures: Failures) -> GraphError:
    lines = []
    for (op, reason), steps in failures.items():
        modules = list(dict.fromkeys(step.module or "the model itself" for step in steps))
        more = f" and {len(modules) - _MOST_MODULES} more" * (len(modules) > _MOST_MODULES)
        where = f"in {', '.join(modules[:_MOST_MODULES])}{more}{f': {reason}' * bool(reason)}"
        lines.append(f"- {_full_name(op)}, {where}{locate(steps[0].source)}")
    return GraphError(
        "This model has ops that cannot be imported. Write them with other ops, import the "
        "submodules that you want to study, or diagnose it as it is with flow.pytorch.diagnose.\n"
        + "\n".join(lines)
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

    def turns_half(node: Node | None) -> bool:
        return node is not None and nodes[node.name].dtype is not node.dtype

    def changes_answer(step: ExportedOp, first: Tensor, other: Tensor | None = None) -> bool:
        if other is not None:
            return turns_half(first._node) != turns_half(other._node)
        equals = step.kwargs["equals"]
        return turns_half(first._node) and (equals in (None, first.dtype) or equals.is_half)

    for step, inputs, result in run.played:
        node = getattr(result, "_node", None)
        if step.op == READ_DTYPE and changes_answer(step, *inputs):
            text = "acts on a dtype that autocast makes half, and was imported for float32"
        elif node is None or any(result is tensor for tensor in inputs):
            continue
        elif node.region and not node.region.enable:
            halves = (turns_half(program.by_name[name]) for name in node.inputs)
            if node.op in ("cast", "finfo") or not any(halves):
                continue
            text = (
                "takes a half tensor with autocast off: PyTorch leaves it half, we make it float32"
            )
        elif step.name == "binary_cross_entropy":
            text = (
                "calls binary_cross_entropy, which runs in float32 here. CUDA autocast raises an "
                "error for it: use binary_cross_entropy_with_logits"
            )
        else:
            continue
        yield Caution(step.source, f"This line {text}.")


def survey(
    recording: ExportedCall, state: Mapping[str, Tensor], input_types: Sequence[TensorType]
) -> None:
    """Completes the recording and its cautions, or raises one error for all unsupported ops."""
    trace, run = _new_trace(), _DryRun(recording, state, "cpu")
    run.complete(input_types, trace)
    if run.failures:
        raise _refusal(run.failures)
    recording.cautions = list(dict.fromkeys([*recording.cautions, *_dtype_cautions(run, trace)]))
    recording.steps = [step for step in recording.steps if step.op != READ_DTYPE]
