"""Keeps a data-parallel graph the same on all ranks.

The step itself changes every rank's state alike. So it is enough that all run the same step, and
that whatever else has written a tensor, from initialization to a checkpoint, rank 0's value wins.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from amptutor.compiler.binding import model_tensors
from amptutor.compiler.pipeline import Compilation
from amptutor.core.errors import GraphError
from amptutor.frontend import Tensor, state
from amptutor.layers.module import Module
from amptutor.ranks.world import world

# By name: each tensor's memory and latest edit when rank 0 last shared it.
SharedAt = dict[str, tuple[object, int]]


def _shared_state(compilation: Compilation) -> dict[str, Tensor]:
    setup, bindings = compilation.setup, compilation.bindings
    held = [(name, tensor) for name, tensor, _ in model_tensors(setup)]
    bound = [(name, tensor) for name, tensor in bindings.tensors.items() if tensor._is_state]
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in held + bound:
        tensors.setdefault(id(tensor), (name, tensor))
    tensors.pop(id(setup.counters.inject), None)  # One rank alone may be made to overflow.
    return dict(tensors.values())


def _describe(compilation: Compilation, tensors: dict[str, Tensor]) -> dict[str, str]:
    """What must be equal on all ranks. The shapes of the inputs need not."""
    setup, stages = compilation.setup, compilation.stages
    facts = {
        path: f"{type(module).__name__}({module.extra_repr()})"
        for name, owner in setup.attributes.items()
        if isinstance(owner, Module)
        for path, module in owner.named_modules(name)
    }
    facts |= {name: str(tensor._type) for name, tensor in tensors.items()}
    facts["the AMP dtype"] = str(setup.amp_dtype)
    facts["the scaler's rule"] = str(setup.scaler and setup.scaler._rule)
    for number, (optimizer, advances_schedule) in enumerate(setup.optimizations):
        settings = [dict(group.settings) for group in optimizer.param_groups]
        schedule = optimizer._schedule and (optimizer._schedule._describe(), advances_schedule)
        facts[f"optimizer {number}"] = f"{type(optimizer).__name__}({settings})"
        facts[f"scheduler {number}"] = str(schedule)
    ops: dict[str, set[str]] = {}
    for node in stages["cast"].nodes:
        if node.is_user_op:
            ops.setdefault(node.module or "build", set()).add(f"{node.op} in {node.dtype}")
    facts |= {f"the ops of {path}": ", ".join(sorted(names)) for path, names in ops.items()}
    averaged = stages["averaged"]
    for position, name in enumerate((*averaged.gradients, *averaged.updates)):
        facts[f"averaged tensor {position}"] = name
    facts["the loss's dtype"] = str(averaged.by_name[averaged.losses[0]].dtype)
    return facts


class Replica:
    """One compiled step's side of the meetings."""

    def __init__(self, compilation: Compilation, kernels: str, shared_at: SharedAt) -> None:
        self._tensors = _shared_state(compilation)
        self._facts = _describe(compilation, self._tensors)
        self._facts["the kernels (see the device, and config.cpu_kernels)"] = kernels
        text = repr(sorted(self._facts.items()))
        self._digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
        self._shared_at = shared_at  # All of a graph's compiled steps use the same.
        self._edits_seen = -1

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around the launch. If this rank cannot reach the all-reduce, nothing can mend the job."""
        try:
            self._meet()
            yield
        except BaseException as error:
            if world.is_awaited:
                world.abort(type(error), error, error.__traceback__)
            self._shared_at.clear()  # The other ranks may have committed the step.
            raise

    def _meet(self) -> None:
        is_quiet = self._shared_at and self._edits_seen == state.edits
        edited = [] if is_quiet else [name for name in self._tensors if self._is_edited(name)]
        all_agree, any_edited = world.meet(self._digest, has_edits=bool(edited))
        if not all_agree:
            everyones = world.gather(self._facts)
            world.is_awaited = False
            raise GraphError(_difference(everyones))
        if any_edited:
            for name in sorted(set().union(*world.gather(edited))):
                self._take_from_rank_0(name)
        self._edits_seen = state.edits

    def _is_edited(self, name: str) -> bool:
        array, edit = self._shared_at.get(name, (None, 0))
        return array is not self._tensors[name]._array or edit != self._tensors[name]._edit

    def _take_from_rank_0(self, name: str) -> None:
        tensor = self._tensors[name]
        backend = tensor._backend
        values = backend.download(tensor._array, tensor.dtype)
        world.broadcast(values)
        if world.place.rank:
            backend.assign([(tensor._array, backend.upload(values, tensor.dtype))])
        self._shared_at[name] = (tensor._array, tensor._edit)


def _difference(everyones: list[dict[str, str]]) -> str:
    first = everyones[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(everyones) if facts != first)
    subject = next(key for key in (*first, *other) if first.get(key) != other.get(key))
    return (
        f"The ranks have different graphs. For {subject}, rank 0 has "
        f"{first.get(subject, 'nothing')}, but rank {rank} has {other.get(subject, 'nothing')}. "
        "Build the same model, optimizer and scaler on every rank, and call graphs in one order."
    )
