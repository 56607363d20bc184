"""Looks after the model's own tensors: poisoned buffers, and weights in half precision."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.state import lost_updates
from amptutor.pytorch.watching import readback
from amptutor.pytorch.watching.naming import module_of
from amptutor.pytorch.watching.ranges import HALF, dtype_name
from amptutor.pytorch.watching.readback import ScalarReadback, gather, is_plain

_STUCK_SHARE = 0.75
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")  # of Adam, RMSprop and Adagrad
_MOST_ELEMENTS = 65_536  # of one weight that are compared; enough for a share


def gradient_norms(weights: list[Any]) -> dict[int, Any]:
    """By the id of each weight that has a gradient."""
    gradients = {}
    for weight in weights:
        if is_plain(gradient := weight.grad):
            gradients[id(weight)] = gradient
        elif type(gradient) is torch.Tensor and gradient.is_sparse:
            gradients[id(weight)] = gradient.coalesce().values()
    return dict(zip(gradients, norms(list(gradients.values())), strict=True))


def norms(tensors: list[Any]) -> list[Any]:
    """Each is a number, or a tensor where a number would need a wait."""
    if not tensors:
        return []
    tensors = [t.detach() if t.requires_grad else t for t in tensors]  # `no_grad` takes longer.
    try:
        parts = internals.float32_norms(tensors)
    except RuntimeError:  # It will not narrow float64 or complex values.
        parts = internals.float32_norms([tensor.abs().float() for tensor in tensors])
    is_late = readback.is_asynchronous(parts[0].device)
    return parts if is_late else [part.item() for part in parts]


def total_norm(parts: list[Any]) -> Any:
    if isinstance(parts[0], float):
        return math.hypot(*parts)
    is_on_one_device = len({part.device for part in parts}) == 1
    return torch.linalg.vector_norm(torch.stack(parts) if is_on_one_device else gather(parts))


class Buffers:
    """Keeps each buffer's latest sound value. Some are meant to hold inf, such as a causal mask."""

    def __init__(self) -> None:
        self.sound: dict[str, Any] = {}
        self._is_meant: dict[str, bool] = {}  # whether it held inf when it was first seen

    def poisoned(self, model: Any) -> list[str]:
        """This waits for the device."""
        buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if is_plain(buffer) and buffer.is_floating_point() and buffer.numel()
            if buffer.element_size() > 1
        }
        peaks = ScalarReadback(
            {name: b.detach().abs().amax() for name, b in buffers.items()}
        ).read()
        found, sound, meant = [], {}, {}
        for name, buffer in buffers.items():
            peak = peaks[name]
            is_meant = self._is_meant.get(name, math.isinf(peak) and "running_" not in name)
            meant[name] = is_meant
            if math.isfinite(peak):
                sound[name] = buffer.detach().to("cpu", copy=True)
            elif not (is_meant and math.isinf(peak)):
                found.append(name)
                sound |= {name: self.sound[name]} if name in self.sound else {}
        self.sound, self._is_meant = sound, meant
        return found


class HalfWeights:
    """Sees whether an update moves the weights that have a gradient, whatever the optimizer."""

    def __init__(self) -> None:
        self._before: list[_BeforeUpdate] = []
        self._highest_lr = self._lr = 0.0
        self._strikes = 0

    def before_update(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            lr = 1.0 if group.get("lr") is None else readback.held(group["lr"])
            for weight in group["params"]:
                if weight.dtype in HALF and is_plain(weight) and is_plain(weight.grad):
                    parts = _part(weight).clone(), _part(weight.grad).clone()
                    self._before.append(_BeforeUpdate(weight, *parts, optimizer, group, lr))

    @property
    def wants_next_step(self) -> bool:
        return self._strikes == 1

    def forget(self) -> None:
        self._before = []

    def stuck(self, model: Any, lr: float) -> Iterator[tuple[str, str]]:
        """The module that is stuck most, and what to say. This waits for the device."""
        counts, squares = {}, {}
        for before in self._before:
            key, size = id(before.weight), before.weight.numel()
            share = size / max(before.values.numel(), 1)
            is_still, is_pushed = _part(before.weight) == before.values, before.gradient != 0
            counts[key] = tuple(share * float(n.sum()) for n in (is_pushed & is_still, is_pushed))
            wanted = _wanted_update(before).cpu().double().square()
            lost = float(wanted[is_still.cpu()].sum())
            squares[key] = share * lost, share * float(wanted.sum()), size
        dtype = dtype_name(self._before[0].weight.dtype) if self._before else ""
        self.forget()
        # Updates are meant to be tiny at the start of a warm-up and the end of a decay.
        is_steady = lr <= self._lr and lr >= self._highest_lr / 2 and lr > 0
        self._lr, self._highest_lr = lr, max(lr, self._highest_lr)
        stuck_count, pushed_count = (sum(pair[n] for pair in counts.values()) for n in (0, 1))
        are_most_stuck, shares = stuck_count > _STUCK_SHARE * pushed_count, lost_updates(squares)
        self._strikes = self._strikes + 1 if is_steady and (are_most_stuck or shares) else 0
        if self._strikes < 2:
            return
        worst = max(counts, key=lambda key: counts[key]) if are_most_stuck else next(iter(shares))
        name = next((name for name, w in model.named_parameters() if id(w) == worst), "")
        if are_most_stuck:
            text = (
                f"{stuck_count / pushed_count:.0%} of the {dtype} weights that have a gradient did "
                f"not move{f', most of them in {name!r}' if name else ''}: at a learning rate of "
                f"{lr:.3g} their updates round away."
            )
        else:
            text = (
                f"About {shares[worst]:.0%} of the update to {repr(name) if name else 'a weight'} "
                f"rounds away in {dtype}, at a learning rate of {lr:.3g}."
            )
        yield module_of(name), f"{text} Keep the weights in float32, and use autocast."


class _BeforeUpdate(NamedTuple):
    weight: Any
    values: Any  # of a part of it
    gradient: Any  # of that part
    optimizer: Any
    group: dict[str, Any]
    lr: Any


def _wanted_update(before: _BeforeUpdate) -> Any:
    """Up to a factor, from the state after the step.

    A diagnosis steps a copy in float32. Here that would be slow, and could draw random numbers.
    """
    state = {
        slot: _part(value).float()
        for slot, value in before.optimizer.state.get(before.weight, {}).items()
        if is_plain(value) and value.is_floating_point() and value.shape == before.weight.shape
    }
    update = state.get("exp_avg", state.get("momentum_buffer", before.gradient.float()))
    squares = next((state[slot] for slot in _SECOND_MOMENTS if slot in state), None)
    if squares is not None:
        epsilon = before.group.get("eps")
        update = update / (squares.sqrt() + (epsilon if isinstance(epsilon, float) else 1e-8))
    return (update * float(before.lr)).nan_to_num(0, 0, 0)


def _part(tensor: Any) -> Any:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _MOST_ELEMENTS + 1]


class WeightGuard:
    """Holds the weights as they were before the first update that went wrong.

    It is for updates that nothing checks in time: those of float16 weights, and those on a GPU with
    no scaler. The device decides when to stop copying, so the host need not ask.
    """

    def __init__(self) -> None:
        self.kept: dict[int, tuple[Any, Any]] = {}  # by id: the weight, and its copy
        self._is_ruined: Any = None
        self._room: float | None = None

    def before_update(self, weights: list[Any]) -> None:
        for weight in filter(is_plain, weights):
            if id(weight) not in self.kept:
                if self._has_room(weight):
                    self.kept[id(weight)] = weight, weight.detach().clone()
                continue
            copy = self.kept[id(weight)][1]
            if (copy.shape, copy.dtype, copy.device) != (weight.shape, weight.dtype, weight.device):
                self.kept[id(weight)] = weight, weight.detach().clone()
            elif self._is_ruined is None:
                copy.copy_(weight.detach())
            else:
                is_ruined = self._is_ruined.to(weight.device, non_blocking=True)
                torch.where(is_ruined, copy, weight.detach(), out=copy)

    def _has_room(self, weight: Any) -> bool:
        """Watching must not be what runs a GPU out of memory."""
        if weight.device.type != "cuda":
            return True
        if self._room is None:
            self._room = torch.cuda.mem_get_info(weight.device)[0] / 4
        self._room -= weight.nbytes
        return bool(self._room > 0)

    def after_step(self, checks: list[Any]) -> None:
        """`checks` are the step's numbers that must be finite, if they are on a GPU."""
        if self.kept and any(isinstance(check, torch.Tensor) for check in checks):
            is_bad = ~gather(checks).isfinite().all()
            self._is_ruined = is_bad if self._is_ruined is None else self._is_ruined | is_bad
