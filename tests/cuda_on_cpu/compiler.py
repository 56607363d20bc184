"""Turns CUDA source into a shared library for the CPU, with g++.

The suite builds hundreds of small modules, so all that they share is built once: the scheduler
is a library of its own, and the prelude, with NVIDIA's half headers, is precompiled.
"""

import functools
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import cache

NATIVE = Path(__file__).with_name("native")

_FLAGS = (
    "-std=c++17",
    "-O1",  # The quickest to build: -O0 keeps all of the half headers, and -O2 gains nothing.
    "-fPIC",
    "-pipe",
    "-w",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-stack-protector",
    "-fsigned-char",
    "-fexpensive-optimizations",  # Fuses a * b + c into one rounding, as NVRTC does.
    "-fwhole-program",  # ASan guards the shared arrays of a template only if they are local.
)
_PLAIN_FLAGS = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_SANITIZED_FLAGS = (
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "--param=asan-stack=0",  # ASan knows nothing of the fibers' stacks.
)
_BOUNDS = r"__launch_bounds__\s*\((?P<bounds>[^;{}]*?)\)\s*(?=void\b|\w+\s*\(|__global__)"
_KERNEL = re.compile(
    rf"(?:{_BOUNDS}|__global__\s+|void\s+)+(?P<name>(?!__launch_bounds__)\w+)\s*\("
)


class BuildError(RuntimeError):
    """g++ is missing, or refused the source."""


def run_compiler(*arguments: object, source: str = "") -> str:
    if shutil.which("g++") is None:
        raise BuildError("The CUDA emulator needs g++. Install it, as with `apt install g++`.")
    command = ["g++", *map(str, arguments)]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"g++ failed for the CUDA emulator:\n{result.stderr[:6000]}")
    return result.stdout


def package_directories(name: str) -> list[Path]:
    """Where a package is installed. Importing CuPy to ask would come before the emulated GPU."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


@functools.cache
def _toolkit_directories() -> list[Path]:
    """CUDA 13's wheels share one folder of headers. In CUDA 12, each has its own."""
    found = [
        [path for root in package_directories("nvidia") for path in root.glob(f"*/include/{name}")]
        for name in ("cuda_fp16.h", "crt")
    ]
    cupy = package_directories("cupy")
    if not all(found) or not cupy:
        raise BuildError(
            "The CUDA emulator needs NVIDIA's headers: pip install cupy-cuda13x "
            "nvidia-cuda-runtime nvidia-cuda-crt (for CUDA 12, nvidia-cuda-nvcc-cu12 has crt)"
        )
    folders = dict.fromkeys(min(paths).parent for paths in found)  # "cu13" sorts first.
    return [*folders, cupy[0] / "_core/include/cupy/_cccl/libcudacxx"]


@functools.cache
def _processor_flags() -> tuple[str, ...]:
    features = Path("/proc/cpuinfo").read_text().split()
    return ("-mavx2", "-mfma") if "avx2" in features and "fma" in features else ()


@functools.cache
def toolchain_digest() -> str:
    own_files = [path.read_text() for path in [*sorted(NATIVE.iterdir()), Path(__file__)]]
    half_header = (_toolkit_directories()[0] / "cuda_fp16.hpp").read_text()
    return cache.digest(run_compiler("--version"), _processor_flags(), own_files, half_header)


def build_scheduler(*, portable: bool = False) -> Path:
    """Build the scheduler; `portable` picks the fibers of other processors even on x86."""
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-semantic-interposition"]
    flags += ["-fno-tree-loop-distribute-patterns"]  # Loops must not become calls of memset.
    flags += ["-ftree-vectorize", *_processor_flags(), *["-DPORTABLE_FIBERS"] * portable]
    sources = [NATIVE / "scheduler.cpp", NATIVE / "warp_instructions.cpp"]
    return cache.cached_file(
        f"{toolchain_digest()}/scheduler-{cache.digest(flags)}.so",
        write=lambda path: run_compiler(*flags, *sources, "-o", path),
    )


def _precompiled_prelude(flags: Sequence[str]) -> Path:
    compiled = cache.cached_file(
        f"{toolchain_digest()}/prelude-{cache.digest(flags)}.h.gch",
        write=lambda path: run_compiler(*flags, "-xc++-header", NATIVE / "prelude.h", "-o", path),
    )
    return compiled.with_suffix("")


def _macro_lines(*, capability: int, options: Sequence[str]) -> str:
    """Macros as source lines, since on the command line they would void the precompiled header."""
    lines = [f"#define __CUDA_ARCH__ {capability * 10}"]
    for definition in cache.option_values(options, short="-D", long="--define-macro"):
        name, equals, value = definition.partition("=")
        lines.append(f"#define {name} {value if equals else 1}")
    for name in cache.option_values(options, short="-U", long="--undefine-macro"):
        lines.append(f"#undef {name}")
    return "\n".join(lines) + "\n"


def _export_lines(unit: str, *, includes: Sequence[str]) -> str:
    """Find the kernels after preprocessing, because macros may declare them."""
    skip_half_headers = ["-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__"]
    text = run_compiler("-E", "-P", *skip_half_headers, *includes, "-xc++", "-", source=unit)
    if re.search(r"\bextern\s+__shared__", text):
        raise BuildError("The CUDA emulator has no dynamic shared memory. Give the array a size.")
    kernels = {
        match["name"]: match["bounds"] or ""
        for match in _KERNEL.finditer(text)
        if "__global__" in match[0]
    }
    return "".join(f"EMULATOR_EXPORT({name}, {bounds})\n" for name, bounds in kernels.items())


def build_module(source: str, *, capability: int, options: Sequence[str], sanitize: bool) -> Path:
    """Build `source`. Of NVRTC's `options`, -D, -U, -I and --fmad=false have an effect."""
    fuse = not any(option.lstrip("-") == "fmad=false" for option in options)
    toolkit = [f"-I{folder}" for folder in _toolkit_directories()]
    flags = [*_FLAGS, *(_SANITIZED_FLAGS if sanitize else _PLAIN_FLAGS), *_processor_flags()]
    flags += [f"-ffp-contract={'fast' if fuse else 'off'}", *toolkit]
    includes = [f"-I{folder}" for folder in cache.own_include_directories(options)]
    macros = _macro_lines(capability=capability, options=options)
    headers = cache.included_headers(source, options=options)
    if not any("__CUDA_ARCH__" in text for text in (source, *headers.values(), *options)):
        macros = macros.partition("\n")[2]  # Then one build serves every architecture.
    name = f"{toolchain_digest()}/{cache.digest(source, macros, flags, headers)}"

    def write(path: Path) -> None:
        # The source stays on disk, so that compiler errors and sanitizer reports can point to it.
        source_path = cache.directory() / f"{name}.cu"
        source_path.write_text(source)
        unit = f'{macros}#include "{source_path}"\n'
        unit += _export_lines(unit, includes=[*includes, *toolkit])
        prelude = ["-include", _precompiled_prelude(flags)]
        # Linking no library is faster. The loader finds their symbols in the process.
        link = ["-shared", "-nostdlib", "-lgcc", "-o", path]
        run_compiler(*flags, *includes, *prelude, "-xc++", "-", *link, source=unit)

    return cache.cached_file(f"{name}.so", write=write)
