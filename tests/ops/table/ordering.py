"""Sorting, and sums into the places that indices name."""

import math

import numpy as np

from tests.ops.table.rows import call, given, integers, mask, normal, row, ties

# Exact in every dtype, and with no ties, among which PyTorch's topk chooses as it likes.
DISTINCT = given(np.random.default_rng(0).permutation(111).reshape(3, 37) / 8 - 5)
SPECIAL = given([1.0, math.nan, -math.inf, 0.0, math.inf, math.nan, -0.0, -2.0])


def _sort(label, data, **settings):
    return row("sort", label, call("sort", stable=True, **settings), data)


def _adding(name, dim, **settings):
    return lambda m, x, index, terms: getattr(m, name)(x, dim, index, terms, **settings)


def _scatter_add(label, dim, *inputs, **options):
    return row("scatter_add", label, _adding("scatter_add", dim), *inputs, **options)


def _index_add(label, dim, *inputs, alpha=1, **options):
    return row("index_add", label, _adding("index_add", dim, alpha=alpha), *inputs, **options)


ROWS = [
    _sort("last", normal(3, 13)),
    _sort("ties, descending", ties(2, 6, 3), dim=1, descending=True),
    _sort("special", SPECIAL),
    _sort("special, descending", SPECIAL, descending=True),
    _sort("integers", given([2**53 + 1, 2**53, -(2**63), 7])),
    _sort("booleans", mask(7), descending=True),
    _sort("one element", normal(3, 1)),
    _sort("0-dim", normal()),
    _sort("empty", normal(2, 0)),
    row("argsort", "first", call("argsort", dim=0, stable=True), ties(5, 2)),
    row("topk", "largest", call("topk", 5), DISTINCT),
    row("topk", "smallest", call("topk", 2, dim=0, largest=False), DISTINCT),
    row("topk", "one", call("topk", 1), given([1.0, math.inf, math.nan, 3.0, 2.0])),
    row("topk", "none", call("topk", 0), DISTINCT),
    _scatter_add("rows", 0, normal(4, 3), integers(9, 3), normal(9, 3), poisoned="all"),
    _scatter_add("fewer rows", -1, normal(3, 4), integers(2, 6), normal(2, 6)),
    _scatter_add("counts", 0, integers(4, dtype="int32"), integers(9), integers(11, dtype="int32")),
    _scatter_add("booleans", 0, mask(4), integers(3), mask(3)),
    _scatter_add("0-dim", 0, normal(), given(0), normal()),
    _scatter_add("empty index", 0, normal(4), integers(0), normal(0)),
    _scatter_add("sums in float32", 0, normal(1), integers(1500, high=1), normal(1500)),
    _index_add("rows", 0, normal(4, 3), integers(9), normal(9, 3), poisoned="all"),
    _index_add(
        "scaled", -2, normal(2, 4, 3), integers(5, dtype="int32"), normal(2, 5, 3), alpha=-0.5
    ),
    _index_add("integers", 0, integers(4), integers(9), integers(9), alpha=3),
    _index_add("0-dim index", 1, normal(2, 4), given(2), normal(2, 1)),
    _index_add("empty index", 0, normal(4, 2), integers(0), normal(0, 2)),
]
