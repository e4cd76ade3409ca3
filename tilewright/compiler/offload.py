"""Kernels and models on a device with its own memory. Constants and intermediate results stay there."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from tilewright.backends.cuda import CudaDevice
from tilewright.backends.registry import backend_for, device_for
from tilewright.codegen.instructions import KernelCall, Location
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.routines import Routine
from tilewright.runtime.loaded import Loaded
from tilewright.targets.target import CpuTarget

from .export import export_program
from .kernel import Kernel
from .linking import cpu_model
from .lookup import Choice
from .model import Model
from .native import CpuKernel
from .program import Program
from .ranged_kernel import RangedKernel
from .replay import Replayed
from .resident import Resident, Work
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


def on_streams(model: Model) -> Callable[[Sequence[int], int], None]:
    """A model for an NVIDIA GPU, as a function of its arrays' addresses there and of the stream to put the call on."""
    assert isinstance(model, DeviceModel)
    return model._start


class DeviceKernel(Kernel):
    """It compiles anywhere, and is loaded on its device by the first call."""

    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        return self._resident.run(arrays, named, out)[0]

    @cached_property
    def _resident(self) -> Resident:
        workload, fixed = self._workload, list(self._constants)
        free = [each for each in workload.operands if not each.constant]
        places = [
            Location("constant", fixed.index(each.name)) if each.constant else Location("argument", free.index(each))
            for each in workload.operands
        ]
        call = KernelCall(0, [*places, Location("arena", 0)])
        work = Work(workload, self._inputs, [workload.output], [self._artifact], [call], self.workspace_bytes)
        return Resident(device_for(self._target), work, list(self._constants.values()))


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

    def _start(self, addresses: Sequence[int], stream: int) -> None:
        assert isinstance(self._resident, Replayed)
        self._resident.start(addresses, stream)

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        raise unsaveable(self._program.setting.target)

    def __reduce__(self) -> NoReturn:
        raise unsaveable(self._program.setting.target)

    def _export(self, stem: Path, shared: bool) -> list[Path]:
        return export_program(self._program.outline, [], stem, shared)  # It raises, since only CPUs have exports.

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        return self._resident.time_calls(arrays, named, rounds)

    @cached_property
    def _resident(self) -> Resident:
        program, target = self._program, self._program.setting.target
        device = device_for(target)  # It raises if there is no device, before any time is spent on compiling.
        artifacts = [backend_for(target).compile(x, choice.schedule, target) for x, choice in program.choices.items()]
        checks = [each.message for each in program.graph.checks]
        calls = [each for each in program.instructions if isinstance(each, KernelCall)]
        work = Work(self._name, self._inputs, self._outputs, artifacts, calls, program.arena.nbytes, checks)
        constants = [each.make() for each in program.constants]
        if isinstance(device, CudaDevice):
            return Replayed(device, work, constants, list(program.choices))
        return Resident(device, work, constants)
