"""The backend for NVIDIA's GPUs, and the device that is this machine's first one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from tilewright.codegen.gpu.generate import ANCHOR_THREADS, VERSION, generate_anchor
from tilewright.codegen.gpu.ptx import emit_ptx, optimised
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import TargetError, UnsupportedError
from tilewright.ir.evaluate import Estimate
from tilewright.ir.workload import Workload
from tilewright.runtime.cuda import Gpu, GpuBuffer, GpuFunction, GraphTimer, open_gpu
from tilewright.schedules.gpu.plan import GpuPlan
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space
from tilewright.targets.gpus import GPUS, GpuTarget

from .cuda_families import FAMILIES, GpuFamily
from .family import family_of
from .protocols import Artifact, Executable, Launch, Timer
from .truncation import gpu_expectation

ANCHOR = "tilewright_anchor"


class CudaBackend:
    version = VERSION
    families = FAMILIES

    def accept(self, workload: Workload) -> Workload:
        if workload.symbols:
            raise UnsupportedError(f"{workload} has a range of sizes, which only CPUs take; give it fixed sizes")
        self._family(workload)
        return workload

    def space(self, workload: Workload, target: GpuTarget, threads: int) -> Space:
        return self._family(workload).space(workload, target, threads)

    def source(self, workload: Workload, schedule: Knobs, target: GpuTarget, number: int = 0) -> tuple[str, Artifact]:
        """The kernel's LLVM IR, and its artifact but for the code."""
        family = self._family(workload)
        plan = family.space(workload, target, 1).plan(schedule)
        assert isinstance(plan, GpuPlan)
        launches = tuple(
            Launch(f"tilewright_kernel_{number}_step_{at}", step.blocks, step.threads, step.shared_bytes)
            for at, step in enumerate(plan.steps)
        )
        module = family.generate(plan)(workload.operands, [launch.name for launch in launches])
        return str(module), Artifact(b"", plan.workspace_bytes, plan.packings(workload.operands), launches)

    def compile(self, workload: Workload, schedule: Knobs, target: GpuTarget) -> Artifact:
        source, artifact = self.source(workload, schedule, target)
        ptx = _about("//", workload, schedule, target, artifact) + emit_ptx([source], target)
        return Artifact(ptx.encode(), artifact.workspace_bytes, artifact.packings, artifact.launches)

    def listing(self, kernels: Sequence[tuple[Workload, Knobs]], target: GpuTarget, form: str) -> tuple[str, str]:
        made = [self.source(*kernel, target, number) for number, kernel in enumerate(kernels)]
        comment, sources = "//" if form == "asm" else ";", [source for source, _ in made]
        about = "".join(_about(comment, *kernel, target, x) for kernel, (_, x) in zip(kernels, made, strict=True))
        if form == "asm":
            return ".ptx", about + emit_ptx(sources, target)
        with optimised(sources, target) as module:
            return ".ll", about + str(module)

    def device(self, target: GpuTarget) -> "CudaDevice":
        try:
            gpu = open_gpu()
        except TargetError as error:
            raise TargetError(f"this machine cannot run code for {target}: {error}") from None
        runnable = [
            each for each in GPUS if each.capability <= gpu.capability and each.shared_bytes <= gpu.shared_bytes
        ]
        if target.name not in (each.name for each in runnable):
            remedy = f"use --target {runnable[-1]}" if runnable else f"the oldest target is {GPUS[0]}"
            raise TargetError(f"this machine's {gpu.name} (sm_{gpu.capability}) cannot run code for {target}; {remedy}")
        return CudaDevice(target, gpu)

    def _family(self, workload: Workload) -> GpuFamily:
        if not (family := family_of(workload, self.families)):
            raise UnsupportedError(f"{workload} compiles for CPUs only")
        return family


def _about(comment: str, workload: Workload, schedule: Knobs, target: GpuTarget, artifact: Artifact) -> str:
    """One line that tells a reader, or another host program, what the code is and how to launch it."""
    about = {"workload": str(workload), "target": target.name, "schedule": schedule.knobs()}
    calling = {"workspace_bytes": artifact.workspace_bytes, "launches": list(map(vars, artifact.launches))}
    return f"{comment} {json.dumps(about | calling)}\n"


@dataclass(frozen=True)
class CudaDevice:
    target: GpuTarget
    gpu: Gpu

    @property
    def dlpack(self) -> Gpu:
        """A device with this attribute takes and gives arrays that stay in its memory."""
        return self.gpu

    def expectation(self, workload: Workload, inputs: Mapping[str, Array]) -> Estimate:
        """The verifier uses this in place of the CPU's error bound, which tensor cores do not keep."""
        return gpu_expectation(workload, inputs)

    def allocate(self, nbytes: int, *, fenced: bool = False) -> GpuBuffer:
        return GpuBuffer(self.gpu, nbytes)

    def load(self, artifact: Artifact) -> Executable:
        module = self.gpu.load(artifact.code)
        functions = [GpuFunction(module, **vars(launch)) for launch in artifact.launches]

        def run(addresses: Sequence[int]) -> None:
            for function in functions:
                function(addresses)

        return run

    def timer(self, executable: Executable, arguments: ArrayLike, keep: Any = None) -> Timer:
        return GraphTimer(self.gpu, executable, arguments, keep)

    def anchor(self, threads: int) -> Timer:
        launch = Launch(ANCHOR, 4 * self.gpu.units, ANCHOR_THREADS)
        ptx = emit_ptx([str(generate_anchor(self.target, ANCHOR))], self.target)
        zeros = self.allocate(4 * launch.blocks * launch.threads)
        return self.timer(self.load(Artifact(ptx.encode(), launches=(launch,))), [[zeros.address]], zeros)
