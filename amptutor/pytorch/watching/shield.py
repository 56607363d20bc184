"""An error of ours, such as a copy that finds the GPU full, must not end the user's run."""

from collections.abc import Callable
from typing import Any

from amptutor.pytorch import internals


class Shield:
    """For work inside a mode. A mode cannot remove itself, so the error waits for the next hook."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        """Returns None if it fails."""
        try:
            with internals.without_function_modes():
                return work(*args)
        except Exception as error:
            self._error = error
            return None

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
