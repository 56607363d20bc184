"""Keeps a data-parallel graph the same on all ranks.

The step itself changes every rank's state alike. So it is enough that all run the same step, and
that whatever else has written a tensor, from initialization to a checkpoint, rank 0's value wins.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from amptutor.compiler.compilation import Compilation
from amptutor.frontend import Tensor, writes
from amptutor.ir.program import Node
from amptutor.ranks.waiting import interrupts_held
from amptutor.ranks.world import MeetingError, Ticket, world
from amptutor.ranks.writing import discard_old_notes
from amptutor.runtime.inputs import Signature
from amptutor.runtime.members import Members
from amptutor.support.config import config, has_numba
from amptutor.support.pytree import static_values

# By name: each tensor's memory and latest edit when rank 0 last shared it.
SharedAt = dict[str, tuple[object, int]]


def _shared_state(members: Members, by_node: dict[str, Tensor]) -> dict[str, Tensor]:
    setup = members.setup
    held = [(name, tensor) for name, tensor, _ in members.tensors()]
    bound = [(name, tensor) for name, tensor in by_node.items() if tensor._is_state]
    bound.append(("graph/seed", setup.counters.seed))  # It is saved even where no op draws.
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in held + bound:
        tensors.setdefault(id(tensor), (name, tensor))
    tensors.pop(id(setup.counters.inject), None)  # One rank alone may be made to overflow.
    return dict(tensors.values())


def _describe(
    compilation: Compilation, members: Members, tensors: dict[str, Tensor]
) -> dict[str, str]:
    """What must be equal on all ranks. The shapes of the inputs need not."""
    setup, stages = compilation.setup, compilation.stages
    facts = {
        path: f"{type(module).__name__}({module.extra_repr()})"
        for path, module in members.modules()
    }
    facts |= {name: str(tensor._type) for name, tensor in tensors.items()}
    facts["the AMP dtype"] = str(setup.amp_dtype)
    facts["the recipe"] = str(setup.recipe)
    facts["the scaler's rule"] = str(setup.scaling and setup.scaling.rule)
    for number, (optimizer, advances_schedule) in enumerate(members.optimizations):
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
    facts["the device"] = compilation.bindings.backend.device.partition(":")[0]
    facts["config.cpu_kernels"] = config.cpu_kernels if has_numba() else "numpy"
    return facts


def _list_ops(compilation: Compilation) -> dict[str, str]:
    """What must be equal on ranks whose inputs are of equal types."""

    def spell(node: Node) -> str:
        plain = (pair for pair in node.attributes if isinstance(pair[1], int | float | str | tuple))
        return f"{node.name}({', '.join(f'{k}={v}' for k, v in plain if k != 'stream')})"

    nodes = (node for node in compilation.stages["cast"].nodes if node.is_user_op)
    return {f"op {number}": spell(node) for number, node in enumerate(nodes)}


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


class Replica:
    """One compiled step's side of the meetings."""

    def __init__(
        self,
        compilation: Compilation,
        members: Members,
        by_node: dict[str, Tensor],
        signature: Signature,
        shared_at: SharedAt,
    ) -> None:
        self._tensors = _shared_state(members, by_node)
        self._facts, self._ops = (
            _describe(compilation, members, self._tensors),
            _list_ops(compilation),
        )
        self._ticket = Ticket(
            graph=_digest(sorted(self._facts.items())),
            inputs=_digest((signature.types, list(static_values(signature.spec)))),
            ops=_digest(self._ops),
        )
        self._shared_at = shared_at  # All of a graph's compiled steps use the same.
        self._edits_seen = -1

    @contextmanager
    def in_step(self, *, uses_numba: bool) -> Iterator[bool]:
        """Around the launch. Gives whether any rank uses Numba: then all must, to round alike."""
        with interrupts_held():
            try:
                yield self._meet(uses_numba)
            except BaseException as error:
                if world.is_awaited:  # The others are in the all-reduce, and nothing can free them.
                    world.abort(type(error), error, error.__traceback__)
                self._shared_at.clear()  # They may have committed the step.
                raise

    def _meet(self, uses_numba: bool) -> bool:
        is_quiet = self._shared_at and self._edits_seen == writes.edits
        edited = [] if is_quiet else [name for name in self._tensors if self._is_edited(name)]
        discard_old_notes()
        tickets = world.meet(self._ticket._replace(has_edits=bool(edited), uses_numba=uses_numba))
        self._refuse_differences(tickets)
        if any(ticket.has_edits for ticket in tickets):
            for name in sorted(set().union(*world.gather(edited))):
                self._take_from_rank_0(name)
        self._edits_seen = writes.edits
        return any(ticket.uses_numba for ticket in tickets)

    def _refuse_differences(self, tickets: list[Ticket]) -> None:
        first_with: dict[int, int] = {}
        for rank, ticket in enumerate(tickets):
            alike = first_with.setdefault(ticket.inputs, rank)
            if ticket.graph != tickets[0].graph:
                _refuse(self._facts, 0, rank)
            if ticket.ops != tickets[alike].ops:
                _refuse(self._ops, alike, rank)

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


def _refuse(own_facts: dict[str, str], one: int, other: int) -> NoReturn:
    facts = world.gather(own_facts)
    world.is_awaited = False
    first, second = facts[one], facts[other]
    subject = next(key for key in (*first, *second) if first.get(key) != second.get(key))
    raise MeetingError(
        f"The ranks have different graphs. For {subject}, rank {one} has "
        f"{first.get(subject, 'nothing')}, but rank {other} has {second.get(subject, 'nothing')}. "
        "Build the same model, optimizer and scaler on every rank, and call graphs in one order. "
        "Pass a number that depends on the rank as an input."
    )
