"""What one step of the user's loop did, while its numbers are still on the device."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from amptutor.pytorch.watching.readback import ScalarReadback, held
from amptutor.pytorch.watching.state import total_norm
from amptutor.pytorch.watching.tape import ForwardPass


@dataclass
class WatchedStep:
    number: int
    passes: list[ForwardPass] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)  # those that have begun their step
    lr: Any = math.nan  # of the first of them
    lrs: list[Any] = field(default_factory=list)
    norms: dict[Any, dict[int, Any]] = field(default_factory=dict)  # by optimizer and weight's id
    total_norms: list[Any] = field(default_factory=list)  # one for each optimizer
    weight_norms: list[Any] = field(default_factory=list)  # of float16 weights, after the update
    scaler: Any = None  # one that is enabled
    scale: Any = 1.0
    next_scale: Any = 1.0
    found_inf: list[Any] = field(default_factory=list)
    updates_in_autocast: bool = False
    scaled_norms: dict[int, Any] = field(
        default_factory=dict
    )  # after `backward`, in the first steps

    def add_norms(self, optimizer: Any, norms: dict[int, Any], scale: Any = None) -> None:
        """`scale` is for an optimizer that unscales the gradients itself."""
        self.norms[optimizer] = norms
        if norms:
            total = total_norm(list(norms.values()))
            self.total_norms.append(total if scale is None else total / held(scale))

    def largest_gradient(self, weights: list[Any]) -> float:
        """By root mean square. This waits for the device."""
        norms = ScalarReadback(
            {k: v for each in self.norms.values() for k, v in each.items()}
        ).read()
        sizes = (norms[id(w)] / math.sqrt(w.numel() or 1) for w in weights if id(w) in norms)
        return max(sizes, default=math.nan)

    def is_still_scaled(self) -> bool:
        """Whether an update with no scaler got the gradients of a scaled loss, as they were."""
        used = {k: v for each in self.norms.values() for k, v in each.items()}
        shared = used.keys() & self.scaled_norms.keys()
        if self.scaler is not None or not shared:
            return False
        now, before = (
            ScalarReadback({k: d[k] for k in shared}).read() for d in (used, self.scaled_norms)
        )
        return now == before and any(now.values())

    def checks(self) -> dict[Any, Any]:
        """The numbers that are finite in a sound step."""
        values: dict[Any, Any] = {}
        for number, each in enumerate(self.passes):
            if each.loss is not None:
                values["loss", number] = each.loss
        for number, norm in enumerate(self.total_norms):
            values["norm", number] = norm
        if self.weight_norms:
            values["weights", 0] = total_norm(self.weight_norms)
        return values

    def read_later(self, checks: dict[Any, Any]) -> ScalarReadback:
        values = {("scale", 0): self.scale, ("scale", 1): self.next_scale, ("lr", 0): self.lr}
        values |= {("found_inf", number): flag for number, flag in enumerate(self.found_inf)}
        values |= {("lrs", number): lr for number, lr in enumerate(self.lrs)}
        return ScalarReadback(values | checks)


def by_name(values: dict[Any, float]) -> defaultdict[str, list[float]]:
    numbers = defaultdict(list)
    for (name, _), value in values.items():
        numbers[name].append(float(value))
    return numbers
