"""Finds the line of the user's code that caused an op, an error or a warning."""

import contextlib
import linecache
import os
import re
import sys
import warnings
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = _PACKAGE + "models" + os.sep


class Source(NamedTuple):
    file: str
    line: int

    @property
    def code(self) -> str:
        """The text of the line, or "" if its file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        cell = cell_name(self.file)
        return f"{cell}, line {self.line}" if cell else f"{self.file}:{self.line}"


def cell_name(file: str) -> str | None:
    """Such as "Cell In[3]", as in a traceback, for the temporary file of a notebook's cell."""
    if numbered := re.match(r"<ipython-input-(\d+)-", file):
        return f"Cell In[{numbered[1]}]"
    ipython = sys.modules.get("IPython")
    compiler = getattr(ipython.get_ipython() if ipython else None, "compile", None)
    words = getattr(compiler, "format_code_name", lambda file: None)(file)
    return " ".join(words) if words else None


def _outside(models_count: bool) -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        is_ours = file.startswith(_PACKAGE) or file == contextlib.__file__
        if not is_ours or (models_count and file.startswith(_MODELS)):
            break
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_frame() -> FrameType:
    return _outside(models_count=False)[0]


def calling_line() -> Source:
    """The innermost line outside the engine. The example models count as the user's code."""
    frame, _ = _outside(models_count=True)
    return Source(frame.f_code.co_filename, frame.f_lineno)


def locate(source: Source | None = None) -> str:
    """A closing line for an error message that points at `source`, or at the user's line."""
    if source is None:
        frame = user_frame()
        source = Source(frame.f_code.co_filename, frame.f_lineno)
    return f"\n  at {source}" + (f": {source.code}" if source.code else "")


def warn(message: str) -> None:
    """Warns in the name of the user's line, however deep in the engine we are."""
    frame, depth = _outside(models_count=False)
    if cell := cell_name(frame.f_code.co_filename):
        warnings.warn_explicit(
            message,
            UserWarning,
            cell,
            frame.f_lineno,
            module="__main__",
            registry=frame.f_globals.setdefault("__warningregistry__", {}),
        )
    else:
        warnings.warn(message, UserWarning, stacklevel=depth)
