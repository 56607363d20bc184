"""Devices, streams, events and graphs of the CUDA runtime, under the names of CuPy's bindings."""

import time

from .device import Device
from .emulator import MAX_BLOCK, MAX_GRID
from .errors import Status, runtime_error
from .streams import RELAXED_CAPTURE, Event, Stream

_NON_BLOCKING = 1  # cudaStreamNonBlocking
_DISABLE_TIMING = 2  # cudaEventDisableTiming
_MULTIPROCESSORS = 4
_SHARED_BYTES = 48 << 10


class DeviceApi:
    def __init__(self, device: Device) -> None:
        self._device = device

    def driverGetVersion(self):
        from cupy_backends.cuda.api.driver import get_build_version

        return get_build_version() if self._device.settings.driver else 0

    def getDeviceCount(self):
        return self._device.settings.count

    def getDevice(self):
        return self._device.current

    def setDevice(self, device):
        self._check(device)
        self._device.current = device

    def _check(self, device):
        if not 0 <= device < self.getDeviceCount():
            raise runtime_error(Status.INVALID_DEVICE)

    def _ensure_context(self):
        """A device always has its context."""

    def deviceGetPCIBusId(self, device):
        self._check(device)
        return f"0000:{device:02x}:00.0"

    def getDeviceProperties(self, device):
        self._check(device)
        return {
            "name": self._device.name.encode(),
            "major": self._device.capability // 10,
            "minor": self._device.capability % 10,
            "totalGlobalMem": self._device.settings.memory_limit,
            "multiProcessorCount": _MULTIPROCESSORS,
            "sharedMemPerBlock": _SHARED_BYTES,
            "warpSize": 32,
            "maxThreadsPerBlock": 1024,
            "maxThreadsPerMultiProcessor": 1024,
            "maxThreadsDim": MAX_BLOCK,
            "maxGridSize": MAX_GRID,
            "canMapHostMemory": 1,
            "unifiedAddressing": 1,
        }

    def deviceGetAttribute(self, attribute, device):
        """Unlisted attributes are 0, which for most means "not supported"."""
        properties = self.getDeviceProperties(device)
        values = {  # By cudaDeviceAttr.
            1: properties["maxThreadsPerBlock"],
            **dict(enumerate(MAX_BLOCK + MAX_GRID, start=2)),
            8: properties["sharedMemPerBlock"],
            10: properties["warpSize"],
            16: properties["multiProcessorCount"],
            19: properties["canMapHostMemory"],
            39: properties["maxThreadsPerMultiProcessor"],
            41: properties["unifiedAddressing"],
            75: properties["major"],
            76: properties["minor"],
        }
        return values.get(attribute, 0)

    def deviceSynchronize(self):
        self._device.timeline.forbid_in_any_capture()
        self._device.counts.synchronizations += 1
        self._device.timeline.finish_all()
        self._device.timeline.raise_fault()


class StreamApi:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._timeline = device.timeline
        self._lookup = device.lookup

    def streamCreate(self):
        return self.streamCreateWithFlags(0)

    def streamCreateWithFlags(self, flags):
        return self.streamCreateWithPriority(flags, 0)

    def streamCreateWithPriority(self, flags, priority):
        stream = Stream(non_blocking=bool(flags & _NON_BLOCKING), priority=priority)
        return self._device.register(stream)

    def streamGetFlags(self, stream):
        return _NON_BLOCKING if self._lookup(stream).non_blocking else 0

    def streamGetPriority(self, stream):
        return self._lookup(stream).priority

    def streamDestroy(self, stream):
        self._device.forget(stream)

    def streamSynchronize(self, stream):
        self._timeline.forbid_in_capture(self._lookup(stream))
        self._timeline.forbid_in_any_capture(unless_relaxed=True)
        self._device.wait_for(self._timeline.submit(self._lookup(stream)))

    def streamQuery(self, stream):
        self._timeline.forbid_in_capture(self._lookup(stream))
        return self._device.poll(self._lookup(stream).last)

    def streamWaitEvent(self, stream, event, flags=0):
        self._timeline.wait(self._lookup(stream), event=self._lookup(event))

    def launchHostFunc(self, stream, callback, argument):
        self._timeline.submit(self._lookup(stream), action=lambda: callback(argument))

    def _launchHostFuncUnmanaged(self, stream, callback_and_argument):
        self.launchHostFunc(stream, *callback_and_argument)

    def eventCreate(self):
        return self.eventCreateWithFlags(0)

    def eventCreateWithFlags(self, flags):
        return self._device.register(Event(timed=not flags & _DISABLE_TIMING))

    def eventDestroy(self, event):
        self._device.forget(event)

    def eventRecord(self, event, stream):
        recorded = self._lookup(event)

        def note_time():
            recorded.seconds = time.perf_counter()

        self._timeline.record(recorded, stream=self._lookup(stream), action=note_time)

    def eventQuery(self, event):
        work = self._work_of(event)
        return self._device.poll(work) if work else int(Status.SUCCESS)

    def eventSynchronize(self, event):
        if work := self._work_of(event):
            self._device.wait_for(work)

    def eventElapsedTime(self, start, end):
        """The CPU's time, which says nothing of a GPU's."""
        for event in (start, end):
            if not (self._work_of(event) and self._lookup(event).timed):
                raise runtime_error(Status.INVALID_HANDLE)
            if not self._work_of(event).done:
                raise runtime_error(Status.NOT_READY)
        return 1000 * (self._lookup(end).seconds - self._lookup(start).seconds)

    def streamBeginCapture(self, stream, mode=RELAXED_CAPTURE):
        self._timeline.begin_capture(self._lookup(stream), mode=mode)

    def streamIsCapturing(self, stream):
        capture = self._timeline.capture_of(self._lookup(stream))
        if capture and capture.invalidated:
            raise RuntimeError("the stream was capturing, but an error invalidated the capture")
        return capture is not None

    def streamEndCapture(self, stream):
        return self._device.register(self._timeline.end_capture(self._lookup(stream)))

    def graphInstantiate(self, graph):
        return self._device.register(self._lookup(graph))

    def graphUpload(self, graph, stream):
        self._lookup(graph)
        self._timeline.forbid_in_capture(self._lookup(stream))

    def graphLaunch(self, graph, stream):
        actions = self._lookup(graph)
        self._timeline.forbid_in_capture(self._lookup(stream))
        self._device.counts.graph_launches += 1
        self._timeline.launches += 1
        self._timeline.submit(self._lookup(stream), action=lambda: [run() for run in actions])

    def graphDestroy(self, graph):
        self._device.forget(graph)

    def graphExecDestroy(self, graph):
        self._device.forget(graph)

    def _work_of(self, event):
        """What the host waits for when it waits for `event`."""
        recorded = self._lookup(event)
        if recorded.capture:
            raise recorded.capture.violation(Status.CAPTURED_EVENT)
        self._timeline.forbid_in_any_capture(unless_relaxed=True)
        return recorded.work
