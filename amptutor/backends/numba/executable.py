"""A launch plan as tables of tasks, which one native call walks; or two, around an all-reduce."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from amptutor.backends.base import Executable, Readback, Runner, Target, call_atomically
from amptutor.backends.host_memory import HostReadback, Storage, aligned_bytes, copier
from amptutor.backends.numba.convolutions import plan_convolution
from amptutor.backends.numba.driver import TASK_ROW, driver, helpers_of, relax_address
from amptutor.backends.numba.jobs import (
    TASK_WORK,
    Argument,
    HostAddress,
    Wave,
    itemsize,
    side_by_side,
)
from amptutor.backends.numba.loops import plan_map, plan_reduce, plan_scatter_add
from amptutor.backends.numba.native import address_of
from amptutor.backends.numba.products import SCRATCH_BYTES, plain, plan_matmul
from amptutor.formats.dtypes import HostArray, boolean
from amptutor.kernels.memory import ALIGNMENT
from amptutor.kernels.primitives import (
    AllReduce,
    Buffer,
    Convolution,
    FusedEpilogue,
    Instruction,
    Kernel,
    KernelGroup,
    LaunchPlan,
    Map,
    Matmul,
    Operand,
    Reduce,
    ScatterAdd,
    Store,
)
from amptutor.ranks.world import world
from amptutor.support.config import config


def plan_kernel(kernel: Kernel) -> list[Wave]:
    """A buffer of these jobs that the kernel does not name is needed only among them."""
    match kernel:
        case Map():
            return [[plan_map(kernel)]]
        case Reduce():
            return plan_reduce(kernel)
        case ScatterAdd():
            return [[plan_scatter_add(kernel)]]
        case AllReduce():
            return []  # MPI's work
        case KernelGroup():
            return side_by_side(map(plan_kernel, kernel.members))
        case Matmul() | Convolution():
            return plan_kernel(plain(kernel))
        case FusedEpilogue(Matmul() as matmul):
            return plan_matmul(matmul, kernel)
        case FusedEpilogue(contraction):
            assert isinstance(contraction, Convolution)
            return plan_convolution(contraction, kernel)


def _commit_maps(launch_plan: LaunchPlan) -> Iterator[Map]:
    for state, source in launch_plan.commits:
        home, dtype = Operand(state, (1,)), state.dtype.compute
        formula = [Instruction("load", dtype, (), Operand(source, (1,)))]
        if launch_plan.fault is not None:
            formula.append(Instruction("load", boolean, (), Operand(launch_plan.fault, (0,))))
            formula += [
                Instruction("load", dtype, (), home),
                Instruction("where", dtype, (1, 2, 0)),
            ]
        if state.size:
            yield Map((state.size,), tuple(formula), (Store(len(formula) - 1, home),))


class NumbaExecutable(Executable):
    def __init__(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> None:
        self._storage = storage = Storage(launch_plan, state)
        self._tables: list[HostArray] = []  # Kernels know them by address alone.
        addresses = {buffer: array.ctypes.data for buffer, array in storage.arrays.items()}
        plans = [
            plan_kernel(k)
            for k in (*launch_plan.kernels, KernelGroup(tuple(_commit_maps(launch_plan))))
        ]
        self._place_temporaries(plans, addresses)

        waves: list[tuple[int, int, int]] = []
        tasks: list[tuple[int, ...]] = []
        for wave in (wave for plan in plans for wave in plan):
            first = len(tasks)
            for job in wave:
                head = (
                    address_of(job.source),
                    self._table([self._word(a, addresses) for a in job.arguments]),
                )
                tasks += [(*head, *task, *(0,) * (TASK_ROW - 2 - len(task))) for task in job.tasks]
            count = len(tasks) - first
            waves.append(
                (first, count, count > 1 and sum(job.work for job in wave) >= 2 * TASK_WORK)
            )
        self._between = []
        if (all_reduce := launch_plan.all_reduce) is not None:
            self._between = world.summing(*(storage.arrays[buffer] for buffer in all_reduce))
        task_table = self._table(tasks)
        rows = iter(waves)
        self._layouts = [
            (self._table([next(rows) for _ in stretch]), len(stretch), task_table)
            for stretch in launch_plan.stretches(plans)
        ]
        self._counter_count = 1 + len(waves) + len(tasks)
        # Waking a helper takes some tens of microseconds.
        work = sum(job.work for plan in plans for wave in plan for job in wave)
        self._is_long = work > 32 * TASK_WORK and any(is_shared for _, _, is_shared in waves)
        self._steps: dict[int, list[int]] = {}
        self._alone = self._calls(threads=1)

    def _place_temporaries(self, plans: list[list[Wave]], addresses: dict[Buffer, int]) -> None:
        offsets: dict[Buffer, int] = {}
        size = 0
        for plan in plans:
            end = 0
            for argument in (a for wave in plan for job in wave for a in job.arguments):
                if isinstance(argument, HostAddress) and not (
                    argument.buffer in addresses or argument.buffer in offsets
                ):
                    offsets[argument.buffer] = end
                    end += (
                        -(-argument.buffer.size * itemsize(argument.buffer) // ALIGNMENT)
                        * ALIGNMENT
                    )
            size = max(size, end)
        start = self._table(aligned_bytes(size))
        addresses.update((buffer, start + offset) for buffer, offset in offsets.items())

    def _table(self, values: Any) -> int:
        self._tables.append(
            values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        )
        return self._tables[-1].ctypes.data

    def _word(self, argument: Argument, addresses: dict[Buffer, int]) -> int:
        if isinstance(argument, HostAddress):
            return addresses[argument.buffer] + argument.offset * itemsize(argument.buffer)
        if isinstance(argument, bytes):
            return int(np.frombuffer(argument.ljust(8, b"\0"), np.int64)[0])
        return self._table(argument) if isinstance(argument, np.ndarray) else argument

    def _calls(self, threads: int) -> list[Callable[[], object]]:
        if threads not in self._steps:  # For each stretch, the driver's first argument.
            scratch = self._table(aligned_bytes(threads * SCRATCH_BYTES))
            rest = (scratch, SCRATCH_BYTES, threads, relax_address())
            self._steps[threads] = [self._table([*layout, *rest]) for layout in self._layouts]
        first, *others = (self._run(step, threads) for step in self._steps[threads])
        return [*first, *self._between, *itertools.chain(*others)]

    def _run(self, step: int, threads: int) -> list[Callable[[], object]]:
        if threads == 1:
            return [partial(driver(), step, 0, 0)]
        # Each call has its own counters, so a helper that comes late finds nothing left to claim.
        counters = np.zeros(self._counter_count, np.int64)
        run = partial(driver(), step, counters.ctypes.data)
        helpers = helpers_of(os.getpid())
        helpers.grow_to(threads - 1)
        jobs = [(partial(run, thread), (self, counters)) for thread in range(1, threads)]
        return [*(partial(helpers.jobs.put, job) for job in jobs), partial(run, 0)]

    def launch(
        self, inputs: Sequence[HostArray], reports: deque[tuple[Any, Readback]], tag: Any
    ) -> list[HostArray]:
        storage = self._storage
        storage.take_inputs(inputs)
        threads = config.cpu_threads if self._is_long else 1
        calls = self._calls(threads) if threads > 1 else [*self._alone]
        if storage.report is not None:
            values = np.empty_like(storage.report)
            calls += [
                copier(values, storage.report),
                partial(reports.append, (tag, HostReadback(values))),
            ]
        call_atomically(calls)
        return [output.copy() for output in storage.outputs]


class NumbaRunner(Runner):
    target = Target(updates_in_place=True)

    def load(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> Executable:
        return NumbaExecutable(launch_plan, state)
