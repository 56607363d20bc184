"""Reads a kernel's SASS: its loop of multiplications, and how long each load there may take."""

import re
from typing import NamedTuple

from amptutor.backends.cuda import describe_launches
from amptutor.backends.cuda.launches import COMPILER_OPTIONS
from tests import cuda_on_cpu

CAPABILITIES = [(7, 5), (8, 0), (9, 0)]
# An instruction, and the second of its two 64-bit words.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*?);.*\n\s+/\* 0x([0-9a-f]{16}) \*/")


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str
    control: int

    # A slow instruction counts on one of six scoreboards, and whoever needs its result waits for
    # that. Unrelated instructions may share one, so this shows stalls that registers would not.
    @property
    def scoreboard(self):
        return self.control >> 46 & 7

    def waits_for(self, scoreboard):
        return bool(self.control >> 52 >> scoreboard & 1)


def compile_for(capability, *, source):
    arch = "sm_{}{}".format(*capability)
    return cuda_on_cpu.compile_with_nvrtc(source, arch=arch, options=COMPILER_OPTIONS)


def multiplying_loops(launch_plan, *, capability):
    """For each kernel with `HMMA`s, the shortest loop that has some."""
    source = describe_launches(launch_plan, capability=capability).source
    loops = []
    for text in compile_for(capability, source=source).sass.values():
        code = [Instruction(int(a, 16), n, o, int(c, 16)) for a, n, o, c in _LINE.findall(text)]
        bodies = [
            [
                each
                for each in code
                if int(jump.operands.split()[-1], 16) <= each.address <= jump.address
            ]
            for jump in code
            if jump.name == "BRA"
        ]
        if bodies := [body for body in bodies if count(body, "HMMA")]:
            loops.append(min(bodies, key=len))
    return loops


def count(code, prefix):
    return sum(instruction.name.startswith(prefix) for instruction in code)


def overlaps(loop):
    """For each load from global memory, the `HMMA`s that come before the wait for it."""
    found = []
    for position, load in enumerate(loop):
        if load.name.startswith("LDG"):
            later = loop[position + 1 :] + loop[: position + 1]
            # Loads return in order, so one with no scoreboard is covered by the next that has one.
            board = next(
                i.scoreboard
                for i in (load, *later)
                if i.name.startswith("LDG") and i.scoreboard != 7
            )
            stall = next(n for n, instruction in enumerate(later) if instruction.waits_for(board))
            found.append(count(later[:stall], "HMMA"))
    return found
