"""The exercises on loss scaling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, given, require

_SMALLEST, _LARGEST = 1e-9, 20.0


@exercise
def check_scale(scale: float) -> str:
    """The best fixed scale for gradients from 1e-9 to 20."""

    def scaled(gradient: float, by: float) -> float:
        return float((flow.tensor(gradient) * by).half().item())

    require(scale > 0, "A scale is a positive number.")
    require(scaled(_SMALLEST, scale) > 0, f"1e-9 × {scale:g} is still flushed to zero.")
    require(math.isfinite(scaled(_LARGEST, scale)), f"20 × {scale:g} overflows.")
    require(
        math.log2(scale).is_integer(),
        f"{scale:g} fits, but multiplying by it rounds. Take a power of two, which is exact.",
    )
    require(
        math.isinf(scaled(_LARGEST, 2 * scale)),
        f"Both survive, but 1e-9 comes back as {scaled(_SMALLEST, scale) / scale:.3g}. There is "
        "room for a higher scale, which keeps more of its digits.",
    )
    return f"20 fits, and 1e-9 comes back as {scaled(_SMALLEST, scale) / scale:.3g}."


# A scale, a count of clean steps, whether this step overflowed, and the part of the rule at stake.
_RULE_CASES = [
    (1024.0, 0, False, "A clean step adds one to the count, and leaves the scale alone."),
    (1024.0, 0, True, "An overflow halves the scale."),
    (1024.0, 1, False, "This is only the second clean step."),
    (1024.0, 2, False, "The third clean step doubles the scale, and the count starts again."),
    (1024.0, 2, True, "The clean steps must come in a row: an overflow restarts the count."),
    (1.0, 0, True, "The scale never goes under `min_scale`."),
]


def _real_rule(scale: float, clean_steps: int, overflowed: bool) -> tuple[float, int]:
    scaler = flow.amp.GradScaler(init_scale=scale, growth_interval=3)
    scaler.load_state_dict(scaler.state_dict() | {"clean_steps": clean_steps})
    weight = flow.nn.Parameter(flow.zeros(1))
    scaler.scale((weight * (math.inf if overflowed else 1)).sum()).backward()
    scaler.step(flow.optim.SGD([weight], lr=0.1))
    scaler.update()
    return scaler.get_scale(), scaler.state_dict()["clean_steps"]


@exercise
def check_rule(next_state: Callable[[float, int, bool], Any]) -> str:
    """The scaler's rule, against a real `GradScaler`."""
    for scale, clean_steps, overflowed, rule in _RULE_CASES:
        answer = given(next_state(scale, clean_steps, overflowed))
        require(isinstance(answer, tuple | list), "Return a pair: the scale and the count.")
        require(
            tuple(answer) == _real_rule(scale, clean_steps, overflowed),
            f"`next_state({scale:g}, {clean_steps}, {overflowed})` returns {answer}. {rule}",
        )
    return f"It agrees with `GradScaler` in {len(_RULE_CASES)} cases. That is all there is to it."


@exercise
def check_resume(save: Callable[..., Any], load: Callable[..., object]) -> str:
    """A resumed run that equals an unbroken one."""
    batches = list(flow.data.digits()[0].batches(batch_size=32, steps=40))

    def new_graph() -> flow.nn.Graph:
        model = flow.models.MLP(sizes=[64, 16, 10])
        sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scaler = flow.amp.GradScaler(init_scale=2.0**26, growth_interval=10)
        loss_fn = flow.nn.functional.cross_entropy
        return flow.nn.TrainGraph(model, loss_fn, sgd, scaler=scaler, amp=flow.float16)

    unbroken, resumed = new_graph(), new_graph()
    for batch in batches[:20]:
        unbroken(*batch)
    load(resumed, given(save(unbroken)))
    expected, found = flow.record(unbroken), flow.record(resumed)
    for batch in batches[20:]:
        unbroken(*batch)
        resumed(*batch)
    require(found.loss[0] == expected.loss[0], "The first loss differs: the weights are not back.")
    require(
        found.loss_scale[0] == expected.loss_scale[0],
        f"The scale had settled at {expected.loss_scale[0]:,.0f}, but the resumed run starts at "
        f"{found.loss_scale[0]:,.0f} and throws {np.argmin(found.skipped)} batches away.",
    )
    require(
        np.array_equal(found.loss, expected.loss),
        "Weights and scale are back, but the losses drift apart. The optimizer has state too.",
    )
    return "The resumed run equals the unbroken one, loss for loss."
