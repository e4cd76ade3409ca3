"""The backend for NVIDIA's GPUs, and the device that is this machine's first one."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from numpy.typing import ArrayLike

from tilewright.codegen.builder import Module
from tilewright.codegen.gpu.generate import ANCHOR_THREADS, VERSION, generate, generate_anchor
from tilewright.codegen.gpu.ptx import emit_ptx, optimised
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import TargetError, UnsupportedError
from tilewright.ir.evaluate import Estimate
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.runtime.cuda import Gpu, GpuBuffer, GpuFunction, open_gpu
from tilewright.runtime.cuda_graphs import GraphTimer
from tilewright.runtime.tensor_maps import TensorMap
from tilewright.schedules.gpu.plan import GpuPlan, LaunchStep, register_limit, resident_blocks
from tilewright.schedules.gpu.warp_groups import BoxFeed, GroupStep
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

    def source(
        self, workload: Workload, schedule: Knobs, target: GpuTarget, number: int = 0
    ) -> tuple[Module, Artifact]:
        """The kernel's LLVM IR, and its artifact but for the code."""
        family = self._family(workload)
        plan = family.generate(family.space(workload, target, 1).plan(schedule))
        launches = tuple(
            _launch(f"tilewright_kernel_{number}_step_{at}", step, plan, workload.operands)
            for at, step in enumerate(plan.steps)
        )
        module = generate(plan, workload.operands, [launch.name for launch in launches])
        return module, Artifact(b"", plan.workspace_bytes, plan.packings(workload.operands), launches)

    def compile(self, workload: Workload, schedule: Knobs, target: GpuTarget) -> Artifact:
        module, artifact = self.source(workload, schedule, target)
        ptx = _about("//", workload, schedule, target, artifact) + emit_ptx([str(module)], module.target)
        return replace(artifact, code=ptx.encode())

    def listing(self, kernels: Sequence[tuple[Workload, Knobs]], target: GpuTarget, form: str) -> tuple[str, str]:
        made = [self.source(*kernel, target, number) for number, kernel in enumerate(kernels)]
        comment, sources = "//" if form == "asm" else ";", [str(module) for module, _ in made]
        about = "".join(_about(comment, *kernel, target, x) for kernel, (_, x) in zip(kernels, made, strict=True))
        core = target.core if all(module.target == target.core for module, _ in made) else target.exact_core
        if form == "asm":
            return ".ptx", about + emit_ptx(sources, core)
        with optimised(sources, core) as module:
            return ".ll", about + str(module)

    def fallbacks(self, workload: Workload, schedule: Knobs, target: GpuTarget) -> list[Knobs]:
        """No kernel of this backend has run on a GPU. An older one uses fewer of the newest instructions."""
        older = getattr(self.space(workload, target, 1).menu, "older", lambda _: None)(schedule)
        return [older, *self.fallbacks(workload, older, target)] if older else []

    def device(self, target: GpuTarget) -> "CudaDevice":
        try:
            gpu = open_gpu()
        except TargetError as error:
            raise TargetError(f"this machine cannot run code for {target}: {error}") from None
        if not _can_run(gpu, target):
            remedy = f"use --target {best}" if (best := best_target(gpu)) else f"the oldest target is {GPUS[0]}"
            raise TargetError(f"this machine's {gpu.name} (sm_{gpu.capability}) cannot run code for {target}; {remedy}")
        return CudaDevice(target, gpu)

    def _family(self, workload: Workload) -> GpuFamily:
        if not (family := family_of(workload, self.families)):
            raise UnsupportedError(f"{workload} compiles for CPUs only")
        return family


def best_target(gpu: Gpu) -> GpuTarget | None:
    """The newest target of which a GPU runs every kernel. Only sm_90 itself runs those with warp groups."""
    runnable = (each for each in reversed(GPUS) if _can_run(gpu, each))
    return next((x for x in runnable if not x.has_warp_groups or x.capability == gpu.capability), None)


def _can_run(gpu: Gpu, target: GpuTarget) -> bool:
    return target.capability <= gpu.capability and target.shared_bytes <= gpu.shared_bytes


def _launch(name: str, step: LaunchStep, plan: GpuPlan, operands: Sequence[Operand]) -> Launch:
    launch = Launch(name, step.blocks, step.threads, step.shared_bytes)
    if not isinstance(step, GroupStep):
        return launch
    maps = tuple(_tensor_map(feed, operands) for feed in (step.a, step.b))
    return replace(launch, resident=resident_blocks(plan.target, step, register_limit(step.threads)), maps=maps)


def _tensor_map(feed: BoxFeed, operands: Sequence[Operand]) -> TensorMap:
    """A constant that was packed for the product is passed in its original's place."""
    source = feed.source
    argument = operands.index(source.stage.source if source.stage else source.element.operand)
    sizes, strides = zip(*feed.dimensions, strict=True)
    box = *feed.box, *[1] * len(feed.batch)
    return TensorMap(argument, feed.start, feed.size, sizes, strides[1:], box, feed.swizzle)


def _about(comment: str, workload: Workload, schedule: Knobs, target: GpuTarget, artifact: Artifact) -> str:
    """One line that tells a reader, or another host program, what the code is and how to launch it."""
    about = {"workload": str(workload), "target": target.name, "schedule": schedule.knobs()}
    calling = {"workspace_bytes": artifact.workspace_bytes, "launches": list(map(asdict, artifact.launches))}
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

    def load(self, artifact: Artifact) -> Callable[..., None]:
        """The result also takes a stream, after the addresses."""
        module = self.gpu.load(artifact.code)
        functions = []
        for each in artifact.launches:
            blocks = min(each.blocks, each.resident * self.gpu.units or each.blocks)
            functions.append(GpuFunction(module, each.name, blocks, each.threads, each.shared_bytes, each.maps))

        def run(addresses: Sequence[int], stream: Any = self.gpu.stream) -> None:
            for function in functions:
                function(addresses, stream)

        return run

    def timer(self, executable: Executable, arguments: ArrayLike, keep: Any = None) -> Timer:
        return GraphTimer(self.gpu, executable, arguments, keep)

    def anchor(self, threads: int) -> Timer:
        launch = Launch(ANCHOR, 4 * self.gpu.units, ANCHOR_THREADS)
        ptx = emit_ptx([str(generate_anchor(self.target, ANCHOR))], self.target.core)
        zeros = self.allocate(4 * launch.blocks * launch.threads)
        return self.timer(self.load(Artifact(ptx.encode(), launches=(launch,))), [[zeros.address]], zeros)
