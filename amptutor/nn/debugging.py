"""The text of `graph.debug()`, and the dtypes in a graph's `repr`."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable

from amptutor.formats.dtypes import DType
from amptutor.inspection.steps import GraphStep
from amptutor.kernels.formulas import unfused
from amptutor.kernels.primitives import Map, Reduce, written
from amptutor.layers.module import Module
from amptutor.observe.stage import Stage
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.members import Members
from amptutor.support.tables import format_table


def needs_arguments(build: Callable[..., object]) -> bool:
    try:
        inspect.signature(build).bind()
    except TypeError:
        return True
    return False


def _tally(dtypes: Iterable[DType]) -> str:
    return ", ".join(f"{count} {dtype}" for dtype, count in Counter(dtypes).items()) or "none"


def describe_dtypes(members: Members, latest: CompiledStep | None) -> dict[str, str]:
    modules = [value for value in members.attributes.values() if isinstance(value, Module)]
    lines = {"parameters": _tally(p.dtype for module in modules for p in module.parameters())}
    if latest is not None:
        nodes = latest.compilation.stages["colored"].nodes
        casts = sum(node.is_inserted_cast for node in nodes)
        lines["inputs"] = ", ".join(map(str, latest.signature.types))
        lines["ops"] = f"{_tally(n.dtype for n in nodes if n.is_user_op)}; {casts} casts"
        lines["outputs"] = ", ".join(map(str, latest.output_types))
    return lines


def _kernel_table(step: CompiledStep) -> str:
    rows = []
    for launch, kernel in (
        (launch, part) for launch, k in enumerate(step.launch_plan.kernels) for part in unfused(k)
    ):
        steps = kernel.formula if isinstance(kernel, Map | Reduce) else ()
        results = ", ".join(f"{buffer.dtype}[{buffer.size}]" for buffer in written(kernel))
        rows.append(
            (
                launch,
                type(kernel).__name__,
                results,
                " ".join(s.function for s in steps if s.arguments),
            )
        )
    return format_table(("launch", "kernel", "writes", "computes"), rows)


def describe(name: str, step: CompiledStep, level: int) -> str:
    compilation = step.compilation
    inputs = ", ".join(map(str, step.signature.types))
    lines = [f"{name} compiled for ({inputs}) on {step.backend.describe()}"]
    lines += [f"  {stage}: {len(p.nodes)} nodes" for stage, p in compilation.stages.items()]
    lines.append(f"  lowered: {len(step.launch_plan.kernels)} kernels")
    if level >= 1:
        lines += ["", GraphStep(compilation).coloring_table()]
    for stage, program in compilation.stages.items():
        if level >= 3 or (level == 2 and program is compilation.program):
            lines += ["", f"Stage {stage}:", repr(Stage(program))]
    if level >= 3:
        lines += ["", _kernel_table(step)]
    return "\n".join(lines)
