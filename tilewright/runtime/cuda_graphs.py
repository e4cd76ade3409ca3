"""Work that is recorded once as a CUDA graph, and then started by one call to the driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .cuda import Gpu

_KEPT_GRAPHS = 4


class Graph:
    """A recording of all that `enqueue` puts on a stream, and on any other that it makes wait for that one."""

    def __init__(self, gpu: Gpu, stream: Any, enqueue: Callable[[], None]) -> None:
        self._gpu = gpu
        # In the stricter modes, a buffer that the garbage collector frees meanwhile would spoil the recording.
        gpu.call("cuStreamBeginCapture", stream, gpu.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue()
        finally:
            graph = gpu.call("cuStreamEndCapture", stream)
        self._handle = gpu.call("cuGraphInstantiate", graph, 0)
        gpu.release_with(self, "cuGraphExecDestroy", self._handle)
        gpu.call("cuGraphDestroy", graph)
        gpu.call("cuGraphUpload", self._handle, stream)

    def launch(self, stream: Any) -> None:
        self._gpu.call("cuGraphLaunch", self._handle, stream)


@dataclass(frozen=True)
class Placement:
    """Where one piece of work runs in a recording."""

    lane: int
    """The number of its stream."""
    after: Sequence[int]
    """The numbers of the pieces in other lanes that it waits for."""


def record_in_lanes(gpu: Gpu, pieces: Sequence[Callable[[Any], None]], placements: Sequence[Placement]) -> Graph:
    """Record pieces of work, each of which is given its stream. Those in different lanes may run side by side."""
    scaffold = _Scaffold()
    first, *others = streams = [gpu.new_stream(scaffold) for _ in range(1 + max(x.lane for x in placements))]
    awaited = {number for each in placements for number in each.after}

    def mark(stream: Any) -> Any:
        gpu.call("cuEventRecord", event := gpu.new_event(scaffold), stream)
        return event

    def enqueue() -> None:
        for stream in others:
            gpu.call("cuStreamWaitEvent", stream, mark(first), 0)
        ends: dict[int, Any] = {}
        for number, (piece, placement) in enumerate(zip(pieces, placements, strict=True)):
            stream = streams[placement.lane]
            for earlier in placement.after:
                gpu.call("cuStreamWaitEvent", stream, ends[earlier], 0)
            piece(stream)
            if number in awaited:
                ends[number] = mark(stream)
        for stream in others:
            gpu.call("cuStreamWaitEvent", first, mark(stream), 0)

    return Graph(gpu, first, enqueue)


class _Scaffold:
    """It owns the streams and events that are needed only while a graph is being recorded."""


class GraphTimer:
    """Times calls on the GPU's own clock, with nothing of the host in between.

    Launching from Python takes longer than many kernels do, so the calls are recorded as a graph, and then replayed.
    Launching a graph takes time too, so the two events that bound the calls are nodes of the graph itself.
    """

    def __init__(self, gpu: Gpu, run: Callable[[Sequence[int]], None], rows: ArrayLike, keep: object = None) -> None:
        """Each call takes the next of the `rows` of addresses. `keep` is what must live as long as the timer."""
        self._gpu, self._run, self._keep = gpu, run, keep
        self._rows: list[list[int]] = np.array(rows, np.uint64).tolist()
        self._next_row = 0
        self._start, self._end = (gpu.new_event(self, is_timed=True) for _ in range(2))
        self._graphs: dict[tuple[int, int], Graph] = {}
        """The latest recordings, by their first row and their number of calls."""

    def __call__(self, calls: int) -> float:
        gpu, wanted = self._gpu, (self._next_row, calls)
        if wanted not in self._graphs:
            if len(self._graphs) == _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[wanted] = Graph(gpu, gpu.stream, lambda: self._enqueue(*wanted))
        self._next_row = (self._next_row + calls) % len(self._rows)
        self._graphs[wanted].launch(gpu.stream)
        gpu.wait()
        milliseconds = gpu.call("cuEventElapsedTime", self._start, self._end)
        return float(milliseconds) / 1e3

    def _enqueue(self, first_row: int, calls: int) -> None:
        gpu = self._gpu
        # Without this flag a recorded event only orders the graph's nodes, and takes no time stamp.
        as_node = int(gpu.driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        gpu.call("cuEventRecordWithFlags", self._start, gpu.stream, as_node)
        for row in range(first_row, first_row + calls):
            self._run(self._rows[row % len(self._rows)])
        gpu.call("cuEventRecordWithFlags", self._end, gpu.stream, as_node)
