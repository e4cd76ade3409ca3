"""A model on an NVIDIA GPU. Its kernels are recorded as one CUDA graph, which each call replays.

A recording holds addresses. An input or an output is used in place for as long as it stays where it was, as weights
and caches do. Once it has moved, the graph is recorded again with a buffer of our own, to or from which it is copied.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.backends.cuda import CudaDevice
from tilewright.codegen.instructions import KernelCall
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.workload import Workload
from tilewright.runtime.cuda_graphs import Graph, record_in_lanes
from tilewright.targets.gpus import ALIGNMENT

from .lanes import Access, place_in_lanes
from .resident import Resident, Work


class Replayed(Resident):
    def __init__(self, device: CudaDevice, work: Work, constants: Sequence[Array], kernels: Sequence[Workload]) -> None:
        super().__init__(device, work, constants)
        self._gpu, self._operands = device.gpu, (*work.inputs, *work.outputs)
        self._placements = place_in_lanes([self._accesses(x, kernels[x.kernel]) for x in work.calls])
        self._failures = device.allocate(len(work.checks))
        """A flag for each check."""
        self._graph: Graph | None = None
        self._recorded: list[int] = []
        """The address of each input and output in the graph."""
        self._moved: set[int] = set()
        self._latest_end = self._gpu.new_event(self)
        """Calls share the arena, so each waits for this, whichever stream the last one ran on."""
        self._gpu.wait()

    def start(self, addresses: Sequence[int], stream: int) -> None:
        """Put a call on a stream of the caller's. This only waits for it if the model has checks to report."""
        with self._turn:
            if self._gpu.is_recording(stream):
                self._join_recording(addresses, stream)
            else:
                self._enqueue(addresses, stream)

    def _join_recording(self, given: Sequence[int], stream: int) -> None:
        """The caller is recording a graph of its own, which can neither wait for us nor report a failed check."""
        if any(address % ALIGNMENT for address in given):
            raise OperandError(f"while a CUDA graph is captured, every tensor must be aligned to {ALIGNMENT} bytes")
        for call in self._work.calls:
            self._record(call, given, stream)

    def _place(self, arrays: Sequence[Any], named: Any) -> tuple[list[Any], bool]:
        self._gpu.call("cuStreamWaitEvent", self._gpu.stream, self._latest_end, 0)
        return super()._place(arrays, named)

    def _launch(self, places: Sequence[Any]) -> None:
        self._enqueue([each.address for each in places], self._gpu.stream)
        self._gpu.wait()

    def _enqueue(self, given: Sequence[int], stream: Any) -> None:
        gpu, inputs = self._gpu, len(self._work.inputs)
        graph = self._graph_for(given)
        copied = [slot for slot in self._moved if given[slot] != self._recorded[slot] and self._operands[slot].nbytes]
        gpu.call("cuStreamWaitEvent", stream, self._latest_end, 0)
        for slot in (each for each in copied if each < inputs):
            gpu.copy(self._recorded[slot], given[slot], self._operands[slot].nbytes, stream)
        if graph:
            graph.launch(stream)
        for slot in (each for each in copied if each >= inputs):
            gpu.copy(given[slot], self._recorded[slot], self._operands[slot].nbytes, stream)
        gpu.call("cuEventRecord", self._latest_end, stream)
        if self._work.checks:
            gpu.call("cuStreamSynchronize", stream)
            for number in np.flatnonzero(self._failures.read()).tolist():
                raise OperandError(self._work.checks[number])

    def _graph_for(self, given: Sequence[int]) -> Graph | None:
        recorded = self._recorded or given
        moved = {slot for slot, x in enumerate(given) if x != recorded[slot] or x % ALIGNMENT}
        if not self._recorded or not moved <= self._moved:
            self._moved |= moved
            own = {slot: self._stage(slot, self._operands[slot]).address for slot in self._moved}
            self._gpu.wait()  # A new buffer is being filled with zeros.
            addresses = [own.get(slot, x) for slot, x in enumerate(given)]
            pieces = [partial(self._record, call, addresses) for call in self._work.calls]
            self._graph = record_in_lanes(self._gpu, pieces, self._placements) if pieces else None
            self._recorded = addresses
        return self._graph

    def _record(self, call: KernelCall, given: Sequence[int], stream: Any) -> None:
        """A kernel reads zeros in place of what lies outside an array, so those after a failed check do no harm."""
        executable: Any = self._executables[call.kernel]
        executable(addresses := self._addresses(call, given), stream)
        if call.check:
            self._gpu.copy(self._failures.address + call.check - 1, addresses[-2], 1, stream)

    def _accesses(self, call: KernelCall, kernel: Workload) -> list[Access]:
        sizes = [*(each.nbytes for each in kernel.operands), self._work.artifacts[call.kernel].workspace_bytes]
        places = enumerate(zip(call.arguments, sizes, strict=True))
        return [Access(x, nbytes, at >= len(kernel.inputs)) for at, (x, nbytes) in places if x.space != "constant"]
