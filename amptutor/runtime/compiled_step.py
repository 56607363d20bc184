"""One compilation, lowered and loaded onto its device."""

from collections.abc import Sequence

from amptutor.backends import runner_for
from amptutor.backends.base import DeviceArray, Runner
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.formats.dtypes import HostArray
from amptutor.frontend import writes
from amptutor.frontend.dependencies.journal import are_identical
from amptutor.ranks.world import world
from amptutor.runtime.events import EventQueue, ReportLayout
from amptutor.runtime.guards import settings_of
from amptutor.runtime.inputs import Signature
from amptutor.runtime.members import Members, bound_arrays
from amptutor.runtime.replica import Replica, SharedAt

# By this training call, even a small model has spent as long in NumPy as Numba takes to compile.
LONG_RUN = 10_000


class CompiledStep:
    def __init__(
        self,
        compilation: Compilation,
        members: Members,
        signature: Signature,
        next_call: int,
        shared_at: SharedAt,
    ) -> None:
        program, setup = compilation.program, compilation.setup
        self.compilation = compilation
        self.signature = signature
        self.settings = settings_of(members)
        self.backend = compilation.bindings.backend
        self.tensors = members.bound_tensors(compilation.bindings)
        self._trains = bool(setup.optimizers)
        self._runner: type[Runner] | None = None
        self._load(is_long_run=self._trains and next_call >= LONG_RUN)
        self._replica = None
        if self._trains and setup.place is not None and setup.place.size > 1:
            self._replica = Replica(compilation, members, self.tensors, signature, shared_at)
        self._follows_peers = False  # to Numba
        self.layout = ReportLayout(program, self.launch_plan.checks, members)
        self.output_types = [program.by_name[name].type for name in program.outputs]
        self._memory = [(t, t._array) for t in self.tensors.values() if t._is_state]

    def _load(self, *, is_long_run: bool) -> None:
        step = self.compilation
        runner = runner_for(self.backend, step.training_work, is_long_run=is_long_run)
        if type(runner) is not self._runner:
            launch_plan = resume(step.at(step.stage, target=runner.target)).launch_plan
            arrays = bound_arrays(step.program.nodes, self.tensors, step.bindings)
            self.executable, self.launch_plan = runner.load(launch_plan, arrays), launch_plan
            self._runner = type(runner)
        self._is_long_run = is_long_run

    @property
    def kernels(self) -> str:
        return type(self.executable).__name__.removesuffix("Executable")

    def is_still_bound(self, members: Members) -> bool:
        """False once state was replaced or has moved, as a scaler does that two devices share."""
        now = members.bound_tensors(self.compilation.bindings).values()
        return are_identical([*now], [*self.tensors.values()]) and all(
            t._array is a for t, a in self._memory
        )

    def launch(
        self, inputs: Sequence[DeviceArray | HostArray], events: EventQueue
    ) -> list[DeviceArray]:
        is_long_run = self._follows_peers or (self._trains and events.next_call >= LONG_RUN)
        if is_long_run != self._is_long_run:
            self._load(is_long_run=is_long_run)
        if self._replica is None:
            if world.place.size > 1:  # This rank alone writes these.
                for name in self.compilation.program.updates:
                    writes.note_edit(self.tensors[name])
            return self.executable.launch(inputs, events.reports, self.layout)
        uses_numba = self.kernels == "Numba"
        with self._replica.in_step(uses_numba=uses_numba) as any_uses_numba:
            if any_uses_numba and not uses_numba:
                self._follows_peers = True
                self._load(is_long_run=True)
            return self.executable.launch(inputs, events.reports, self.layout)
