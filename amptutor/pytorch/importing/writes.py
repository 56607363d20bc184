"""Turns in-place writes into values.

After `z[:, 1:] = h` the export goes on using `z`, as if nothing had happened: only the memory that
the two share says that it changed. So after each write, every tensor in that memory that is still
needed gets a step that takes the written elements over.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from amptutor.formats.dtypes import HostArray, Shape
from amptutor.pytorch.importing.exported import (
    TAKE,
    WRITE_THROUGH,
    ExportedCall,
    ExportedOp,
    Name,
    substitute,
)


class Memory(NamedTuple):
    """Where PyTorch keeps a tensor's elements."""

    storage: int
    shape: Shape
    strides: tuple[int, ...]
    offset: int

    def addresses(self) -> HostArray:
        addresses = np.full(self.shape, self.offset, dtype=np.int64)
        for index, stride in zip(np.indices(self.shape, sparse=True), self.strides, strict=True):
            addresses += index * stride
        return addresses


def _written_elements(written: Memory, other: Memory) -> HostArray:
    """For each element of `other`, its position in the flattened `written`, or -1."""
    changed, wanted = written.addresses().ravel(), other.addresses()
    positions = np.full(max(changed.max(initial=0), wanted.max(initial=0)) + 1, -1)
    positions[changed] = np.arange(changed.size)
    return np.asarray(positions[wanted])


def _as_positions(step: ExportedOp, whole: Memory, view: Memory) -> ExportedOp:
    """Strides mean nothing to our tensors, so a view by strides becomes a lookup."""
    elements = _written_elements(whole, view)
    problem = "it reads outside its input" if (elements < 0).any() else step.problem
    return replace(step, op=TAKE, args=(step.args[0], elements), kwargs={}, problem=problem)


def resolve_writes(recording: ExportedCall, memories: Mapping[Name, Memory]) -> None:
    """Rewrites the steps, outputs and updates, so that each name has one value for good."""
    last_use = {
        name: position for position, step in enumerate(recording.steps) for name in step.reads
    }
    ends = [*recording.outputs, *recording.state, *recording.updates.values()]
    last_use |= dict.fromkeys(ends, len(recording.steps))
    sharing: dict[int, list[Name]] = defaultdict(list)
    for name in (*recording.inputs, *recording.state, *recording.constants):
        sharing[memories[name].storage].append(name)

    latest: dict[Name, Name] = {}
    steps: list[ExportedOp] = []
    for position, step in enumerate(recording.steps):
        step = replace(
            step, args=substitute(step.args, latest), kwargs=substitute(step.kwargs, latest)
        )
        memory = memories.get(step.result)
        if memory is not None and step.name == "as_strided":
            step = _as_positions(step, memories[recording.steps[position].args[0]], memory)
        steps.append(step)
        if memory is None:
            continue
        for name in sharing[memory.storage] if step.writes else ():
            if last_use.get(name, -1) <= position:
                continue
            if (old := latest.get(name, name)) == step.args[0]:
                latest[name] = step.result
            elif ((elements := _written_elements(memory, memories[name])) >= 0).any():
                latest[name] = Name(f"{name} after {step.result}")
                steps.append(
                    replace(
                        step,
                        result=latest[name],
                        op=WRITE_THROUGH,
                        args=(old, step.args[0], step.result, elements),
                        kwargs={},
                        type=None,
                        problem=None,
                    )
                )
        sharing[memory.storage].append(step.result)

    recording.steps = steps
    recording.outputs = [latest.get(name, name) for name in recording.outputs]
    written = {name: latest[name] for name in recording.state if name in latest}
    recording.updates = written | substitute(recording.updates, latest)
