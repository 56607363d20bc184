"""The recipes that people train with, as the fields of `Recipe`."""

from typing import Any

from amptutor.formats.quantizer import Quantizer


def by_tensor(input: Quantizer, weight: Quantizer, grad_output: Quantizer) -> dict[str, Any]:
    """Each of the three tensors is stored alike for both of its matmuls."""
    return {
        **dict.fromkeys(("input", "input_for_grad_weight"), input),
        **dict.fromkeys(("weight", "weight_for_grad_input"), weight),
        **dict.fromkeys(("grad_output", "grad_output_for_grad_weight"), grad_output),
    }


def _uniform(quantizer: Quantizer) -> dict[str, Any]:
    return by_tensor(quantizer, quantizer, quantizer)


def _hybrid(scale: str) -> dict[str, Any]:
    """Gradients span more powers of two than weights do, and trade a digit for range."""
    e4m3 = Quantizer("e4m3", scale=scale)
    return by_tensor(e4m3, e4m3, Quantizer("e5m2", scale=scale))


_RUNS_OF_128 = Quantizer("e4m3", (1, 128), "current_divisor")
_NVFP4 = Quantizer("e2m1", (1, 16), "two_level")

PRESETS: dict[str, dict[str, Any]] = {
    "tf32": _uniform(Quantizer("tf32", scale=None)),
    "fp8_unscaled": _uniform(Quantizer("e4m3", scale=None)),
    "fp8_tensorwise": _hybrid("current"),
    "fp8_delayed": _hybrid("delayed"),
    "fp8_rowwise": _uniform(Quantizer("e4m3", "row", "current_power_of_two")),
    "fp8_blockwise": by_tensor(_RUNS_OF_128, _RUNS_OF_128.replace(block=(128, 128)), _RUNS_OF_128),
    "mxfp8": _uniform(Quantizer("e4m3", (1, 32), "mx_rceil")),
    "mxfp4": _uniform(Quantizer("e2m1", (1, 32), "mx_floor")),
    # Square blocks give the forward and the backward pass the same weights.
    "nvfp4": by_tensor(
        _NVFP4, _NVFP4.replace(block=(16, 16)), _NVFP4.replace(rounding="stochastic")
    )
    | {"hadamard": True},
}
