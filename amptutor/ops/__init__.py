"""Op records, by family. Importing a family registers its ops."""

from amptutor.ops import (
    activations,
    arithmetic,
    casts,
    linear_algebra,
    logic,
    losses,
    random,
    reductions,
    views,
)
from amptutor.ops.registry import BUILT_IN, CUSTOM

__all__ = [
    "BUILT_IN",
    "CUSTOM",
    "activations",
    "arithmetic",
    "casts",
    "linear_algebra",
    "logic",
    "losses",
    "random",
    "reductions",
    "views",
]
