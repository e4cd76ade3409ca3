"""Kernels and models on a device with its own memory. Constants and intermediate results stay there."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.backends.protocols import Artifact, Buffer
from tilewright.backends.registry import backend_for, device_for
from tilewright.codegen.program import Call, Location
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.runtime.dlpack import DeviceArray, borrow, is_on_device
from tilewright.targets.target import CpuTarget, Target

from .kernel import Kernel
from .lookup import Choice
from .model import Model
from .operands import checked, checked_output, dense, name_arguments
from .program import Program


def kernel_for(choice: Choice, constants: Mapping[str, Array]) -> Kernel:
    return (Kernel if isinstance(choice.key.setting.target, CpuTarget) else DeviceKernel)(choice, constants)


def model_for(program: Program, name: str) -> Model:
    return (Model if isinstance(program.setting.target, CpuTarget) else DeviceModel)(program, name)


@dataclass(frozen=True)
class _Work:
    name: Workload | str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    artifacts: Sequence[Artifact]
    calls: Sequence[Call]
    arena_bytes: int
    checks: Sequence[str] = ()


class _Resident:
    """Callers take turns, since they share the arena and the buffers through which host arrays pass."""

    def __init__(self, target: Target, work: _Work, constants: Sequence[Array]) -> None:
        self._work, self._device, self._turn = work, device_for(target), threading.Lock()
        self._dlpack: Any = getattr(self._device, "dlpack", None)
        self._executables = list(map(self._device.load, work.artifacts))
        self._arena = self._device.allocate(work.arena_bytes)
        self._constants = [self._device.allocate(each.nbytes) for each in constants]
        for buffer, array in zip(self._constants, constants, strict=True):
            buffer.write(array)
        self._staging: dict[int, Buffer] = {}

    def run(self, arrays: Sequence[Any], named: Mapping[str, Any], out: Any = None) -> list[Any]:
        """Results stay on the device if any input lay there. Either way they are finished when this returns."""
        with self._turn:
            inputs, stays = self._place(arrays, named)
            if out is not None:
                return [self._run_into(inputs, out)]
            outputs = self._work.outputs
            if not stays:
                buffers = [self._stage(len(inputs) + slot, each) for slot, each in enumerate(outputs)]
                self._launch([*inputs, *buffers])
                return [_download(*each) for each in zip(buffers, outputs, strict=True)]
            buffers = [self._device.allocate(each.nbytes) for each in outputs]
            self._launch([*inputs, *buffers])
            return [DeviceArray(*each, self._dlpack.dlpack_device) for each in zip(buffers, outputs, strict=True)]

    def time_calls(self, arrays: Sequence[Any], named: Mapping[str, Any], rounds: int) -> Array:
        """For each round, the seconds of every call."""
        with self._turn:
            places, _ = self._place(arrays, named)
            places += [self._stage(len(places) + slot, each) for slot, each in enumerate(self._work.outputs)]
            self._launch(places)
            calls = self._work.calls
            timers = [self._device.timer(self._executables[x.kernel], [self._addresses(x, places)]) for x in calls]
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
        work = self._work
        given = name_arguments(work.name, [each.name for each in work.inputs], arrays, named)
        there = {name for name, array in given.items() if self._dlpack and is_on_device(array)}
        places = []
        for slot, operand in enumerate(work.inputs):
            if operand.name in there:
                places.append(self._borrow(given[operand.name], operand))
            else:
                places.append(self._stage(slot, operand))
                places[-1].write(dense(operand, checked(work.name, operand, given[operand.name])))
        return places, bool(there)

    def _borrow(self, array: Any, operand: Operand) -> Any:
        return borrow(array, operand, self._dlpack.dlpack_device, int(self._dlpack.stream))

    def _stage(self, slot: int, operand: Operand) -> Buffer:
        if slot not in self._staging:
            self._staging[slot] = self._device.allocate(operand.nbytes)
        return self._staging[slot]

    def _launch(self, places: Sequence[Any]) -> None:
        for call in self._work.calls:
            self._executables[call.kernel](self._addresses(call, places))
            if call.check and self._arena.read(call.arguments[-2].at, 1)[0]:
                raise OperandError(self._work.checks[call.check - 1])
        self._arena.read(0, 0)  # It waits for the device.

    def _addresses(self, call: Call, places: Sequence[Any]) -> list[int]:
        homes = {"argument": places, "constant": self._constants}
        return [
            self._arena.address + x.at if x.space == "arena" else homes[x.space][x.at].address for x in call.arguments
        ]


def _download(buffer: Buffer, operand: Operand) -> Array:
    return np.require(buffer.read(), requirements="O").view(operand.dtype.numpy).reshape(operand.shape)


class DeviceKernel(Kernel):
    """It needs its device from the first call on."""

    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        return self._resident.run(arrays, named, out)[0]

    @cached_property
    def _resident(self) -> _Resident:
        workload, fixed = self._workload, list(self._constants)
        free = [each for each in workload.operands if not each.constant]
        places = [
            Location("constant", fixed.index(each.name)) if each.constant else Location("argument", free.index(each))
            for each in workload.operands
        ]
        call = Call(0, [*places, Location("arena", 0)])
        work = _Work(workload, free[:-1], free[-1:], [self._artifact], [call], self.workspace_bytes)
        return _Resident(self._target, work, list(self._constants.values()))


class DeviceModel(Model):
    """It needs its device from the first call on."""

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        results = self._resident.run(arrays, named)
        return results[0] if len(results) == 1 else tuple(results)

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        return self._resident.time_calls(arrays, named, rounds)

    @cached_property
    def _resident(self) -> _Resident:
        program, graph, target = self._program, self._program.graph, self._program.setting.target
        device_for(target)  # Without one, compiling would be in vain.
        artifacts = [backend_for(target).compile(x, choice.schedule, target) for x, choice in program.choices.items()]
        outputs, checks = [x.operand(name) for name, x in graph.outputs.items()], [x.message for x in graph.checks]
        work = _Work(self._name, self._inputs, outputs, artifacts, program.calls, program.arena.nbytes, checks)
        return _Resident(target, work, [each.make() for each in program.constants])
