"""A sign of life, for a diagnosis that takes long."""

import sys
import time
from typing import Any

from amptutor.viz.notebook import notebook_shell

PATIENCE = 5.0  # seconds


class Progress:
    """Lines on stderr. In a notebook it is one line, which is gone in the end."""

    def __init__(self) -> None:
        self.runs = 0
        self._started = self._last_sign = time.monotonic()
        self._display: Any = None

    def show_if_due(self) -> None:
        if (now := time.monotonic()) - self._last_sign <= PATIENCE:
            return
        self._last_sign = now
        text = f"Diagnosing: in run {self.runs}, after {now - self._started:.0f} s"
        if self._display is not None:
            self._display.update({"text/plain": text}, raw=True)
        elif notebook_shell() is None:
            print(text, file=sys.stderr)
        else:
            from IPython.display import display

            self._display = display({"text/plain": text}, raw=True, display_id=True)

    def close(self) -> None:
        if self._display is not None:
            self._display.update({"text/plain": ""}, raw=True)
