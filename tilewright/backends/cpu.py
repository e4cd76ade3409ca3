"""The backend for x86 and ARM processors, and the device that is this machine's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilewright.codegen import probes
from tilewright.codegen.builder import Module
from tilewright.codegen.generate import generate
from tilewright.codegen.kernel import ENTRY, VERSION
from tilewright.codegen.machine import emit_object
from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.custom import Custom
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import TargetError
from tilewright.ir.nest import Nest
from tilewright.ir.workload import Workload
from tilewright.runtime.buffers import address_of, allocate, allocate_fenced
from tilewright.runtime.loader import Loaded, load, load_module
from tilewright.runtime.timer import NativeTimer
from tilewright.schedules.algorithms.menu import AlgorithmMenu, algorithms_for
from tilewright.schedules.attention.menu import AttentionMenu
from tilewright.schedules.blocks import BlockMenu
from tilewright.schedules.contraction.menu import ContractionMenu
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.loops.menu import LoopMenu
from tilewright.schedules.space import Space
from tilewright.targets.host import host_target
from tilewright.targets.target import CpuTarget

from .protocols import Artifact, Executable, Timer

_MENUS: dict[type, Any] = {Contraction: ContractionMenu, Nest: LoopMenu, Attention: AttentionMenu, Custom: BlockMenu}


class CpuBackend:
    version = VERSION

    def accept(self, workload: Workload) -> Workload:
        if isinstance(workload, Custom):
            _ = workload.definition  # A spec alone has none.
        return workload

    def space(self, workload: Workload, target: CpuTarget, threads: int) -> Space:
        if len(algorithms_for(workload)) > 1:
            return Space(AlgorithmMenu(workload, target, threads))
        lowered = workload.lower()
        return Space(_MENUS[type(lowered)](lowered, target, threads))

    def source(self, workload: Workload, schedule: Knobs, target: CpuTarget) -> str:
        return str(generate(self._plan(workload, schedule, target), workload.operands))

    def compile(
        self, workload: Workload, schedule: Knobs, target: CpuTarget, host: CpuTarget | None = None
    ) -> Artifact:
        """With a `host`, instructions that it lacks are replaced by their portable meaning."""
        plan = self._plan(workload, schedule, target)
        code = emit_object([str(generate(plan, workload.operands, host))], host or target)
        return Artifact(code, plan.workspace_bytes, plan.packings(workload.operands))

    def device(self, target: CpuTarget) -> "CpuDevice":
        if not host_target().can_run(target):
            raise TargetError(
                f"this machine, {host_target()}, cannot run code for {target}; "
                "run on such a machine, or export the kernel for it"
            )
        return CpuDevice(target)

    def _plan(self, workload: Workload, schedule: Knobs, target: CpuTarget) -> Any:
        return self.space(workload, target, schedule.threads).plan(schedule)


@dataclass(frozen=True)
class HostBuffer:
    memory: Array

    @property
    def address(self) -> int:
        return address_of(self.memory)

    def write(self, data: Array, offset: int = 0) -> None:
        self.memory[offset : offset + data.nbytes] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def read(self, offset: int = 0, nbytes: int | None = None) -> Array:
        return self.memory[offset:][:nbytes]


@dataclass(frozen=True)
class HostExecutable:
    loaded: Loaded

    def __call__(self, addresses: Sequence[int]) -> None:
        NativeTimer(self.loaded, [addresses])(1)


@dataclass(frozen=True)
class CpuDevice:
    target: CpuTarget

    def allocate(self, nbytes: int, *, fenced: bool = False) -> HostBuffer:
        return HostBuffer(allocate_fenced(nbytes) if fenced else allocate(nbytes))

    def load(self, artifact: Artifact) -> HostExecutable:
        return HostExecutable(load(artifact.code, ENTRY))

    def timer(self, executable: Executable, arguments: ArrayLike) -> Timer:
        assert isinstance(executable, HostExecutable)
        return NativeTimer(executable.loaded, arguments)

    def anchor(self, threads: int) -> Timer:
        return self.probe(probes.generate_anchor(self.target, threads), threads)

    def probe(self, module: Module, threads: int, nbytes: int = probes.PROBE_BYTES) -> Timer:
        zeros = allocate(nbytes * threads)
        zeros[:] = 0  # Pages that were never written all share one page of memory.
        return NativeTimer(load_module(module, ENTRY), [[address_of(zeros)]], keep=zeros)
