"""The table that drives all op tests. A new op needs a row here, or the suite fails.

A row's function takes the library as `m`, which is amptutor or PyTorch, and then its inputs.
"""

from tests.ops.table import elementwise, errors, networks, numbers, ordering, reductions, shapes

ROWS = [
    *elementwise.ROWS,
    *reductions.ROWS,
    *shapes.ROWS,
    *numbers.ROWS,
    *ordering.ROWS,
    *networks.ROWS,
]
ERRORS = errors.ERRORS
