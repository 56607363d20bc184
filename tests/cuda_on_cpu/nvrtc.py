"""The real NVRTC, which needs no driver, behind a disk cache; and what its output shows."""

import io
import pickle
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import cache
from .compiler import package_directories
from .emulator import capability_of

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


def compile_cached(
    program, *, compile_program: Callable, options: Sequence[str]
) -> tuple[bytes, dict[str, str] | None, str]:
    """Compile one of CuPy's `_NVRTCProgram`s. Returns its code, its name mapping and the log."""
    import cupy

    def write(path: Path) -> None:
        log = io.StringIO()
        code, mapping = compile_program(program, tuple(options), log)
        path.write_bytes(pickle.dumps((code, mapping, log.getvalue())))

    key = cache.digest(
        (cupy.__version__, cupy.cuda.nvrtc.getVersion()),
        (program.src, program.method, program.name_expressions, tuple(options)),
        cache.included_headers(program.src, options=options),
    )
    return pickle.loads(cache.cached_file(f"nvrtc/{key}.pickle", write=write).read_bytes())


def _find_program(name: str) -> Path:
    wheels = [path for root in package_directories("nvidia") for path in root.glob(f"*/bin/{name}")]
    found = max(wheels, default=None) or shutil.which(name)
    if not found:
        raise FileNotFoundError(f"Reading SASS needs {name}: pip install nvidia-cuda-{name}")
    return Path(found)


@dataclass(frozen=True)
class Compiled:
    """A cubin, with what ptxas said of it."""

    cubin: bytes
    log: str

    @cached_property
    def spills(self) -> dict[str, int]:
        """For each function, the bytes of spill stores and spill loads together."""
        pattern = r"properties for (\S+)\n.*? (\d+) bytes spill stores, (\d+) bytes spill loads"
        found = re.findall(pattern, self.log)
        return {name: int(stores) + int(loads) for name, stores, loads in found}

    @cached_property
    def registers(self) -> dict[str, int]:
        """For each kernel, the registers that one thread uses."""
        found = re.findall(r"entry function '(\S+)'.*?Used (\d+) registers", self.log, re.DOTALL)
        return {name: int(count) for name, count in found}

    @cached_property
    def sass(self) -> dict[str, str]:
        """For each kernel, its disassembly."""

        def write(path: Path) -> None:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                Path(file.name).write_bytes(self.cubin)
                command = [_find_program("cuobjdump"), "-sass", file.name]
                env = {"NVDISASM_PATH": str(_find_program("nvdisasm").parent)}
                path.write_bytes(subprocess.check_output(command, env=env))

        text = cache.cached_file(f"nvrtc/{cache.digest(self.cubin)}.sass", write=write).read_text()
        _, *parts = re.split(r"Function : (\S+)", text)
        return dict(zip(parts[::2], parts[1::2], strict=True))


def compile_with_nvrtc(source: str, *, arch: str, options: Sequence[str] = ()) -> Compiled:
    """Compile as `cupy.RawModule` would for the device `arch`, or raise CuPy's CompileException.

    This imports CuPy, so a process that wants the emulated GPU must install it first.
    """
    from cupy._core import core
    from cupy.cuda import compiler
    from cupy.cuda.compiler import _NVRTCProgram

    options = core.assemble_cupy_compiler_options(tuple(options))
    if hasattr(core, "add_runtime_include_dirs"):  # From CuPy 14.3 on, these are added apart.
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    all_options = (
        *options,
        *getattr(compiler, "_get_extra_include_dir_opts", tuple)(),  # where CuPy 14.0 has them
        "-ftz=true",
        f"-arch=sm_{capability_of(arch)}",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
    )
    code, _, log = compile_cached(
        _NVRTCProgram(source, "module.cu", method="cubin"),
        compile_program=getattr(_NVRTCProgram.compile, "__wrapped__", _NVRTCProgram.compile),
        options=all_options,
    )
    return Compiled(cubin=code + b"\0", log=log)  # CuPy drops a cubin's last byte.
