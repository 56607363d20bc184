"""Reading IDX, the file format of MNIST and its relatives.

A file is two zero bytes, a type code, the number of axes, each axis's length as a big-endian
32-bit integer, and then the elements in row-major order.
"""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_UNSIGNED_BYTES = 0x08
_GZIP_MAGIC = b"\x1f\x8b"


def read_idx(path: Path, *, rank: int) -> NDArray[np.uint8]:
    """The bytes of an IDX file with `rank` axes, gzipped or not."""
    content = path.read_bytes()
    # Browsers unpack downloads and keep the name, so the name says nothing about the content.
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}). Get a fresh copy.") from error

    start = 4 + 4 * rank
    if len(content) < start or content[:4] != bytes([0, 0, _UNSIGNED_BYTES, rank]):
        raise ValueError(
            f"{path} is not an IDX file of unsigned bytes with rank {rank}: it starts with "
            f"{content[:start]!r}. Check that it is the file that its name says."
        )
    shape = tuple(int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4))
    if len(content) - start != math.prod(shape):
        raise ValueError(
            f"{path} is damaged: shape {shape} takes {math.prod(shape):,} bytes, but it has "
            f"{len(content) - start:,}. Get a fresh copy."
        )
    return np.frombuffer(content, dtype=np.uint8, offset=start).reshape(shape)
