"""Vector units and their multiply-accumulate instructions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instruction:
    """`sum += a * b` on floating-point vectors of one width, lane by lane."""

    name: str
    bits: int
    features: frozenset[str]
    fused: bool = True
    """One rounding and no temporary register; otherwise a multiplication, then an addition."""


@dataclass(frozen=True)
class VectorUnit:
    name: str
    features: frozenset[str]
    registers: int
    masked_loads: bool = False
    masked_stores: bool = False
    """Whether a masked store is fast. AVX has one, but AMD's processors run it from microcode."""
    constraint: str = "x"
    """What inline assembly calls its registers."""
    llvm_options: tuple[str, ...] = ()
    """LLVM features that steer its code generator, and ask nothing of the hardware."""


def _needs(features: str) -> frozenset[str]:
    return frozenset(features.split())


# In both tables, the first row that a target has the features for is the one to use.
VECTOR_UNITS = (
    VectorUnit("AVX-512", _needs("avx512f avx512vl"), 32, masked_loads=True, masked_stores=True, constraint="v"),
    VectorUnit("AVX2", _needs("avx2"), 16, masked_loads=True),
    VectorUnit("AVX", _needs("avx"), 16, masked_loads=True),
    VectorUnit("SSE", _needs("sse2"), 16),
    VectorUnit("NEON", _needs("neon"), 32, constraint="w", llvm_options=("disable-latency-sched-heuristic",)),
)

INSTRUCTIONS = (
    Instruction("vfmadd.zmm", 512, _needs("avx512f avx512vl")),
    Instruction("vfmadd.ymm", 256, _needs("fma")),
    Instruction("vfmadd.xmm", 128, _needs("fma")),
    Instruction("vmul+vadd.ymm", 256, _needs("avx"), fused=False),
    Instruction("mul+add.xmm", 128, _needs("sse2"), fused=False),
    Instruction("fmla", 128, _needs("neon")),
)
