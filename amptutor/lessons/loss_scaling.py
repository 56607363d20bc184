"""The exercises on loss scaling."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    given_number,
    given_numbers,
    require,
)

_SMALLEST, _LARGEST = 1e-9, 20.0


@exercise
def check_scale(scale: float) -> str:
    """The best fixed scale for gradients from 1e-9 to 20."""

    def scaled(gradient: float, by: float) -> float:
        return float((flow.tensor(gradient) * by).half().item())

    scale = given_number(scale)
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


def _rule_at_stake(scale: float, clean_steps: int, overflowed: bool) -> tuple[str, str]:
    """What the rule says of the scale in this case, and what of the count."""
    if overflowed:
        of_scale = "An overflow halves the scale" + (", down to `min_scale`." if scale < 2 else ".")
        return of_scale, "The clean steps must come in a row: an overflow restarts the count."
    if clean_steps == 2:
        return "The third clean step doubles the scale.", "After growth the count starts again."
    return (
        f"This is only clean step {clean_steps + 1} of 3, which leaves the scale alone.",
        "A clean step adds one to the count.",
    )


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
    cases = list(itertools.product((1024.0, 2.0**20, 1.0, 1.5, 5.0), (0, 1, 2), (False, True)))
    for case in cases:
        answer = given(next_state(*case))
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        require(is_pair, "Return a pair: the scale and the count.")
        parts = zip(given_numbers(answer), _real_rule(*case), _rule_at_stake(*case), strict=True)
        for found, right, rule in parts:
            require(found == right, f"`next_state{case}` returns {answer}. {rule}")
    return f"It agrees with `GradScaler` in {len(cases)} cases. That is all there is to it."


@exercise
def check_resume(save: Callable[..., Any], load: Callable[..., object]) -> str:
    """A resumed run that equals an unbroken one."""
    batches = list(flow.data.digits()[0].batches(batch_size=32, steps=40))

    def new_run() -> tuple[flow.nn.Graph, flow.amp.GradScaler]:
        model = flow.models.MLP(sizes=[64, 16, 10])
        sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scaler = flow.amp.GradScaler(init_scale=2.0**14, growth_interval=15)
        loss_fn = flow.nn.functional.cross_entropy
        return flow.nn.TrainGraph(model, loss_fn, sgd, scaler=scaler, amp=flow.float16), scaler

    (unbroken, old_scaler), (resumed, new_scaler) = new_run(), new_run()
    for number, batch in enumerate(batches[:20]):
        if number in (0, 5, 10, 15):  # Neither the scale nor its count may be a new scaler's.
            unbroken.inject_overflow()
        unbroken(*batch)
    checkpoint, at_the_break = given(save(unbroken)), old_scaler.state_dict()
    expected, found = flow.record(unbroken), flow.record(resumed)
    # It trains on before the load, so a checkpoint that only points to it is of no use.
    for batch in batches[20:]:
        unbroken(*batch)
    try:
        load(resumed, checkpoint)
    except flow.CheckpointError as error:
        require(checkpoint is not None, "`save` returns nothing, so `load` was given `None`.")
        raise Mistake(f"`load` cannot use what `save` returned. {error}") from error
    loaded = (resumed.grad_scaler or new_scaler).state_dict()
    for batch in batches[20:]:
        resumed(*batch)

    require(
        found.loss[0] == expected.loss[0],
        "The first loss differs: the weights are not back as they were when `save` was called.",
    )
    require(
        loaded["scale"] == at_the_break["scale"],
        f"The scale had come down to {at_the_break['scale']:,.0f}, but the resumed run starts at "
        f"{loaded['scale']:,.0f}.",
    )
    require(
        loaded == at_the_break,
        "The scale is back, but not the rest of the scaler's state. It also counts clean steps.",
    )
    require(
        np.array_equal(found.loss, expected.loss),
        "Weights and scaler are back, but the losses drift apart. The optimizer has state too.",
    )
    return "The resumed run equals the unbroken one, loss for loss."
