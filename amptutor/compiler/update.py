"""The end of a training step: unscale, check, clip, update, and move the scale and the counters.

Nothing here branches. The update is always computed, and each piece of state then takes
`where(finite, new, old)`. So a skipped step is the same list of kernels as any other.
"""

import math

from amptutor.compiler.binding import name_state
from amptutor.compiler.setup import Setup
from amptutor.core import lazy
from amptutor.core.grad_mode import no_grad
from amptutor.core.op import Op
from amptutor.core.program import Program, drop_dead_nodes
from amptutor.frontend import Tensor, creation, state, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.elementwise import where
from amptutor.frontend.state import Writes
from amptutor.frontend.tracing import Bindings, Stamp, Trace, section
from amptutor.optim.clipping import total_norm

_INJECT = Op(
    "inject_overflow",
    lambda x, wanted: lazy.where(wanted & x.positions().equals(0), math.inf, x),
    never_cast=("wanted",),
)


def with_injected_overflow(gradients: list[Tensor], setup: Setup) -> list[Tensor]:
    """After `graph.inject_overflow()`, one element of the smallest gradient becomes inf."""
    place = min(range(len(gradients)), key=lambda i: gradients[i].numel() or math.inf)
    injected = apply(_INJECT, x=gradients[place], wanted=setup.counters.inject)
    return [*gradients[:place], injected, *gradients[place + 1 :]]


def append_update(program: Program, setup: Setup, bindings: Bindings) -> Program:
    trace = Trace(bindings, start=program)
    scaler, counters = setup.scaler, setup.counters
    gradients = {bindings.tensors[p]: trace.value(g) for p, g in program.gradients.items()}
    with tracing.active(trace), no_grad(), trace.inside("graph", Stamp("update")):
        if setup.place is None:  # With several ranks, that came before the all-reduce.
            injected = with_injected_overflow([*gradients.values()], setup)
            gradients = dict(zip(gradients, injected, strict=True))

        with section("scaler"):
            if scaler is not None:
                gradients = dict(
                    zip(gradients, scaler._unscale([*gradients.values()]), strict=True)
                )
            norm = total_norm([*gradients.values()])
            finite = norm.isfinite() if scaler is not None and scaler._rule is not None else None
            transition = scaler._transition(finite) if scaler and finite is not None else []

        def commit(writes: Writes) -> None:
            state.write(
                (old, new if finite is None else where(finite, new, old)) for old, new in writes
            )

        scale = trace.lift(scaler._scale if scaler else creation.tensor(1.0))
        loss = trace.value(program.report.get("loss", program.losses[0]))
        report = {"step": trace.lift(counters.calls), "loss": loss}
        report |= {"loss_scale": scale, "grad_norm": norm}
        report["skipped"] = creation.tensor(False) if finite is None else ~finite
        rates, writes = _optimizer_writes(setup, gradients, bindings)
        report |= {f"lr/{number}": rate for number, rate in enumerate(rates)}

        with section("commit"):
            # Running statistics too: one bad batch must not poison batch norm for good.
            statistics = [(bindings.tensors[n], trace.value(v)) for n, v in program.updates.items()]
            commit([*statistics, *writes, (counters.updates, counters.updates + 1)])
        state.write([*transition, (counters.calls, counters.calls + 1)])
        state.write([(counters.inject, creation.tensor(False))])
        report |= {
            "updates": counters.updates,
            "next_loss_scale": scaler._scale if scaler else scale,
        }
        result = trace.program(
            outputs=[trace.value(name) for name in program.outputs],
            losses=[trace.value(name) for name in program.losses],
            gradients={name: trace.value(value) for name, value in program.gradients.items()},
            updates=trace.updates,
            report=report,
        )
    return drop_dead_nodes(result)


def _optimizer_writes(
    setup: Setup, gradients: dict[Tensor, Tensor], bindings: Bindings
) -> tuple[list[Tensor], Writes]:
    rates: list[Tensor] = []
    writes: Writes = []
    for number, (optimizer, advances_schedule) in enumerate(setup.optimizations):
        ending = f"_{number}" if len(setup.optimizations) > 1 else ""
        if (schedule := optimizer._schedule) is not None:
            name_state(bindings, f"schedule{ending}/position", schedule._position)
        for index, group in enumerate(optimizer.param_groups):
            name_state(bindings, f"schedule{ending}/base_rate_{index}", group.base_rate)
            for parameter in (p for p in group.params if p in gradients):
                for slot, tensor in optimizer._state_of(parameter, group.settings).items():
                    name_state(bindings, f"{bindings.known[id(parameter)][0]}/{slot}", tensor)
            with section(f"schedule{ending}"):
                rates.append(optimizer._rate(group))
            with section(f"optimizer{ending}"):
                writes += optimizer._update(group, rates[-1], gradients)
        if schedule is not None and advances_schedule:
            with section(f"schedule{ending}"):
                writes.append((schedule._position, schedule._position + 1))
    return rates, writes


def append_call_count(program: Program, setup: Setup, bindings: Bindings) -> Program:
    """All that an inference graph adds: dropout and tensor hooks go by the number of the call."""
    trace = Trace(bindings, start=program)
    with tracing.active(trace), trace.inside("graph", Stamp("update")):
        calls = trace.lift(setup.counters.calls)
        updates = {name: trace.value(new) for name, new in program.updates.items()}
        result = trace.program(
            outputs=[trace.value(name) for name in program.outputs],
            updates=updates | {calls._name: calls + 1},
            report={"step": calls},
        )
    return drop_dead_nodes(result)
