"""The compiler: every stage after the trace, in order, and the one loop that runs them.

Each stage is a function from a `Compilation` to the next. Whoever needs a variant, such as another
policy or a float32 reference, takes an earlier stage and goes on from it:

    resume(compilation.at("prune", policy=other), until="remove_markers")

Coloring comes before differentiation. The gradient of a cast is the opposite cast, so the backward
pass gets its half ops, and the master weights their float32 gradients, with no further rule.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from amptutor.amp.autocasting import idle_autocasts
from amptutor.amp.casts import insert_casts, remove_markers
from amptutor.amp.coloring import color
from amptutor.amp.markers import insert_markers
from amptutor.amp.policy import idle_policy_warning
from amptutor.compiler.amaxes import delayed_operands, report_amaxes
from amptutor.compiler.averaging import average_over_ranks
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.fusing import fuse, kept_apart
from amptutor.compiler.grad_calls import expand_grad_calls, without_idle_casts
from amptutor.compiler.gradients import accumulate, differentiate
from amptutor.compiler.peaks import add_peaks
from amptutor.compiler.probe import add_statistics
from amptutor.compiler.recipe import apply_recipe, layer_recipes, recipe_warnings
from amptutor.compiler.reference import add_reference, drop_updates
from amptutor.compiler.update import append_call_count, append_update
from amptutor.ir.lowering import lower_program
from amptutor.ir.program import drop_dead_nodes
from amptutor.ir.verify import verify, verify_launches
from amptutor.kernels.memory import plan_memory


def _prune(traced: Compilation) -> Compilation:
    marked = insert_markers(drop_dead_nodes(traced.program), traced.setup.policy.markers)
    return replace(traced, program=marked.program, warnings=(*traced.warnings, *marked.warnings))


def _color(pruned: Compilation) -> Compilation:
    policy = pruned.setup.policy
    coloring = color(pruned.program, policy, pruned.setup.amp_dtype)
    warnings = (*pruned.warnings, *coloring.warnings)
    if coloring.dtype is None:
        warnings += tuple(idle_autocasts(pruned.program))
    elif not policy.white and not any(each.is_half for each in coloring.decisions.values()):
        warnings += (idle_policy_warning(policy),)
    return replace(pruned, coloring=coloring, warnings=warnings)


def _insert_casts(colored: Compilation) -> Compilation:
    program = insert_casts(colored.program, colored.coloring)
    return replace(colored, program=without_idle_casts(program))


def _remove_markers(cast: Compilation) -> Compilation:
    program = remove_markers(cast.program)
    warnings = (*cast.warnings, *recipe_warnings(program, cast.setup.recipe))
    return expand_grad_calls(replace(cast, program=program, warnings=warnings))


def _lower(step: Compilation) -> Compilation:
    launch_plan, homes = lower_program(step.program)
    return replace(step, launch_plan=launch_plan, homes=homes)


def _fuse(lowered: Compilation) -> Compilation:
    setup = lowered.setup
    sealed = {lowered.homes[name] for name in kept_apart(lowered.program, setup.fusion)}
    fused = fuse(lowered.launch_plan, sealed, setup.target)
    return replace(lowered, launch_plan=fused)


def _plan_memory(fused: Compilation) -> Compilation:
    memory = plan_memory(fused.launch_plan, fused.setup.target.itemsize)
    return replace(fused, launch_plan=replace(fused.launch_plan, memory=memory))


def _updates(compilation: Compilation) -> bool:
    return bool(compilation.setup.optimizers) and not compilation.setup.replay


class Pass(NamedTuple):
    run: Callable[[Compilation], Compilation]
    shown_as: str | None = None  # the name of its program in `plan.stages`
    applies: Callable[[Compilation], object] = lambda compilation: True


STAGES = {
    "prune": Pass(_prune, "pruned"),
    "color": Pass(_color),
    "insert_casts": Pass(_insert_casts, "colored"),
    "remove_markers": Pass(_remove_markers, "cast"),
    "differentiate": Pass(differentiate, "differentiated", lambda c: c.setup.optimizers),
    "quantize": Pass(apply_recipe, "quantized", lambda c: layer_recipes(c.program, c.setup.recipe)),
    "accumulate": Pass(
        accumulate, "accumulated", lambda c: _updates(c) and c.setup.accumulation_steps > 1
    ),
    "average": Pass(average_over_ranks, "averaged", lambda c: _updates(c) and c.setup.place),
    "update": Pass(append_update, "train_step", _updates),
    "count_calls": Pass(
        append_call_count, "inference_step", lambda c: not (c.setup.optimizers or c.setup.replay)
    ),
    "report_amaxes": Pass(
        report_amaxes, None, lambda c: _updates(c) and delayed_operands(c.program)
    ),
    "drop_updates": Pass(drop_updates, None, lambda c: c.setup.replay),
    "add_reference": Pass(add_reference, None, lambda c: c.setup.replay),
    "probe": Pass(add_statistics, "observed", lambda c: c.setup.with_statistics),
    "peaks": Pass(add_peaks, None, lambda c: c.setup.with_peaks),
    "lower": Pass(_lower),
    # A replay runs too few times to repay it.
    "fuse": Pass(_fuse, None, lambda c: not c.setup.replay),
    "plan_memory": Pass(_plan_memory),
}
_ORDER = ["trace", *STAGES]


def resume(
    compilation: Compilation,
    until: str = "plan_memory",
    after_stage: Callable[[Compilation], None] = lambda compilation: None,
) -> Compilation:
    """Runs the stages that are still to come, up to and including `until`, and verifies each."""
    for name in _ORDER[_ORDER.index(compilation.stage) + 1 : _ORDER.index(until) + 1]:
        run, shown_as, applies = STAGES[name]
        if applies(compilation):
            before = compilation
            compilation = replace(run(before), stage=name, shown_as=shown_as, earlier=before)
            if compilation.program is not before.program:
                verify(compilation.program, name)
            if compilation.launch_plan is not before.launch_plan:
                verify_launches(compilation.launch_plan, name)
            after_stage(compilation)
    return compilation
