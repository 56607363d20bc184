"""What the engine asks of a back end."""

import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from amptutor.formats.dtypes import DType, HostArray, Shape
from amptutor.kernels.primitives import LaunchPlan

# A flat, dense array in a back end's own form. Only that back end looks inside.
DeviceArray = Any


def call_atomically(calls: Iterable[Callable[[], object]]) -> None:
    """Python raises KeyboardInterrupt only between bytecodes, and this loop is all in C."""
    deque(map(operator.call, list(calls)), maxlen=0)


class Readback(Protocol):
    """One call's `LaunchPlan.report`, which may still be on its way from the device."""

    def is_ready(self) -> bool:
        """Whether `read` would return at once. It never waits."""

    def read(self) -> HostArray:
        """The float64 vector, after waiting if need be. It may be read again at any time."""


class Executable(ABC):
    """A launch plan bound to its state and to planned memory, ready to run any number of times."""

    @abstractmethod
    def launch(
        self,
        inputs: Sequence[DeviceArray | HostArray],
        reports: deque[tuple[Any, Readback]],
        tag: Any,
    ) -> list[DeviceArray]:
        """Runs the launch plan and returns outputs that later calls leave alone.

        An input is an array of this back end, or a NumPy array of any shape, layout and dtype
        that is converted; the caller may overwrite it as soon as this returns.

        If there is a report, `(tag, report)` joins `reports`. That and the commits happen
        together or not at all, even under a KeyboardInterrupt. A failed check either raises here
        and adds no report, or shows in the report.
        """


class Target(NamedTuple):
    """What the compiler must know of a runner."""

    # Whether a launch, once begun, always runs to its end. Only then may kernels write to state.
    updates_in_place: bool = False
    stores_halves: bool = False  # in two bytes, and not as float32
    fuses_relu_gradients: bool = False  # Its matmuls and convolutions take a `gate`.
    recomputes_scores: bool = False  # It has a kernel for `FusedAttention`.

    def storage(self, dtype: DType) -> DType:
        return dtype if self.stores_halves else dtype.compute

    def itemsize(self, dtype: DType) -> int:
        return self.storage(dtype).itemsize


class MemoryUsage(NamedTuple):
    """A GPU's bytes: those in live arrays, and those that the pool has taken from the driver."""

    allocated: int = 0
    peak_allocated: int = 0
    reserved: int = 0
    peak_reserved: int = 0


class Runner(ABC):
    """Runs whole steps. Each back end is one, and Numba is another for the CPU's arrays."""

    target = Target()

    @abstractmethod
    def load(self, launch_plan: LaunchPlan, state: Sequence[DeviceArray]) -> Executable:
        """Binds `launch_plan.state` to these arrays, which commits then overwrite in place.

        Raises `DeviceError`, before it allocates, if the planned memory exceeds the device's.
        """


class Backend(Runner):
    """Work that a back end is given takes effect in the order given, from whichever thread."""

    @property
    @abstractmethod
    def device(self) -> str:
        """The name: "cpu", "cuda" for the first GPU, then "cuda:1" and so on."""

    @abstractmethod
    def describe(self) -> str:
        """The device as people know it, for dashboards and logs."""

    @abstractmethod
    def upload(self, array: HostArray, dtype: DType) -> DeviceArray:
        """A copy of `array` in row-major order, converted to `dtype`."""

    @abstractmethod
    def download(self, array: DeviceArray, dtype: DType) -> HostArray:
        """A flat copy of dtype `dtype.numpy`."""

    @abstractmethod
    def copy(self, array: DeviceArray) -> DeviceArray: ...

    @abstractmethod
    def assign(self, pairs: Sequence[tuple[DeviceArray, DeviceArray]]) -> None:
        """Overwrites each first array with the second: all of them or, if interrupted, none."""

    @abstractmethod
    def run(self, launch_plan: LaunchPlan, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Runs an eager op's launch plan, which has no state, into new arrays.

        A failed check raises at once. The same launch plan object comes again for the same op.
        """

    @abstractmethod
    def export(self, array: DeviceArray, shape: Shape, dtype: DType, **options: Any) -> Any:
        """A DLPack capsule of a copy. `options` are the arguments of `__dlpack__`."""

    @abstractmethod
    def dlpack_device(self) -> tuple[int, int]: ...

    @abstractmethod
    def adopt(self, source: Any) -> tuple[DeviceArray, Shape, DType]:
        """A dense copy of a DLPack object that lives on this device."""

    def __deepcopy__(self, memo: object) -> "Backend":
        return self
