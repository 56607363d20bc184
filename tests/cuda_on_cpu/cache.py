"""A disk cache of build products, named by a digest of all that went into them."""

import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def directory() -> Path:
    """The root of the cache. It is safe to delete while nothing runs."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CUDA_ON_CPU_CACHE") or base / "cuda_on_cpu").absolute()


def digest(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def cached_file(name: str, *, write: Callable[[Path], object]) -> Path:
    """Return the entry `name`, which `write` makes if no process has yet."""
    path = directory() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock spares a second process the work; the rename keeps half a file from being seen.
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = Path(f"{path}.partial")
            write(partial)
            partial.replace(path)
    return path


def option_values(options: Iterable[str], *, short: str, long: str) -> list[str]:
    """The values of one NVRTC option, in any of its spellings: -DX, -D X, --define-macro=X."""
    values = []
    remaining = iter(options)
    for option in remaining:
        if option in (short, long):
            values.append(next(remaining))
        elif option.startswith(f"{long}="):
            values.append(option.removeprefix(f"{long}="))
        elif option.startswith(short):
            values.append(option.removeprefix(short).strip())
    return values


def own_include_directories(options: Iterable[str]) -> list[Path]:
    """The -I directories, less CuPy's and the toolkit's, whose versions stand for their files."""
    paths = [Path(value) for value in option_values(options, short="-I", long="--include-path")]
    return [
        path.absolute()
        for path in paths
        if "/cupy/_core/include" not in path.as_posix() and not (path / "cuda_fp16.h").exists()
    ]


def included_headers(source: str, *, options: Iterable[str]) -> dict[str, str]:
    """The text of each header that `source` may include, so that an edit changes the digest."""
    directories = own_include_directories(options)
    headers: dict[str, str] = {}
    unread = [(source, directories)]
    while unread:
        text, search_path = unread.pop()
        for name in _INCLUDE.findall(text):
            for path in (Path(folder, name).resolve() for folder in search_path):
                if str(path) not in headers and path.is_file():
                    headers[str(path)] = path.read_text()
                    unread.append((headers[str(path)], [path.parent, *directories]))
    return headers
