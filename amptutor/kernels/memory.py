"""Plans where a launch plan's temporary buffers live: in one arena, reusing what is dead."""

import bisect
from collections import defaultdict
from collections.abc import Callable

from amptutor.formats.dtypes import DType
from amptutor.kernels.primitives import Buffer, LaunchPlan, MemoryPlan, read, written
from amptutor.kernels.strides import ceil_divide

ALIGNMENT = 256


class _Arena:
    """A best-fit allocator over offsets. Neighboring gaps are joined."""

    def __init__(self) -> None:
        self.size = 0
        self._by_length: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def allocate(self, length: int) -> int:
        position = bisect.bisect_left(self._by_length, (length, 0))
        if position < len(self._by_length):
            start = self._by_length[position][1]
        else:
            start = self._start_of.get(self.size, self.size)
        end = self._remove_gap(start) if start in self._end_of else start
        if start + length < end:
            self._add_gap(start + length, end)
        self.size = max(self.size, start + length)
        return start

    def free(self, start: int, end: int) -> None:
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_gap(start)
        if end in self._end_of:
            end = self._remove_gap(end)
        self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        bisect.insort(self._by_length, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove_gap(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect.bisect_left(self._by_length, (end - start, start))]
        return end


def plan_memory(launch_plan: LaunchPlan, itemsize: Callable[[DType], int]) -> MemoryPlan:
    """A buffer lives from its first write to its last use. No kernel's buffers overlap."""

    def length(buffer: Buffer) -> int:
        return ceil_divide(max(buffer.size * itemsize(buffer.dtype), 1), ALIGNMENT) * ALIGNMENT

    last_use = {
        buffer: position
        for position, kernel in enumerate(launch_plan.kernels)
        for buffer in (*read(kernel), *written(kernel))
    }
    state = set(launch_plan.state)
    permanent = {*launch_plan.inputs, *state, *launch_plan.results}
    dying = defaultdict(list)
    for buffer, position in last_use.items():
        if buffer not in permanent:
            dying[position].append(buffer)

    arena = _Arena()
    offsets: dict[Buffer, int] = {}
    for position, kernel in enumerate(launch_plan.kernels):
        for buffer in written(kernel):
            if buffer not in offsets and buffer not in state:
                offsets[buffer] = arena.allocate(length(buffer))
        for buffer in dying[position]:
            arena.free(offsets[buffer], offsets[buffer] + length(buffer))
    for buffer in launch_plan.results:
        offsets.setdefault(buffer, 0)  # Only an empty result has no kernel that writes it.
    return MemoryPlan(offsets, arena.size)
