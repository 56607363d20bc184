"""The little that pictures need to know about the notebook around them, if there is one."""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def notebook_shell() -> Any | None:
    """The IPython shell of a Jupyter kernel; None in a script or a terminal."""
    # If nobody has imported IPython, there is no shell, and no reason to pay for the import.
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def after_each_cell(action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` whenever a cell ends, however it ends. Returns the function that stops this."""
    shell = notebook_shell()
    if shell is None:
        return lambda: None

    def callback(result: object) -> None:
        action()

    def stop() -> None:
        if callback in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("post_run_cell", callback)

    shell.events.register("post_run_cell", callback)
    return stop


def after_this_cell(action: Callable[[], None]) -> None:
    """Call `action` once, when the running cell ends. Outside a notebook, never."""

    def once() -> None:
        stop()
        action()

    stop = after_each_cell(once)


def without_traceback(error: BaseException, message: str) -> None:
    """Have a notebook show only `message` if `error` ends a cell. It still stops Run All."""
    vars(error)["_render_traceback_"] = lambda: [message]


def show_if_discarded(picture: object, caller: FrameType) -> None:
    """Display what a bare statement in the middle of a cell would throw away.

    The notebook itself displays only a cell's last line.
    """
    shell = notebook_shell()
    if shell is None or caller.f_locals is not shell.user_ns:
        return
    later = (step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti)
    if next(later).opname == "POP_TOP":
        from IPython.display import display

        display(picture)
