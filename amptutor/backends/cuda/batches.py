"""Independent maps and reductions as one launch, such as the updates of all weights.

A table on the device lists the members, each with its first block and its arguments. A block
looks up whose it is, and runs that kernel's body with the block index that it would have had.
"""

import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from amptutor.backends.cuda.launches import (
    THREADS,
    Address,
    EntryPoint,
    KernelInterface,
    Launch,
    parameter_bytes,
)
from amptutor.formats.dtypes import HostArray, int64
from amptutor.kernels.primitives import Buffer
from amptutor.kernels.strides import ceil_divide

_ROW = 5  # the fields of `Member` in kernels/batch.cu
# Arguments from a table occupy registers, which a kernel's own parameters do not.
_MOST_PARAMETERS = 80
_MOST_KINDS = 12
_SHARED_BYTES = 32 * 1024


def _words(function: EntryPoint) -> list[int]:
    return [ceil_divide(parameter_bytes(c_type), 8) for c_type, _ in function.parameters]


def _shared_bytes(function: EntryPoint) -> int:
    """At most what `combine_team` declares."""
    totals = re.search(r"^ *([\w ]+) totals\[(\d+)\];", function.text, re.MULTILINE)
    return parameter_bytes(totals[1]) * int(totals[2]) * THREADS if totals else 0


def _kinds(members: Iterable[Launch]) -> list[EntryPoint]:
    return sorted({member.function for member in members})


def plan_batch(plans: Iterable[list[Launch]]) -> list[Launch]:
    """All the plans' first launches together, then all their second ones."""
    launches = []
    for stage in itertools.zip_longest(*plans):
        by_kind: dict[EntryPoint, list[Launch]] = {}
        for launch in filter(None, stage):
            if len(launch.function.parameters) > _MOST_PARAMETERS:
                launches.append(launch)
            else:
                by_kind.setdefault(launch.function, []).append(launch)
        groups: list[list[EntryPoint]] = []
        for kind in by_kind:
            joined = [*groups[-1], kind] if groups else []
            if 0 < len(joined) <= _MOST_KINDS and sum(map(_shared_bytes, joined)) <= _SHARED_BYTES:
                groups[-1] = joined
            else:
                groups.append([kind])
        launches += [_combine([m for kind in group for m in by_kind[kind]]) for group in groups]
    return launches


def _case(number: int, function: EntryPoint) -> str:
    """The kernel as a lambda, which is told its own block and grid."""
    starts = itertools.accumulate(_words(function), initial=0)
    arguments = "".join(
        f",\n    argument<{c_type.removesuffix(' __restrict__')}>(arguments + {start})"
        for (c_type, _), start in zip(function.parameters, starts, strict=False)
    )
    rest = function.text.partition(f"{function.name}(")[2].rstrip()
    rest = rest.replace("blockIdx", "own_block").replace("gridDim", "own_grid")
    call = f"[](const uint3 own_block, const uint3 own_grid,{rest}(block, grid{arguments});"
    return f"case {number}:\n{textwrap.indent(call, '  ')}\n  break;"


def _combine(members: Sequence[Launch]) -> Launch:
    if len(members) == 1:
        return members[0]
    # A member with smaller blocks has just one, whose spare threads find nothing to do.
    assert all(member.block == THREADS or member.grid[0] == 1 for member in members)
    kinds = _kinds(members)
    table = Buffer(sum(_ROW + sum(_words(member.function)) for member in members), int64)
    signature = KernelInterface()
    signature.add("const long long* __restrict__", "table", Address(table))
    signature.add("unsigned", "members", len(members))
    body = [
        "const Member member = find_member(table, members);",
        "const uint3 block = member.block(), grid = member.grid();",
        "const long long* arguments = table + member.arguments;",
        "switch (member.kind) {",
        *itertools.starmap(_case, enumerate(kinds)),
        "}",
    ]
    files = sorted({"batch", *(file for kind in kinds for file in kind.files)})
    blocks = sum(member.grid[0] * member.grid[1] for member in members)
    launch = signature.launch("batch", body, grid=(blocks, 1), block=THREADS, files=tuple(files))
    return launch._replace(members=tuple(members))


def table_of(launch: Launch) -> Buffer:
    return launch.pointers[0].buffer


def batch_table(launch: Launch, addresses: Mapping[Buffer, int]) -> HostArray:
    kinds = {kind: number for number, kind in enumerate(_kinds(launch.members))}
    rows, arguments, first_block = [], bytearray(), 0
    for member in launch.members:
        start = _ROW * len(launch.members) + len(arguments) // 8
        rows.append((first_block, *member.grid, kinds[member.function], start))
        first_block += member.grid[0] * member.grid[1]
        for value in member.arguments(addresses):
            arguments += value.tobytes() + bytes(-value.nbytes % 8)
    return np.concatenate([np.ravel(rows).astype(np.int64), np.frombuffer(arguments, np.int64)])
