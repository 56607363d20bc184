"""Remembers how a loss was made from a batch, so that it can be made again.

A loop computes `cross_entropy(model(x).flatten(0, 1), y)`, and only `model` is known to us. So each
outermost module call is noted, and each torch function that is applied to what came of one. The
notes hold copies of the constants, here x and y, and no activation.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.batches import mapped
from amptutor.pytorch.diagnosing.preserving import storage_of, tensors_in
from amptutor.pytorch.watching.naming import users_line
from amptutor.pytorch.watching.readback import is_plain
from amptutor.pytorch.watching.shield import Shield
from amptutor.pytorch.watching.snapshot import RandomStates, Snapshot
from amptutor.support.source import Source

_MOST_CALLS = 20_000  # between two steps: an evaluation that forgot `no_grad` has no end
_HAS_ACCELERATOR = torch.accelerator.current_accelerator() is not None
_CPU = torch.device("cpu")
_numbers = itertools.count()


@dataclass(eq=False)
class TapedCall:
    function: Any  # a module, or a torch function
    arguments: Any  # (args, kwargs), with a `TapedResult` or a `Constant` for each tensor
    needs: list["TapedCall"]
    source: Source
    device: Any
    autocast: Any  # its dtype, or None
    number: int = field(default_factory=_numbers.__next__)
    is_watched: bool = False  # whether it is, or comes after, a call into the watched model
    has_raised: bool = False
    gaps: list[Any] = field(default_factory=list)  # arguments whose gradient's path was not noted
    random_states: RandomStates | None = None  # before a call that may be a pass's first
    snapshot: Snapshot | None = None  # before a call into the watched model

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, torch.nn.Module)


@dataclass(frozen=True)
class TapedResult:
    call: TapedCall
    place: int | None  # among the tensors of its output; None if the loss is not known to be one
    requires_grad: bool = True


@dataclass(frozen=True)
class Constant:
    value: Any
    requires_grad: bool


class ForwardPass(NamedTuple):
    """A forward pass, up to its loss."""

    result: TapedResult | None  # None if it could not be followed
    loss: Any  # detached; None if the loop left before there was one

    @property
    def is_watched(self) -> bool:
        """Unless it is known to be another model's."""
        return self.result is None or self.result.call.is_watched


def outputs_in(output: Any) -> list[Any]:
    """Also the attributes of a dataclass or a distribution."""
    if isinstance(output, torch.Tensor):
        return [output]
    found = []
    for leaf in internals.tree_leaves(output):
        parts = [leaf] if isinstance(leaf, torch.Tensor) else getattr(leaf, "__dict__", {}).values()
        found += [part for part in parts if isinstance(part, torch.Tensor)]
    return found


def autocast_dtype(device: Any) -> Any:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


class Tape(TorchFunctionMode):  # type: ignore[misc]
    """Is on only from a module's return until the backward pass, where a loop makes few calls."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[int, tuple[weakref.ref[Any], TapedResult]] = {}
        # The latest write to each storage. It reaches every view, whichever one it was made to.
        self._writes: weakref.WeakKeyDictionary[Any, TapedCall] = weakref.WeakKeyDictionary()
        self._count = 0
        self.is_on = False
        self.latest: ForwardPass | None = None  # what the loop would differentiate now
        self.loss_lines: set[Source] = set()  # that earlier losses came from; others make metrics
        self.shield = Shield()

    def turn(self, on: bool) -> None:
        if on or self.is_on:
            internals.set_function_mode(self, on)
        self.is_on = on

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_on = self.is_on
        self.turn(False)
        try:
            yield
        finally:
            self.turn(was_on)

    def clear(self) -> None:
        self._results.clear()
        self._writes.clear()
        self._count, self.latest = 0, None

    def result_of(self, tensor: Any) -> TapedResult | None:
        if id(tensor) not in self._results:
            return None
        _, result = self._results[id(tensor)]
        if result.requires_grad == tensor.requires_grad:
            return result
        # An `autograd.Function` gave it a backward pass, which the ops that were noted lack.
        return None if tensor.grad_fn else replace(result, requires_grad=tensor.requires_grad)

    def follows(self, arguments: Any) -> bool:
        return not self._results.keys().isdisjoint(map(id, tensors_in(arguments)))

    def begin(self, function: Any, args: Any, kwargs: Any) -> TapedCall:
        """Before the call, which may write into its arguments."""
        needs, devices, gaps = [], [], []

        def note(value: Any, is_in_object: bool) -> Any:
            devices.append(value.device)
            if (result := self.result_of(value)) is not None:
                needs.append(result.call)
                if self._writes and is_plain(value) and storage_of(value) in self._writes:
                    needs.append(self._writes[storage_of(value)])
                return result
            if isinstance(value, torch.nn.Parameter):
                return value
            kept = value.detach() if value.requires_grad else value
            if not is_in_object:  # An object may hold far more than the batch.
                kept = kept.clone()
            if value.grad_fn is not None:
                gaps.append(kept)
            return Constant(kept, value.requires_grad)

        arguments = mapped(note, args), mapped(note, kwargs)
        if isinstance(function, torch.nn.Module) and (_HAS_ACCELERATOR or not devices):
            devices += [weight.device for weight in itertools.islice(function.parameters(), 1)]
        device = next((d for d in devices if d.type != "cpu"), _CPU)
        call = TapedCall(function, arguments, needs, users_line(), device, autocast_dtype(device))
        call.is_watched, call.gaps = any(need.is_watched for need in needs), gaps
        if call.is_module and not needs:
            call.random_states = RandomStates.now(device)
        return call

    def end(self, call: TapedCall, output: Any) -> None:
        self._count += 1
        if self._count > _MOST_CALLS:
            return self.clear()
        tensors = outputs_in(output)
        may_be_loss = not self.loss_lines or call.source in self.loss_lines
        for place, tensor in reversed(list(enumerate(tensors))):
            result = TapedResult(call, place, tensor.requires_grad)
            self._results[id(tensor)] = weakref.ref(tensor, self._forget(id(tensor))), result
            if may_be_loss and tensor.requires_grad and not tensor.dim() and is_plain(tensor):
                self.latest = ForwardPass(result, tensor.detach())
        if call.is_module and tensors and self.latest is None:
            self.latest = ForwardPass(TapedResult(call, None), None)

    def fail(self, call: TapedCall) -> None:
        call.has_raised, self.latest = True, ForwardPass(TapedResult(call, None), None)

    def _forget(self, key: int) -> Callable[[object], object]:
        results = self._results
        return lambda _: results.pop(key, None)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return function(*args, **(kwargs or {}))
        return self._record(function, args, kwargs or {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in _NO_VALUES or (name == "__get__" and function.__self__.__name__ not in _VIEWS):
            return function(*args, **kwargs)
        if not self.follows((args, kwargs)) or internals.is_in_transform():
            return function(*args, **kwargs)
        if (call := self.shield.run(self.begin, function, args, kwargs)) is None:
            return function(*args, **kwargs)
        try:
            output = function(*args, **kwargs)
        except RuntimeError:
            self.fail(call)
            raise
        result = args[0] if name == "__setitem__" else output
        self.shield.run(self.end, call, result)
        if args and result is args[0]:
            self.shield.run(self._note_write, call, result)
        return output

    def _note_write(self, call: TapedCall, target: Any) -> None:
        if is_plain(target):
            self._writes[storage_of(target)] = call


internals.never_compile(Tape.__torch_function__.__code__)
_NO_VALUES = {"size", "dim", "numel", "item", "tolist", "numpy", "__bool__", "__float__", "__len__"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}


def calls_behind(result: TapedResult) -> list[TapedCall]:
    """In the order in which they ran."""
    found, pending = {result.call}, [result.call]
    while pending:
        new = set(pending.pop().needs) - found
        found |= new
        pending += new
    return sorted(found, key=lambda call: call.number)


def _at(source: Source) -> Any:
    """A function that makes a call, and that a stack shows as the user's line."""
    caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    caller.__code__ = caller.__code__.replace(co_filename=source.file, co_firstlineno=source.line)
    return caller


class TapePlayback:
    """One more run of the calls behind a loss."""

    def __init__(self, earlier: "TapePlayback | None" = None) -> None:
        self._outputs: dict[TapedCall, list[Any]] = dict(earlier._outputs) if earlier else {}

    def value(self, note: Constant | TapedResult) -> Any:
        if isinstance(note, Constant):
            with internals.unobserved():  # The copy is no op of the user's.
                copy = note.value.clone()
            return copy.requires_grad_().clone() if note.requires_grad else copy
        tensor = self._outputs[note.call][note.place or 0]
        return tensor if note.requires_grad or not tensor.requires_grad else tensor.detach()

    def arguments(self, call: TapedCall) -> Any:
        return mapped(lambda note, _: self.value(note), call.arguments, (Constant, TapedResult))

    def take(self, call: TapedCall, output: Any) -> None:
        self._outputs[call] = outputs_in(output)

    def play(self, calls: list[TapedCall], *, as_recorded: bool) -> None:
        """Otherwise the caller chooses autocast's dtype, for the calls that ran under autocast."""
        for call in calls:
            args, kwargs = self.arguments(call)
            if call.snapshot:
                earlier = (c for c in reversed(self._outputs) if c.function is call.function)
                if previous := next((c.snapshot for c in earlier), None):
                    call.snapshot.repeat_changes(previous)
            region = contextlib.nullcontext()
            if as_recorded or call.autocast is None:
                is_on = call.autocast is not None
                region = torch.autocast(call.device.type, call.autocast, is_on, cache_enabled=False)
            with region:
                output = _at(call.source)(call.function, args, kwargs)
            is_write = getattr(call.function, "__name__", "") == "__setitem__"
            self.take(call, args[0] if is_write else output)
