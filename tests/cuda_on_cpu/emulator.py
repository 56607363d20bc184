"""Loads CUDA source as a module for the CPU, and launches its kernels on NumPy arrays."""

import contextlib
import ctypes
import functools
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from . import compiler, processes
from .memory import Allocation

Dimensions = tuple[int, int, int]

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)


class KernelError(RuntimeError):
    """A kernel did something that is an error, or undefined, on a GPU."""


class _Description(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("kinds", ctypes.c_char_p),
        ("sizes", ctypes.POINTER(ctypes.c_int)),
        ("max_threads", ctypes.c_int),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("capability", ctypes.c_int),
        ("reverse", ctypes.c_bool),
        ("wrong_mma", ctypes.c_bool),
    )


def capability_of(arch: str) -> int:
    if not re.fullmatch(r"sm_\d{2,3}", arch):
        raise ValueError(f"An architecture is written like 'sm_80', not {arch!r}.")
    return int(arch.removeprefix("sm_"))


@functools.cache
def _scheduler() -> ctypes.PyDLL:
    path = compiler.build_scheduler(portable=os.getenv("CUDA_ON_CPU_PORTABLE_FIBERS") == "1")
    # The scheduler's state is global. PyDLL keeps the GIL, so launches never overlap.
    library = ctypes.PyDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


class Kernel:
    """One `extern "C" __global__` function, as the driver sees it: it takes bytes."""

    def __init__(self, library: ctypes.CDLL, *, name: str, capability: int) -> None:
        try:
            self._description = _Description.in_dll(library, f"emulator_kernel_{name}")
        except ValueError:
            raise LookupError(f"The module has no kernel named {name!r}.") from None
        self.name = name
        self.capability = capability
        self.max_threads = self._description.max_threads
        # NumPy's letters for kinds, and P for a pointer.
        self.kinds = self._description.kinds.decode()
        self.sizes = self._description.sizes[: len(self.kinds)]

    def accepts(self, *, grid: Dimensions, block: Dimensions) -> bool:
        limits = zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True)
        fits = all(1 <= size <= limit for size, limit in limits)
        return fits and math.prod(block) <= self.max_threads

    def run(
        self,
        values: Sequence[bytes],
        *,
        grid: Dimensions,
        block: Dimensions,
        reverse: bool,
        wrong_mma: bool,
    ) -> None:
        # The address of a bytes object's data is a multiple of 16, as a vector argument needs.
        pointers = (ctypes.c_char_p * len(values))(*values)
        launch = _Launch(grid, block, self.capability, reverse, wrong_mma)
        error = _scheduler().emulator_launch(
            ctypes.byref(self._description), ctypes.byref(launch), pointers
        )
        if error:
            raise KernelError(f"Kernel {self.name}: {error.decode()}.")


class Module:
    """CUDA source, compiled for the CPU as it would be for the device `arch`.

    In a sanitized process every module is sanitized. In any other, `sanitize=True` sends each
    launch to a sanitized child process, and a report comes back as a `KernelError`.
    """

    def __init__(
        self,
        source: str,
        *,
        arch: str = "sm_80",
        options: Sequence[str] = (),
        sanitize: bool = False,
    ) -> None:
        self._recipe = {"source": source, "arch": arch, "options": tuple(options)}
        self._capability = capability_of(arch)
        self._in_child = sanitize and not processes.is_sanitized()
        self._path = compiler.build_module(
            source,
            capability=self._capability,
            options=options,
            sanitize=sanitize or processes.is_sanitized(),
        )

    def kernel(self, name: str) -> Kernel:
        _scheduler()  # The module needs its symbols.
        return Kernel(ctypes.CDLL(str(self._path)), name=name, capability=self._capability)

    def launch(
        self,
        name: str,
        *,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[object],
        reverse: bool = False,
        wrong_mma: bool = False,
    ) -> None:
        """Run a kernel, with each array copied to an allocation of its own and back.

        A pointer takes a contiguous array or None, a number takes a number, and a struct takes
        a NumPy scalar or array of its size. `reverse` runs blocks and threads last to first.
        """
        settings = {"grid": _pad(grid), "block": _pad(block)}
        order_and_faults = {"reverse": reverse, "wrong_mma": wrong_mma}
        if self._in_child:
            self._launch_in_child(name, args=args, **settings, **order_and_faults)
            return
        kernel = self.kernel(name)
        if not kernel.accepts(**settings):
            raise KernelError(f"Kernel {name}: a GPU refuses grid {grid} with block {block}.")
        if len(args) != len(kernel.kinds):
            raise TypeError(f"Kernel {name} takes {len(kernel.kinds)} arguments, not {len(args)}.")
        with contextlib.ExitStack() as cleanup:
            addresses = {id(None): 0}  # An array that is passed twice is copied once.
            values = []
            for argument, kind, size in zip(args, kernel.kinds, kernel.sizes, strict=True):
                if kind != "P":
                    values.append(_by_value(argument, kind=kind, size=size))
                    continue
                if id(argument) not in addresses:
                    addresses[id(argument)] = _lend(argument, cleanup=cleanup)
                values.append(np.uint64(addresses[id(argument)]).tobytes())
            kernel.run(values, **settings, **order_and_faults)

    def _launch_in_child(self, name: str, *, args: Sequence[object], **settings: object) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "launch.pickle")
            path.write_bytes(pickle.dumps((self._recipe, name, args, settings)))
            child = subprocess.run(
                [sys.executable, "-c", f"import {__name__} as m; m.serve_launch()", str(path)],
                env=processes.environment(sanitize=True),
                capture_output=True,
                text=True,
                check=False,
            )
            if child.returncode:
                raise KernelError(f"Kernel {name} failed under the sanitizers:\n{child.stderr}")
            for argument, result in zip(args, pickle.loads(path.read_bytes()), strict=True):
                if isinstance(argument, np.ndarray) and argument.flags.writeable:
                    argument[...] = result


def serve_launch() -> None:
    """The child's side of a sanitized launch."""
    processes.settle_sanitizers()
    path = Path(sys.argv[1])
    recipe, name, args, settings = pickle.loads(path.read_bytes())
    Module(**recipe).launch(name, args=args, **settings)
    path.write_bytes(pickle.dumps(args))


def _pad(dimensions: int | Sequence[int]) -> Dimensions:
    sizes = [int(size) for size in np.atleast_1d(dimensions)]
    x, y, z = sizes + [1] * (3 - len(sizes))
    return x, y, z


def _by_value(argument: object, *, kind: str, size: int) -> bytes:
    if kind == "V":
        value = np.asarray(argument).tobytes()
        if len(value) != size:
            raise TypeError(f"A struct of {size} bytes was given {len(value)} bytes.")
        return value
    if kind != "f" and isinstance(argument, float | np.floating):
        raise TypeError(f"An integer parameter was given the float {argument}.")
    return np.dtype(f"{kind}{size}").type(argument).tobytes()


def _lend(array: object, *, cleanup: contextlib.ExitStack) -> int:
    """Copy `array` to the device until `cleanup` closes, and return its address there."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
        raise TypeError("A pointer parameter takes a C-contiguous NumPy array, or None.")
    allocation = Allocation(array.nbytes, alignment=16)
    cleanup.callback(allocation.release)
    ctypes.memmove(allocation.address, array.ctypes.data, array.nbytes)
    if array.flags.writeable:
        cleanup.callback(ctypes.memmove, array.ctypes.data, allocation.address, array.nbytes)
    return allocation.address
