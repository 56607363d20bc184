"""A launch plan as tables of tasks, which one native call walks; or two, around an all-reduce."""

import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.base import Executable, Readback, Runner, Target, call_atomically
from amptutor.backends.host_memory import HostReadback, Storage, aligned_bytes, copier
from amptutor.backends.numba.convolutions import plan_convolution
from amptutor.backends.numba.driver import TASK_ROW, driver, helpers_of, relax_address
from amptutor.backends.numba.jobs import (
    TASK_WORK,
    Argument,
    HostAddress,
    Job,
    Subroutine,
    Tasks,
    Wave,
    side_by_side,
)
from amptutor.backends.numba.maps import plan_map
from amptutor.backends.numba.native import KernelSource, address_of
from amptutor.backends.numba.products import SCRATCH_BYTES, plain, plan_matmul
from amptutor.backends.numba.reductions import plan_reduce, plan_scatter_add
from amptutor.backends.numba.storage import WideBuffer, itemsize, with_buffers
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
from amptutor.kernels.strides import ceil_divide
from amptutor.ranks.world import world
from amptutor.support.config import config


def plan_kernel(kernel: Kernel) -> list[Wave]:
    """A buffer of these jobs that the kernel does not name is needed only among them."""
    match kernel:
        case Map():
            return plan_map(kernel)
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
    raise TypeError(f"Numba's target asks for no {type(kernel).__name__}.")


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


def _buffers(arguments: Sequence[Argument]) -> Iterator[Buffer]:
    for argument in arguments:
        if isinstance(argument, HostAddress):
            yield argument.buffer
        elif isinstance(argument, Subroutine):
            yield from _buffers(argument.arguments)


class _BoundJob(NamedTuple):
    head: tuple[int, int]  # the addresses of its code and of its arguments
    tasks: Tasks | Callable[[int], Tasks]
    work: int

    def rows(self, threads: int) -> Tasks:
        tasks = self.tasks(threads) if callable(self.tasks) else self.tasks
        return [(*self.head, *task, *(0,) * (TASK_ROW - 2 - len(task))) for task in tasks]


def _interleaved(jobs: list[Tasks]) -> Tasks:
    """Jobs of one wave often read the same array, so each part of it is read while in the cache."""
    shares = [(i / len(tasks), task) for tasks in jobs for i, task in enumerate(tasks)]
    return [task for _, task in sorted(shares, key=operator.itemgetter(0))]


class _Step(NamedTuple):
    """The tables for one number of threads."""

    stretches: list[int]  # for each, the driver's first argument
    counter_count: int


class NumbaExecutable(Executable):
    def __init__(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> None:
        self._storage = storage = Storage(launch_plan, state, NumbaRunner.target)
        self._tables: list[HostArray] = []  # Kernels know them by address alone.
        self._constants: dict[bytes, int] = {}
        shared = (*launch_plan.inputs, *launch_plan.state, *launch_plan.outputs)
        wide: dict[Buffer, Buffer] = {
            b: WideBuffer(b.size, b.dtype) for b in shared if b.dtype.is_half
        }
        addresses = {wide.get(b, b): array.ctypes.data for b, array in storage.arrays.items()}
        plans = [
            plan_kernel(with_buffers(kernel, wide))
            for kernel in (*launch_plan.kernels, KernelGroup(tuple(_commit_maps(launch_plan))))
        ]
        self._place_temporaries(plans, addresses)
        self._stretches = [
            [[self._bind(job, addresses) for job in wave] for wave in stretch]
            for stretch in launch_plan.stretches(plans)
        ]
        self._between = []
        if (all_reduce := launch_plan.all_reduce) is not None:
            self._between = world.summing(*(storage.arrays[buffer] for buffer in all_reduce))
        # Waking a helper takes some tens of microseconds.
        works = [sum(job.work for job in wave) for plan in plans for wave in plan]
        self._is_long = sum(works) > 32 * TASK_WORK and max(works) >= 2 * TASK_WORK
        self._steps: dict[int, _Step] = {}
        self._alone = self._calls(threads=1)

    def _place_temporaries(self, plans: list[list[Wave]], addresses: dict[Buffer, int]) -> None:
        offsets: dict[Buffer, int] = {}
        size = 0
        for plan in plans:
            end = 0
            for buffer in (b for wave in plan for job in wave for b in _buffers(job.arguments)):
                if buffer not in addresses and buffer not in offsets:
                    offsets[buffer] = end
                    end += ceil_divide(buffer.size * itemsize(buffer), ALIGNMENT) * ALIGNMENT
            size = max(size, end)
        start = self._table(aligned_bytes(size))
        addresses.update((buffer, start + offset) for buffer, offset in offsets.items())

    def _table(self, values: Any) -> int:
        self._tables.append(
            values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        )
        return self._tables[-1].ctypes.data

    def _bind(self, job: Job, addresses: dict[Buffer, int]) -> _BoundJob:
        words = [self._word(argument, addresses) for argument in job.arguments]
        return _BoundJob((address_of(job.source), self._table(words)), job.tasks, job.work)

    def _word(self, argument: Argument, addresses: dict[Buffer, int]) -> int:
        match argument:
            case HostAddress(buffer, offset):
                return addresses[buffer] + offset * itemsize(buffer)
            case KernelSource():
                return address_of(argument)
            case Subroutine(source, arguments):
                return self._table([self._word(a, addresses) for a in (source, *arguments)])
            case bytes():
                return int(np.frombuffer(argument.ljust(8, b"\0"), np.int64)[0])
            case np.ndarray():
                # Layers of one shape share their offsets, of which each pixel may have one.
                if (content := argument.tobytes()) not in self._constants:
                    self._constants[content] = np.frombuffer(content, np.uint8).ctypes.data
                return self._constants[content]
        return argument

    def _lay_out(self, threads: int) -> _Step:
        tasks: list[tuple[int, ...]] = []
        layouts = []
        for stretch in self._stretches:
            waves = []
            for wave in stretch:
                rows = _interleaved([job.rows(threads) for job in wave])
                is_shared = len(rows) > 1 and sum(job.work for job in wave) >= 2 * TASK_WORK
                waves.append((len(tasks), len(rows), is_shared))
                tasks += rows
            layouts.append((self._table(waves), len(waves)))
        scratch = self._table(aligned_bytes(threads * SCRATCH_BYTES))
        rest = (self._table(tasks), scratch, SCRATCH_BYTES, threads, relax_address())
        counter_count = 1 + sum(map(len, self._stretches)) + len(tasks)
        return _Step([self._table([*layout, *rest]) for layout in layouts], counter_count)

    def _calls(self, threads: int) -> list[Callable[[], object]]:
        if threads not in self._steps:
            self._steps[threads] = self._lay_out(threads)
        first, *others = (self._run(step, threads) for step in self._steps[threads].stretches)
        return [*first, *self._between, *itertools.chain(*others)]

    def _run(self, step: int, threads: int) -> list[Callable[[], object]]:
        if threads == 1:
            return [partial(driver(), step, 0, 0)]
        # Each call has its own counters, so a helper that comes late finds nothing left to claim.
        counters = np.zeros(self._steps[threads].counter_count, np.int64)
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
    target = Target(updates_in_place=True, stores_halves=True, fuses_relu_gradients=True)

    def load(self, launch_plan: LaunchPlan, state: Sequence[HostArray]) -> Executable:
        return NumbaExecutable(launch_plan, state)
