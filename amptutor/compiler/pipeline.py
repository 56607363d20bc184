"""The compiler as a list of named passes, each from a `Program` to a `Program`.

    traced -> pruned -> colored -> cast -> differentiated -> (accumulated) -> (averaged)
           -> train_step

Coloring comes before differentiation. The gradient of a cast is the opposite cast, so the backward
pass gets its half ops, and the master weights their float32 gradients, with no further rule.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from amptutor.amp.casts import insert_casts, remove_markers
from amptutor.amp.coloring import Coloring, color
from amptutor.backends.base import Backend
from amptutor.compiler.averaging import average_over_ranks
from amptutor.compiler.binding import start_bindings
from amptutor.compiler.capture import capture
from amptutor.compiler.gradients import accumulate, differentiate
from amptutor.compiler.setup import Setup
from amptutor.compiler.statistics import append_statistics
from amptutor.compiler.structure import Structure
from amptutor.compiler.update import append_call_count, append_update
from amptutor.core.dtypes import TensorType
from amptutor.core.lowering import verify
from amptutor.core.program import Program, drop_dead_nodes
from amptutor.frontend.tracing import Bindings

TrainingPass = Callable[[Program, Setup, Bindings], Program]


@dataclass(frozen=True, eq=False)
class Compilation:
    setup: Setup
    stages: dict[str, Program]  # in order; the last one runs
    coloring: Coloring
    bindings: Bindings
    result: Structure  # how the outputs are packed for the caller
    warnings: tuple[str, ...]

    @property
    def program(self) -> Program:
        return next(reversed(self.stages.values()))

    @property
    def training_work(self) -> int:
        """The elements that a training step computes, whether or not a hook is watching it."""
        nodes = self.stages["train_step"].nodes if "train_step" in self.stages else ()
        return sum(node.type.size for node in nodes if node.definition is not None)


def compile_graph(
    build: Callable[..., Any],
    setup: Setup,
    arguments: Structure,
    input_types: Sequence[TensorType],
    backend: Backend,
    after_pass: Callable[[str, Program], None] = lambda name, program: None,
) -> Compilation:
    stages: dict[str, Program] = {}

    def done(name: str, program: Program) -> Program:
        verify(program, name)
        stages[name] = program
        after_pass(name, program)
        return program

    bindings = start_bindings(setup, backend)
    program, result = capture(build, setup, arguments, input_types, bindings)
    program = done("traced", program)
    warnings = [*_idle_parts(setup, program), *_computed_outside(bindings)]
    program = done("pruned", drop_dead_nodes(program))
    coloring = color(program, setup.policy, setup.amp_dtype)
    program = done("colored", insert_casts(program, coloring))
    program = done("cast", remove_markers(program))
    if setup.optimizations:
        for name, run_pass in training_passes(setup):
            program = done(name, run_pass(program, setup, bindings))
    else:
        program = done("inference_step", append_call_count(program, setup, bindings))
    if setup.with_statistics:
        done("observed", append_statistics(program, bindings))
    return Compilation(setup, stages, coloring, bindings, result, (*warnings, *coloring.warnings))


def training_passes(setup: Setup) -> Iterator[tuple[str, TrainingPass]]:
    """From the forward graph with its casts to the whole step."""
    yield "differentiated", differentiate
    if setup.accumulation_steps > 1:
        yield "accumulated", accumulate
    if setup.place is not None:
        yield "averaged", average_over_ranks
    yield "train_step", append_update


def _computed_outside(bindings: Bindings) -> list[str]:
    """Such as `self.tied = self.weight.T` in `__init__`, which in PyTorch is a view."""
    return [
        f"build uses {name} ({tensor._type}), which was computed from trainable tensors outside "
        "build. It is a constant: it does not follow them, and passes no gradient to them. "
        "Compute it in forward or build, or store its .detach() if a constant is meant."
        for name, tensor in bindings.tensors.items()
        if not tensor.is_leaf
    ]


def _idle_parts(setup: Setup, program: Program) -> list[str]:
    """What only a training graph would use."""
    idle = {
        "The gradient scaler": setup.scaler is not None,
        "loss.backward()": bool(program.losses),
        "Gradient accumulation": setup.accumulation_steps > 1,
        "enable_data_parallel": setup.place is not None,
    }
    return [
        f"{part} has no effect, because this graph has no optimizer. Call add_optimizer to train."
        for part, is_there in idle.items()
        if is_there and not setup.optimizations
    ]
