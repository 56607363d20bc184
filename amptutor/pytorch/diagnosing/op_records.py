"""What the verdicts know of an observed op, and why it had its precision.

An op that is not named here has no traits, and is diagnosed all the same.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from amptutor.formats.dtypes import DType, TensorType, float32, float64, int32
from amptutor.ir.decisions import Decision
from amptutor.ir.op import Op, OpClass, Trait
from amptutor.ir.program import Node
from amptutor.pytorch.autocast_lists import CUDA_RULES
from amptutor.pytorch.autocasting import follows_cuda
from amptutor.pytorch.diagnosing.calls import TorchCall

CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "_to_copy")
_NAMES = {
    Trait.SUMS: "add sub rsub cat concat stack",
    Trait.SATURATES: "sigmoid tanh softmax log_softmax exp logsumexp cross_entropy",
    Trait.EXPONENTIAL: "exp",
    Trait.SCALES: "mul",
    Trait.MASKS: "where masked_fill",
    Trait.READS_MASKS: "scaled_dot_product_attention multi_head_attention_forward",
    Trait.CLASS_LOSS: "cross_entropy nll_loss",
}
# Their gradients are sums of many terms, which are rounded one by one.
_SCATTERING = ("embedding", "getitem", "index_select", "gather", "take", "repeat_interleave")
# Their slope jumps, so any rounding changes some of their gradient entirely, and does no harm.
_KINKS = ("relu", "threshold", "abs", "l1_", "max", "min", "hard", "clamp", "clip", "where", "sort")
_IN_FLOAT32 = {n.partition(".")[0] for n, rule in CUDA_RULES.items() if rule.startswith("float32")}


def our_dtype(dtype: Any) -> DType:
    """Other integers show as int32, and a complex number as its parts."""
    name = str(dtype).removeprefix("torch.")
    if name in DType.__members__:
        return DType[name]
    return {torch.complex64: float32, torch.complex128: float64}.get(dtype, int32)


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def type_of(tensor: Any) -> TensorType:
    shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
    return TensorType(shape, our_dtype(tensor.dtype))


def _cannot_lower(**arguments: Any) -> NoReturn:
    raise TypeError("This op was observed in PyTorch, and the engine cannot run it.")


@functools.cache
def record(name: str, traits: Trait = Trait(0), op_class: OpClass = "unlisted") -> Op:  # noqa: B008
    return Op(name, _cannot_lower, op_class=op_class, traits=traits)


def forward_record(call: TorchCall, *, is_view: bool) -> Op:
    name, traits = call.op.rstrip("_"), Trait.VIEW if is_view else Trait(0)
    for trait, names in _NAMES.items():
        if name in names.split():
            traits |= trait
    if name == "batch_norm" and call.kwargs.get("training", True):
        traits |= Trait.BATCH_STATISTICS
    return record(call.op, traits, "white" if call.is_contraction else "unlisted")


def gradient_record(forward: Node, *, is_custom: bool) -> Op:
    if forward.op == "cast":
        return record("cast")
    if is_custom or forward.op in _SCATTERING:
        return record(f"{forward.op}_grad", Trait.SUMS)
    has_kink = any(word in forward.op for word in _KINKS)
    return record(f"{forward.op}_grad", Trait.MASKS if has_kink else Trait.SCALES)


def decide(
    call: TorchCall, result: DType, given: Sequence[DType], cast: Sequence[DType]
) -> Decision:
    """`given` has the dtypes of its floating inputs, and `cast` those that they were cast to."""
    is_half = result.is_half or call.computes_in_half or call.error is not None
    lists = "CUDA's autocast" if follows_cuda() else "Autocast"

    def decision(op_class: OpClass, reason: str, treated_as: OpClass | None = None) -> Decision:
        return Decision(op_class, treated_as or op_class, is_half, reason)

    if call.error is not None:
        return decision("unlisted", "PyTorch raises here. The step went on with float32's result.")
    if call.is_fixed:
        op_class: OpClass = "white" if call.is_contraction else "unlisted"
        if is_half:
            return decision(op_class, f"A fix casts its inputs back to {result}.")
        return decision(op_class, "A fix keeps it in float32.", "black")
    if not result.is_floating_point:
        return decision("unlisted", "Its result is not a floating-point number.")
    if call.op in CONVERSIONS:
        return decision("unlisted", f"Your code converts to {result} here.")
    if any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values())):
        return decision("unlisted", f"Your code asks for {result} here.")
    if not given:
        return decision("unlisted", f"It has no floating-point input, and makes {result}.")
    inputs = f"it takes the dtype of its {'widest ' * (len(set(given)) > 1)}input, {result}."
    if call.autocast is None:
        return decision("unlisted", f"Autocast is off here, so {inputs}")
    half = our_dtype(call.autocast)
    if is_half and (call.is_contraction or half in cast):
        return decision("white", f"{lists} runs {call.op} in {half}.")
    is_listed = follows_cuda() and call.op in _IN_FLOAT32
    if result is float32 and call.computes_in_half:
        return decision("unlisted", f"It begins in {half}, and autocast ends it in float32.")
    if result is float32 and (is_listed or float32 in cast or float32 not in given):
        return decision("black", f"{lists} runs {call.op} in float32.")
    return decision("unlisted", f"{lists} leaves {call.op} alone, so {inputs}")
