"""The backend for x86 and ARM processors, and the device that is this machine's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..codegen import contraction, probes
from ..codegen.builder import Module
from ..codegen.machine import emit_object
from ..ir.dtypes import F32, F64, Array
from ..ir.errors import UnsupportedError
from ..ir.workload import AnyWorkload, Matmul, Workload
from ..runtime.buffers import address_of, allocate, allocate_fenced
from ..runtime.loader import load, load_module
from ..runtime.timer import Timer
from ..schedules.contraction_menu import ContractionMenu
from ..schedules.legality import legal_plan
from ..schedules.space import Space
from ..targets.target import Target
from .protocols import Artifact


class CpuBackend:
    version = contraction.VERSION

    def accept(self, workload: AnyWorkload) -> Workload:
        if not isinstance(workload, Matmul) or workload.dtype not in (F32, F64):
            raise UnsupportedError(f"{workload} is not supported: only matmul in f32 and f64 is")
        return workload

    def space(self, workload: Workload, target: Target, threads: int) -> Space:
        return Space(ContractionMenu(workload.contraction(), target, threads))

    def source(self, workload: Workload, schedule: Any, target: Target) -> str:
        return str(contraction.generate(legal_plan(workload.contraction(), schedule, target)))

    def compile(self, workload: Workload, schedule: Any, target: Target) -> Artifact:
        plan = legal_plan(workload.contraction(), schedule, target)
        code = emit_object([str(contraction.generate(plan))], target)
        return Artifact(code, plan.workspace.nbytes, plan.packings)


@dataclass(frozen=True)
class HostBuffer:
    memory: Array

    @property
    def address(self) -> int:
        return address_of(self.memory)

    def write(self, data: Array, offset: int = 0) -> None:
        self.memory[offset : offset + data.nbytes] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def read(self) -> Array:
        return self.memory


@dataclass(frozen=True)
class CpuDevice:
    target: Target

    def allocate(self, nbytes: int, *, fenced: bool = False) -> HostBuffer:
        return HostBuffer(allocate_fenced(nbytes) if fenced else allocate(nbytes))

    def load(self, artifact: Artifact, arguments: ArrayLike) -> Callable[[int], float]:
        return Timer(load(artifact.code, contraction.ENTRY), arguments)

    def anchor(self, threads: int) -> Callable[[int], float]:
        return self.probe(probes.generate_anchor(self.target, threads), threads)

    def probe(self, module: Module, threads: int, nbytes: int = probes.PROBE_BYTES) -> Callable[[int], float]:
        zeros = allocate(nbytes * threads)
        zeros[:] = 0  # Pages that were never written all share one page of memory.
        return Timer(load_module(module, contraction.ENTRY), [[address_of(zeros)]], keep=zeros)
