"""The arguments of the preset policies. The frameworks' lists are given in our op names."""

from collections.abc import Callable
from typing import Any

from amptutor import ops

_CONTRACTIONS = "white_identity matmul linear conv2d scaled_dot_product_attention"


def _lists(algorithm: str, **classes: str) -> dict[str, Any]:
    return {"algorithm": algorithm} | {name: text.split() for name, text in classes.items()}


def _default() -> dict[str, Any]:
    """Each op's record names its own class."""
    return {
        op_class: [name for name, op in ops.BUILT_IN.items() if op.op_class == op_class]
        for op_class in ("white", "black", "gray", "clear")
    }


def _oneflow() -> dict[str, Any]:
    """OneFlow lists only the nearest mode of `interpolate`. Here one op has all the modes."""
    return _lists(
        "sweep",
        white=f"{_CONTRACTIONS} binary_cross_entropy_with_logits",
        black="black_identity",
        gray="""add sub mul div pow reciprocal sqrt tanh gelu silu sum mean softmax log_softmax
            cross_entropy nll_loss dropout avg_pool2d batch_norm layer_norm rms_norm group_norm""",
        clear="""relu where max_pool2d embedding gather index_select cat stack pad tril slice
            reshape flatten squeeze unsqueeze transpose permute expand detach interpolate""",
    )


def _pytorch() -> dict[str, Any]:
    return _lists(
        "per_op",
        white=f"{_CONTRACTIONS} conv_transpose2d",
        black="""black_identity exp log log1p pow square reciprocal rsqrt softplus sum norm
            logsumexp softmax log_softmax layer_norm rms_norm group_norm cross_entropy nll_loss
            cumsum mse_loss l1_loss smooth_l1_loss binary_cross_entropy
            binary_cross_entropy_with_logits kl_div interpolate""",
    )


def _paddle() -> dict[str, Any]:
    return _lists(
        "per_op",
        white=_CONTRACTIONS,
        black="""black_identity exp log pow square reciprocal rsqrt softplus sum mean norm softmax
            log_softmax layer_norm group_norm embedding cross_entropy nll_loss smooth_l1_loss
            binary_cross_entropy_with_logits cumsum interpolate""",
    )


def _all_half() -> dict[str, Any]:
    exceptions = ("black_identity", "cast")
    white = [name for name in (*ops.BUILT_IN, *ops.CUSTOM) if name not in exceptions]
    return {"white": white, "black": ["black_identity"]}


PRESETS: dict[str, Callable[[], dict[str, Any]]] = {
    "default": _default,
    "oneflow": _oneflow,
    "pytorch": _pytorch,
    "paddle": _paddle,
    "all_half": _all_half,
}
