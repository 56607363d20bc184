"""Views, lookups, joining and padding. They only copy, so poison must arrive untouched."""

import math
from functools import partial

import numpy as np

from tests.ops.table import rows
from tests.ops.table.rows import call, given, integers, mask, master, normal

row = partial(rows.row, poisoned="all")
CUBE = normal(3, 4, 5)


def _indexed(op, label, key):
    return row(op, label, lambda m, x: x[key], CUBE)


def _joined(name, dim):
    return lambda m, *parts: getattr(m, name)(parts, dim=dim)


def _along(name, dim):
    return lambda m, x, index: getattr(m, name)(x, dim=dim, index=index)


ROWS = [
    row("reshape", "inferred", call("reshape", (-1, 6)), CUBE),
    row("reshape", "view", lambda m, x: x.view(12, 5), CUBE),
    row("reshape", "to 0-dim", call("reshape", ()), normal(1, 1)),
    row("reshape", "empty", call("reshape", (3, 0, 2)), normal(0, 6)),
    row("reshape", "integers", call("reshape", (6,)), integers(2, 3)),
    row("reshape", "of a transpose", lambda m, x: x.transpose(0, 2).reshape(10, 6), CUBE),
    row("reshape", "as another", lambda m, x, y: x.reshape_as(y), CUBE, normal(60)),
    row("flatten", "all", call("flatten"), CUBE),
    row("flatten", "some", call("flatten", start_dim=0, end_dim=-2), CUBE),
    row("flatten", "0-dim", call("flatten"), normal()),
    row("squeeze", "all", call("squeeze"), normal(1, 3, 1)),
    row("squeeze", "some", call("squeeze", dim=(1, 2)), normal(1, 3, 1)),
    row("squeeze", "0-dim", call("squeeze", dim=0), normal()),
    row("unsqueeze", "last", call("unsqueeze", dim=-1), CUBE),
    row("unsqueeze", "0-dim", call("unsqueeze", dim=0), normal()),
    row("transpose", "outer", call("transpose", dim0=0, dim1=-1), CUBE),
    row("transpose", "T", lambda m, x: x.T, normal(3, 4)),
    row("transpose", "vector", call("t"), normal(3)),
    row("transpose", "0-dim", call("t"), normal()),
    row("permute", "cycle", call("permute", dims=(2, 0, -2)), CUBE),
    row("permute", "booleans", lambda m, x: x.permute(1, 0), mask(3, 4)),
    row("expand", "inner and leading", lambda m, x: x.expand(2, -1, 4), normal(3, 1)),
    row("expand", "0-dim", lambda m, x: x.expand(3), normal()),
    row("expand", "to empty", lambda m, x: x.expand(0, 3), normal(1, 3)),
    row("expand", "repeat", lambda m, x: x.repeat(2, 1, 3), normal(3, 4)),
    row("expand", "repeat_interleave", call("repeat_interleave", repeats=2, dim=1), CUBE),
    row("expand", "repeat_interleave, flat", call("repeat_interleave", repeats=3), normal(2, 2)),
    _indexed("slice", "steps", np.s_[1:, ::2, -4:-1]),
    _indexed("slice", "integers, None, ellipsis", np.s_[-1, None, ..., 2]),
    _indexed("slice", "one element", np.s_[1, 2, np.int32(3)]),
    _indexed("slice", "empty", np.s_[:, 9:]),
    row("slice", "narrow", call("narrow", dim=-1, start=-3, length=2), CUBE),
    row("slice", "split", call("split", 2, dim=2), CUBE),
    row("slice", "split into sizes", call("split", [1, 0, 3], dim=1), CUBE),
    row("slice", "chunk", call("chunk", chunks=4, dim=-1), CUBE),
    row("slice", "chunk, empty", call("chunk", chunks=2), normal(0, 3)),
    row("slice", "unbind", call("unbind", dim=1), CUBE),
    row("index_select", "repeats", _along("index_select", 1), CUBE, integers(9)),
    row("index_select", "int32", _along("index_select", -1), CUBE, integers(2, dtype="int32")),
    row("index_select", "0-dim index", _along("index_select", 0), CUBE, given(2)),
    row("index_select", "empty index", _along("index_select", 0), CUBE, integers(0)),
    row("index_select", "of integers", _along("index_select", 0), integers(4, 2), integers(3)),
    row("index_select", "negative", lambda m, x, i: x[:, i], CUBE, integers(2, 3, low=-4)),
    row("index_select", "0-dim in brackets", lambda m, x, i: x[i], CUBE, given(-1)),
    row("index_select", "one per row", lambda m, x, i: x[m.arange(3), i], CUBE, integers(3)),
    row(
        "index_select",
        "apart",
        lambda m, x, i, j: x[i, 1:, j],
        CUBE,
        integers(2, 1, high=3),
        integers(4),
    ),
    row("index_select", "flip", call("flip", dims=[0, -1]), CUBE),
    _indexed("index_select", "list", [2, 0, -1]),
    _indexed("index_select", "empty list", np.s_[:, []]),
    _indexed("index_select", "array", np.s_[..., np.array([[0, 4], [4, 1]])]),
    _indexed("index_select", "after an integer", np.s_[1, :, [0, 3]]),
    _indexed("index_select", "after None", np.s_[None, 1:, [0, 3], [1, 1]]),
    row("gather", "middle", _along("gather", 1), CUBE, integers(3, 7, 5)),
    row("gather", "smaller index", _along("gather", -1), CUBE, integers(2, 3, 2)),
    row("gather", "one per row", _along("gather", 1), normal(6, 4), integers(6, 1)),
    row("gather", "empty index", _along("gather", 0), normal(4, 2), integers(0, 2)),
    row("gather", "0-dim", _along("gather", 0), normal(), given(0)),
    row("gather", "of booleans", _along("gather", 0), mask(4, 2), integers(3, 2)),
    row(
        "embedding",
        "batch",
        lambda m, w, i: call("embedding")(m, i, w),
        normal(4, 5),
        integers(3, 6),
    ),
    row("embedding", "padding_idx", call("embedding", padding_idx=-2), integers(17), normal(4, 5)),
    row("embedding", "0-dim", call("embedding"), integers(dtype="int32"), normal(4, 5)),
    row("embedding", "empty", call("embedding"), integers(0, 2), normal(4, 5)),
    row("embedding", "sums in float32", call("embedding"), integers(1500, high=1), normal(1, 2)),
    row("one_hot", "matrix", call("one_hot", num_classes=5), integers(3, 2)),
    row("one_hot", "one class", call("one_hot", num_classes=1), given(0)),
    row("one_hot", "empty", call("one_hot", num_classes=3), integers(0)),
    row("cat", "middle", _joined("cat", 1), CUBE, normal(3, 1, 5), normal(3, 2, 5)),
    row("cat", "last, one empty", _joined("cat", -1), CUBE, normal(3, 4, 0), CUBE),
    row("cat", "one", _joined("cat", 0), CUBE),
    row("cat", "with itself", lambda m, x: m.cat([x, x]), CUBE),
    row("cat", "with shape (0,)", _joined("cat", 1), CUBE, rows.frozen(normal(0))),
    row("cat", "half and float32", _joined("cat", 0), normal(3), master(normal(2))),
    row("cat", "floats and integers", _joined("cat", 0), normal(3), integers(2)),
    row("cat", "booleans and integers", _joined("cat", 0), mask(3), integers(2, dtype="int32")),
    row("stack", "last", _joined("stack", -1), CUBE, CUBE, CUBE),
    row("stack", "middle", _joined("stack", 1), CUBE, CUBE),
    row("stack", "0-dim", _joined("stack", 0), normal(), normal()),
    row("stack", "empty", _joined("stack", 0), normal(0, 2), normal(0, 2)),
    row("pad", "zeros", call("pad", pad=(1, 2, 0, 3)), CUBE),
    row("pad", "value", call("pad", pad=[2, 0], value=-math.inf), CUBE),
    row("pad", "crops", call("pad", pad=(-1, 2, 1, -2, -1, -1), value=0.1), CUBE),
    row("pad", "nothing", call("pad", pad=(0, 0)), CUBE),
    row("pad", "empty", call("pad", pad=(1, 1), value=2), normal(2, 0)),
    row("pad", "integers", call("pad", pad=(1, 1), value=7), integers(3)),
    *(
        row("pad", mode, call("pad", pad=(2, 3, 1, 0), mode=mode), normal(2, 2, 3, 4))
        for mode in ("reflect", "replicate", "circular")
    ),
    row(
        "pad",
        "circular, cropped",
        call("pad", pad=(-1, 2, 2, -1), mode="circular"),
        normal(1, 2, 3, 4),
    ),
    row("pad", "reflect, cropped", call("pad", pad=(-3, 3), mode="reflect"), CUBE),
    row("pad", "replicate, cropped", call("pad", pad=(3, -2), mode="replicate"), CUBE),
    *(
        case
        for op in ("tril", "triu")
        for case in (
            row(op, "batch", call(op), CUBE),
            row(op, "above", call(op, diagonal=1), normal(5, 3)),
            row(op, "below", call(op, diagonal=-2), normal(3, 5)),
            row(op, "one row", call(op), normal(1, 3)),
            row(op, "booleans", call(op), mask(4, 4)),
        )
    ),
]
