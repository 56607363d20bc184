"""Runs the example in PyTorch and in the import, and compares the outputs and the buffers.

The two draw different random numbers. So on both sides each random number is replaced by its
expected value, which turns dropout into the identity and leaves the rest of train mode as it is.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from amptutor.formats.dtypes import HostArray, Shape, bfloat16, float16
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.functions import assembly
from amptutor.frontend.grad_mode import set_grad_enabled
from amptutor.frontend.state import Parameter, make_state
from amptutor.pytorch import internals
from amptutor.pytorch.importing.exported import Caution, ExportedCall
from amptutor.pytorch.importing.notes import their_dtype, without_autocast
from amptutor.pytorch.importing.outputs import map_results
from amptutor.pytorch.importing.playback import Playback
from amptutor.pytorch.importing.python_state import carried_state, numbers_of, same_draws
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import flatten, leaf_paths, unflatten

# Of the relative L2 error, by the coarsest format in the model. Rounding alone stays far below.
TOLERANCES = {bfloat16: 1e-1, float16: 2e-2, None: 1e-3}
_NOISE = 1e-6  # An error this small passes even if the true values are 0.


def _expected(name: str, drawn: Any, args: Any) -> Any:
    """What `randomness` gives for this op when uniform numbers are 1/2 and normal ones 0."""
    numbers = [value for value in args if isinstance(value, int | float)]
    match name:
        case "rand" | "rand_like":
            return 0.5
        case "uniform_":
            return sum([*numbers, *(0.0, 1.0)[len(numbers) :]]) / 2
        case "randn" | "randn_like" | "normal_":
            return numbers[0] if numbers else 0.0
        case "normal":
            return args[0]
        case "bernoulli" | "bernoulli_":
            return args[1] if len(args) > 1 else 0.5 if name.endswith("_") else args[0]
        case "randint" | "randint_like":
            return sum((0, *numbers)[-2:]) // 2
        case "randperm":
            return torch.arange(len(drawn))
        case "exponential_":
            return math.log(2) / (numbers[0] if numbers else 1)
        case "multinomial":
            order = args[0].argsort(dim=-1, descending=True, stable=True)
            return order[..., : 1 if args[2:] and args[2] else args[1]]
    return drawn


class _WithoutChance(internals.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags or not torch.is_tensor(result):
            return result
        expected = _expected(func.overloadpacket.__name__, result, args)
        return result.copy_(torch.as_tensor(expected, dtype=result.dtype))


def _to_torch(tensor: Tensor) -> Any:
    array = tensor.numpy().astype(tensor.dtype.compute.numpy)
    return torch.from_numpy(array).to(their_dtype(tensor.dtype))


def _weights(number: int, shape: Shape) -> HostArray:
    """Of one output in the loss whose gradients are compared."""
    return np.random.default_rng(number).standard_normal(shape, dtype=np.float32)


def _written(model: Any, recording: ExportedCall) -> dict[str, Any]:
    """What a call may change: the buffers, and weights such as a teacher's that follow others."""
    paths = {recording.state[name] for name in recording.updates}
    updated = {id(p) for path, p in model.named_parameters(remove_duplicate=False) if path in paths}
    weights = {path: p for path, p in model.named_parameters() if id(p) in updated}
    return dict(model.named_buffers()) | weights


def _in_pytorch(
    model: Any,
    written: Mapping[str, Any],
    signature: Signature,
    inputs: Sequence[Tensor],
    trained: Sequence[str],
) -> dict[str, Any]:
    args, kwargs = unflatten(signature.spec, map(_to_torch, inputs))
    buffers = {name: tensor.detach().clone() for name, tensor in written.items()}
    tensors: list[Any] = []
    with (
        warnings.catch_warnings(action="ignore"),  # The export has shown them.
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(bool(trained)),
        without_autocast([]),
        _WithoutChance(),
        _own_gradients(model, trained) as parameters,
    ):
        returned = map_results(
            torch.func.functional_call(model, buffers, args, kwargs), lambda v: v
        )
        spec = flatten(returned, lambda v: v if torch.is_tensor(v) else None, tensors)
        terms = [
            (tensor * torch.as_tensor(_weights(number, tuple(tensor.shape)))).sum()
            for number, tensor in enumerate(tensors)
            if tensor.requires_grad
        ]
        if terms:
            torch.stack(terms).sum().backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    found = dict(zip(leaf_paths(spec, "output"), tensors, strict=True))
    found |= {f"buffer {name}": buffer for name, buffer in buffers.items()}
    return found | (
        {"the gradient": torch.cat([g.flatten() for g in gradients])} if trained else {}
    )


@contextmanager
def _own_gradients(model: Any, paths: Sequence[str]) -> Iterator[list[Any]]:
    """The user's gradients are put aside for the block."""
    parameters = [model.get_parameter(path) for path in paths]
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield parameters
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


def _gradient(outputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    terms = [
        (output * _weights(number, output.shape)).sum()
        for number, output in enumerate(outputs)
        if output.requires_grad
    ]
    if terms:
        assembly.stack(terms).sum().backward()
    gradients = [creation.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return assembly.cat([gradient.flatten() for gradient in gradients])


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


def _state_in_python(
    model: Any, call: Callable[[], Mapping[str, Any]], first: Mapping[str, Any]
) -> list[Caution]:
    """Calls the model a second time. A cache that the first call filled changes nothing now."""
    before = numbers_of(model)
    with same_draws():
        second = call()
    counters = [name for name, v in numbers_of(model).items() if before.get(name, v) != v]
    differs = any(
        name not in first or _difference(_array(tensor), _array(first[name]), TOLERANCES[None])
        for name, tensor in second.items()
    )
    return [carried_state(counters)] if counters or differs else []


def _array(tensor: Any) -> HostArray:
    return np.asarray(tensor.detach().double().numpy())


def check(
    model: Any,
    recording: ExportedCall,
    state: Mapping[str, Tensor],
    signature: Signature,
    inputs: Sequence[Tensor],
    with_gradients: bool,
) -> list[Caution]:
    """Raises unless both agree. Neither side's buffers, gradients or random numbers move."""
    named = model.named_parameters() if with_gradients else ()
    trained = [path for path, parameter in named if parameter.requires_grad]
    written = _written(model, recording)
    in_pytorch = functools.partial(_in_pytorch, model, written, signature, inputs)
    with same_draws():
        expected = in_pytorch(trained)
    steps = [replace(step, regions=()) for step in recording.steps]
    with tracing.active(None), set_grad_enabled(bool(trained)):
        buffers = {name: make_state(state[name].detach()) for name in written}
        parameters = {path: Parameter(state[path].detach()) for path in trained}
        copies = {id(state[name]): copy for name, copy in (buffers | parameters).items()}
        scratch = {name: copies.get(id(tensor), tensor) for name, tensor in state.items()}
        playback = Playback(replace(recording, steps=steps), scratch, "cpu", without_chance=True)
        outputs = playback.run([tensor.detach() for tensor in inputs])
        found = [*outputs, *buffers.values()]
        found += [_gradient(outputs, list(parameters.values()))] if trained else []
    dtypes = {None, *(step.type.dtype for step in steps if step.type)}
    tolerance = next(limit for dtype, limit in TOLERANCES.items() if dtype in dtypes)
    problems = [f"- it returns {len(outputs)} tensors, and PyTorch another number"]
    if len(found) == len(expected):
        problems = [
            f"- {name} {difference}"
            for (name, theirs), ours in zip(expected.items(), found, strict=True)
            for arrays in [(ours.numpy().astype(np.float64), _array(theirs))]
            if (difference := _difference(*arrays, tolerance))
        ]
    if problems:
        raise GraphError(
            f"The import of this {type(model).__name__} does not match PyTorch on the example:\n"
            + "\n".join(problems)
            + "\nLook for Python in the model that goes another way from call to call or during "
            "an export, and import its submodules one by one to find the place."
        )
    return _state_in_python(model, lambda: in_pytorch(()), expected)
