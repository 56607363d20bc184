"""Runs the example in PyTorch and in the import, and compares the outputs and the buffers.

The two draw different random numbers. So on both sides each random number is replaced by its
expected value, which turns dropout into the identity and leaves the rest of train mode as it is.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from amptutor.formats.dtypes import HostArray, bfloat16, float16
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.state import make_state
from amptutor.pytorch.importing.exported import ExportedCall, ExportedOp
from amptutor.pytorch.importing.outputs import map_results
from amptutor.pytorch.importing.playback import Playback
from amptutor.pytorch.importing.watching import their_dtype, without_autocast
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import flatten, leaf_paths, unflatten

# Of the relative L2 error, by the coarsest format in the model. Rounding alone stays far below.
TOLERANCES = {bfloat16: 1e-1, float16: 2e-2, None: 1e-3}
_NOISE = 1e-6  # An error this small passes even if the true values are 0.
_EXPECTED = {"rand": 0.5, "rand_like": 0.5, "randn": 0.0, "randn_like": 0.0}


class _WithoutChance(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "bernoulli_":
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        result = func(*args, **(kwargs or {}))
        return result.fill_(_EXPECTED[name]) if name in _EXPECTED else result


class _PlainPlayback(Playback):
    def play(self, step: ExportedOp) -> Any:
        name = step.op.partition(".")[0]
        if name in _EXPECTED and step.type is not None:
            return creation.full(step.type.shape, _EXPECTED[name], dtype=step.type.dtype)
        if name in ("dropout", "feature_dropout") and step.args[1] < 1:
            return self.values[step.args[0]]
        if name == "scaled_dot_product_attention" and len(step.args) > 4:
            step = replace(step, args=(*step.args[:4], 0.0, *step.args[5:]))
        return super().play(step)


def _to_torch(tensor: Tensor) -> Any:
    array = tensor.numpy().astype(tensor.dtype.compute.numpy)
    return torch.from_numpy(array).to(their_dtype(tensor.dtype))


def _in_pytorch(model: Any, signature: Signature, inputs: Sequence[Tensor]) -> dict[str, Any]:
    args, kwargs = unflatten(signature.spec, map(_to_torch, inputs))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with (
        warnings.catch_warnings(action="ignore"),  # The export has shown them.
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        without_autocast([]),
        _WithoutChance(),
    ):
        returned = torch.func.functional_call(model, buffers, args, kwargs)
    tensors: list[Any] = []
    spec = flatten(
        map_results(returned, lambda v: v), lambda v: v if torch.is_tensor(v) else None, tensors
    )
    outputs = dict(zip(leaf_paths(spec, "output"), tensors, strict=True))
    return outputs | {f"buffer {name}": buffer for name, buffer in buffers.items()}


def _difference(ours: HostArray, theirs: HostArray, tolerance: float) -> str | None:
    if ours.shape != theirs.shape:
        return f"has shape {ours.shape}, and {theirs.shape} in PyTorch"
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all() or not np.array_equal(
        ours[~finite], theirs[~finite], equal_nan=True
    ):
        return "has inf or NaN in other places than in PyTorch"
    error, size = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
    if error <= tolerance * size + _NOISE * np.sqrt(ours.size):
        return None
    return f"is off by {error:.3g} in the L2 norm, where PyTorch's has a norm of {size:.3g}"


def check(
    model: Any,
    recording: ExportedCall,
    state: Mapping[str, Tensor],
    signature: Signature,
    inputs: Sequence[Tensor],
) -> None:
    """Raises unless both agree. Neither side's buffers or random numbers move."""
    expected = _in_pytorch(model, signature, inputs)
    steps = [replace(step, regions=()) for step in recording.steps]
    with tracing.active(None), no_grad():
        buffers = {name: make_state(state[name].detach()) for name, _ in model.named_buffers()}
        copies = {id(state[name]): copy for name, copy in buffers.items()}
        scratch = {name: copies.get(id(tensor), tensor) for name, tensor in state.items()}
        outputs = _PlainPlayback(replace(recording, steps=steps), scratch, "cpu").run(inputs)
    found = [*outputs, *buffers.values()]
    dtypes = {None, *(step.type.dtype for step in steps if step.type)}
    tolerance = next(limit for dtype, limit in TOLERANCES.items() if dtype in dtypes)
    problems = [f"- it returns {len(outputs)} tensors, and PyTorch another number"]
    if len(found) == len(expected):
        problems = [
            f"- {name} {difference}"
            for (name, theirs), ours in zip(expected.items(), found, strict=True)
            for arrays in [(ours.numpy().astype(np.float64), theirs.double().numpy())]
            if (difference := _difference(*arrays, tolerance))
        ]
    if problems:
        raise GraphError(
            f"The import of this {type(model).__name__} does not match PyTorch on the example:\n"
            + "\n".join(problems)
            + "\nLook for Python in the model that goes another way from call to call or during "
            "an export, and import its submodules one by one to find the place."
        )
