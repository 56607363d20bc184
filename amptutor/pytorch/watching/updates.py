"""Finds state in half precision whose updates round away: an average, a counter, a carried sum.

Any addition in half loses a little. What harms is a loss that repeats on one value. So this follows
each value that is older than the step through the ops that update it, does each of them in float32
too, and counts only what is still alive after the step and has been carried for several.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from amptutor.pytorch.watching.naming import users_line
from amptutor.pytorch.watching.ranges import HALF, dtype_name
from amptutor.pytorch.watching.readback import is_plain
from amptutor.support.source import Source

_ARITHMETIC = {"add", "sub", "lerp", "addcmul", "addcdiv", "mul"}
_COPIES = {"clone", "copy", "_to_copy"}
UPDATES = _ARITHMETIC | _COPIES
_HARMFUL_SHARE = 0.4
_STEPS_TO_BE_SURE = 3


@dataclass(frozen=True)
class _History:
    """Of the value in one storage."""

    step: int  # the latest in which it was updated
    age: int  # the number of sampled steps in which it was
    error: Any = 0.0  # in that step, summed over the elements
    change: Any = 0.0  # what float32 would have changed, likewise
    place: tuple[list[Any], str, Source] | None = None  # the modules, the op and its line
    before: Any = None  # while the value is in float32: the half value that it came from
    dtype: Any = None


class LostUpdates(NamedTuple):
    modules: list[Any]
    op: str
    source: Source
    dtype: str
    share: float
    storage: Any  # that of the tensor which lost most


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value


class Updates:
    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self.step = 0
        self.wants_next_step = False

    def note_new(self, tensor: Any) -> None:
        self._made.add(tensor.untyped_storage())

    def _history(self, value: Any) -> _History | None:
        """None for what cannot be state."""
        if not is_plain(value) or value.is_meta:
            return None
        storage = value.untyped_storage()
        history = self._histories.get(storage)
        if history is not None and history.step == self.step:
            return history
        if value.dtype not in HALF or storage in self._made:
            return None
        return _History(self.step, history.age + 1 if history else 1)

    def prepare(
        self, name: str, op: Any, args: Any, kwargs: Any, modules: list[Any]
    ) -> Callable[[Any], None] | None:
        """Before the op, which may be in place. Returns what to call with its result."""
        operands = args[1:2] if name == "copy" else args[:2]
        candidates = [(h, value) for value in operands if (h := self._history(value)) is not None]
        if not candidates:
            return None
        history, state = max(candidates, key=lambda pair: pair[0].age)
        if name in _COPIES:
            return lambda result: self._copied(history, state, result)
        before = history.before if history.before is not None else state.detach().clone()
        wide_args = [
            value.clone() if value is args[0] and is_plain(value) else value for value in args
        ]
        exact = op(*map(_wide, wide_args), **kwargs) if state.dtype in HALF else None
        history = replace(history, place=(modules.copy(), name, users_line()))
        return lambda result: self._updated(history, before, exact, result)

    def _copied(self, history: _History, state: Any, result: Any) -> None:
        if history.before is not None:
            self._updated(history, history.before, state, result)
        elif result.dtype not in HALF:
            self._updated(history, state.detach().clone(), None, result)
        else:
            self._histories[result.untyped_storage()] = history

    def _updated(self, history: _History, before: Any, exact: Any, result: Any) -> None:
        if not result.is_floating_point() or result.shape != before.shape:
            return
        if result.device != before.device:
            return
        if result.dtype not in HALF:
            history = replace(history, before=before)
        elif exact is not None:
            history = replace(
                history,
                error=history.error + (result.float() - exact).abs().sum(),
                change=history.change + (exact - before.float()).abs().sum(),
                before=None,
                dtype=result.dtype,
            )
        self._histories[result.untyped_storage()] = history

    def judge(self) -> list[LostUpdates]:
        """When the loop has had its turn after the step, and its temporaries are gone."""
        lines: dict[tuple[Source, int], list[tuple[float, _History, Any]]] = defaultdict(list)
        for storage, history in list(self._histories.items()):
            if history.before is not None:
                del self._histories[storage]
            elif history.step == self.step and history.place and history.dtype:
                age = min(history.age, _STEPS_TO_BE_SURE)
                lines[history.place[2], age].append((float(history.error), history, storage))
        self._made.clear()
        found, self.wants_next_step = [], False
        for (_, age), entries in lines.items():
            error = sum(entry[0] for entry in entries)
            change = sum(float(entry[1].change) for entry in entries)
            if not (change > 0 and error > _HARMFUL_SHARE * change):
                continue
            self.wants_next_step |= age < _STEPS_TO_BE_SURE
            _, history, storage = max(entries, key=lambda entry: entry[0])
            if age == _STEPS_TO_BE_SURE and history.place:
                share = min(error / change, 1.0)
                found.append(LostUpdates(*history.place, dtype_name(history.dtype), share, storage))
        return found
