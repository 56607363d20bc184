"""Bad calls, and what their messages must say. These run on amptutor only."""

from functools import partial

import numpy as np

from amptutor import GraphError
from tests.ops.table.rows import call, error, given, integers, mask, normal, uniform

MATRIX, IMAGES = normal(3, 4), normal(2, 4, 5, 5)
ATTENTION = "scaled_dot_product_attention"


def _bad(kind, op, text, *inputs, function=None, **settings):
    return error(op, kind, text, function or call(op, **settings), *inputs)


value, typed, indexed = (partial(_bad, kind) for kind in (ValueError, TypeError, IndexError))


def _at(key):
    return lambda m, x: x[key]


def _along(name, dim):
    return lambda m, x, index: getattr(m, name)(x, dim=dim, index=index)


def _adding(name):
    return lambda m, x, index, terms: getattr(m, name)(x, 0, index, terms)


def _joining(name, dim=0):
    return lambda m, *parts: getattr(m, name)(parts, dim=dim)


ERRORS = [
    value("add", "do not broadcast", MATRIX, normal(3)),
    typed("add", "expected a tensor", MATRIX, function=lambda m, x: x + "1"),
    typed("sub", "booleans have no sign", mask(3), mask(3)),
    value("pow", "no negative integer power", integers(3), exponent=-1),
    value("floor_divide", "division by zero", integers(3), other=0),
    value("floor_divide", "division by zero", integers(2), given([1, 0])),
    value("remainder", "division by zero", integers(3), other=False),
    value("remainder", "division by zero", given([1, 0]), function=lambda m, x: 7 % x),
    value("clamp", "give min, max or both", MATRIX),
    typed("where", "mask must be boolean", MATRIX, MATRIX, MATRIX),
    typed("masked_fill", "mask must be boolean", MATRIX, integers(3, 4), value=0),
    typed("logical_and", "boolean tensors only", MATRIX, function=lambda m, x: x & x),
    value("gelu", "approximate must be one of", MATRIX, approximate="sigmoid"),
    value("dropout", "at most 1", MATRIX, p=1.5),
    value("sum", "dim must be from -2 to 1", MATRIX, dim=2),
    value("sum", "each dimension once", MATRIX, dim=(1, -1)),
    typed("sum", "dim must be an integer", MATRIX, dim=1.0),
    typed("mean", "Convert with .float()", integers(3)),
    value("max", "empty dimension", normal(0, 3), dim=0),
    value("argmax", "empty dimension", normal(0)),
    typed("argmax", "dim must be an integer", MATRIX, dim=(0, 1)),
    value("norm", "p must be", MATRIX, p="nuc"),
    typed("softmax", "dim must be an integer", MATRIX, dim=None),
    value("matmul", "inner sizes must match", MATRIX, MATRIX),
    value("matmul", "at least one dimension", MATRIX, normal()),
    # A graph finds this one after tracing, once AMP has had its say.
    error(
        "matmul",
        (TypeError, GraphError),
        "in one dtype",
        lambda m, x: x.half() @ x.T.double(),
        MATRIX,
    ),
    value("linear", "expected 3 features", MATRIX, normal(2, 3)),
    value("reshape", "12 elements do not fill", MATRIX, shape=(5, -1)),
    value("permute", "each of the 2 dimensions once", MATRIX, dims=(0, 0)),
    value("expand", "do not broadcast", MATRIX, function=lambda m, x: x.expand(3, 5)),
    value("expand", "a count of 0 or more", MATRIX, function=lambda m, x: x.repeat(2)),
    indexed("slice", "out of range for a size of 3", MATRIX, function=_at(3)),
    indexed("slice", "Too many indices", MATRIX, function=_at((0, 0, 0))),
    value("slice", "Use flip", MATRIX, function=_at(np.s_[::-1])),
    typed("slice", "An index must be", MATRIX, function=_at(1.5)),
    typed("slice", "depend on values", MATRIX, function=lambda m, x: x[x > 0]),
    typed("slice", "boolean mask cannot be an index", MATRIX, function=_at([True, False, True])),
    value("slice", "do not fit", MATRIX, function=call("narrow", dim=0, start=2, length=2)),
    value("slice", "must add up", MATRIX, function=call("split", [1, 1])),
    value("slice", "chunks must be at least 1", MATRIX, function=call("chunk", chunks=0)),
    value(
        "index_select",
        "from -3 to 2 for a dimension of size 3, but got -4",
        MATRIX,
        function=_at([0, -4]),
    ),
    value("index_select", "but got -1", MATRIX, given([-1]), function=_along("index_select", 0)),
    value(
        "index_select",
        "a vector of indices",
        MATRIX,
        integers(1, 2),
        function=_along("index_select", 1),
    ),
    value("index_select", "nothing to pick", normal(0, 2), function=_at([0])),
    typed("index_select", "indices must be integers", MATRIX, function=_at([0.5])),
    value("gather", "but got 1000000000", MATRIX, given([[10**9]]), function=_along("gather", 1)),
    value("gather", "as many dimensions", MATRIX, integers(3), function=_along("gather", 1)),
    value("embedding", "0 to 2 for num_embeddings=3, but got 3", given([0, 3]), MATRIX),
    typed("embedding", "indices must be integers", normal(2), MATRIX),
    value("embedding", "padding_idx must be from -3 to 2", given([0]), MATRIX, padding_idx=3),
    value("one_hot", "but got 4", given([4]), num_classes=4),
    value("one_hot", "num_classes must be at least 1", given([0]), num_classes=-1),
    value("cat", "equal in every dimension but 0", MATRIX, normal(3, 5), function=_joining("cat")),
    value("cat", "Use stack", normal(), normal(), function=_joining("cat")),
    value("cat", "the list is empty", MATRIX, function=lambda m, x: m.cat([])),
    typed("cat", "takes a list of tensors", MATRIX, MATRIX),
    value("stack", "use cat", MATRIX, normal(2, 4), function=_joining("stack")),
    value("pad", "pairs (before, after)", MATRIX, pad=(1, 1, 1)),
    value("pad", "crops more than there is", MATRIX, pad=(-3, -2)),
    value("pad", "does not fit a dimension of size 4", MATRIX, pad=(4, 0), mode="reflect"),
    value("pad", "(-3, 2) does not fit", MATRIX, pad=(-3, 2), mode="circular"),
    value("pad", "mode must be one of", MATRIX, pad=(1, 0), mode="zeros"),
    value("pad", "mode='constant' only", MATRIX, pad=(1, 0), mode="reflect", value=1),
    value("tril", "expected a matrix", normal(3)),
    value("conv2d", "expected 3 input channels", IMAGES, normal(2, 3, 3, 3)),
    value("conv2d", "(batch, channels, height, width)", MATRIX, normal(2, 3, 3, 3)),
    value("conv2d", "does not fit into an image", IMAGES, normal(2, 4, 3, 3), dilation=3),
    value("conv2d", "must divide out_channels", IMAGES, normal(3, 2, 3, 3), groups=2),
    value("conv2d", "the bias must have shape (2,)", IMAGES, normal(2, 4, 3, 3), normal(3)),
    value("conv2d", "stride must be at least 1", IMAGES, normal(2, 4, 3, 3), stride=0),
    value("conv2d", "needs a stride of 1", IMAGES, normal(2, 4, 3, 3), stride=2, padding="same"),
    value(
        "conv2d",
        "signals of shape (batch, 3, length)",
        normal(2, 5, 3),
        normal(2, 3, 3),
        function=call("conv1d"),
    ),
    value("conv_transpose2d", "expected 2 input channels", IMAGES, normal(2, 4, 3, 3)),
    value(
        "conv_transpose2d", "smaller than the stride", IMAGES, normal(4, 2, 3, 3), output_padding=1
    ),
    value("conv_transpose2d", "crops the whole result", IMAGES, normal(4, 2, 3, 3), padding=4),
    value("conv_transpose2d", "must have shape (2,)", IMAGES, normal(4, 2, 3, 3), normal(4)),
    value("interpolate", "either size or scale_factor", IMAGES),
    value("interpolate", "and then 1 more sizes", IMAGES, size=3, mode="linear"),
    value("interpolate", "size needs one number, or 2", IMAGES, size=(2, 4, 3, 3)),
    value("interpolate", "must be at least 1, but got 0", IMAGES, scale_factor=0.1),
    value("interpolate", "no corners to align", IMAGES, size=3, align_corners=True),
    value("topk", "k must be at most 4", MATRIX, k=5),
    value("sort", "dim must be from -2 to 1", MATRIX, dim=2),
    value(
        "scatter_add", "but got 3", MATRIX, given([[3]]), MATRIX, function=_adding("scatter_add")
    ),
    value(
        "scatter_add", "no smaller", MATRIX, integers(4, 4), MATRIX, function=_adding("scatter_add")
    ),
    typed(
        "scatter_add",
        "both be floating",
        integers(4),
        integers(4),
        normal(4),
        function=_adding("scatter_add"),
    ),
    value(
        "index_add", "but got -1", MATRIX, given([0, -1, 1]), MATRIX, function=_adding("index_add")
    ),
    value(
        "index_add",
        "source of shape (1, 4)",
        MATRIX,
        given([0]),
        MATRIX,
        function=_adding("index_add"),
    ),
    typed("round", "integers cannot be rounded", integers(3), decimals=-1),
    value("max_pool2d", "does not fit into an image", IMAGES, kernel_size=6),
    value("max_pool2d", "at most half", IMAGES, kernel_size=2, padding=2),
    value("avg_pool2d", "or (height, width)", IMAGES, kernel_size=(2, 2, 2)),
    value("adaptive_avg_pool2d", "output_size must be at least 1", IMAGES, output_size=0),
    value("adaptive_max_pool2d", "expected images", MATRIX, output_size=1),
    value("maxout", "must divide their number, 4, but got 3", IMAGES, groups=3),
    value("maxout", "groups must be at least 2", IMAGES, groups=1),
    value("maxout", "groups must be an integer", IMAGES, groups=2.0),
    value("maxout", "axis must be 1 for NCHW", IMAGES, groups=2, axis=2),
    value("maxout", "expected 4 dimensions", MATRIX, groups=2),
    value(
        "batch_norm",
        "call model.eval()",
        normal(1, 4),
        function=call("batch_norm", None, None, training=True),
    ),
    value(
        "batch_norm", "needs running statistics", MATRIX, function=call("batch_norm", None, None)
    ),
    value("batch_norm", "running_mean of shape (4,)", MATRIX, normal(3), uniform(3)),
    typed("batch_norm", "must be a buffer", MATRIX, normal(4), uniform(4), training=True),
    value("layer_norm", "must end in normalized_shape (3,)", MATRIX, normalized_shape=3),
    value("rms_norm", "eps must be a finite number", MATRIX, normalized_shape=4, eps=-1),
    value("group_norm", "must divide the 4 channels", IMAGES, num_groups=3),
    value(ATTENTION, "expected query", MATRIX, normal(3, 5), MATRIX),
    value(ATTENTION, "not broadcast", MATRIX, MATRIX, MATRIX, mask(3, 4)),
    typed(ATTENTION, "attn_mask must be boolean", MATRIX, MATRIX, MATRIX, integers(3, 3)),
    value("cross_entropy", "from 0 to 3 for 4 classes, but got 4", MATRIX, given([0, 4, 1])),
    value("cross_entropy", "need labels of shape (3,)", MATRIX, integers(1, 3)),
    typed("cross_entropy", "one-hot, make labels of it with argmax(1)", MATRIX, mask(3, 4)),
    typed("cross_entropy", "if they are floats", MATRIX, integers(3, 4, high=2)),
    typed("nll_loss", "one-hot", MATRIX, MATRIX),
    value("cross_entropy", "have no classes", normal(2, 0), normal(2, 0), reduction="sum"),
    value("nll_loss", "have no classes", normal(2, 0), integers(2)),
    value("kl_div", "Make them equal", normal(3, 1), normal(3), reduction="sum"),
    value("kl_div", "'batchmean', but got 'max'", MATRIX, MATRIX, reduction="max"),
    value("cross_entropy", "the batch is empty", normal(0, 4), integers(0)),
    typed("cross_entropy", "labels must be integers", MATRIX, normal(3)),
    typed("cross_entropy", "scores and labels swapped", integers(3), MATRIX),
    value("nll_loss", "but got -1", MATRIX, given([0, -1, 1])),
    value("mse_loss", "Make them equal", normal(3, 1), normal(3)),
    value("l1_loss", "reduction must be one of", MATRIX, MATRIX, reduction="max"),
    value("smooth_l1_loss", "beta must be", MATRIX, MATRIX, beta=-1),
    value("binary_cross_entropy", "but got 1.5", given([0.5, 1.5]), given([0.0, 1.0])),
    value("binary_cross_entropy_with_logits", "not broadcast", MATRIX, MATRIX, normal(3)),
]
