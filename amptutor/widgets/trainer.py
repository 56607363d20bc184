"""A training loop that listens to buttons.

A plain loop keeps the kernel from hearing clicks, and a background thread lets the next cell run
too early and ignores interrupts. A coroutine that yields now and then has neither fault.
"""

import asyncio
import collections
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from amptutor.observe.sources import Trainable
from amptutor.viz.notebook import notebook_shell

_LISTEN_SECONDS = 0.02  # How long a click may have to wait, beyond the step in progress.
_PACED_FRAME_SECONDS = 0.1
_UNSEEN_SECONDS = 3.0  # How long a run that starts paused waits for a view to show its buttons.
_NO_MORE = object()


def why_clicks_cannot_arrive() -> str | None:
    """None if buttons will work while a cell awaits; otherwise the reason, with the fix."""
    kernel = sys.modules.get("ipykernel")
    if notebook_shell() is None or kernel is None or kernel.version_info >= (7, 4):
        return None
    return (
        f"The buttons are off: ipykernel {kernel.__version__} hears no clicks while a cell runs. "
        "They work from ipykernel 7.4 on. To stop, interrupt the kernel."
    )


class Trainer:
    """Gives each batch to each graph, and obeys commands between steps, never within one."""

    def __init__(
        self,
        graphs: Sequence[Trainable],
        batches: Iterable[Any],
        *,
        paused: bool,
        steps_per_second: float | None,
        on_change: Callable[[], None],
        on_unseen: Callable[[], None],
    ) -> None:
        self.state = "paused" if paused else "running"
        self._graphs, self._batches = graphs, batches
        self._remaining = iter(batches)
        self._step_seconds = 0.0 if steps_per_second is None else 1 / steps_per_second
        self._on_change, self._on_unseen = on_change, on_unseen
        self._unseen_at = time.perf_counter() + _UNSEEN_SECONDS if paused else math.inf
        self._commands: collections.deque[str] = collections.deque()
        self.overflow_wanted = False
        self._flush()
        self._first_states = [graph.state_dict() for graph in graphs]
        # An inf would reach the weights of any other, and spoil the comparison for good.
        self.injectable = [graph.skips_overflows for graph in graphs]

    def ask(self, command: str) -> None:
        """Queue a command. JupyterLab may deliver clicks on another thread, so do no more here."""
        self._commands.append(command)

    async def run(self) -> None:
        """Train until the batches run out or Stop is pressed."""
        self._on_change()
        step_due = listen_due = show_due = -math.inf
        while self.state in ("running", "paused"):
            now = time.perf_counter()
            if self._commands:
                self._unseen_at = math.inf
                self._obey(self._commands.popleft())
                self._show()
            elif now >= self._unseen_at:
                self._unseen_at = math.inf
                self._on_unseen()
            elif self.state == "paused":
                await asyncio.sleep(_LISTEN_SECONDS)
            elif now < step_due or now >= listen_due:
                await asyncio.sleep(min(max(step_due - now, 0), _LISTEN_SECONDS))
                listen_due = time.perf_counter() + _LISTEN_SECONDS
            else:
                # Make up for a sleep that ran long, but not for a pause.
                step_due = max(step_due, now - _LISTEN_SECONDS) + self._step_seconds
                self._step()
                # A paced run has time to spare, so its frames cost nothing and need no budget.
                if show_due <= time.perf_counter() < step_due:
                    self._show()
                    show_due = now + _PACED_FRAME_SECONDS

    def _obey(self, command: str) -> None:
        match command:
            case "pause":
                self.state = "paused"
            case "resume":
                self.state = "running"
            case "stop":
                self.state = "stopped"
            case "step":
                self.state = "paused"
                self._step()
            case "inject":
                self.overflow_wanted = any(self.injectable)
            case "reset":
                self._reset()

    def _step(self) -> None:
        batch = next(self._remaining, _NO_MORE)
        if batch is _NO_MORE:
            self.state = "finished"
            return
        # The graphs are armed only now, so that Stop or Reset cannot leave an overflow behind.
        injecting, self.overflow_wanted = self.overflow_wanted, False
        inputs = batch if isinstance(batch, tuple | list) else (batch,)
        for graph, is_injectable in zip(self._graphs, self.injectable, strict=True):
            if injecting and is_injectable:
                graph.inject_overflow()
            graph(*inputs)
        if injecting:
            self._show()

    def _reset(self) -> None:
        self._flush()  # Or late events of the abandoned run would land on the new curves.
        for graph, state in zip(self._graphs, self._first_states, strict=True):
            graph.reset(state)
        self._remaining = iter(self._batches)
        self.overflow_wanted = False
        self.state = "paused"

    def _show(self) -> None:
        self._flush()
        self._on_change()

    def _flush(self) -> None:
        for graph in self._graphs:
            graph.flush()
