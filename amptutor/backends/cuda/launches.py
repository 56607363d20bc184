"""A kernel's source, and one call of it that has been checked against its signature.

CuPy passes on whatever it is given: a missing argument reads garbage, a Python float arrives in
a `float` as 0, and an empty grid runs one block. So a `Launch` is made only by `EntryPoint.call`,
which converts each argument to the type that the source declares, or refuses.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from amptutor.formats import dtypes
from amptutor.kernels.primitives import Buffer

C_TYPES = {
    dtypes.boolean: "bool",
    dtypes.int32: "int",
    dtypes.int64: "long long",
    dtypes.float16: "__half",
    dtypes.bfloat16: "__nv_bfloat16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}
# Without fused multiply-adds, + - * / and sqrt give NumPy's bits.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
THREADS = 256
MAX_PARAMETER_BYTES = 4096
MAX_GRID = (2**31 - 1, 65535)
# Below this, positions fit the 32-bit arithmetic of `Divisor`.
INDEX_LIMIT = 2**31

# The most threads in a block, and perhaps how many blocks to leave registers for.
Bounds = tuple[int] | tuple[int, str]

# In the order of their dependencies.
_FILES = (
    "common",
    "reduce",
    "layouts",
    "loading",
    "ragged",
    "gemm",
    "fma",
    "tensor_cores",
    "attention",
    "scatter",
    "commit",
    "batch",
)
_SCALARS: dict[str, np.dtype[Any]] = {
    **{name: dtype.numpy for dtype, name in C_TYPES.items() if not dtype.is_half},
    "unsigned": np.dtype(np.uint32),
    "unsigned long long": np.dtype(np.uint64),
}
_POINTER = re.compile(r"(?:const )?(?:Pack<(.+), (\d+)>|(.+))\*(?: __restrict__)?")


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def block_for(threads: int) -> int:
    """The size of the blocks for so many threads: whole warps, and no idle ones."""
    return min(THREADS, max(32, next_power_of_two(threads)))


def divisor(value: int) -> dict[str, int]:
    """The fields of a `Divisor`; see kernels/common.cu."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return {"value": value, "multiplier": multiplier, "shift": shift}


@functools.cache
def read_kernel_file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cu").read_text(encoding="utf-8")


@functools.cache
def _struct_fields(struct: str) -> dict[str, str]:
    """The fields that a struct of the .cu files opens with, and their types."""
    for file in _FILES:
        if found := re.search(rf"^struct {struct} {{\n((?:  .+\n)+)", read_kernel_file(file), re.M):
            lines = re.findall(r"^  ([\w ]+) (\w+(?:, \w+)*);", found[1], re.M)
            return {name: c_type for c_type, names in lines for name in names.split(", ")}
    raise TypeError(f"No kernel file declares the type {struct}.")


@functools.cache
def _numpy_type(c_type: str) -> np.dtype[Any]:
    if c_type in _SCALARS:
        return _SCALARS[c_type]
    if _POINTER.fullmatch(c_type):
        return np.dtype(np.uint64)
    fields = [(name, _numpy_type(field)) for name, field in _struct_fields(c_type).items()]
    return np.dtype(fields, align=True)


def parameter_bytes(c_type: str) -> int:
    return _numpy_type(c_type).itemsize


def _by_value(c_type: str, value: Any) -> Any:
    if c_type not in _SCALARS:
        fields = _struct_fields(c_type)
        if not isinstance(value, Mapping) or value.keys() != fields.keys():
            raise TypeError(f"expected the fields {', '.join(fields)}")
        return tuple(_by_value(field, value[name]) for name, field in fields.items())
    dtype = _SCALARS[c_type]
    if dtype.kind in "iu":
        return dtype.type(operator.index(value))  # NumPy refuses what is out of range.
    if not isinstance(value, np.generic) or value.dtype != dtype:
        raise TypeError(f"expected a numpy.{dtype}")
    return value


class Address(NamedTuple):
    """The argument for a pointer: an element of a buffer. None is the null pointer."""

    buffer: Buffer
    offset: int = 0


class Pointer(NamedTuple):
    position: int
    buffer: Buffer
    byte_offset: int
    alignment: int


def _pointer(position: int, declared: re.Match[str], address: Any) -> Pointer:
    element, width = declared[1] or declared[3], int(declared[2] or 1)
    if not isinstance(address, Address):
        raise TypeError("expected an Address or None")
    buffer, offset = address
    if element not in (C_TYPES[buffer.dtype], "void"):
        raise TypeError(f"the buffer holds {buffer.dtype}")
    if not 0 <= offset <= buffer.size - width or offset % width:
        raise TypeError("the offset is out of range or misaligned")
    itemsize = buffer.dtype.itemsize
    return Pointer(position, buffer, offset * itemsize, min(16, width * itemsize))


class KernelParameter(NamedTuple):
    c_type: str
    name: str


class EntryPoint(NamedTuple):
    """A kernel as CUDA C++. Its name is a digest of its text, so equal kernels compile once."""

    name: str
    text: str
    parameters: tuple[KernelParameter, ...]
    files: tuple[str, ...]  # what it needs from kernels/, besides common.cu
    max_threads: int

    def call(self, grid: tuple[int, int], block: int, arguments: Sequence[Any]) -> Launch:
        limits = zip((*grid, block), (*MAX_GRID, self.max_threads), strict=True)
        if block % 32 or not all(1 <= size <= limit for size, limit in limits):
            raise ValueError(f"{self.name} cannot run as {grid} blocks of {block} threads.")
        if len(arguments) != len(self.parameters):
            raise TypeError(
                f"{self.name} takes {len(self.parameters)} arguments, but got {len(arguments)}."
            )
        values: list[Any] = []
        pointers = []
        for (c_type, name), argument in zip(self.parameters, arguments, strict=True):
            try:
                if declared := _POINTER.fullmatch(c_type):
                    if argument is not None:
                        pointers.append(_pointer(len(values), declared, argument))
                    values.append(np.uint64(0))
                elif c_type in _SCALARS:
                    values.append(_by_value(c_type, argument))
                else:  # CuPy passes an array of one element by value.
                    values.append(np.array([_by_value(c_type, argument)], _numpy_type(c_type)))
            except (TypeError, OverflowError) as error:
                raise TypeError(
                    f"{self.name} cannot take {argument!r} for `{c_type} {name}`: {error}."
                ) from error
        return Launch(self, grid, block, tuple(values), tuple(pointers))


class Launch(NamedTuple):
    function: EntryPoint
    grid: tuple[int, int]
    block: int
    values: tuple[Any, ...]
    pointers: tuple[Pointer, ...]
    members: tuple[Launch, ...] = ()  # the launches that a batch stands for

    def arguments(self, addresses: Mapping[Buffer, int]) -> tuple[Any, ...]:
        """What to pass to CuPy, once the buffers have their places."""
        values = list(self.values)
        for position, buffer, byte_offset, alignment in self.pointers:
            address = addresses[buffer] + byte_offset
            if address % alignment:
                name = self.function.parameters[position].name
                raise TypeError(f"{self.function.name} needs {name} aligned to {alignment} bytes.")
            values[position] = np.uint64(address)
        return tuple(values)


class TooManyParametersError(ValueError):
    """A kernel's parameters exceed what a launch can carry."""


@functools.lru_cache(maxsize=4096)
def define(
    kind: str,
    parameters: tuple[KernelParameter, ...],
    body: str,
    files: tuple[str, ...],
    bounds: Bounds,
) -> EntryPoint:
    layout = np.dtype([(name, _numpy_type(c_type)) for c_type, name in parameters], align=True)
    if layout.itemsize > MAX_PARAMETER_BYTES:
        raise TooManyParametersError(f"The parameters of a {kind} take {layout.itemsize} bytes.")
    # The compiler confirms that the host lays out each struct as the device does.
    structs = {c_type for c_type, _ in parameters if _numpy_type(c_type).names}
    checks = "".join(
        f"  static_assert(sizeof({struct}) == {_numpy_type(struct).itemsize});\n"
        for struct in sorted(structs)
    )
    declarations = ",\n".join(f"    {c_type} {name}" for c_type, name in parameters)
    rest = f"(\n{declarations}) {{\n{checks}{textwrap.indent(body, '  ')}\n}}\n"
    name = f"{kind}_{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
    opening = f'extern "C" __global__ void __launch_bounds__({", ".join(map(str, bounds))})'
    return EntryPoint(name, f"{opening} {name}{rest}", parameters, files, bounds[0])


class KernelInterface:
    """Collects a kernel's parameters, each with its argument, while the body is written."""

    def __init__(self) -> None:
        self._parameters: list[KernelParameter] = []
        self._arguments: list[Any] = []

    def add(self, c_type: str, name: str, argument: Any) -> str:
        self._parameters.append(KernelParameter(c_type, name))
        self._arguments.append(argument)
        return name

    def launch(
        self,
        kind: str,
        body: Iterable[str],
        *,
        grid: tuple[int, int],
        block: int,
        files: tuple[str, ...] = (),
        bounds: Bounds = (THREADS,),
    ) -> Launch:
        function = define(kind, tuple(self._parameters), "\n".join(body), files, bounds)
        return function.call(grid, block, self._arguments)


def module_source(functions: Iterable[EntryPoint]) -> str:
    """One translation unit. The order is fixed, so that the disk cache finds it again."""
    distinct = sorted({function.name: function for function in functions}.values())
    needed = {"common", *(file for function in distinct for file in function.files)}
    files = [read_kernel_file(file) for file in _FILES if file in needed]
    return "\n".join([*files, *(function.text for function in distinct)])
