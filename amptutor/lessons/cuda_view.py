"""What a GPU would be given for a plan. Planning needs no GPU, so any reader can look."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from amptutor.backends.base import Target
from amptutor.backends.cuda.planning import LaunchSummary, describe_launches, size_in_bytes
from amptutor.compiler.pipeline import resume
from amptutor.inspection.steps import GraphStep
from amptutor.kernels.primitives import Buffer, read, written
from amptutor.observe.plan import Plan
from amptutor.support.tables import format_table


class CudaView:
    """A step's `launches`, their CUDA `source` and its memory, on a GPU of this capability.

    `working_bytes` is the inputs and the planned arena, without the kernels' own scratch space.
    Printing it lists the launches, with the tensors that they read and write.
    """

    def __init__(self, plan: Plan, *, capability: tuple[int, int] = (8, 0)) -> None:
        assert isinstance(plan._step, GraphStep)
        step = plan._step.compilation
        target = Target(updates_in_place=True, stores_halves=True)
        launch_plan = resume(step.at(step.stage, target=target)).launch_plan
        self._launch_plan, self._capability = launch_plan, capability
        self.source, self.launches = describe_launches(launch_plan, capability)
        self.state_bytes = sum(map(size_in_bytes, launch_plan.state))
        assert launch_plan.memory is not None
        self.working_bytes = launch_plan.memory.size + sum(map(size_in_bytes, launch_plan.inputs))

    @property
    def tensor_core_launches(self) -> int:
        return sum(map(_uses_tensor_cores, self.launches))

    def __repr__(self) -> str:
        rows, done = [], 0
        for kernel in self._launch_plan.kernels:
            alone = dataclasses.replace(self._launch_plan, kernels=(kernel,), commits=())
            if launches := describe_launches(alone, self._capability).launches:
                first, done = done + 1, done + len(launches)
                numbers = f"{first}-{done}" if done > first else str(first)
                kinds = ", ".join(dict.fromkeys(map(_kind, launches)))
                rows.append((numbers, kinds, _listed(read(kernel)), _listed(written(kernel))))
        if done < len(self.launches):
            rows.append((str(done + 1), "commit", "the new state", "the state"))
        return format_table(("launch", "kernel", "reads", "writes"), rows)


def _uses_tensor_cores(launch: LaunchSummary) -> bool:
    return "TensorCoreEngine" in launch.source


def _kind(launch: LaunchSummary) -> str:
    kind = launch.name.rpartition("_")[0]  # A name ends in a hash of its source.
    return f"{kind} (tensor cores)" if _uses_tensor_cores(launch) else kind


def _listed(buffers: Iterable[Buffer]) -> str:
    """Scalars are named only where there is nothing larger."""
    kinds = Counter(f"{b.dtype}[{b.size}]" for b in dict.fromkeys(buffers) if b.size > 1)
    listed = (f"{count} × {kind}" if count > 1 else kind for kind, count in kinds.items())
    return ", ".join(listed) or "scalars"
