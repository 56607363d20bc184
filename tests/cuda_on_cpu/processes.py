"""Starts processes on the emulated GPU and under the sanitizers, which must load before Python."""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from .compiler import package_directories, run_compiler

_ROOT = Path(__file__).parents[2]


@functools.cache
def is_sanitized() -> bool:
    """Whether ASan is loaded in this process."""
    return hasattr(ctypes.CDLL(None), "__asan_init")


@functools.cache
def _library(name: str) -> str:
    return run_compiler(f"-print-file-name={name}").strip()


def environment(*, sanitize: bool = False) -> dict[str, str]:
    """The environment of a child process that can import this package from any directory."""
    variables = dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.getenv("PYTHONPATH")]))
    if sanitize:
        # ASan intercepts C++ exceptions only if libstdc++ is there when it starts.
        libraries = ("libasan.so", "libubsan.so", "libstdc++.so")
        variables["LD_PRELOAD"] = " ".join(map(_library, libraries))
        # ASan makes every dlopen its own, so NVRTC 12 no longer looks beside itself for this.
        builtins = "cuda_nvrtc/lib/libnvrtc-builtins.so*"
        folders = [path.parent for r in package_directories("nvidia") for path in r.glob(builtins)]
        search = [*map(str, folders), os.getenv("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search))
        # Python never frees some memory, and other libraries' habits are not under test.
        variables["ASAN_OPTIONS"] = (
            "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:"
            "detect_odr_violation=0:allocator_may_return_null=1:malloc_context_size=2"
        )
    return variables


def settle_sanitizers() -> None:
    """Spare children such as g++ the sanitizers, and keep reports clear of pytest's capture."""
    os.environ.pop("LD_PRELOAD", None)
    for name in ("libasan.so", "libubsan.so"):
        terminal = ctypes.c_void_p(os.dup(2))  # One each, since UBSan's start closes ASan's.
        ctypes.CDLL(_library(name))["__sanitizer_set_report_fd"](terminal)


def run(
    *arguments: str | Path,
    arch: str = "sm_80",
    sanitize: bool = False,
    env: Mapping[str, str] | None = None,
    timeout: float = 600,
) -> subprocess.CompletedProcess[str]:
    """Run `python -m tests.cuda_on_cpu ARGUMENTS`, with `env` added, and capture its output."""
    command = [sys.executable, "-m", __package__, "--arch", arch, *["--sanitize"] * sanitize]
    return subprocess.run(
        [*command, *map(str, arguments)],
        env={**environment(sanitize=sanitize), **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
