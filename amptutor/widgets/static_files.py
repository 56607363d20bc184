"""The scripts and style sheets in `static/`."""

from importlib import resources


def read(*names: str) -> str:
    folder = resources.files("amptutor.widgets") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
