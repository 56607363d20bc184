"""A job is one kernel with its arguments, cut into tasks that threads can share.

Sizes, strides and constants are arguments, so one compiled kernel serves many shapes. Cuts through
a sum depend on shapes alone, so no result depends on the number of threads.
"""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from amptutor.backends.numba.native import KernelSource
from amptutor.formats.dtypes import HostArray
from amptutor.kernels.primitives import Buffer
from amptutor.kernels.strides import ceil_divide

TASK_FIELDS = 9
# Less work than this, in elements of a simple map, is done before a second thread could start.
TASK_WORK = 16_384
MOST_TASKS = 32


class HostAddress(NamedTuple):
    buffer: Buffer
    offset: int = 0  # in elements


class Subroutine(NamedTuple):
    """What a kernel runs with `call`. Apart, a few small functions serve many combinations."""

    source: KernelSource
    arguments: tuple["Argument", ...]


# An integer; the address of an element, a table or a function; or the bytes of a constant.
Argument = int | HostAddress | HostArray | KernelSource | Subroutine | bytes
Tasks = Sequence[tuple[int, ...]]


class Job(NamedTuple):
    source: KernelSource
    arguments: tuple[Argument, ...]
    tasks: Tasks | Callable[[int], Tasks]  # or from the number of threads
    work: int


Wave = list[Job]  # jobs that may run at the same time


def cut(length: int, pieces: int, unit: int = 1) -> list[tuple[int, int]]:
    """At most so many ranges of nearly equal length, which start at multiples of `unit`."""
    size = max(ceil_divide(length, max(pieces, 1) * unit), 1) * unit
    return [(start, min(start + size, length)) for start in range(0, max(length, 1), size)]


def tasks_for(work: int) -> int:
    """A power of two, so that it divides evenly among the usual numbers of threads."""
    return min(MOST_TASKS, 1 << max(work // TASK_WORK, 1).bit_length() - 1)


def indent(lines: Iterable[str], levels: int = 1) -> list[str]:
    return [textwrap.indent(line, "    " * levels) for line in lines]


class ArgumentTable:
    """Collects a kernel's arguments, and the lines that unpack them, while it is written."""

    def __init__(self, *task_fields: str) -> None:
        self.arguments: list[Argument] = []
        self.lines = [f"{name} = integer(task + {8 * i})" for i, name in enumerate(task_fields)]

    def slot(self, argument: Argument) -> str:
        self.arguments.append(argument)
        return f"arguments + {8 * (len(self.arguments) - 1)}"

    def add(self, name: str, argument: Argument) -> str:
        self.lines.append(f"{name} = integer({self.slot(argument)})")
        return name

    def source(
        self, body: Iterable[str], width: int, parameters: str = "task, scratch"
    ) -> KernelSource:
        lines = [f"def kernel(arguments, {parameters}):", *indent([*self.lines, *body])]
        return KernelSource("\n".join(lines) + "\n", width)

    def subroutine(self, parameters: str, body: Iterable[str], width: int) -> Subroutine:
        return Subroutine(self.source(body, width, parameters), tuple(self.arguments))


def side_by_side(plans: Iterable[list[Wave]]) -> list[Wave]:
    """Independent plans as one: all their first waves together, then all their second ones."""
    stages = itertools.zip_longest(*plans, fillvalue=[])
    return [[job for wave in stage for job in wave] for stage in stages]
