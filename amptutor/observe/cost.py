"""What a step holds and casts, in logical bytes: two for a half value, as on a GPU."""

from dataclasses import dataclass

from amptutor.formats.dtypes import DType
from amptutor.support.tables import format_table


@dataclass(frozen=True)
class Bytes:
    masters: int  # the parameters themselves
    half_copies: int  # of parameters; under a recipe, the quantized ones
    activations: int  # kept for the backward pass; for inference, the most that are alive at once
    gradients: int  # of parameters
    optimizer_state: int
    cast: int  # read and written by AMP's casts in one step, both ways. It is traffic, not memory.
    scales: int = 0  # of a recipe's quantized weights and activations, and its amax histories

    @property
    def total(self) -> int:
        held = (self.masters, self.half_copies, self.activations, self.gradients)
        return sum(held) + self.optimizer_state + self.scales


@dataclass(frozen=True)
class Cost:
    """Printing it gives a table. For a graph with AMP off, `dtype` is what it might use.

    Under a recipe, `with_amp` is the graph as it is set up, and `without_amp` has no recipe either.
    """

    without_amp: Bytes
    with_amp: Bytes
    dtype: DType
    recipe: str | None = None  # its name

    def __repr__(self) -> str:
        fields = ("masters", "half_copies", "activations", "gradients", "optimizer_state")
        labels = {name: name.replace("_", " ") for name in fields}
        if self.recipe:
            labels |= {"half_copies": "weight copies", "scales": "scales"}
        labels |= {"total": "total", "cast": "cast in each step"}
        largest = max(self.without_amp.total, self.with_amp.total)
        unit, size = ("MiB", 2**20) if largest >= 2**23 else ("KiB", 2**10)
        rows = [
            (
                label,
                *(
                    f"{getattr(side, name) / size:11,.1f}"
                    for side in (self.without_amp, self.with_amp)
                ),
            )
            for name, label in labels.items()
        ]
        setting = f"with {self.dtype}" + (f", {self.recipe}" if self.recipe else "")
        return format_table((unit, "without AMP", setting), rows)
