"""A sign of life, for a diagnosis that takes long."""

import sys
import time

PATIENCE = 5.0  # seconds


class Progress:
    def __init__(self) -> None:
        self.runs = 0
        self._started = self._last_sign = time.monotonic()

    def show_if_due(self) -> None:
        if (now := time.monotonic()) - self._last_sign > PATIENCE:
            self._last_sign, seconds = now, now - self._started
            print(f"Diagnosing: in run {self.runs}, after {seconds:.0f} s", file=sys.stderr)
