"""The backend for x86 and ARM processors, and the device that is this machine's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from tilewright.codegen import probes
from tilewright.codegen.builder import Module
from tilewright.codegen.generate import generate
from tilewright.codegen.kernel import ENTRY, VERSION
from tilewright.codegen.machine import emit_object
from tilewright.ir.custom import Custom
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import TargetError, UnsupportedError
from tilewright.ir.sizes import is_fixed
from tilewright.ir.workload import Workload
from tilewright.runtime.buffers import address_of, allocate, allocate_fenced
from tilewright.runtime.loaded import Loaded
from tilewright.runtime.loader import load, load_module
from tilewright.runtime.timer import NativeTimer
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import CpuPlan
from tilewright.schedules.ranges.cover import Cover
from tilewright.schedules.space import Space
from tilewright.targets.host import host_target
from tilewright.targets.target import CpuTarget

from .cpu_families import FAMILIES, CpuFamily
from .family import family_of
from .protocols import Artifact, Executable, Timer


class CpuBackend:
    version = VERSION
    families = FAMILIES

    def accept(self, workload: Workload) -> Workload:
        if isinstance(workload, Custom):
            _ = workload.definition  # This raises for a kernel that is known only by its spec.
        if varying := [each.name for each in workload.inputs if each.constant and not is_fixed(*each.shape)]:
            raise UnsupportedError(f"the constant {varying[0]} of {workload} cannot vary in size; leave out const")
        return workload

    def space(self, workload: Workload, target: CpuTarget, threads: int) -> Space:
        return self._family(workload).space(workload, target, threads)

    def source(self, workload: Workload, schedule: Knobs, target: CpuTarget) -> str:
        return str(self._generate(workload, schedule, target)[1])

    def compile(
        self, workload: Workload, schedule: Knobs, target: CpuTarget, host: CpuTarget | None = None
    ) -> Artifact:
        """With a `host`, instructions that it lacks are replaced by their portable meaning."""
        plan, module = self._generate(workload, schedule, target, host)
        code = emit_object([str(module)], host or target)
        return Artifact(code, plan.workspace_bytes, plan.packings(workload.operands))

    def fallbacks(self, workload: Workload, schedule: Knobs, target: CpuTarget) -> list[Knobs] | None:
        """SVE has only run under emulation, so NEON stands behind it."""
        if not schedule.is_scalable:
            return None
        return [self.space(workload, target.without_scalable, schedule.threads).default]

    def device(self, target: CpuTarget) -> "CpuDevice":
        if not host_target().can_run(target):
            raise TargetError(
                f"this machine, {host_target()}, cannot run code for {target}; "
                "run on such a machine, or export the kernel for it"
            )
        return CpuDevice(target)

    def _family(self, workload: Workload) -> CpuFamily:
        if not (family := family_of(workload, self.families)):
            raise UnsupportedError(f"no family of CPU kernels takes {workload}")
        if workload.symbols and family.schedule is not Cover:
            raise UnsupportedError(f"{workload} needs fixed sizes, since its kernels take no range")
        return family

    def _generate(
        self, workload: Workload, schedule: Knobs, target: CpuTarget, host: CpuTarget | None = None
    ) -> tuple[CpuPlan, Module]:
        family = self._family(workload)
        plan = cast(CpuPlan, family.space(workload, target, schedule.threads).plan(schedule))
        return plan, generate(plan, family.generate(plan), workload.operands, host, workload.symbols)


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
