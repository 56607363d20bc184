"""Gathers maps and reductions that do not wait for each other, to be launched as one.

So all the weights' norms are one launch, and all their updates another, however many there are.
"""

from amptutor.kernels.primitives import (
    Buffer,
    Kernel,
    KernelGroup,
    LaunchPlan,
    Map,
    Reduce,
    read,
    written,
)


def batch_independent_kernels(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
    slots: list[Kernel | list[Map | Reduce]] = []
    # Only the latest run of batches takes in more. An earlier one would hold results for long.
    run_start, run_end = 0, 0
    last_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for kernel in launch_plan.kernels:
        sources, targets = list(read(kernel)), written(kernel)
        slot = len(slots)
        if isinstance(kernel, Map | Reduce) and sealed.isdisjoint(targets):
            waits = [last_write.get(b, -1) for b in sources] + [
                last_use.get(b, -1) for b in targets
            ]
            slot = max(max(waits) + 1, run_start)
            if slot >= run_end:
                slot = len(slots)
                run_start, run_end = run_start if run_end == slot else slot, slot + 1
                slots.append([])
            members = slots[slot]
            assert isinstance(members, list)
            members.append(kernel)
        else:
            slots.append(kernel)
        last_write.update(dict.fromkeys(targets, slot))
        last_use.update({b: max(slot, last_use.get(b, -1)) for b in (*sources, *targets)})
    return launch_plan.with_kernels(
        slot
        if not isinstance(slot, list)
        else KernelGroup(tuple(slot))
        if len(slot) > 1
        else slot[0]
        for slot in slots
    )
