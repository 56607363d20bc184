"""Plays a recording on our tensors, eagerly or into a trace, in the name of the PyTorch code."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from amptutor.amp.control import auto_cast
from amptutor.frontend import Tensor, conversion, state, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.writes import Writes
from amptutor.ir import regions
from amptutor.pytorch.importing import aten
from amptutor.pytorch.importing.exported import (
    READ_DTYPE,
    WRITE_THROUGH,
    Autocast,
    ExportedCall,
    ExportedOp,
    Name,
    names_in,
    substitute,
)


class Playback:
    """One run. `state` has the parameters and buffers by path; `path` is the model's own."""

    def __init__(
        self, recording: ExportedCall, state: Mapping[str, Tensor], device: str, path: str = ""
    ) -> None:
        self.recording, self.device, self.path = recording, device, path
        self.values: dict[Name, Any] = {name: state[key] for name, key in recording.state.items()}
        self.values |= {name: tensor.to(device) for name, tensor in recording.constants.items()}
        self._regions: dict[Autocast, regions.Region | None] = {}

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        recording, values = self.recording, self.values
        values.update(zip(recording.inputs, inputs, strict=True))
        kept = {*recording.outputs, *recording.updates, *recording.updates.values()}
        last_use = {n: step for step in recording.steps for n in names_in((step.args, step.kwargs))}
        for step in recording.steps:
            with self._as_in_pytorch(step):
                values[step.result] = self.play(step)
            for name in set(names_in((step.args, step.kwargs))) - kept:
                if last_use[name] is step:
                    del values[name]
        # A buffer that is returned must not change afterwards.
        outputs = [
            values[n].clone() if n in recording.state else values[n] for n in recording.outputs
        ]
        self.update([(values[name], values[new]) for name, new in recording.updates.items()])
        return outputs

    def update(self, writes: Writes) -> None:
        with no_grad():
            state.write(writes)

    def _enter(self, block: Autocast) -> None:
        """All the ops of one block share one region, so that views can outline it."""
        if block not in self._regions:
            with auto_cast(enable=block.enabled, dtype=block.dtype):
                assert regions.current.region is not None
                self._regions[block] = replace(regions.current.region, source=block.source)
        regions.current.region = self._regions[block]

    @contextmanager
    def _as_in_pytorch(self, step: ExportedOp) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, regions.current, "region", regions.current.region)
            for block in step.regions:
                self._enter(block)
            if not step.has_grad:
                stack.enter_context(no_grad())
            if (trace := tracing.current.trace) is not None:
                metadata = tracing.NodeMetadata(
                    "forward", None, step.source, regions.current.region
                )
                module = ".".join(filter(None, (self.path, step.module)))
                stack.enter_context(trace.inside(module, metadata))
            yield

    def play(self, step: ExportedOp) -> Any:
        args, kwargs = substitute(step.args, self.values), substitute(step.kwargs, self.values)
        name = step.op.partition(".")[0]
        if name == READ_DTYPE:
            return None
        if name == WRITE_THROUGH:
            return aten.write_through(*args)
        if step.type is not None and name in aten.CONSTANTS:
            array = np.broadcast_to(aten.CONSTANTS[name](*args), step.type.shape)
            return conversion.upload(array, step.type.dtype, self.device)
        if step.type is not None and name in aten.RANDOM:
            return aten.RANDOM[name](step.type.shape, dtype=step.type.dtype, device=self.device)
        translation = aten.TRANSLATIONS.get(step.op) or aten.TRANSLATIONS.get(name)
        if translation is None:
            raise NotImplementedError
        result = translation(*args, **kwargs)
        # An in-place op keeps the dtype of the tensor that it writes to.
        is_widened = step.writes and result.dtype is not args[0].dtype
        return aten.cast(result, args[0].dtype) if is_widened else result
