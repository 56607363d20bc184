"""From a kernel's source to the address of its machine code, through a disk cache.

The cache holds object code, which llvmlite loads. So a run that finds all its kernels there never
imports Numba, and starts in a tenth of the time. An entry is named by all that it depends on,
carries a checksum and appears by a rename: processes can share the folder, and a damaged or
read-only one only costs compile time.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from amptutor.backends.numba import processor
from amptutor.support.config import cache_folder
from amptutor.support.errors import DeviceError
from amptutor.support.interrupts import deferred_interrupts

_DIGEST_BYTES = 32
# In place of Numba's C wrapper, which needs Numba's runtime for exceptions. We raise none.
_ENTRY = """
define void @{symbol}({parameters}) nounwind {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %exception, {parameters})
  ret void
}}
"""
_lock = threading.RLock()


class KernelSource(NamedTuple):
    """Defines a function `kernel` of integers, most of them addresses, that returns nothing."""

    text: str
    width: int  # of `load_float32` and its like


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        llvm.get_host_cpu_name(), processor.features(), 2, relocation, "jitdefault", jit=True
    )


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


@functools.cache
def _environment() -> bytes:
    """All that machine code depends on, besides the kernel's own source."""
    package = resources.files("amptutor")
    modules = ("halves", "lanes", "native", "processor", "vector_math")
    files = [f"backends/numba/{module}.py" for module in modules]
    digest = hashlib.sha256()
    for file in (*files, "kernels/scalars.py"):
        digest.update((package / file).read_bytes())
    machine = (llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name())
    return digest.digest() + repr((*machine, processor.features())).encode()


def _compile(source: KernelSource, symbol: str) -> bytes:
    import numba

    from amptutor.backends.numba.lanes import thread_vocabulary, vocabulary

    names = vocabulary(source.width) | thread_vocabulary()
    exec(source.text, names)  # Written by this package; it holds no text of the user's.
    count = names["kernel"].__code__.co_argcount
    signature = numba.void(*[numba.int64] * count)
    options: dict[str, Any] = {"error_model": "numpy", "no_rewrites": True}  # Those are for arrays.
    compiled = numba.cfunc(signature, **options)(names["kernel"])
    parameters = ", ".join(f"i64 %argument{i}" for i in range(count))
    inner = compiled.native_name.removeprefix("cfunc.")
    module = llvm.parse_assembly(
        compiled.inspect_llvm() + _ENTRY.format(symbol=symbol, inner=inner, parameters=parameters)
    )
    for function in module.functions:
        if not function.is_declaration and function.name != symbol:
            function.linkage = "internal"
    machine = _target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # LLVM would end the process over a symbol that it cannot find.
    if needed := [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_", "Py"))]:
        raise DeviceError(
            f"Numba {numba.__version__} made a kernel that needs its runtime ({needed[0]}). "
            "Set amptutor.config.cpu_kernels = 'numpy'."
        )
    return bytes(machine.emit_object(module))


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if content[:_DIGEST_BYTES] == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.write_bytes(_checksum(path, code) + code)
            os.replace(temporary, path)


_addresses: dict[KernelSource, int] = {}


def _load(source: KernelSource) -> int:
    key = hashlib.sha256(_environment() + repr(source).encode()).hexdigest()[:32]
    symbol, path = f"kernel_{key}", cache_folder() / "numba" / f"{key}.o"
    if (code := _read(path)) is None:
        _write(path, code := _compile(source, symbol))
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def address_of(source: KernelSource) -> int:
    with _lock:
        if source not in _addresses:
            # Numba goes on importing and registering its parts while it compiles.
            with deferred_interrupts():
                _addresses[source] = _load(source)
        return _addresses[source]
