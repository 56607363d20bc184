"""Works out, from what the hooks hear, where each step of the user's loop ends and what it did.

With a scaler, a step ends at `scaler.update()`. Without one, it ends when every optimizer has
stepped. Nothing here waits for a GPU.
"""

import math
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch

from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.preserving import tensors_in
from amptutor.pytorch.diagnosing.state import inner_optimizer
from amptutor.pytorch.watching.hooks import FAILED
from amptutor.pytorch.watching.monitor import Monitor
from amptutor.pytorch.watching.naming import unwrapped
from amptutor.pytorch.watching.readback import held, is_plain
from amptutor.pytorch.watching.state import gradient_norms, norms
from amptutor.pytorch.watching.step import WatchedStep
from amptutor.pytorch.watching.tape import (
    ForwardPass,
    Tape,
    TapedCall,
    TapedResult,
    autocast_dtype,
    calls_behind,
)

_FIRST_STEPS = 3  # in which the use of the scaler is checked
_MOST_PASSES = 1024  # in one step; a loop that updates its weights by hand never ends one
_MOST_SNAPSHOTS = 4  # of those passes; each keeps the state that the model carried into it


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _lr(group: dict[str, Any]) -> Any:
    return math.nan if group.get("lr") is None else held(group["lr"])


class LoopListener:
    """The listener of `Hooks`."""

    def __init__(self, monitor: Monitor, optimizers: list[Any]) -> None:
        self._monitor, self._subject, self._sampling = monitor, monitor.subject, monitor.sampling
        self.modules = self._sampling.modules
        self.is_sampling = False  # Every module's call reads it, so it is no property.
        self._given = optimizers
        self._known = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))  # an ordered set
        self._expected = weakref.WeakSet(optimizers)  # in each step
        self.tape = Tape()
        self._step = WatchedStep(0)
        self._passes: list[ForwardPass] = []  # since an optimizer last began its step
        self._latest_call: TapedCall | None = None
        self._unscaled: list[tuple[weakref.ref[Any], ForwardPass]] = []  # by the scaled loss
        self._is_scaled = False
        self._norms: dict[int, Any] = {}
        self._updated: list[Any] = []  # the optimizers that have finished this step
        self.has_trained = bool(optimizers)
        self.backward_passes = 0

    def without_sampler(self) -> AbstractContextManager[None]:
        return self._sampling.suspended()

    def before_call(self, module: Any, args: Any, kwargs: Any) -> Any:
        was_taping, is_training = self.tape.is_on, torch.is_grad_enabled()
        self._turn_off()
        call = evaluation = None
        module = module if module is self._subject.model else unwrapped(module)
        if is_training or (self._subject.is_given and not self.has_trained):
            is_watched = self._subject.claims(module)
            if is_watched:
                self._check_unused_loss()
                self._monitor.before_forward(self._step.number, is_training=is_training)
            # A module with no weights may be one of the data's transforms.
            has_weights = is_watched or next(module.parameters(), None) is not None
            if has_weights or self.tape.follows((args, kwargs)):
                call = self.tape.begin(module, args, kwargs)
                call.is_watched |= is_watched
                call.snapshot = self._subject.snapshot(module) if is_watched else None
        elif not self._passes:
            self._monitor.close_sample(before=self._step.number)
        if not is_training and next(module.parameters(), None) is not None:
            evaluation = call or self.tape.begin(module, args, kwargs)
        self.is_sampling = self._sampling.is_open
        self._sampling.turn(True, in_forward=True)
        return call, evaluation, was_taping

    def after_call(self, token: Any, output: Any) -> None:
        call, evaluation, was_taping = token
        self._sampling.turn(False)
        if evaluation is not None and output is not FAILED:
            self._monitor.check_output(self._step.number, evaluation, output)
        if call is not None and output is FAILED:
            self.tape.fail(call)
        elif call is not None:
            self.tape.end(call, output)
            self._latest_call = call
            self._monitor.note_call(call)
        is_taping = was_taping or (call is not None and torch.is_grad_enabled())
        self.tape.turn(is_taping)
        self._sampling.turn(True, in_forward=is_taping)

    def _turn_off(self) -> None:
        self.tape.turn(False)
        self._sampling.turn(False)
        self.tape.shield.raise_error()
        self._sampling.shield.raise_error()

    def _check_unused_loss(self) -> None:
        """A loop may look at its loss, and skip the batch or stop with no backward pass."""
        latest, self.tape.latest = self.tape.latest, None
        if latest is not None and latest.loss is not None and latest.is_watched:
            self._monitor.check_unfinished(WatchedStep(self._step.number, [latest]))

    def _pass_of(self, loss: Any) -> ForwardPass:
        result = self.tape.result_of(loss)
        if result is None and self._latest_call is not None:
            result = TapedResult(self._latest_call, None)
        elif result is not None:
            self.tape.loss_lines.update(call.source for call in calls_behind(result))
        value = loss.detach().float().sum() if loss.dim() else loss
        return ForwardPass(result, held(value) if is_plain(value) else None)

    def before_scale(self) -> None:
        self._turn_off()  # The scaled loss may overflow, and that is the scaler's business.

    def after_scale(self, loss: Any, scaled: Any) -> None:
        if isinstance(loss, torch.Tensor | list | tuple):
            self._is_scaled = True
            pairs = zip(tensors_in(scaled), tensors_in(loss), strict=True)
            self._unscaled = [(weakref.ref(big), self._pass_of(small)) for big, small in pairs]

    def before_backward(self, losses: Any) -> None:
        self._turn_off()
        self.tape.latest, self.has_trained = None, True
        self.backward_passes += 1
        for loss in tensors_in(losses):
            known = (each for scaled, each in self._unscaled if scaled() is loss)
            each = next(known, None) or self._pass_of(loss)
            if each.is_watched:
                self._passes.append(each)
        self._unscaled = []
        del self._passes[:-_MOST_PASSES]
        if len(self._passes) > _MOST_SNAPSHOTS and (old := self._passes[~_MOST_SNAPSHOTS].result):
            for call in calls_behind(old):
                call.snapshot = None

    def after_backward(self) -> None:
        """With no `unscale_` to wait for, this is the last moment before the loop may clip."""
        self._norms = {} if self._is_scaled else gradient_norms(self._subject.weights)
        if self._step.number < _FIRST_STEPS and self._sampling.is_open:
            scaled = self._subject.weights if self._is_scaled else []
            self._step.scaled_norms = gradient_norms(scaled)
        self._is_scaled = False
        self._sampling.turn(True, in_forward=False)

    def _is_watched(self, optimizer: Any) -> bool:
        if optimizer not in self._known and (self._subject.is_given or not self._given):
            mine = set(map(id, self._subject.model.parameters()))
            if not self._subject.is_given or not mine.isdisjoint(map(id, _weights_of(optimizer))):
                self._known[optimizer] = None
        return optimizer in self._known

    def _begin(self, optimizer: Any) -> None:
        self._turn_off()
        if optimizer in self._updated:  # The others step less often, or are gone.
            self._expected = weakref.WeakSet(self._step.optimizers)
            self._end_step()
        if optimizer not in self._step.optimizers:
            self._monitor.deliver(wait=False)
            self._step.optimizers.append(optimizer)
            self._step.updates_in_autocast = autocast_dtype(self._monitor.device) is not None
            self._step.passes += self._passes
            self._passes = []
            if len(self._step.optimizers) == 1:
                self._step.lr = _lr(optimizer.param_groups[0])
            self._step.lrs = [_lr(group) for each in self._known for group in each.param_groups]

    def before_scaler(self, scaler: Any, optimizer: Any) -> None:
        optimizer = inner_optimizer(optimizer)
        if self._is_watched(optimizer):
            self._begin(optimizer)
            self._step.scaler = scaler

    def after_unscale(self, optimizer: Any) -> None:
        optimizer = inner_optimizer(optimizer)
        if self._step.scaler is not None and optimizer in self._step.optimizers:
            self._step.add_norms(optimizer, gradient_norms(_weights_of(optimizer)))

    def after_scaler_step(self, scaler: Any, optimizer: Any) -> None:
        if scaler is self._step.scaler and inner_optimizer(optimizer) in self._step.optimizers:
            flags = internals.found_inf(scaler, optimizer)
            self._step.found_inf += map(held, flags)
            self._updated.append(inner_optimizer(optimizer))
            self._step.scale = self._step.next_scale = held(internals.loss_scale(scaler))

    def after_scaler_update(self, scaler: Any) -> None:
        if scaler is self._step.scaler:
            self._step.next_scale = held(internals.loss_scale(scaler))
            self._end_step()

    def before_update(self, optimizer: Any) -> None:
        if not self._is_watched(optimizer):
            return
        self._begin(optimizer)
        step, weights = self._step, _weights_of(optimizer)
        if optimizer not in step.norms:
            early = {id(w): self._norms[id(w)] for w in weights if id(w) in self._norms}
            if len(early) < len(weights):
                early |= gradient_norms([weight for weight in weights if id(weight) not in early])
            scale = None if step.scaler is None else getattr(optimizer, "grad_scale", None)
            step.add_norms(optimizer, early, scale)
        self._monitor.before_update(step, optimizer, weights)

    def after_update(self, optimizer: Any) -> None:
        step = self._step
        if optimizer not in step.optimizers:
            return
        if self._subject.has_float16_weights:
            narrow = [w for w in _weights_of(optimizer) if w.dtype == torch.float16 and is_plain(w)]
            step.weight_norms += norms(narrow)
        if step.scaler is None:
            self._updated.append(optimizer)
            if self._have_all_stepped():
                self._end_step()

    def _have_all_stepped(self) -> bool:
        if not self._expected:
            stepped = {id(w) for optimizer in self._updated for w in _weights_of(optimizer)}
            if not stepped.issuperset(map(id, self._subject.weights)):
                return False  # There may be another optimizer.
            self._expected = weakref.WeakSet(self._updated)
        return all(optimizer in self._updated for optimizer in self._expected)

    def _end_step(self) -> None:
        self._turn_off()
        step, self._step = self._step, WatchedStep(self._step.number + 1)
        self._updated, self._latest_call = [], None
        self.tape.clear()
        self._subject.end_step()
        self._monitor.end_step(step)
        self._sampling.turn(True, in_forward=False)

    def unfinished(self) -> WatchedStep | None:
        """The passes since the last step, if the loop has stopped in the middle of one."""
        passes, latest = [*self._step.passes, *self._passes], self.tape.latest
        if latest is not None and latest.is_watched:
            has_raised = latest.result is not None and latest.result.call.has_raised
            is_evaluation = self._step.number and latest.loss is None and not has_raised
            passes += [] if is_evaluation else [latest]
        return WatchedStep(self._step.number, passes) if passes else None

    def abandon(self) -> None:
        """Drops the step in progress, which was seen only in part."""
        self.tape.turn(False)
        self._sampling.turn(False)
        self.tape.clear()
        self._step, self._passes, self._updated = WatchedStep(self._step.number), [], []
        self._sampling.step = None

    def stop(self) -> None:
        self.tape.turn(False)
        self._sampling.turn(False)
        self.modules.clear()
        if self._updated:
            self._end_step()
            self._turn_off()
