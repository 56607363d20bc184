"""Judges what outlives a step: buffers, carried state, and the optimizer's update."""

import collections
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from amptutor.formats.dtypes import float16
from amptutor.observe.replays import StateFault
from amptutor.pytorch import internals
from amptutor.pytorch.autocasting import HALVES
from amptutor.pytorch.diagnosing.op_records import our_dtype
from amptutor.pytorch.diagnosing.preserving import named_state, storage_of
from amptutor.pytorch.diagnosing.shadows import Shadows, laid_over

_MOSTLY, _ENTIRELY = 0.5, 0.9  # shares of an update's norm
_PROBE_STEPS = 128


def _floats(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in named.items():
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and value.itemsize > 1 and storage_of(value) is not None:
            yield name, value


def poisoned_elements(name: str, buffer: Any) -> Any:
    """A mask may hold -inf, and a running minimum starts at inf. A mean or variance may not."""
    is_statistic = any(word in name.rpartition(".")[2] for word in ("mean", "var", "ema", "av"))
    return ~buffer.isfinite() if is_statistic else buffer.isnan()


def poisoned_state(model: Any, optimizer: Any) -> list[StateFault]:
    faults = []
    for name, buffer in _floats(dict(model.named_buffers())):
        if count := int(poisoned_elements(name, buffer).sum()):
            subject = f"The buffer {name}"
            faults.append(StateFault("poisoned", name, subject, our_dtype(buffer.dtype), count))
    for name, parameter in model.named_parameters() if optimizer else ():
        for slot, value in _floats(optimizer.state.get(parameter, {})):
            if count := int((~value.isfinite()).sum()):
                subject = f"The optimizer's {slot} for {name}"
                faults.append(StateFault("poisoned", name, subject, our_dtype(value.dtype), count))
    return faults


def _lost_squares(before: Any, after: Any, exact: Any) -> tuple[float, float]:
    """Of the true update: the part where nothing moved, and all of it."""
    update = (exact - before.float()).nan_to_num(0, 0, 0).cpu().double().square()
    return float(update[(after == before).cpu()].sum()), float(update.sum())


def written_state(model: Any, old: Mapping[str, Any], shadows: Shadows) -> list[StateFault]:
    """Half tensors that the forward pass updated, in place or by assigning to them."""
    faults = []
    for name, after in _floats(named_state(model)):
        before = old.get(name)
        if after.dtype not in HALVES or before is None or not shadows.has_shadow(after):
            continue
        if storage_of(before) in shadows.overwritten:
            before = laid_over(shadows.overwritten[storage_of(before)], before, before.dtype)
        if before.shape != after.shape:
            continue
        exact, dtype = shadows.reference(after), our_dtype(after.dtype)
        lost, whole = _lost_squares(before, after, exact)
        if count := int((poisoned_elements(name, after) & exact.isfinite()).sum()):
            faults.append(StateFault("overflows", name, name, dtype, count, (name,)))
        # Batch norm's statistics move by a tenth of their error, so they are never far off.
        elif lost > _MOSTLY**2 * whole and "running_" not in name:
            faults.append(StateFault("lost", name, name, dtype, math.sqrt(lost / whole), (name,)))
    return faults


def _with_their_buffers(model: Any, parameters: Iterable[str]) -> tuple[str, ...]:
    """A layer such as batch norm needs its statistics in the dtype of its weights."""
    owners = {name.rpartition(".")[0] for name in parameters}
    buffers = (name for name, buffer in model.named_buffers() if buffer.dtype in HALVES)
    return (*parameters, *(name for name in buffers if name.rpartition(".")[0] in owners))


def refused_by_scaler(model: Any) -> list[StateFault]:
    """`GradScaler.step` raises for a float16 gradient."""
    trained = (pair for pair in model.named_parameters() if pair[1].grad is not None)
    names = [name for name, parameter in trained if parameter.dtype == torch.float16]
    masters = _with_their_buffers(model, names)
    return [StateFault("refused", name, name, float16, 0, masters) for name in names]


def inner_optimizer(optimizer: Any) -> Any:
    """Accelerate and Lightning hand out wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def _copied(value: Any, dtype: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(dtype if value.dtype in HALVES else value.dtype, copy=True)


def _trial(optimizer: Any, parameter: Any, weight: Any, *, is_fresh: bool) -> Any:
    """A copy that trains `weight` in the place of `parameter`, as does any optimizer inside it."""

    def inner(value: Any) -> Any:
        is_optimizer = isinstance(value, torch.optim.Optimizer)
        return _trial(value, parameter, weight, is_fresh=is_fresh) if is_optimizer else value

    trial, apart = object.__new__(type(optimizer)), ("step", "state", "param_groups")
    shared = {name: value for name, value in vars(optimizer).items() if name not in apart}
    vars(trial).update(internals.tree_map(inner, shared))
    groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    state = {} if is_fresh else dict(optimizer.state.get(parameter, {}))
    vars(trial).update(
        param_groups=[group | {"params": [weight]} for group in groups],
        state=collections.defaultdict(dict),
    )
    trial.state[weight] = internals.tree_map(lambda value: _copied(value, weight.dtype), state)
    return trial


def _step(trial: Any, weight: Any, gradient: Any) -> None:
    """No hook hears of it."""
    weight.grad = gradient.to(weight.dtype, copy=True)
    inspect.unwrap(type(trial).step)(trial)


def _stepped(optimizer: Any, parameter: Any, gradient: Any, dtype: Any) -> Any:
    """A copy of one parameter and of its state after a step in `dtype`."""
    weight = _copied(parameter, dtype)
    _step(trial := _trial(optimizer, parameter, weight, is_fresh=False), weight, gradient)
    return weight, trial.state[weight]


def rounds_to_nearest(optimizer: Any) -> bool:
    """Whether that is known, as it is of PyTorch's own optimizers."""
    return bool(inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim."))


def _adds_up_small_updates(optimizer: Any, parameter: Any) -> bool:
    """Kahan summation and stochastic rounding do, although most weights rest in any one step."""
    if rounds_to_nearest(optimizer):
        return False
    ones = parameter.new_ones(32, 32)

    def moved(start: float, dtype: Any) -> float:
        weight = _copied(ones * start, dtype)
        trial = _trial(optimizer, parameter, weight, is_fresh=True)
        for _ in range(_PROBE_STEPS):
            _step(trial, weight, ones / 16)
        return float(((ones * start).float() - weight.float()).mean())

    # A weight so large that all the steps together cross only a few of its gaps.
    start = moved(0, torch.float32) / 4 / torch.finfo(parameter.dtype).eps
    return moved(start, parameter.dtype) > moved(start, torch.float32) / 2 > 0


def optimizer_update(model: Any, optimizer: Any, scale: float) -> list[StateFault]:
    """Steps each half parameter from its gradient, once as it is and once in float32."""
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    halves = {n: p for n, p in model.named_parameters() if id(p) in trained and p.dtype in HALVES}
    masters, faults, squares = _with_their_buffers(model, halves), [], {}
    for name, parameter in halves.items():
        if parameter.grad is None or storage_of(parameter.grad) is None:
            continue
        gradient, dtype = parameter.grad.float() / scale, our_dtype(parameter.dtype)
        if not gradient.isfinite().all():
            return []  # That has its own verdict.
        (own, own_state), (exact, exact_state) = (
            _stepped(optimizer, parameter, gradient, each)
            for each in (parameter.dtype, torch.float32)
        )
        for slot, value in _floats(own_state):
            subject, true = f"the optimizer's {slot} for {name}", exact_state[slot]
            if count := int((~value.isfinite() & true.isfinite()).sum()):
                faults.append(StateFault("overflows", name, subject, dtype, count, masters))
            elif (count := int(((value == 0) & (true != 0)).sum())) > _MOSTLY * value.numel():
                faults.append(StateFault("vanishes", name, subject, dtype, count, masters))
        if count := int((~own.isfinite() & exact.isfinite()).sum()):
            faults.append(StateFault("overflows", name, name, dtype, count, masters))
        squares[name] = (*_lost_squares(parameter.detach(), own, exact), parameter.numel())

    lost = lost_updates(squares)
    worst = halves[next(iter(lost))] if lost else None
    if worst is not None and _adds_up_small_updates(optimizer, worst):
        return faults
    for name, share in lost.items():
        faults.append(StateFault("lost", name, name, our_dtype(halves[name].dtype), share, masters))
    return faults


def lost_updates(squares: Mapping[Any, tuple[float, float, int]]) -> dict[Any, float]:
    """The weights that lose too much of their update, and the share of its norm; the worst first.

    Each has its update's squares where it did not move, all of those squares, and its size.
    """
    lost, whole, size = (sum(entry[place] for entry in squares.values()) for place in range(3))
    typical, shares = whole / max(size, 1), {}
    limit = _MOSTLY if lost > _MOSTLY**2 * whole else _ENTIRELY
    for key, (own_lost, own_whole, own_size) in sorted(squares.items(), key=lambda i: -i[1][0]):
        is_noise = own_whole < 1e-2 * typical * own_size
        if own_lost > limit**2 * own_whole and not is_noise:
            shares[key] = math.sqrt(own_lost / own_whole)
    return shares
