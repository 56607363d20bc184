"""What `watch` returns."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from amptutor.diagnosis.report import Report
from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.headroom import HeadroomLog
from amptutor.observe.sources import Arguments, HeadroomHook, StepSource
from amptutor.observe.steps import ObservedStep
from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.state import inner_optimizer
from amptutor.pytorch.watching.alerts import Alert
from amptutor.pytorch.watching.diagnosis import diagnose
from amptutor.pytorch.watching.hooks import Hooks, paused
from amptutor.pytorch.watching.loop import LoopListener
from amptutor.pytorch.watching.monitor import Monitor
from amptutor.pytorch.watching.naming import users_line
from amptutor.pytorch.watching.thinning import ThinnedRecording
from amptutor.support.checks import check_integer


class WatchedRun(ThinnedRecording, StepSource):
    """A recording of a PyTorch loop, with its alerts. Entering it again goes on with the run."""

    diagnose_call = "run.diagnose()"

    def __init__(self, model: Any, optimizer: Any, scaler: Any, *, every: int | None) -> None:
        optimizers = _checked(model, optimizer, scaler)
        if every is not None:
            check_integer("every", every, at_least=1)
        self._step_hooks: dict[object, Callable[[StepEvent], object]] = {}
        self._headroom_hooks: dict[object, HeadroomHook] = {}
        self._monitor = Monitor(model, every, self._tell)
        self._monitor.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._loop = LoopListener(self._monitor, optimizers)
        self._hooks: Hooks | None = None
        self._notes: list[str] = []
        self._announce: Callable[[str], None] = _warn
        self._users_error: Exception | None = None
        self._headrooms = HeadroomLog()
        self.register_headroom_hook(self._headrooms.add)
        super().__init__(self)

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise RuntimeError("This run is being watched already. Leave its `with` block first.")
        self._hooks = Hooks(self._loop, self._give_up)
        return self

    def stop(self) -> None:
        """Removes every hook, as leaving the block does."""
        hooks, self._hooks = self._hooks, None
        if hooks is None:
            return
        hooks.remove()
        with self._unseen():
            self._loop.stop()
            self._settle()
            self._monitor.close_sample()
        self._note_what_was_unseen()

    def _give_up(self, error: Exception) -> None:
        if error is self._users_error:  # from their hook, or an alert that they made an error
            self._users_error = None
            raise error
        self._loop.abandon()
        self._note(
            f"Watching stopped after {self._totals()[0]:,} steps, and the training goes "
            f"on unwatched. {type(error).__name__}: {error}"
        )

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        with paused(), internals.without_function_modes(), self._monitor.sampling.suspended():
            yield

    def _settle(self) -> None:
        if (unfinished := self._loop.unfinished()) is not None:
            self._monitor.check_unfinished(unfinished)
        self._monitor.deliver(wait=True)

    def _note_what_was_unseen(self) -> None:
        monitor = self._monitor
        if monitor.latest is None and self._loop.backward_passes > 1:
            self._note("No step of a watched optimizer ended, so nothing was recorded.")
        elif monitor.latest is not None and not monitor.has_seen_a_call:
            self._note(
                "The model's calls could not be seen: they are inside a compiled function or a "
                "torch.func transform, on another thread, or of another model. There is no "
                "headroom and no diagnosis. If you compile, do it as torch.compile(model)."
            )

    def _alerted_steps(self) -> list[int]:
        return [alert.step for alert in self._monitor.alerts]

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            self._announce(text)

    def _tell(self, news: Alert | str | StepEvent | tuple[int, dict[str, float]]) -> None:
        try:
            if isinstance(news, Alert):
                self._announce(str(news))
            elif isinstance(news, str):
                self._note(news)
            elif isinstance(news, StepEvent):
                for step_hook in list(self._step_hooks.values()):
                    step_hook(news)
            else:
                for headroom_hook in list(self._headroom_hooks.values()):
                    headroom_hook(*news)
        except Exception as error:
            self._users_error = error
            raise

    @property
    def alerts(self) -> list[Alert]:
        """The signs of trouble so far, in order. Each was also given once as a warning."""
        self.flush()
        return list(self._monitor.alerts)

    @property
    def notes(self) -> list[str]:
        """What could not be seen of this run. Each was also given as a warning."""
        return list(self._notes)

    def diagnose(self, *, latest: bool = False) -> Report:
        """Diagnoses the first step that went wrong, with the weights that it had.

        If none did, it takes the latest step, with the weights as they are now. With `latest`, it
        takes the latest batch and the whole model as it is now.
        """
        with self._unseen():
            self._settle()
            evidence = None if latest else self._monitor.evidence
            if evidence is None:
                step = self._loop.unfinished() or self._monitor.latest
                if step is None:
                    raise RuntimeError(
                        "No step has been seen. Train inside `with flow.pytorch.watch(...)` first."
                    )
                evidence = self._monitor.collect(step, -1, is_kept=False)
                evidence.takes_model_as_it_is = latest
        with self._monitor.sampling.suspended(), self._loop.tape.suspended():
            return diagnose(evidence, self._monitor.alerts)

    def _page(self, title: str, diagnosis: Report | str, ending: str | None) -> str:
        from amptutor.pytorch.watching.page import page  # It imports matplotlib.

        notes = [*filter(None, [ending]), *self._notes]
        if not len(self) and not self._notes:
            notes.append("No optimizer stepped in the script's own process and thread.")
        contents: dict[str, Any] = {"headrooms": self._headrooms, "alerts": self.alerts}
        return page(self, title=title, notes=notes, diagnosis=diagnosis, **contents)

    @property
    def device(self) -> str:
        return str(self._monitor.device)

    @property
    def precision(self) -> str:
        return self._monitor.precision

    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle:
        return _register(self._step_hooks, fn)

    def register_headroom_hook(self, fn: HeadroomHook) -> HookHandle:
        return _register(self._headroom_hooks, fn)

    def flush(self) -> None:
        with self._unseen():
            self._monitor.deliver(wait=True)

    def observe(self, call: Arguments) -> ObservedStep:
        if call[0] or call[1]:
            raise TypeError(
                "A watched run shows its own latest step, and takes no inputs. For another batch, "
                "use flow.pytorch.diagnose(model, batch)."
            )
        return self.diagnose(latest=True).plan._step

    def history(self) -> tuple[Iterable[StepEvent], HeadroomLog]:
        return self.events(), self._headrooms

    def __repr__(self) -> str:
        self.flush()
        steps, skips = self._totals()
        lines = [f"A watched run of {steps} steps, {skips} skipped."]
        return "\n".join([*lines, *(map(str, self.alerts) if self.alerts else ["No alerts."])])


def _register(hooks: dict[object, Any], fn: Any) -> HookHandle:
    if not callable(fn):
        raise TypeError(f"A hook must be callable, but got {type(fn).__name__}.")
    hooks[key := object()] = fn
    return HookHandle(lambda: hooks.pop(key, None))


def _warn(text: str) -> None:
    """With no registry, so that a second run of a cell warns again."""
    warnings.warn_explicit(text, UserWarning, *users_line())


def _checked(model: Any, optimizer: Any, scaler: Any) -> list[Any]:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"watch takes a torch.nn.Module, but got {type(model).__name__}. Put several in a "
            "torch.nn.ModuleDict. For an amptutor graph, use flow.record(graph)."
        )
    several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [inner_optimizer(each) for each in several if each is not None]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(
                "The order is watch(model, optimizer, scaler), and optimizer must be a "
                f"torch.optim.Optimizer or a list of them, but got {type(each).__name__}."
            )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(
            f"scaler must be a torch.amp.GradScaler or None, but got {type(scaler).__name__}. "
            "Several optimizers go in a list: watch(model, [first, second], scaler)."
        )
    return optimizers
