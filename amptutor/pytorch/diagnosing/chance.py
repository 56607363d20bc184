"""What chance decides in a run, so that a separate run in float32 can be given the same.

A random kernel may draw other numbers for another dtype. And in a row of attention that is masked
entirely with float16's lowest number, rounding alone decides the weights.
"""

from collections import defaultdict, deque
from typing import Any

import torch

from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.comparing import sample
from amptutor.pytorch.diagnosing.preserving import storage_of, tensors_in

aten = torch.ops.aten
SOFTMAXES = tuple(internals.aten_op(name).default for name in ("_softmax", "_safe_softmax"))
_LOWEST_HALF = torch.finfo(torch.float16).min


def is_random(op: Any) -> bool:
    """Attention with dropout runs as separate kernels here."""
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__


def dropped(args: Any, mask: Any) -> Any:
    """What `native_dropout` gives for these arguments if it draws this mask."""
    kept = 1 - args[1] if args[2] is not False else 1
    return args[0] * mask / (kept or 1)


def coarse_chance(dtype: Any, threshold: Any) -> float | None:
    """The rare side's probability, if uniform draws in `dtype` miss it by a tenth or more.

    A draw that rounds up to 1 becomes 0, so a quarter of an epsilon of all draws are exactly 0.
    Both runs are given the same draws, and no comparison of them can show that.
    """
    chances = torch.as_tensor(threshold).detach().float()
    rare = float(torch.minimum(chances, 1 - chances).clamp(min=0).mean())
    return rare if 0 < rare < 10 * torch.finfo(dtype).eps / 4 else None


def masked_rows(op: Any, args: Any, kwargs: Any) -> Any:
    """For a softmax or fused attention, the rows with nothing left to attend to. Else None."""
    if op in SOFTMAXES and args[0].numel():
        highest = args[0].amax(args[1], keepdim=True)
    elif kwargs.get("attn_mask") is not None:
        highest = kwargs["attn_mask"].amax(-1, keepdim=True)
    else:
        return None
    return (highest.float() / _LOWEST_HALF - 1).abs() < 0.01


class Chance:
    """Keeps only a sample of each draw, which is enough to tell whether two runs drew alike."""

    def __init__(self) -> None:
        self.samples: list[Any] = []
        self.has_masked_rows = False

    def on_kernel(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = [tensor for tensor in tensors_in(result) if storage_of(tensor) is not None]
        if results and is_random(op):
            self._on_draw(op, args, results[-1], results[0])  # Dropout's mask is its last result.
        elif results and (rows := masked_rows(op, args, kwargs)) is not None:
            self._on_attention(rows, results[0])

    def _on_draw(self, op: Any, args: Any, drawn: Any, output: Any) -> None:
        self.samples.append(sample(drawn, 1024))

    def _on_attention(self, rows: Any, output: Any) -> None:
        self.has_masked_rows |= bool(rows.any())

    def is_like(self, other: "Chance") -> bool:
        if self.has_masked_rows or len(self.samples) != len(other.samples):
            return False
        return all(
            a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0.05, equal_nan=True)
            for a, b in zip(self.samples, other.samples, strict=True)
        )


class KeptChance(Chance):
    """Keeps it all, in order. That takes memory, so it is only for runs that are not alike."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: defaultdict[Any, deque[Any]] = defaultdict(deque)  # by shape
        self.attention: defaultdict[Any, deque[Any]] = defaultdict(deque)

    def _on_draw(self, op: Any, args: Any, drawn: Any, output: Any) -> None:
        self.draws[drawn.shape].append(drawn.clone())

    def _on_attention(self, rows: Any, output: Any) -> None:
        self.attention[output.shape].append((rows, output.clone()) if rows.any() else None)


class RepeatedChance(Chance):
    """Overwrites each result with the one that was kept."""

    def __init__(self, kept: KeptChance) -> None:
        super().__init__()
        self._draws = {shape: deque(each) for shape, each in kept.draws.items()}
        self._attention = {shape: deque(each) for shape, each in kept.attention.items()}
        self.is_complete = True  # False if this run drew something that the other did not

    def _on_draw(self, op: Any, args: Any, drawn: Any, output: Any) -> None:
        if not self._draws.get(drawn.shape):
            self.is_complete = False
            return
        drawn.copy_(self._draws[drawn.shape].popleft())
        if op is aten.native_dropout.default:
            output.copy_(dropped(args, drawn))

    def _on_attention(self, rows: Any, output: Any) -> None:
        if self._attention.get(output.shape) and (kept := self._attention[output.shape].popleft()):
            output.copy_(kept[1].where(kept[0], output))
