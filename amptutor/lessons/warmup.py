"""The exercises on warm-up."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import (
    exercise,
    given,
    given_numbers,
    require,
)
from amptutor.optim.lr_scheduler import LRScheduler, WarmUpLR


def _optimizer(lr: float) -> tuple[flow.Tensor, flow.optim.SGD]:
    weight = flow.nn.Parameter(flow.zeros(1))
    return weight, flow.optim.SGD([weight], lr=lr)


def _lrs(schedule: LRScheduler, count: int) -> list[float]:
    lrs = []
    for _ in range(count):
        lrs.append(schedule.get_last_lr()[0])
        schedule.step()
    return lrs


@exercise
def check_rates(rates: Sequence[float]) -> str:
    """The learning rates of a graph's four updates, when its second and third calls are skipped."""
    lrs = given_numbers(rates)
    by_position = _lrs(WarmUpLR(_optimizer(lr=0.8)[1], warmup_factor=0.25, warmup_iters=3), 6)
    require(len(lrs) == 4, f"Six calls less two skips are four updates; you gave {len(lrs)}.")
    require(
        np.isclose(lrs[0], by_position[0]), "The first learning rate is `lr` × `warmup_factor`."
    )
    require(
        not np.allclose(lrs, np.delete(by_position, [1, 2])),
        "That is what you get if skipped calls advance the schedule. What does a graph's count?",
    )
    require(
        np.allclose(lrs, by_position[:4]),
        "The line reaches `lr` after `warmup_iters` updates, in equal steps.",
    )
    return "Skips delay the warm-up, and take nothing from it."


@exercise
def check_schedule(make_schedule: Callable[[flow.optim.SGD], LRScheduler]) -> str:
    """Ten linear steps from a tenth of `lr` up to `lr`, then a cosine that ends at step 100."""
    _, optimizer = _optimizer(lr=0.5)
    schedule = given(make_schedule(optimizer))
    require(isinstance(schedule, LRScheduler), "`make_schedule` should return a scheduler.")
    require(schedule.optimizer is optimizer, "Schedule the `optimizer` that you are given.")
    factors = np.array(_lrs(schedule, 101)) / 0.5
    peak = int(factors.argmax())
    require(peak > 0, "It starts at its peak, so what you return has no warm-up.")
    require(
        np.isclose(factors[0], 0.1), f"It starts at {factors[0]:.3g} × `lr`, not at 0.1 × `lr`."
    )
    require(peak == 10, f"The peak is at step {peak}, not at step 10.")
    require(
        np.isclose(factors[peak], 1),
        f"It peaks at {factors[peak]:.3g} × `lr`. An inner schedule runs from step 0, unless the "
        "warm-up tells it to wait.",
    )
    require(
        np.allclose(factors[:11], np.linspace(0.1, 1, 11)),
        "It does not climb in a straight line: see `warmup_method`.",
    )
    require(factors[100] < 1, "It climbs as it should, and never comes down. Wrap the cosine.")
    require(
        factors[100] < 1e-7,
        f"At step 100 it is still at {factors[100]:.3g} × `lr`. How many steps does the warm-up "
        "leave for the way down?",
    )
    require(
        np.allclose(factors[10:], (1 + np.cos(np.linspace(0, np.pi, 91))) / 2, atol=1e-6),
        "From step 10 it should follow half a cosine, and reach 0 at step 100, not before.",
    )
    return "Up to the full learning rate, and down to zero right on time."


@exercise
def check_eager_step(finish_step: Callable[..., object]) -> str:
    """An eager step whose schedule advances just when the update is applied."""
    weight, optimizer = _optimizer(lr=1)
    schedule = WarmUpLR(optimizer, warmup_factor=0.25, warmup_iters=10)
    scaler = flow.amp.GradScaler(init_scale=1024, growth_interval=2)
    steps = [
        (1.0, "A clean step did not advance the schedule by one."),
        (math.inf, "The update was skipped, and the schedule moved on all the same."),
        (1.0, "A clean step after a skip did not advance the schedule by one."),
        (1.0, "This step was clean, and the scale grew. A scale that changes is not yet a skip."),
        (math.nan, "An update was skipped just after the scale grew, and the schedule moved on."),
        (math.inf, "A second update in a row was skipped, and the schedule moved on."),
        (1.0, "A clean step after two skips did not advance the schedule by one."),
    ]
    for gradient, mistake in steps:
        position, lr, before = schedule.last_step, schedule.get_last_lr()[0], weight.item()
        state, is_clean = scaler.state_dict(), math.isfinite(gradient)
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        given(finish_step(optimizer, scaler, schedule))
        require(
            math.isclose(before - weight.item(), lr if is_clean else 0, abs_tol=1e-6),
            "The update is wrong. Call `scaler.step(optimizer)` once, before the schedule moves.",
        )
        require(scaler.state_dict() != state, "The scaler did not move on. Keep `scaler.update()`.")
        require(schedule.last_step == position + is_clean, mistake)
    return "The schedule now counts updates, as a graph's does."
