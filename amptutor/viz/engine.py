"""Runs Graphviz: the one that pygraphviz bundles, or else a `dot` program on the PATH."""

import contextlib
import html
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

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
    """On a Linux with no fonts, lends Graphviz matplotlib's. Labels would be boxes otherwise."""
    has_fonts = _FONT_CONFIGURATION.exists() and any(_FONT_FOLDER.rglob("*.[ot]t[fc]"))
    matplotlib = importlib.util.find_spec("matplotlib")
    needed = sys.platform == "linux" and not has_fonts and "FONTCONFIG_FILE" not in os.environ
    if not needed or matplotlib is None or matplotlib.origin is None:
        yield
        return
    fonts = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf"
    with tempfile.NamedTemporaryFile("w", suffix=".conf", encoding="utf-8") as file:
        file.write(
            f"<fontconfig><dir>{html.escape(str(fonts))}</dir>"
            '<cachedir prefix="xdg">fontconfig</cachedir><alias binding="same">'
            "<family>Arial</family><prefer><family>DejaVu Sans</family></prefer>"
            "</alias></fontconfig>"
        )
        file.flush()
        os.environ["FONTCONFIG_FILE"] = file.name
        try:
            yield
        finally:
            del os.environ["FONTCONFIG_FILE"]
