"""What a GPU would be given for a plan. Planning needs no GPU, so any reader can look."""

import dataclasses
import itertools
import re
import textwrap

from amptutor.backends.cuda.planning import TARGET, LaunchSummary, describe_launches, size_in_bytes
from amptutor.compiler.pipeline import resume
from amptutor.inspection.steps import GraphStep
from amptutor.lessons.launch_names import ops_by_kernel
from amptutor.observe.plan import Plan
from amptutor.support.tables import format_table

_OPS_WIDTH = 26  # The table then fits a window of 900 pixels, beside the file browser.
# What the first line that matches each pattern is for, in the kernel of an elementwise op.
_COMMENTS = {
    r"__global__": "A kernel: thousands of threads run this function at once.",
    r"unsigned count": "How many items there are. Each thread takes one.",
    r"Pack<.*\bin0,": "The input. A Pack is a few neighbors, loaded together.",
    r"Pack<.*\bout0,": "The output.",
    r"unsigned item =": "This thread's number: its block, and its place in it.",
    r"item >= count": "The last block may have threads to spare.",
    r"in0_pack =": "Load this thread's pack.",
    r"#pragma unroll": "For each value in the pack:",
    r"widen\(": "All arithmetic is in float32, so a half input would widen.",
    r"narrow<__half>": "Round to float16. Beyond its range, this gives inf.",
    r"narrow<__nv_bfloat16>": "Round to bfloat16.",
    r"= out0_pack;": "Store the pack.",
}


class CudaView:
    """A step's `launches`, their CUDA `source` and its memory, on a GPU of this capability.

    `working_bytes` is the inputs and the planned arena, without the kernels' own scratch space.
    Printing it lists the launches, with the ops that they compute.
    """

    def __init__(self, plan: Plan, *, capability: tuple[int, int] = (8, 0)) -> None:
        assert isinstance(plan._step, GraphStep)
        step = plan._step.compilation
        self._lowered = resume(step.at(step.stage, target=TARGET), until="lower")
        launch_plan = resume(self._lowered).launch_plan
        self._launch_plan, self._capability = launch_plan, capability
        self.source, self.launches = describe_launches(launch_plan, capability)
        self.state_bytes = sum(map(size_in_bytes, launch_plan.state))
        assert launch_plan.memory is not None
        self.working_bytes = launch_plan.memory.size + sum(map(size_in_bytes, launch_plan.inputs))

    @property
    def tensor_core_launches(self) -> int:
        return sum(map(_uses_tensor_cores, self.launches))

    def __repr__(self) -> str:
        rows: list[tuple[str, str, str]] = []
        done = 0
        names = ops_by_kernel(self._lowered, self._launch_plan)
        for kernel, ops in zip(self._launch_plan.kernels, names, strict=True):
            alone = dataclasses.replace(self._launch_plan, kernels=(kernel,), commits=())
            if launches := describe_launches(alone, self._capability).launches:
                first, done = done + 1, done + len(launches)
                numbers = f"{first}-{done}" if done > first else str(first)
                lines = textwrap.wrap(", ".join(ops), _OPS_WIDTH, break_long_words=False)
                kinds = dict.fromkeys(map(_kind, launches))
                rows += itertools.zip_longest([numbers], kinds, lines, fillvalue="")
        if done < len(self.launches):
            rows.append((str(done + 1), "commit", "the scale, and other state"))
        return format_table(("launch", "kernel", "ops"), rows)


def commented(source: str) -> str:
    """The source of a map's kernel, with a comment above each line that has a part to play."""
    lines, unused = [], dict(_COMMENTS)
    for line in source.splitlines():
        indent = line[: len(line) - len(line.lstrip())]
        for pattern in [pattern for pattern in unused if re.search(pattern, line)]:
            lines.append(f"{indent}// {unused.pop(pattern)}")
        lines.append(line)
    return "\n".join(lines)


def _uses_tensor_cores(launch: LaunchSummary) -> bool:
    return "TensorCoreEngine" in launch.source


def _kind(launch: LaunchSummary) -> str:
    kind = launch.name.rpartition("_")[0]  # A name ends in a hash of its source.
    return f"{kind} (tensor cores)" if _uses_tensor_cores(launch) else kind
