"""`amptutor doctor --full`: all that a GPU must get right before the lessons can be trusted on it.

It runs from a checkout with only NumPy, ml_dtypes and CuPy. PyTorch adds checks if it is there.
"""

from collections.abc import Iterator
from functools import partial

from amptutor.acceptance import exchange, matmuls, steps, timing
from amptutor.backends.base import Backend
from amptutor.doctor import Check


def checks(backend: Backend) -> Iterator[Check]:
    for case in matmuls.variants():
        yield case.name, partial(case.difference, backend)
    for part in (steps, exchange, timing):
        yield from part.checks(backend.device)
