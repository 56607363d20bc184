"""The end of a training step: unscale, check, clip, update, and move the scale and the counters.

Nothing here branches. The update is always computed, and each piece of state then takes
`where(finite, new, old)`. So a skipped step is the same list of kernels as any other.
"""

import math
from dataclasses import replace
from functools import partial

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.setup import Setup
from amptutor.frontend import Tensor, creation, state, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.elementwise import where
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.tracing import NodeMetadata, Trace, section
from amptutor.frontend.writes import Writes
from amptutor.ir.op import Op
from amptutor.ir.program import STATE
from amptutor.kernels import lazy
from amptutor.optim.clipping import total_norm
from amptutor.optim.update_rule import Slots, UpdateRule, slot_type

# For stochastic rounding of the weights. Unlike dropout's, these are the same on every rank.
_WEIGHT_STREAMS = 1 << 62
_INJECT = Op(
    "inject_overflow",
    lambda x, wanted: lazy.where(wanted & x.positions().equals(0), math.inf, x),
    never_cast=("wanted",),
)


class StateSlot(Tensor):
    """Stands for a piece of an optimizer's state, which is made only when a step is loaded."""

    __slots__ = ("parameter", "slot")

    def __init__(self, parameter: Tensor, slot: str) -> None:
        self._set_up(slot_type(parameter, slot), parameter._backend, None)
        self._is_state, self.parameter, self.slot = True, parameter, slot


def with_injected_overflow(gradients: list[Tensor], setup: Setup) -> list[Tensor]:
    """After `graph.inject_overflow()`, one element of the smallest gradient becomes inf."""
    place = min(range(len(gradients)), key=lambda i: gradients[i].numel() or math.inf)
    injected = apply(_INJECT, x=gradients[place], wanted=setup.counters.inject)
    return [*gradients[:place], injected, *gradients[place + 1 :]]


def append_update(compilation: Compilation) -> Compilation:
    program, setup, bindings = compilation.program, compilation.setup, compilation.bindings
    trace = Trace(replace(bindings, first_stream=_WEIGHT_STREAMS), start=program)
    scaler, counters = setup.scaling, setup.counters
    gradients = {bindings.tensors[p]: trace.value(g) for p, g in program.gradients.items()}
    with tracing.active(trace), no_grad(), trace.inside("graph", NodeMetadata("update")):
        if setup.place is None:  # With several ranks, that came before the all-reduce.
            injected = with_injected_overflow([*gradients.values()], setup)
            gradients = dict(zip(gradients, injected, strict=True))

        with section("scaler"):
            if scaler is not None:
                gradients = dict(zip(gradients, scaler.unscale([*gradients.values()]), strict=True))
            norm = total_norm([*gradients.values()])
            finite = norm.isfinite() if scaler is not None and scaler.rule is not None else None
            transition = scaler.transition(finite) if scaler and finite is not None else []

        def commit(writes: Writes) -> None:
            state.write(
                (old, new if finite is None else where(finite, new, old)) for old, new in writes
            )

        scale = trace.lift(scaler.scale if scaler else creation.tensor(1.0))
        loss = trace.value(program.report.get("loss", program.losses[0]))
        report = {"step": trace.lift(counters.calls), "loss": loss}
        report |= {"loss_scale": scale, "grad_norm": norm}
        report["skipped"] = creation.tensor(False) if finite is None else ~finite
        report["injected"] = trace.lift(counters.inject)
        lrs, writes = _optimizer_writes(setup, gradients, trace)
        report |= {f"lr/{number}": lr for number, lr in enumerate(lrs)}

        with section("commit"):
            # Running statistics too: one bad batch must not poison batch norm for good.
            statistics = [(bindings.tensors[n], trace.value(v)) for n, v in program.updates.items()]
            commit([*statistics, *writes, (counters.updates, counters.updates + 1)])
        state.write([*transition, (counters.calls, counters.calls + 1)])
        state.write([(counters.inject, creation.tensor(False))])
        report |= {
            "updates": counters.updates,
            "next_loss_scale": scaler.scale if scaler else scale,
        }
        result = trace.program(
            outputs=[trace.value(name) for name in program.outputs],
            losses=[trace.value(name) for name in program.losses],
            gradients={name: trace.value(value) for name, value in program.gradients.items()},
            updates=trace.updates,
            report=report,
        )
    return compilation.retraced(trace, result)


def _optimizer_writes(
    setup: Setup, gradients: dict[Tensor, Tensor], trace: Trace
) -> tuple[list[Tensor], Writes]:
    def name_state(tensor: Tensor, name: str) -> Tensor:
        trace.known.setdefault(tensor, (name, STATE))
        return tensor

    def slots_of(group: UpdateRule, parameter: Tensor) -> Slots:
        path = trace.known[parameter][0]
        return {
            slot: name_state(StateSlot(parameter, slot), f"{path}/{slot}") for slot in group.slots
        }

    lrs: list[Tensor] = []
    writes: Writes = []
    for number, (groups, schedule, advances_schedule) in enumerate(setup.optimizers):
        ending = f"_{number}" if len(setup.optimizers) > 1 else ""
        if schedule is not None:
            name_state(schedule._position, f"schedule{ending}/position")
        for index, group in enumerate(groups):
            base = name_state(group.base_lr, f"schedule{ending}/base_rate_{index}")
            with section(f"schedule{ending}"):
                if schedule is not None and schedule._runs_python():
                    lrs.append(name_state(schedule._host_lr(base), f"schedule{ending}/lr_{index}"))
                else:
                    lrs.append(schedule._current_lr(base) if schedule else base)
            with section(f"optimizer{ending}"):
                writes += group.writes(lrs[-1], gradients, partial(slots_of, group))
        if schedule is not None and advances_schedule:
            with section(f"schedule{ending}"):
                writes.append((schedule._position, schedule._position + 1))
    return lrs, writes


def append_call_count(compilation: Compilation) -> Compilation:
    """All that an inference graph adds: dropout and tensor hooks go by the number of the call."""
    program, setup, bindings = compilation.program, compilation.setup, compilation.bindings
    trace = Trace(bindings, start=program)
    with tracing.active(trace), trace.inside("graph", NodeMetadata("update")):
        calls = trace.lift(setup.counters.calls)
        updates = {name: trace.value(new) for name, new in program.updates.items()}
        result = trace.program(
            outputs=[trace.value(name) for name in program.outputs],
            updates=updates | {calls._name: calls + 1},
            report={"step": calls},
        )
    return compilation.retraced(trace, result)
