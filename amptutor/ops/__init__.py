"""Op records, by family. Importing a family registers its ops."""

from amptutor.ops import (
    activations,
    arithmetic,
    assembly,
    attention,
    casts,
    convolution,
    indexing,
    linear_algebra,
    logic,
    losses,
    normalization,
    pooling,
    random,
    reductions,
    resampling,
    sorting,
    views,
)
from amptutor.ops.registry import BUILT_IN, CUSTOM

__all__ = [
    "BUILT_IN",
    "CUSTOM",
    "activations",
    "arithmetic",
    "assembly",
    "attention",
    "casts",
    "convolution",
    "indexing",
    "linear_algebra",
    "logic",
    "losses",
    "normalization",
    "pooling",
    "random",
    "reductions",
    "resampling",
    "sorting",
    "views",
]
