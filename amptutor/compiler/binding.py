"""Names a graph's tensors, finds their device, and gathers the memory that a program binds."""

from collections.abc import Iterator

from amptutor.backends.base import Backend, DeviceArray
from amptutor.compiler.setup import Setup
from amptutor.core.errors import DeviceError
from amptutor.core.program import BUFFER, INPUT, PARAMETER, STATE, Program
from amptutor.frontend import Tensor, state
from amptutor.frontend.tracing import Bindings
from amptutor.layers.module import Module


def model_tensors(setup: Setup) -> Iterator[tuple[str, Tensor, str]]:
    for name, value in setup.attributes.items():
        if isinstance(value, Module):
            yield from ((path, t, PARAMETER) for path, t in value.named_parameters(name))
            yield from ((path, t, BUFFER) for path, t in value.named_buffers(name))
        elif value._is_state:
            yield name, value, PARAMETER
    yield from ((f"parameter_{i}", tensor, PARAMETER) for i, tensor in enumerate(setup.trained))


def model_backend(setup: Setup) -> Backend | None:
    """Where the parameters and buffers are, or None if there are none."""
    first_on: dict[Backend, str] = {}
    for name, tensor, _ in model_tensors(setup):
        first_on.setdefault(tensor._backend, name)
    if len(first_on) > 1:
        places = " and ".join(
            f"{name} is on {backend.device}" for backend, name in first_on.items()
        )
        raise DeviceError(f"A graph runs on one device, but {places}. Call .to(device) on both.")
    return next(iter(first_on), None)


def start_bindings(setup: Setup, backend: Backend) -> Bindings:
    counters = setup.counters
    bindings = Bindings(backend, random_key=lambda: (counters.seed, counters.calls))
    bindings.first_stream = setup.place.rank << 32 if setup.place else 0
    for name, tensor, op in model_tensors(setup):
        bindings.known.setdefault(id(tensor), (name, op))
    for name, value in setup.attributes.items():
        if isinstance(value, Module):
            for path, module in value.named_modules(name):
                bindings.module_paths.setdefault(id(module), path)
    for name, tensor in counters._asdict().items():
        name_state(bindings, f"graph/{name}", tensor)
    if setup.scaler is not None:
        name_state(bindings, "scaler/scale", setup.scaler._scale)
        name_state(bindings, "scaler/clean_steps", setup.scaler._clean_steps)
    return bindings


def name_state(bindings: Bindings, name: str, tensor: Tensor) -> None:
    bindings.known.setdefault(id(tensor), (name, STATE))


def bound_arrays(program: Program, bindings: Bindings) -> list[DeviceArray]:
    """The memory behind the bound nodes, in order. Constants and counters follow the model."""
    backend, arrays = bindings.backend, []
    for node in program.nodes:
        if node.definition is not None or node.op == INPUT:
            continue
        tensor = bindings.tensors[node.name]
        if tensor._is_state and tensor._backend is not backend:
            if id(tensor) not in bindings.known:
                raise DeviceError(
                    f"This graph runs on {backend.device}, but build uses a parameter or buffer "
                    f"({node.type}) on {tensor.device}. Make its module an attribute of the graph, "
                    "and move all modules to one device."
                )
            state.relocate(tensor, backend.device)
        arrays.append(tensor._array_on(backend))
    return arrays
