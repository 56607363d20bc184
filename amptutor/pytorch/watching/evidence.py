"""A step that can be run again: its batch, its loss, and the weights that it began with."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from amptutor.pytorch.autocasting import cuda_autocast
from amptutor.pytorch.watching.alerts import Alert
from amptutor.pytorch.watching.hooks import paused
from amptutor.pytorch.watching.naming import Paths, named_tensors
from amptutor.pytorch.watching.ranges import Peak
from amptutor.pytorch.watching.readback import is_finite, is_plain
from amptutor.pytorch.watching.sampling import Sampler
from amptutor.pytorch.watching.snapshot import Contents, RandomStates, contents_of, restore, swap
from amptutor.pytorch.watching.step import WatchedStep
from amptutor.pytorch.watching.tape import TapedCall, TapePlayback, calls_behind
from amptutor.support.source import Source


class Evidence:
    def __init__(
        self, model: Any, step: WatchedStep, place: int | None, dtype: Any, has_cuda_rules: bool
    ) -> None:
        """`place` chooses among the step's passes. None is all, as for a bad gradient."""
        self.model, self.step = model, step
        passes = step.passes[::-1] if place is None or not step.passes else [step.passes[place]]
        self.results = [each.result for each in passes if each.result is not None]
        self.dtype, self.has_cuda_rules = dtype, has_cuda_rules
        self.scaler: Any = None  # the run's, which a step that stops early has not met
        self.scale: float | None = None  # the latest, for such a step
        self.alert: Alert | None = None
        self.culprit: Peak | None = None  # where the run has shown what one step cannot
        self.broken: str | None = None  # what was inf or NaN: "loss", "norm", "weights", "output"
        self.takes_model_as_it_is = False
        self._kept: dict[Any, tuple[Any, Any]] = {}  # by tensor: its device and its values
        self._contents: dict[Any, list[Contents]] = {}  # by module

    def keep(self, weights: dict[int, tuple[Any, Any]], buffers: dict[str, Any]) -> None:
        """Copies the model's state to the host. Earlier values replace what the step ruined."""
        for name, tensor in named_tensors(self.model).items():
            if is_plain(tensor):
                value = weights[id(tensor)][1] if id(tensor) in weights else tensor
                if name in buffers and buffers[name].shape == value.shape and not is_finite(value):
                    value = buffers[name]
                self._kept[tensor] = tensor.device, value.detach().to("cpu", copy=True)
        self._contents = {module: contents_of(module) for module in self.model.modules()}

    @contextlib.contextmanager
    def rewound(self, calls: list[TapedCall]) -> Iterator[None]:
        """In the block the model is as it was at the step. After it, nothing has changed."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(paused())
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            modules = {m for call in calls if call.is_module for m in call.function.modules()}
            snapshots = [call.snapshot for call in calls if call.snapshot]
            modules.update(self.model.modules(), self._contents)
            modules.update(name[0] for each in snapshots for name in each.places.names)
            # A forward pass may count its calls, assign a new buffer or append to a list.
            now = [each for module in modules for each in contents_of(module)]
            for contents in itertools.chain(now, *self._contents.values()):
                contents.restore(undo)
            if not self.takes_model_as_it_is:
                restore(snapshots, undo)
            for module in modules:
                for value in vars(module).values():
                    if isinstance(value, torch.Generator):
                        undo.callback(value.set_state, value.get_state())
                for buffer in filter(is_plain, module.buffers(recurse=False)):
                    swap(undo, buffer, buffer.detach().clone())
            for tensor, (device, value) in self._kept.items():
                swap(undo, tensor, value.to(device, copy=True))
            undo.callback(RandomStates.now(calls[0].device).restore)
            if calls[0].random_states is not None:
                calls[0].random_states.restore()
            yield

    def rules(self) -> Any:
        """The lists of autocast that the step ran with."""
        return cuda_autocast(self.dtype) if self.has_cuda_rules else contextlib.nullcontext()

    def first_fault(self) -> Peak | None:
        """Runs the forward pass again, to see which op gave the first inf or NaN."""
        if not self.results or _talks_to_other_ranks(self.model):
            return None
        calls, modules = calls_behind(self.results[0]), list[Any]()
        if unfollowed_fault(calls):
            return None
        sampler = Sampler(modules, None)
        # An error here, such as a full GPU, is ours, and must not end the user's run.
        with contextlib.suppress(Exception), self.rewound(calls), contextlib.ExitStack() as undo:
            for module in self.model.modules():
                _follow(undo, module, modules)
            undo.callback(sampler.turn, False)
            sampler.turn(True)
            with torch.no_grad(), self.rules():
                TapePlayback().play(calls, as_recorded=True)
        return sampler.ranges.first_fault(Paths(self.model))


def unfollowed_fault(calls: list[TapedCall]) -> Source | None:
    """Where an inf or NaN enters the loss from ops that were not noted. A mask's -inf is none."""
    for call in calls:
        floats = (g for g in call.gaps if is_plain(g) and g.is_floating_point() and g.numel())
        if not all(gap.amax() < math.inf for gap in floats):
            return call.source
    return None


def _talks_to_other_ranks(model: Any) -> bool:
    """Its forward pass would wait for ranks that are not running it again."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    names = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    is_sharded = not all(map(is_plain, model.parameters()))
    return is_sharded or bool(names & {"SyncBatchNorm", "FullyShardedDataParallel", "FSDPModule"})


def _follow(undo: contextlib.ExitStack, module: Any, stack: list[Any]) -> None:
    if not isinstance(module, torch.jit.ScriptModule):
        undo.enter_context(module.register_forward_pre_hook(lambda m, _: stack.append(m)))
        undo.enter_context(module.register_forward_hook(lambda *_: stack.pop() and None))
