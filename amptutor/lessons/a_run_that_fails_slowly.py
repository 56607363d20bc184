"""The exercises of "A run that fails slowly"."""

from typing import Any

from amptutor.lessons.checking import Mistake, exercise, given_number, require

_STEP, _UPDATES = 0.001, 400


@exercise
def check_overflow_step(step: float) -> str:
    """When a headroom of 256 at step 1,000 and of 16 at step 3,000 is down to 1."""
    step = given_number(step)
    require(step > 3000, "At step 3,000 the headroom is still 16, so the overflow comes later.")
    require(
        step < 10_000,
        "By then it has long overflowed. Headroom never reaches 0: the overflow comes at 1.",
    )
    headroom = 16 / 2 ** ((step - 3000) / 500)
    require(
        abs(step - 5000) <= 1,
        f"At that pace the headroom is {headroom:.3g} at step {step:,.0f}, and the overflow comes "
        "at 1. Count the halvings from 256 to 16, and then from 16 on.",
    )
    return "Four more halvings, of 500 steps each."


@exercise
def check_average(average_class: Any) -> str:
    """A class whose `value` is the moving average of the bfloat16 weights that `update` gets."""
    import torch

    require(callable(average_class), "Pass the class itself: `check_average(Average)`.")
    first = torch.linspace(0.5, 2, 16).bfloat16()
    weight = first.clone()  # One tensor throughout, as a model's weight is.
    average, exact = average_class(weight), first.double()
    for step in range(_UPDATES):
        now = (first.float() * (1.1 if step < _UPDATES // 2 else 1.2)).bfloat16()
        average.update(weight.copy_(now))
        require(
            torch.equal(weight, now), "`update` changes the model's weight. Leave that as it is."
        )
        exact += _STEP * (now.double() - exact)

    value = getattr(average, "value", None)
    if not isinstance(value, torch.Tensor) or value.shape != first.shape:
        raise Mistake("`value` should be a tensor of the weight's shape.")
    moved, due = value.double() - first.double(), exact - first.double()
    share = float(moved @ due / (due @ due))
    if (moved - due).norm() < 0.06 * due.norm():  # It may be rounded once, when it is read.
        return f"After {_UPDATES} updates it is where the true average is."
    story = f"After {_UPDATES} updates it has moved {share:.0%} as far as the true average."
    require(
        not torch.equal(value.double(), weight.double()),
        "`value` is the latest weight, and no average. Give it a tensor of its own, and move "
        "that a little each time.",
    )
    require(
        value.itemsize > 2 or share > 1,
        f"{story} `value` is in {str(value.dtype).removeprefix('torch.')}, where an update "
        "this small rounds away.",
    )
    raise Mistake(f"{story} Each update should add `0.001 * (weight - value)`, with none lost.")
