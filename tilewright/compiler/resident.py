"""Work that is loaded on a device with its own memory, and the arrays that pass in and out of it."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.protocols import Artifact, Buffer, Device
from tilewright.codegen.instructions import KernelCall, Location
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.forks import fork_safe_lock
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.runtime.dlpack import DeviceArray, borrow, is_on_device

from .operands import checked, checked_output, dense, name_arguments

_SPARE_RESULTS = 2
"""A loop that keeps each result until it has the next needs two buffers."""


@dataclass(frozen=True)
class Work:
    """What a device runs for one call of a kernel or a model."""

    name: Workload | str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    artifacts: Sequence[Artifact]
    calls: Sequence[KernelCall]
    arena_bytes: int
    checks: Sequence[str] = ()
    """The message of each check that the model makes on its inputs' values."""


class Resident:
    """Work whose code, constants and arena are loaded on a device.

    Callers take turns, since they share the arena and the staging buffers, through which host arrays pass.
    """

    def __init__(self, device: Device, work: Work, constants: Sequence[Array]) -> None:
        self._work, self._device, self._turn = work, device, fork_safe_lock()
        self._dlpack: Any = getattr(self._device, "dlpack", None)
        self._executables = list(map(self._device.load, work.artifacts))
        self._arena = self._device.allocate(work.arena_bytes)
        self._constants = [self._device.allocate(each.nbytes) for each in constants]
        for buffer, array in zip(self._constants, constants, strict=True):
            buffer.write(array)
        self._staging: dict[int, Buffer] = {}
        """By the operand's place among the inputs and then the outputs."""
        self._spares = defaultdict[int, list[Buffer]](list)
        """By the output's place, the buffers of results that the caller has dropped."""

    def run(self, arrays: Sequence[Any], named: Mapping[str, Any], out: Any = None) -> list[Any]:
        """Results stay on the device if any input lay there. Either way they are finished when this returns."""
        with self._turn:
            inputs, any_on_device = self._place(arrays, named)
            if out is not None:
                return [self._run_into(inputs, out)]
            outputs = self._work.outputs
            if not any_on_device:
                buffers = [self._stage(len(inputs) + slot, each) for slot, each in enumerate(outputs)]
                self._launch([*inputs, *buffers])
                return [_download(*each) for each in zip(buffers, outputs, strict=True)]
            if any(self._spares.values()):
                self._dlpack.call("cuCtxSynchronize")  # Another library's stream may still be reading a dropped result.
            loans = [self._lend(slot, each) for slot, each in enumerate(outputs)]
            self._launch([*inputs, *loans])
            return [DeviceArray(*each, self._dlpack.dlpack_device) for each in zip(loans, outputs, strict=True)]

    def time_calls(self, arrays: Sequence[Any], named: Mapping[str, Any], rounds: int) -> Array:
        """For each round, the seconds of every call."""
        with self._turn:
            places, _ = self._place(arrays, named)
            places += [self._stage(len(places) + slot, each) for slot, each in enumerate(self._work.outputs)]
            self._launch(places)
            calls = self._work.calls
            given = [each.address for each in places]
            timers = [self._device.timer(self._executables[x.kernel], [self._addresses(x, given)]) for x in calls]
            return np.array([[timer(1) for timer in timers] for _ in range(rounds)])

    def _run_into(self, inputs: list[Any], out: Any) -> Any:
        workload, (operand,) = self._work.name, self._work.outputs
        assert isinstance(workload, Workload)
        if self._dlpack and is_on_device(out):
            result = self._borrow(out, operand)
            for place, each in zip(inputs, self._work.inputs, strict=True):
                if -each.nbytes < place.address - result.address < operand.nbytes:
                    raise OperandError(f"out of {workload} overlaps the input {each.name}; pass a separate array")
            self._launch([*inputs, result])
        else:
            destination, buffer = checked_output(workload, out, {}), self._stage(len(inputs), operand)
            self._launch([*inputs, buffer])
            destination[...] = _download(buffer, operand)
        return out

    def _place(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], bool]:
        """Give each input a place on the device, and say whether any lay there already."""
        work = self._work
        given = name_arguments(work.name, [each.name for each in work.inputs], arrays, named)
        on_device = {name for name, array in given.items() if self._dlpack and is_on_device(array)}
        places = []
        for slot, operand in enumerate(work.inputs):
            if operand.name in on_device:
                places.append(self._borrow(given[operand.name], operand))
            else:
                places.append(self._stage(slot, operand))
                places[-1].write(dense(operand, checked(work.name, operand, given[operand.name])))
        return places, bool(on_device)

    def _borrow(self, array: Any, operand: Operand) -> Any:
        gpu = self._dlpack
        # Ordering our stream after the owner's takes driver calls, and this thread may have no context of its own.
        return gpu.within(lambda: borrow(array, operand, gpu.dlpack_device, int(gpu.stream)))

    def _lend(self, slot: int, operand: Operand) -> "_Loan":
        spares = self._spares[slot]
        return _Loan(spares.pop() if spares else self._device.allocate(operand.nbytes), spares)

    def _stage(self, slot: int, operand: Operand) -> Buffer:
        if slot not in self._staging:
            self._staging[slot] = self._device.allocate(operand.nbytes)
        return self._staging[slot]

    def _launch(self, places: Sequence[Any]) -> None:
        given = [each.address for each in places]
        for call in self._work.calls:
            self._executables[call.kernel](self._addresses(call, given))
            if call.check:
                result = call.arguments[-2]  # A check's result is one flag, which is set if it failed.
                if self._arena.read(result.at, 1)[0]:
                    raise OperandError(self._work.checks[call.check - 1])
        self._arena.read(0, 0)  # Reading waits until the device has finished.

    def _addresses(self, call: KernelCall, given: Sequence[int]) -> list[int]:
        """`given` has the addresses of the inputs and then of the outputs."""

        def address(x: Location) -> int:
            if x.space == "arena":
                return self._arena.address + x.at
            return given[x.at] if x.space == "argument" else self._constants[x.at].address

        return list(map(address, call.arguments))


def _download(buffer: Buffer, operand: Operand) -> Array:
    return np.require(buffer.read(), requirements="O").view(operand.dtype.numpy).reshape(operand.shape)


class _Loan:
    """A buffer that holds a caller's result. It goes back to its owner once nothing refers to this."""

    def __init__(self, buffer: Buffer, spares: list[Buffer]) -> None:
        self.address, self.read = buffer.address, buffer.read
        weakref.finalize(self, _give_back, buffer, spares)


def _give_back(buffer: Buffer, spares: list[Buffer]) -> None:
    if len(spares) < _SPARE_RESULTS:
        spares.append(buffer)
