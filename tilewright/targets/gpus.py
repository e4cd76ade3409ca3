"""NVIDIA's GPUs. A target stands for a compute capability, with the sizes of its most common data-centre card."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from tilewright.ir.dtypes import BF16, F16, F32, INT8

from .instructions import VectorUnit
from .target import Architecture, Caches, CpuTarget, Target

WARP = 32
WARP_GROUP = 4 * WARP
BLOCK_THREADS = 1024
THREAD_REGISTERS = 255
UNIT_REGISTERS = 65536
ALIGNMENT = 16
"""Every array that a kernel is given is aligned to this many bytes, which is also the size of the widest copy."""

TENSOR_INSTRUCTIONS = {
    F32: "m16n8k8.row.col.tf32",
    BF16: "m16n8k16.row.col.bf16",
    F16: "m16n8k16.row.col.f32.f32",
    INT8: "m16n8k32.row.col.s8",
}
"""LLVM's names for `mma.sync`, in which a warp multiplies 16 rows by 8 columns."""
GROUP_INSTRUCTIONS = {BF16: "k16.f32.bf16.bf16", F16: "k16.f32.f16.f16", INT8: "k32.s32.s8.s8"}
"""How PTX's names for `wgmma.mma_async` end. A warp group multiplies `GROUP_ROWS` rows by up to 256 columns."""
GROUP_ROWS = 64
TENSOR_DEPTH = 32
"""The bytes along k that one instruction of either kind takes."""


@dataclass(frozen=True)
class GpuTarget(Target):
    """An NVIDIA GPU. A *unit* is one of its streaming multiprocessors."""

    backend: ClassVar[str] = "cuda"

    capability: int
    units: int
    unit_threads: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""
    lanes: int
    """How many f32 multiply-adds one unit does in a cycle."""

    @property
    def has_warp_groups(self) -> bool:
        """Whether it has `wgmma`. No later capability does, so code that uses it is for `exact_core`."""
        return self.capability == 90

    @cached_property
    def core(self) -> CpuTarget:
        """One of the GPU's threads, described as a processor so that the CPU's emitters can generate code for it."""
        name = f"sm_{self.capability}"
        thread = VectorUnit("PTX", frozenset(), THREAD_REGISTERS)
        architecture = Architecture("nvptx64", name, (), (thread,), ())
        return CpuTarget(self.name, self.caches, architecture, name, frozenset({"ptx78"}), "nvptx64-nvidia-cuda")

    @cached_property
    def exact_core(self) -> CpuTarget:
        """The same with the instructions that only this capability has. No other GPU loads its code."""
        return replace(self.core, cpu=f"{self.core.cpu}a", features=self.core.features | {"ptx80"})


def _gpu(capability: int, units: int, threads: int, shared_kib: int, l2_mib: int, lanes: int) -> GpuTarget:
    caches = Caches(shared_kib << 10, l2_mib << 20, l2_mib << 20)
    return GpuTarget(f"cuda-sm_{capability}", caches, capability, units, threads, shared_kib << 10, lanes)


GPUS = (
    _gpu(80, 108, 2048, 163, 40, 64),  # A100
    _gpu(86, 72, 1536, 99, 6, 128),  # A10
    _gpu(89, 142, 1536, 99, 96, 128),  # L40S
    _gpu(90, 132, 2048, 227, 50, 128),  # H100
)
