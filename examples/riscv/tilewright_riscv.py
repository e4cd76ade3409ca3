"""RISC-V with its vector extension. LLVM knows the processor, so a description is all that it takes."""

from tilewright.backends import Architecture, Caches, CpuTarget, VectorUnit, portable_instructions

VECTORS = frozenset({"v"})
AT_HWCAP = 16

RISCV64 = Architecture(
    name="riscv64",
    baseline_cpu="generic-rv64",
    features=("v",),
    # The 32nd register holds masks.
    units=(VectorUnit("RVV", VECTORS, registers=31),),
    instructions=portable_instructions("v", widths=[128]),
    hwcaps=(("v", AT_HWCAP, ord("V") - ord("A")),),
    baseline_features=("m", "a", "f", "d", "c"),
    abi="lp64d",
)

TARGET = CpuTarget(
    name="riscv64-rvv",
    caches=Caches(32 << 10, 512 << 10, 4 << 20),
    architecture=RISCV64,
    cpu="generic-rv64",
    features=VECTORS,
    triple="riscv64-unknown-linux-gnu",
)
