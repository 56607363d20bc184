"""Streams, events and capture, on a device that is as late as CUDA allows.

Queued work forms a graph of dependencies, and nothing in it runs until the host waits. Then only
the work that the wait depends on runs, so a missing wait gives stale data every time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from .emulator import KernelError
from .errors import Status, runtime_error

Action = Callable[[], object]

RELAXED_CAPTURE = 2  # cudaStreamCaptureModeRelaxed


@dataclass(eq=False, slots=True, repr=False)
class Work:
    """Something queued. With no action, it only joins its dependencies."""

    action: Action | None = None
    after: list["Work"] = field(default_factory=list)
    done: bool = False
    polls: int = 0
    launches_before: int = 0


@dataclass(eq=False)
class Capture:
    origin: "Stream"
    mode: int
    work: list[Work] = field(default_factory=list)
    invalidated: bool = False
    ended: bool = False

    def violation(self, status: Status) -> Exception:
        self.invalidated = True
        return runtime_error(status)


@dataclass(eq=False)
class Stream:
    non_blocking: bool = False
    priority: int = 0
    last: Work = field(default_factory=lambda: Work(done=True))
    capture: Capture | None = None
    last_captured: Work | None = None


@dataclass(eq=False)
class Event:
    timed: bool
    work: Work | None = None
    capture: Capture | None = None
    seconds: float = 0.0


def _unfinished(goal: Work) -> list[Work]:
    """`goal` and all that it still waits for, each after its own dependencies."""
    order, seen, stack = [], set(), [(goal, False)]
    while stack:
        work, expanded = stack.pop()
        if expanded:
            order.append(work)
        elif not work.done and work not in seen:
            seen.add(work)
            stack.append((work, True))
            stack.extend((dependency, False) for dependency in work.after)
    return order


class Timeline:
    """All the streams of a device, and the rules that order their work."""

    def __init__(self) -> None:
        self.legacy = Stream()
        self.launches = 0
        self._busy: dict[Stream, None] = {}  # In order of last use.
        self._capturing: list[Stream] = []
        self._fault: KernelError | None = None

    def submit(
        self, stream: Stream, *, action: Action | None = None, after: Work | None = None
    ) -> Work:
        work = Work(action=action, after=[after] if after else [], launches_before=self.launches)
        if capture := self.capture_of(stream):
            if capture.invalidated:
                raise runtime_error(Status.CAPTURE_INVALIDATED)
            work.after.append(stream.last_captured)
            stream.last_captured = work
            capture.work.append(work)
            return work
        self._busy = {other: None for other in self._busy if not other.last.done}
        # The legacy default stream and the blocking streams wait for each other.
        if stream is self.legacy:
            work.after += [other.last for other in self._busy if not other.non_blocking]
        elif not stream.non_blocking:
            work.after.append(self.legacy.last)
        work.after.append(stream.last)
        stream.last = work
        self._busy.pop(stream, None)
        self._busy[stream] = None
        return work

    def finish(self, goal: Work) -> None:
        for work in _unfinished(goal):
            action, work.action, work.after, work.done = work.action, None, [], True
            try:
                if action:
                    action()
            except KernelError as fault:
                self._fault = self._fault or fault

    def finish_all(self) -> None:
        # The latest first, since that is the order least likely to be meant.
        for stream in reversed(list(self._busy)):
            self.finish(stream.last)

    def raise_fault(self) -> None:
        """Report a kernel's failure. A free may have run it, and destructors swallow errors."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    def record(self, event: Event, *, stream: Stream, action: Action) -> None:
        event.work = self.submit(stream, action=None if stream.capture else action)
        event.capture = stream.capture

    def wait(self, stream: Stream, *, event: Event) -> None:
        if event.work is None:
            return
        if event.capture and event.capture.ended:
            raise runtime_error(Status.INVALID_VALUE)
        if event.capture and not stream.capture:
            if stream is self.legacy:
                raise event.capture.violation(Status.CAPTURE_IMPLICIT)
            self._join(stream, capture=event.capture)
        elif stream.capture is not event.capture:
            status = Status.CAPTURE_MERGE if event.capture else Status.CAPTURE_ISOLATION
            raise stream.capture.violation(status)
        self.submit(stream, after=event.work)

    def capture_of(self, stream: Stream) -> Capture | None:
        """The capture that `stream` is in. The legacy stream can't be used beside some."""
        if stream is self.legacy:
            for other in self._capturing:
                if not other.non_blocking:
                    raise other.capture.violation(Status.CAPTURE_IMPLICIT)
        return stream.capture

    def forbid_in_capture(self, stream: Stream) -> None:
        if capture := self.capture_of(stream):
            raise capture.violation(Status.CAPTURE_UNSUPPORTED)

    def forbid_in_any_capture(self, *, unless_relaxed: bool = False) -> None:
        for stream in self._capturing:
            if not (unless_relaxed and stream.capture.mode == RELAXED_CAPTURE):
                raise stream.capture.violation(Status.CAPTURE_UNSUPPORTED)

    def begin_capture(self, stream: Stream, *, mode: int) -> None:
        if stream is self.legacy:
            raise runtime_error(Status.CAPTURE_UNSUPPORTED)
        if stream.capture:
            raise runtime_error(Status.ILLEGAL_STATE)
        self._join(stream, capture=Capture(origin=stream, mode=mode))

    def end_capture(self, stream: Stream) -> list[Action]:
        """Return the captured actions, in an order that their dependencies allow."""
        capture = stream.capture
        if capture is None:
            raise runtime_error(Status.ILLEGAL_STATE)
        if capture.origin is not stream:
            raise capture.violation(Status.CAPTURE_UNMATCHED)
        capture.ended = True
        for member in [other for other in self._capturing if other.capture is capture]:
            member.capture = None
            self._capturing.remove(member)
        if capture.invalidated:
            raise runtime_error(Status.CAPTURE_INVALIDATED)
        actions = [work.action for work in _unfinished(stream.last_captured) if work.action]
        if len(actions) < sum(work.action is not None for work in capture.work):
            raise runtime_error(Status.CAPTURE_UNJOINED)
        return actions

    def _join(self, stream: Stream, *, capture: Capture) -> None:
        stream.capture, stream.last_captured = capture, Work()
        self._capturing.append(stream)
