"""Writes files so that a kill or a full disk leaves the old one whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary file beside `path`, which takes its place if the block ends well."""
    target = Path(os.path.expanduser(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        # A pipe or a device has a reader, or a meaning, that a file in its place would not.
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "contents"))
            target.write_bytes(temporary.read_bytes())
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file.")
    # A name has at most 255 bytes, and a character up to four.
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
