"""Kernels and models on a device with its own memory. Constants and intermediate results stay there."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilewright.backends.protocols import Artifact, Buffer
from tilewright.backends.registry import backend_for, device_for
from tilewright.codegen.instructions import KernelCall, Location
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError, UnsupportedError
from tilewright.ir.forks import fork_safe_lock
from tilewright.ir.operand import Operand
from tilewright.ir.routines import Routine
from tilewright.ir.workload import Workload
from tilewright.runtime.dlpack import DeviceArray, borrow, is_on_device
from tilewright.runtime.loaded import Loaded
from tilewright.targets.target import CpuTarget, Target

from .export import export_program
from .kernel import Kernel
from .linking import cpu_model
from .lookup import Choice
from .model import Model
from .native import CpuKernel
from .operands import checked, checked_output, dense, name_arguments
from .program import Program
from .ranged_kernel import RangedKernel
from .results import destinations
from .routine_kernel import RoutineKernel
from .saving import unsaveable


def kernel_for(choice: Choice, constants: Mapping[str, Array]) -> Kernel:
    is_cpu = isinstance(choice.key.setting.target, CpuTarget)
    if isinstance(choice.key.workload, Routine):
        if not is_cpu:
            raise UnsupportedError(f"{choice.key.workload} compiles for CPUs only")
        return RoutineKernel(choice, constants)
    if choice.key.workload.symbols:
        return RangedKernel(choice, constants)
    return CpuKernel(choice, constants) if is_cpu else DeviceKernel(choice, constants)


def model_for(program: Program, name: str, pool: Loaded | None = None) -> Model:
    """On a CPU, `pool` runs the kernels' tasks in place of our own threads."""
    is_cpu = isinstance(program.setting.target, CpuTarget)
    return cpu_model(program, name, pool) if is_cpu else DeviceModel(program, name)


@dataclass(frozen=True)
class _Work:
    """What a device runs for one call of a kernel or a model."""

    name: Workload | str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    artifacts: Sequence[Artifact]
    calls: Sequence[KernelCall]
    arena_bytes: int
    checks: Sequence[str] = ()
    """The message of each check that the model makes on its inputs' values."""


class _Resident:
    """Work whose code, constants and arena are loaded on a device.

    Callers take turns, since they share the arena and the staging buffers, through which host arrays pass.
    """

    def __init__(self, target: Target, work: _Work, constants: Sequence[Array]) -> None:
        self._work, self._device, self._turn = work, device_for(target), fork_safe_lock()
        self._dlpack: Any = getattr(self._device, "dlpack", None)
        self._executables = list(map(self._device.load, work.artifacts))
        self._arena = self._device.allocate(work.arena_bytes)
        self._constants = [self._device.allocate(each.nbytes) for each in constants]
        for buffer, array in zip(self._constants, constants, strict=True):
            buffer.write(array)
        self._staging: dict[int, Buffer] = {}
        """By the operand's place among the inputs and then the outputs."""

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

    def _stage(self, slot: int, operand: Operand) -> Buffer:
        if slot not in self._staging:
            self._staging[slot] = self._device.allocate(operand.nbytes)
        return self._staging[slot]

    def _launch(self, places: Sequence[Any]) -> None:
        for call in self._work.calls:
            self._executables[call.kernel](self._addresses(call, places))
            if call.check:
                result = call.arguments[-2]  # A check's result is one flag, which is set if it failed.
                if self._arena.read(result.at, 1)[0]:
                    raise OperandError(self._work.checks[call.check - 1])
        self._arena.read(0, 0)  # Reading waits until the device has finished.

    def _addresses(self, call: KernelCall, places: Sequence[Any]) -> list[int]:
        homes = {"argument": places, "constant": self._constants}
        return [
            self._arena.address + x.at if x.space == "arena" else homes[x.space][x.at].address for x in call.arguments
        ]


def _download(buffer: Buffer, operand: Operand) -> Array:
    return np.require(buffer.read(), requirements="O").view(operand.dtype.numpy).reshape(operand.shape)


class DeviceKernel(Kernel):
    """It compiles anywhere, and is loaded on its device by the first call."""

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
        call = KernelCall(0, [*places, Location("arena", 0)])
        work = _Work(workload, self._inputs, [workload.output], [self._artifact], [call], self.workspace_bytes)
        return _Resident(self._target, work, list(self._constants.values()))


class DeviceModel(Model):
    """Its kernels are compiled, and loaded on its device, by the first call."""

    def __init__(self, program: Program, name: str) -> None:
        super().__init__(program.outline.description, name)
        self._program = program

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self.overriding(named)):
            return other(*arrays, **named)
        out = named.pop("out", None) if self._takes_out else None
        wanted = {} if out is None else destinations(self._name, self._outputs, out, {}, {})
        results = self._resident.run(arrays, named)
        for place, operand in enumerate(self._outputs):
            if (destination := wanted.get(operand.name)) is not None:
                destination[...] = results[place]
                results[place] = destination
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        raise unsaveable(self._program.setting.target)

    def __reduce__(self) -> NoReturn:
        raise unsaveable(self._program.setting.target)

    def _export(self, stem: Path, shared: bool) -> list[Path]:
        return export_program(self._program.outline, [], stem, shared)  # It raises, since only CPUs have exports.

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        return self._resident.time_calls(arrays, named, rounds)

    @cached_property
    def _resident(self) -> _Resident:
        program, target = self._program, self._program.setting.target
        device_for(target)  # It raises if there is no device, before any time is spent on compiling.
        artifacts = [backend_for(target).compile(x, choice.schedule, target) for x, choice in program.choices.items()]
        checks = [each.message for each in program.graph.checks]
        calls = [each for each in program.instructions if isinstance(each, KernelCall)]
        work = _Work(self._name, self._inputs, self._outputs, artifacts, calls, program.arena.nbytes, checks)
        return _Resident(target, work, [each.make() for each in program.constants])
