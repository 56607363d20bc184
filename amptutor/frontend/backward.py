"""`backward` and `autograd.grad`: the two ways in which the user's code starts a backward walk.

Inside `build` neither can walk yet, because a gradient takes its precision from the forward pass,
and coloring comes after tracing. So `backward` only names the loss, and `grad` leaves placeholders
that the compiler expands once the casts are in.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from amptutor.frontend import autodiff, conversion, dispatch, tape, tracing
from amptutor.frontend.grad_mode import set_grad_enabled
from amptutor.frontend.tensor_base import is_tensor
from amptutor.ir.op import Op, Trait
from amptutor.ops import arithmetic
from amptutor.support.checks import check_flag
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def never_lowered(grad: object) -> NoReturn:
    raise AssertionError("The compiler replaces this op's gradient.")


# The gradient of `x`. `tensors` are the outputs and then their gradients, and all placeholders of
# one call share a `request`.
GRAD_PLACEHOLDER = Op(
    "autograd_grad",
    lambda x, tensors, request: x,
    {"x": never_lowered, "tensors": never_lowered},
    dtype=lambda call: call.types[0].dtype,
    never_cast=("x", "tensors"),
)
# `scaler.scale` inside `build`. No policy can name it, since a half scale would overflow.
SCALE_LOSS = Op("scale_loss", arithmetic.mul.lower, {"x": arithmetic.mul.gradients["x"]})


def _tensors(name: str, given: Any) -> list[Tensor]:
    listed = [given] if is_tensor(given) or not isinstance(given, Iterable) else list(given)
    if not listed:
        raise ValueError(f"{name} is empty. If it is a used generator, make a fresh one.{locate()}")
    for value in listed:
        if not is_tensor(value):
            raise TypeError(
                f"{name} must be a tensor or a sequence of tensors, but got "
                f"{type(value).__name__}.{conversion.pytorch_hint(value)}{locate()}"
            )
    trace = tracing.current.trace
    return listed if trace is None else [trace.lift(tensor) for tensor in listed]


def _seeded(caller: str, outputs: Any, given: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each output with the gradient that was given for it."""
    roots = _tensors("outputs", outputs)
    seeds = [None] * len(roots) if given is None else given
    seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds]
    if len(seeds) != len(roots):
        raise ValueError(
            f"{caller} got {len(roots)} outputs but {len(seeds)} gradients. "
            f"Pass one for each, None for a scalar.{locate()}"
        )
    seeds = [None if seed is None else conversion.as_tensor(seed) for seed in seeds]
    for root, seed in zip(roots, seeds, strict=True):
        if not root.requires_grad:
            raise RuntimeError(
                f"{caller} needs a tensor that depends on one with requires_grad=True. Check for "
                "no_grad, detach and frozen parameters on the way to this one. A gradient has a "
                "history only with create_graph=True. What a graph returns has none: there, call "
                f"{caller} inside build.{locate()}"
            )
        if seed is None and root.numel() != 1:
            raise ValueError(
                f"{caller} needs a scalar, but this tensor has shape {root.shape}. "
                f"Reduce it with .mean() or .sum(), or pass a gradient.{locate()}"
            )
        if seed is not None and seed.shape != root.shape:
            raise ValueError(f"The gradient must have shape {root.shape}, but has {seed.shape}.")
    return list(zip(roots, seeds, strict=True))


def _trainable(inputs: Any) -> list[Tensor]:
    listed = _tensors("inputs", inputs)
    for number, tensor in enumerate(listed):
        if not tensor.requires_grad:
            raise RuntimeError(
                f"Input {number} ({tensor._type}) does not require grad. Leave it out, or write "
                "x = x.detach().requires_grad_() before the forward pass. For a graph's input, "
                f"do that inside build.{locate()}"
            )
    return listed


def _walk(
    seeded: Sequence[tuple[Tensor, Tensor | None]],
    wanted: Sequence[Tensor] | None,
    keep: bool,
    create_graph: bool,
) -> dict[tape.Target, Tensor]:
    def start(root: Tensor, seed: Tensor | None) -> Tensor:
        if seed is None:
            return root.new_ones(root.shape)
        seed = tape.with_history(seed, tape.target_of(seed) if create_graph else None)
        return seed.to(root.device, root.dtype)

    with set_grad_enabled(create_graph), tracing.outside_regions():
        roots = [(root, start(root, seed)) for root, seed in seeded]
    return autodiff.walk(roots, wanted, keep=keep, create_graph=create_graph)


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """`Tensor.backward` for several tensors at once."""
    check_flag("create_graph", create_graph)
    seeded = _seeded("backward", tensors, grad_tensors)
    if (trace := tracing.current.trace) is not None:
        if inputs is not None:
            fix = "A graph trains its optimizers' parameters. Leave inputs out."
            tracing.refuse_inside_build("backward got inputs", fix)
        for root, seed in seeded:
            loss = _unscaled(root, trace)
            trace.add_loss(loss if seed is None else (loss * seed.detach()).sum())
        return
    wanted = None if inputs is None else _trainable(inputs)
    keep = create_graph if retain_graph is None else retain_graph
    found = _walk(seeded, wanted, keep, create_graph)
    leaves = [t for t in found if is_tensor(t)] if wanted is None else dict.fromkeys(wanted)
    with set_grad_enabled(create_graph), tracing.outside_regions():
        for leaf in leaves:
            if (total := found.get(leaf._entry or leaf)) is not None:
                total = total.to(leaf.device, leaf.dtype)
                total = total if leaf._grad is None else leaf._grad + total
                leaf._grad = tape.with_history(total, total._entry if create_graph else None)


def _is_call_of(op: Op, entry: object) -> bool:
    return isinstance(entry, tape.OpEntry) and entry.call.op is op


def _unscaled(loss: Tensor, trace: tracing.Trace) -> Tensor:
    """A graph scales its loss by itself, and must not do so twice."""
    source = tape.target_of(loss)
    if isinstance(source, tape.OpEntry) and source.node and source.call.op is SCALE_LOSS:
        loss = tape.with_history(trace.value(source.node.inputs[0]), source.sources[0])
    earlier = tape.history([loss._entry], stops_at=lambda e: _is_call_of(GRAD_PLACEHOLDER, e))
    if any(_is_call_of(SCALE_LOSS, entry) for entry in earlier):
        raise GraphError(
            "This loss was computed from a scaled one, and the graph would scale it again. Inside "
            f"build, write loss.backward(), or scale last: scaler.scale(loss).backward().{locate()}"
        )
    return loss


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` changes.

    With `create_graph` the results can be differentiated again, as for a gradient penalty. An
    input that the outputs do not depend on is an error; with `allow_unused` it gets None, and
    with `materialize_grads` zeros.
    """
    check_flag("create_graph", create_graph)
    if not only_inputs:
        raise ValueError("only_inputs must be True. To fill each .grad, call backward.")
    seeded, wanted = _seeded("autograd.grad", outputs, grad_outputs), _trainable(inputs)
    if tracing.current.trace is None:
        keep = create_graph if retain_graph is None else retain_graph
        found = _walk(seeded, wanted, keep, create_graph)
    else:
        found = _placeholders(seeded, wanted, create_graph)
    results = [found.get(tensor._entry or tensor) for tensor in wanted]
    for number, tensor in enumerate(wanted):
        if results[number] is None and materialize_grads:
            results[number] = tensor.new_zeros(tensor.shape)
        elif results[number] is None and not allow_unused:
            raise RuntimeError(
                f"The outputs do not depend on input {number} ({tensor._type}). Leave it out, or "
                f"pass allow_unused=True to get None for it.{locate()}"
            )
    return tuple(results)


def _placeholders(
    seeded: Sequence[tuple[Tensor, Tensor | None]], wanted: Sequence[Tensor], create_graph: bool
) -> dict[tape.Target, Tensor]:
    if any(tensor._node and tensor._node.has(Trait.MARKER) for tensor in wanted):
        raise GraphError(
            "A marker's result cannot be an input of autograd.grad, since markers are removed. "
            f"Pass the tensor that went into the marker.{locate()}"
        )
    roots = [root for root, _ in seeded]
    seeds = [root.new_ones(root.shape) if seed is None else seed for root, seed in seeded]
    reached = {tape.target_of(root) for root in roots}
    reached.update(source for entry in tape.history(list(reached)) for source in entry.sources)
    shared = {"tensors": [*roots, *seeds], "request": object()}
    with set_grad_enabled(create_graph), tracing.outside_regions():
        return {
            target: dispatch.apply(GRAD_PLACEHOLDER, x=tensor, **shared)
            for target, tensor in {tensor._entry or tensor: tensor for tensor in wanted}.items()
            if target in reached
        }
