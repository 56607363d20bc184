"""Products, convolution, pooling, the norms and attention."""

import math
from functools import partial

import numpy as np

from tests.ops.table.rows import call, frozen, given, master, normal, row, ties, uniform

IMAGES = normal(2, 4, 7, 6)
TRANSPOSED = "conv_transpose2d"
ATTENTION = "scaled_dot_product_attention"
# It rounds its weights before the second product, as flash attention does.
attention = partial(row, ATTENTION, rounds_once=False)
QUERY_KEY_VALUE = (normal(2, 3, 5, 8), normal(2, 3, 6, 8), normal(2, 3, 6, 4))


def _label(settings):
    return " ".join(f"{name}={value}" for name, value in settings.items()) or "plain"


def _conv2d(weight_shape, **settings):
    inputs = (IMAGES, normal(*weight_shape), normal(weight_shape[0]))
    return row("conv2d", f"{weight_shape} {_label(settings)}", call("conv2d", **settings), *inputs)


def _transposed(weight_shape, **settings):
    label = f"{weight_shape} {_label(settings)}"
    bias = normal(weight_shape[1] * settings.get("groups", 1))
    inputs = (normal(2, 4, 4, 3), normal(*weight_shape, scale=0.25), bias)
    return row(TRANSPOSED, label, call(TRANSPOSED, **settings), *inputs, rounds_once=False)


def _resized(shape, *, poisoned=None, **settings):
    label, function = f"{shape} {_label(settings)}", call("interpolate", **settings)

    def reference(m, x):  # PyTorch antialiases no half dtype on a CPU.
        return function(m, x.float() if x.itemsize == 2 else x).to(x.dtype)

    return row(
        "interpolate", label, function, normal(*shape), reference=reference, poisoned=poisoned
    )


def _pool(op, **settings):
    # Ties show which maximum gets the gradient.
    data = ties(2, 3, 7, 6) if "max" in op else normal(2, 3, 7, 6)
    return row(op, _label(settings), call(op, **settings), data, poisoned="all")


def _pool_edges(op, **settings):
    yield row(op, "unbatched", call(op, **settings), normal(3, 5, 4))
    yield row(op, "one channel", call(op, **settings), normal(1, 1, 4, 4))
    yield row(op, "empty batch", call(op, **settings), normal(0, 3, 5, 4))
    yield row(op, "all -inf", call(op, **settings), given(np.full((1, 1, 4, 4), -math.inf)))


def _maxout_reference(groups, axis):
    def reference(m, x):
        runs = x.unflatten(axis, (x.shape[axis] // groups, groups))
        return runs.max(dim=axis % 4 + 1).values

    return reference


def _maxout(label, data, groups, axis):
    function, reference = call("maxout", groups=groups, axis=axis), _maxout_reference(groups, axis)
    return row("maxout", label, function, data, reference=reference, poisoned="all")


def _with_parameters(name, *leading, **settings):
    return lambda m, x, *parameters: call(name, *leading, *parameters, **settings)(m, x)


def _training(**settings):
    return _with_parameters("batch_norm", None, None, training=True, **settings)


def _scale_and_shift(*shape):
    return master(uniform(*shape)), master(normal(*shape))


def _in_float32(function):
    """PyTorch's CPU kernels for these do not take a half input with float32 parameters."""
    return lambda m, x, *rest: function(m, x.to(rest[0].dtype), *rest).to(x.dtype)


def _allowed(*shape):
    return given(np.random.default_rng(0).random(shape) < 0.7)


ROWS = [
    *(
        row("matmul", f"{left} @ {right}", call("matmul"), normal(*left), normal(*right))
        for left, right in [
            ((5,), (5,)),
            ((5,), (5, 3)),
            ((4, 5), (5,)),
            ((2, 4, 5), (5,)),
            ((5,), (2, 5, 3)),
            ((2, 4, 5), (5, 3)),
            ((4, 5), (2, 5, 3)),
            ((2, 1, 4, 5), (3, 5, 2)),
            ((1, 1), (1, 1)),
            ((4, 1), (1, 3)),
            ((0, 5), (5, 3)),
            ((4, 0), (0, 3)),
            ((0, 4, 5), (5, 3)),
            ((33, 70), (70, 17)),
        ]
    ),
    row("matmul", "mm", call("mm"), normal(6, 5), normal(5, 3), poisoned="all"),
    row("matmul", "bmm", call("bmm"), normal(2, 4, 5), normal(2, 5, 3), poisoned="all"),
    row("matmul", "overflows in half", lambda m, x: x @ x, given([[300.0]])),
    row("linear", "bias", call("linear"), normal(6, 5), normal(3, 5), normal(3), poisoned="all"),
    row("linear", "no bias", call("linear"), normal(2, 4, 5), normal(3, 5)),
    row("linear", "vector", call("linear"), normal(5), normal(1, 5), normal(1)),
    row("linear", "empty", call("linear"), normal(0, 5), normal(3, 5), normal(3)),
    _conv2d((6, 4, 3, 3)),
    _conv2d((6, 4, 3, 3), padding=1, stride=2),
    _conv2d((3, 4, 2, 3), padding=(2, 0), stride=(3, 1), dilation=(2, 2)),
    _conv2d((5, 4, 1, 1), stride=2),
    _conv2d((5, 4, 7, 6), padding="valid"),
    _conv2d((6, 2, 3, 3), groups=2, padding=1),
    _conv2d((8, 1, 3, 3), groups=4, stride=[2]),
    _conv2d((2, 4, 3, 3), padding="same", dilation=2),
    _conv2d((2, 4, 2, 4), padding="same"),
    row(
        "conv2d", "no bias", call("conv2d"), normal(1, 1, 9, 9), normal(2, 1, 2, 2), poisoned="all"
    ),
    row("conv2d", "unbatched", call("conv2d"), normal(2, 5, 4), normal(3, 2, 2, 2), normal(3)),
    row("conv2d", "empty batch", call("conv2d"), normal(0, 2, 5, 4), normal(3, 2, 2, 2), normal(3)),
    row(
        "conv2d",
        "1-D",
        call("conv1d", stride=2, padding=1, groups=2),
        normal(2, 4, 9),
        normal(6, 2, 3),
        normal(6),
    ),
    row("conv2d", "1-D, unbatched", call("conv1d", padding="same"), normal(4, 9), normal(3, 4, 2)),
    _transposed((4, 3, 2, 2), stride=2),
    _transposed((4, 3, 3, 2), stride=(2, 3), padding=(1, 0), output_padding=(1, 2)),
    _transposed((4, 3, 3, 3), groups=2, stride=2, padding=3),
    _transposed((4, 2, 2, 3), dilation=3, stride=(1, 2), output_padding=2),
    row(
        TRANSPOSED,
        "unbatched",
        call(TRANSPOSED),
        normal(2, 3, 4),
        normal(2, 3, 2, 2),
        poisoned="all",
    ),
    row(TRANSPOSED, "empty batch", call(TRANSPOSED), normal(0, 2, 3, 4), normal(2, 3, 2, 2)),
    row(
        TRANSPOSED,
        "1-D",
        call("conv_transpose1d", stride=3, padding=1, output_padding=2),
        normal(2, 4, 5),
        normal(4, 3, 4),
    ),
    _resized((2, 3, 4, 5), scale_factor=2, poisoned="all"),
    _resized((1, 2, 7, 6), size=(3, 11)),
    _resized((1, 2, 7), scale_factor=1.7, mode="nearest-exact"),
    _resized((1, 1, 3, 2, 4), size=5),
    _resized((1, 1, 4, 11), scale_factor=2.2),
    _resized((1, 1, 8, 11), scale_factor=1.1, mode="nearest-exact"),
    _resized((1, 1, 8, 11), scale_factor=1.1, mode="bilinear"),
    _resized((0, 2, 3, 3), size=4, mode="bilinear"),
    _resized((2, 2, 7), scale_factor=1.5, mode="linear", poisoned="all"),
    _resized((2, 2, 7), size=1, mode="linear", align_corners=True),
    _resized((2, 3, 4, 5), size=(7, 3), mode="bilinear"),
    _resized((1, 2, 1, 5), size=(3, 5), mode="bilinear", align_corners=True),
    _resized((1, 2, 7, 5), scale_factor=(0.6, 1.5), mode="bilinear", recompute_scale_factor=True),
    _resized((1, 2, 9, 4), size=(4, 6), mode="bilinear", antialias=True),
    _resized((1, 2, 4, 5), scale_factor=(2.3, 0.7), mode="bicubic"),
    _resized((1, 2, 4, 5), size=7, mode="bicubic", align_corners=True),
    _resized((1, 2, 9, 4), size=(4, 6), mode="bicubic", antialias=True),
    _resized((1, 2, 3, 2, 4), scale_factor=1.5, mode="trilinear"),
    row("adaptive_avg_pool2d", "interpolate", call("interpolate", 3, mode="area"), normal(2, 2, 7)),
    _pool("max_pool2d", kernel_size=2),
    _pool("max_pool2d", kernel_size=3, stride=2, padding=1),
    _pool("max_pool2d", kernel_size=(3, 2), stride=1),
    _pool("max_pool2d", kernel_size=2, stride=3),
    _pool("max_pool2d", kernel_size=3, stride=2, dilation=2, padding=1),
    _pool("max_pool2d", kernel_size=3, stride=(3, 2), dilation=(2, 1), ceil_mode=True),
    _pool("max_pool2d", kernel_size=2, padding=1, ceil_mode=True),
    _pool("max_pool2d", kernel_size=1),
    *_pool_edges("max_pool2d", kernel_size=3, stride=2, padding=1),
    _pool("avg_pool2d", kernel_size=2),
    _pool("avg_pool2d", kernel_size=3, stride=1, padding=1),
    _pool("avg_pool2d", kernel_size=3, stride=2, padding=1, count_include_pad=False),
    _pool("avg_pool2d", kernel_size=(2, 4), ceil_mode=True),
    _pool("avg_pool2d", kernel_size=3, stride=2, padding=1, ceil_mode=True),
    _pool("avg_pool2d", kernel_size=4, padding=1, ceil_mode=True, count_include_pad=False),
    _pool("avg_pool2d", kernel_size=2, divisor_override=3),
    *_pool_edges("avg_pool2d", kernel_size=2),
    *(
        case
        for op in ("adaptive_max_pool2d", "adaptive_avg_pool2d")
        for case in (
            *(_pool(op, output_size=size) for size in (1, (None, 3), (3, 4), (9, 2))),
            *_pool_edges(op, output_size=3),
        )
    ),
    _maxout("NCHW", ties(2, 6, 3, 2), groups=2, axis=1),
    _maxout("NHWC", ties(2, 3, 2, 6), groups=3, axis=3),
    _maxout("whole channel", normal(2, 3, 2, 4), groups=4, axis=-1),
    _maxout("empty batch", normal(0, 4, 2, 2), groups=2, axis=1),
    _maxout("all -inf", given(np.full((1, 4, 1, 1), -math.inf)), groups=2, axis=1),
    row("batch_norm", "images", _training(), IMAGES, *_scale_and_shift(4)),
    row("batch_norm", "vectors", _training(), normal(5, 9), *_scale_and_shift(9), poisoned="all"),
    row("batch_norm", "no parameters", _training(eps=0.1), normal(3, 4, 5)),
    row("batch_norm", "half parameters", _training(), normal(1, 4, 5), uniform(4), normal(4)),
    row("batch_norm", "squares beyond half", _training(), normal(9, 2, scale=3000)),
    row(
        "batch_norm",
        "running statistics",
        call("batch_norm"),
        IMAGES,
        frozen(master(normal(4))),
        frozen(master(uniform(4))),
        *_scale_and_shift(4),
        poisoned="all",
    ),
    row(
        "layer_norm",
        "last",
        _with_parameters("layer_norm", (6,)),
        normal(3, 3, 6),
        *_scale_and_shift(6),
        poisoned="all",
    ),
    row("layer_norm", "two", _with_parameters("layer_norm", [7, 6]), IMAGES, uniform(7, 6)),
    row("layer_norm", "everything", call("layer_norm", (5,), eps=0.1), normal(5)),
    row("layer_norm", "squares beyond half", call("layer_norm", (4,)), normal(2, 4, scale=3000)),
    row("layer_norm", "empty", _with_parameters("layer_norm", (3,)), normal(0, 3), uniform(3)),
    row(
        "rms_norm",
        "last",
        _with_parameters("rms_norm", (6,), eps=1e-6),
        normal(3, 3, 6),
        master(uniform(6)),
        reference=_in_float32(_with_parameters("rms_norm", (6,), eps=1e-6)),
        poisoned="all",
    ),
    row("rms_norm", "default eps", call("rms_norm", (2, 3)), normal(4, 2, 3, scale=3e-4)),
    row("rms_norm", "squares beyond half", call("rms_norm", (2,)), given([300.0, -400.0])),
    row("group_norm", "images", _with_parameters("group_norm", 2), IMAGES, *_scale_and_shift(4)),
    row("group_norm", "vectors", call("group_norm", 3, eps=0.1), normal(4, 9), poisoned="all"),
    row(
        "group_norm",
        "each channel",
        _with_parameters("group_norm", 4),
        IMAGES,
        uniform(4),
        normal(4),
    ),
    row("group_norm", "one group", call("group_norm", 1), normal(1, 4, 3)),
    attention("plain", call(ATTENTION), *QUERY_KEY_VALUE),
    attention("causal, scaled", call(ATTENTION, is_causal=True, scale=0.5), *QUERY_KEY_VALUE),
    attention("boolean mask", call(ATTENTION), *QUERY_KEY_VALUE, _allowed(2, 1, 5, 6)),
    attention("learned bias", call(ATTENTION), *QUERY_KEY_VALUE, normal(3, 5, 6)),
    attention("float32 mask", call(ATTENTION), *QUERY_KEY_VALUE, master(normal(1, 6))),
    attention(
        "a query that sees nothing",
        call(ATTENTION),
        *(normal(2, 4), normal(3, 4), normal(3, 4)),
        given([[False] * 3, [True, False, True]]),
    ),
    attention("shared keys", call(ATTENTION), normal(2, 3, 5, 8), normal(2, 1, 6, 8), normal(6, 4)),
    attention("shared queries", call(ATTENTION), normal(5, 8), normal(6, 8), normal(3, 6, 4)),
    attention("one key", call(ATTENTION), normal(2, 1, 8), normal(2, 1, 8), normal(2, 1, 4)),
    attention("empty batch", call(ATTENTION), normal(0, 5, 8), normal(0, 6, 8), normal(0, 6, 4)),
    attention(
        "poison", call(ATTENTION), normal(9, 4), normal(3, 4), normal(3, 2), poisoned="values"
    ),
    attention(
        "grouped queries",
        call(ATTENTION, enable_gqa=True),
        *(normal(1, 4, 5, 8), normal(1, 2, 6, 8), normal(1, 2, 6, 4)),
    ),
    attention(
        "scores beyond half",
        call(ATTENTION),
        *(frozen(given(np.full((2, 64), 40.0))),) * 2,
        normal(2, 3),
    ),
    attention("drops everything", call(ATTENTION, dropout_p=1.0), *QUERY_KEY_VALUE),
]
