"""Streams that bring a matmul's next operands into the cache, while its tiles are multiplied.

Packing reads in bursts, so without them the multipliers would wait for memory, and memory for them.
"""

from amptutor.backends.numba.jobs import (
    ArgumentTable,
    Subroutine,
)
from amptutor.backends.numba.matrices import IndexedMatrices
from amptutor.backends.numba.storage import itemsize

_AIM = """\
step = quotient(count * pitch + turns - 1, turns)
is_wanted = position < length and step <= 64
offset = matrix * matrix_step + integer(lines + 8 * position) if is_wanted else 0
set_integer(stream, start + offset)
set_integer(stream + 8, step if is_wanted else 0)
"""


def aimer(matrices: IndexedMatrices) -> Subroutine:
    """Sets a stream to pass over `count` lines from `position` on, in so many `turns`."""
    lines, size = matrices.first, itemsize(matrices.start.buffer)
    pitch = max(int(lines[-1] - lines[0]) // max(len(lines) - 1, 1), 0) if len(lines) else 0
    # Of a window's rows, only the last is new.
    lead = max(int(matrices.second.max(initial=0)) + 1 - pitch, 0)
    table = ArgumentTable()
    table.add("start", matrices.start._replace(offset=matrices.start.offset + lead))
    table.add("matrix_step", matrices.step * size)
    table.add("lines", lines * size)
    table.add("length", len(lines))
    table.add("pitch", pitch * size)
    return table.subroutine("matrix, position, count, turns, stream", _AIM.splitlines(), width=1)
