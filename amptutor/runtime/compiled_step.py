"""One compilation, lowered and loaded onto its device."""

from collections.abc import Sequence

from amptutor.backends.base import Backend, DeviceArray
from amptutor.compiler.binding import bound_arrays
from amptutor.compiler.fusion import lower_and_fuse
from amptutor.compiler.pipeline import Compilation
from amptutor.core.dtypes import HostArray
from amptutor.frontend import state
from amptutor.ranks.world import world
from amptutor.runtime.events import EventQueue, ReportLayout
from amptutor.runtime.fingerprint import Fingerprint
from amptutor.runtime.inputs import Signature
from amptutor.runtime.replica import Replica, SharedAt

# By this training call, even a small model has spent as long in NumPy as Numba takes to compile.
LONG_RUN = 10_000


class CompiledStep:
    def __init__(
        self, compilation: Compilation, signature: Signature, next_call: int, shared_at: SharedAt
    ) -> None:
        program, bindings, setup = compilation.program, compilation.bindings, compilation.setup
        self.compilation = compilation
        self.signature = signature
        self.fingerprint: Fingerprint = {}
        self.backend = bindings.backend
        self._trains = bool(setup.optimizations)
        self._runner: type[Backend] | None = None
        self._load(is_long_run=self._trains and next_call >= LONG_RUN)
        has_peers = self._trains and setup.place is not None and setup.place.size > 1
        self._replica = Replica(compilation, signature, shared_at) if has_peers else None
        self._follows_peers = False  # to Numba
        self.layout = ReportLayout(compilation, self.schedule.checks)
        self.output_types = [program.by_name[name].type for name in program.outputs]
        self._memory = [(t, t._array) for t in bindings.tensors.values() if t._is_state]

    def _load(self, *, is_long_run: bool) -> None:
        compilation = self.compilation
        runner = self.backend.for_workload(compilation.training_work, is_long_run=is_long_run)
        if type(runner) is not self._runner:
            program, fusion = compilation.program, compilation.setup.fusion
            schedule = lower_and_fuse(program, fusion, in_place=runner.updates_in_place)
            executable = runner.load(schedule, bound_arrays(program, compilation.bindings))
            self.schedule, self.executable, self._runner = schedule, executable, type(runner)
        self._is_long_run = is_long_run

    @property
    def kernels(self) -> str:
        return type(self.executable).__name__.removesuffix("Executable")

    def is_still_bound(self) -> bool:
        """False once state has moved, as a scaler does that graphs on two devices share."""
        return all(tensor._array is array for tensor, array in self._memory)

    def launch(
        self, inputs: Sequence[DeviceArray | HostArray], events: EventQueue
    ) -> list[DeviceArray]:
        is_long_run = self._follows_peers or (self._trains and events.next_call >= LONG_RUN)
        if is_long_run != self._is_long_run:
            self._load(is_long_run=is_long_run)
        if self._replica is None:
            if world.place.size > 1:  # This rank alone writes these.
                for name in self.compilation.program.updates:
                    state.note_edit(self.compilation.bindings.tensors[name])
            return self.executable.launch(inputs, events.reports, self.layout)
        uses_numba = self.kernels == "Numba"
        with self._replica.in_step(uses_numba=uses_numba) as any_uses_numba:
            if any_uses_numba and not uses_numba:
                self._follows_peers = True
                self._load(is_long_run=True)
            return self.executable.launch(inputs, events.reports, self.layout)
