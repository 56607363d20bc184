"""Runs Graphviz: the one that pygraphviz bundles, or else a `dot` program on the PATH."""

import contextlib
import html
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from amptutor.viz.lettering import matplotlib_fonts

_LOCK = threading.Lock()  # Graphviz keeps global state, and so does the redirection below.
_FONT_CONFIGURATION, _FONT_FOLDER = Path("/etc/fonts/fonts.conf"), Path("/usr/share/fonts")


class GraphvizMissing(RuntimeError):
    """There is no Graphviz that can run here."""


def render(source: str, file_format: str) -> bytes:
    """Lays out DOT text, and returns it in one of Graphviz's output formats."""
    try:
        import pygraphviz
    except (ImportError, OSError) as error:
        return _render_with_program(source, file_format, error)
    with _LOCK, _fonts(), _captured_stderr() as messages:
        result: bytes = pygraphviz.AGraph(string=source).draw(format=file_format, prog="dot")
    # Graphviz only prints its errors, and goes on to draw something else.
    if errors := [line for line in messages if line.startswith("Error")]:
        raise RuntimeError(f"Graphviz could not draw this graph. {' '.join(errors)}")
    return result


def _render_with_program(source: str, file_format: str, cause: Exception) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise GraphvizMissing(
            f"The graph cannot be drawn, because pygraphviz does not load ({cause}) and there is "
            "no dot program. On Debian and Ubuntu, run: sudo apt-get install libglib2.0-0 "
            "libx11-6 libxext6 libxrender1. Elsewhere, install Graphviz."
        ) from cause
    done = subprocess.run([program, f"-T{file_format}"], input=source.encode(), capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise RuntimeError(f"{program} could not draw this graph. {reason}")
    return done.stdout


@contextlib.contextmanager
def _captured_stderr() -> Iterator[list[str]]:
    """Fontconfig warns on file descriptor 2, which a notebook shows in red."""
    messages: list[str] = []
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield messages
        finally:
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        messages += file.read().decode(errors="replace").splitlines()


@contextlib.contextmanager
def _fonts() -> Iterator[None]:
    """PNG and PDF are set in DejaVu Sans. A Linux that lacks it is lent matplotlib's."""
    has_font = _FONT_CONFIGURATION.exists() and any(_FONT_FOLDER.rglob("DejaVuSans-Bold.ttf"))
    if sys.platform != "linux" or has_font or "FONTCONFIG_FILE" in os.environ:
        yield
        return
    fonts = matplotlib_fonts() / "ttf"
    with tempfile.NamedTemporaryFile("w", suffix=".conf", encoding="utf-8") as file:
        file.write(
            f"<fontconfig><dir>{html.escape(str(fonts))}</dir>"
            '<cachedir prefix="xdg">fontconfig</cachedir>'
            f"<dir>{html.escape(str(_FONT_FOLDER))}</dir></fontconfig>"
        )
        file.flush()
        os.environ["FONTCONFIG_FILE"] = file.name
        try:
            yield
        finally:
            del os.environ["FONTCONFIG_FILE"]
