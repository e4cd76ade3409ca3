"""The processors that Tilewright knows by name, and the spelling of targets.

A target is `ARCHITECTURE-CPU`, then `+FEATURE` or `+no-FEATURE` wherever it differs from this table.
Names are stored in tuning databases, so a row's features never change. `+sveBITS` and `+no-sve` give an ARM processor
other SVE vectors than its row's. No machine detects itself by such a name.
"""

from dataclasses import dataclass, replace

from tilewright.ir.errors import TargetError, quote

from .instructions import INSTRUCTIONS, SCALABLE_WIDTHS, VECTOR_UNITS
from .target import Architecture, Caches, CpuTarget

_SSE2 = "sse2"
_SSE4 = f"{_SSE2} sse4.2"
_AVX = f"{_SSE4} avx"
_AVX2 = f"{_AVX} f16c fma avx2"
_AVX512 = f"{_AVX2} avx512f avx512vl avx512bw avx512dq"
_VNNI = f"{_AVX512} avx512vnni"
_ALL_X86 = f"{_VNNI} avx512bf16 avxvnni"
AMX = frozenset({"amx-tile", "amx-bf16", "amx-int8"})
_ALL_ARM = "neon dotprod i8mm bf16"
_SCALABLE_SPELLINGS = {"no-sve": 0} | {f"sve{bits}": bits for bits in SCALABLE_WIDTHS}
_MACOS = "arm64-apple-macosx11.0.0"

_TABLES = VECTOR_UNITS, INSTRUCTIONS
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_HWCAPS = ("dotprod", _AT_HWCAP, 20), ("i8mm", _AT_HWCAP2, 13), ("bf16", _AT_HWCAP2, 14)

# Each architecture's first feature is always present, so a target's name cannot remove it.
X86_64 = Architecture("x86_64", "x86-64", tuple(_ALL_X86.split()), *_TABLES, ("llvm.x86.sse2.pause", ()))
AARCH64 = Architecture(
    "aarch64", "generic", tuple(_ALL_ARM.split()), *_TABLES, ("llvm.aarch64.isb", (15,)), _ARM_HWCAPS
)
ARCHITECTURES = {architecture.name: architecture for architecture in (X86_64, AARCH64)}


@dataclass(frozen=True)
class _Processor:
    features: str
    cache_kib: tuple[int, int, int]
    llvm_name: str | None = None
    triple: str | None = None
    """LLVM's triple, for a processor whose usual system is not Linux."""
    extensions: frozenset[str] = frozenset()
    scalable_bits: int = 0


_PROCESSORS = {
    "x86_64-generic": _Processor(_SSE2, (32, 256, 8192)),
    "x86_64-v2": _Processor(_SSE4, (32, 256, 8192), "generic"),
    "x86_64-v3": _Processor(_AVX2, (32, 256, 8192), "generic"),
    "x86_64-v4": _Processor(_AVX512, (32, 1024, 32768), "generic"),
    "x86_64-sandybridge": _Processor(_AVX, (32, 256, 8192)),
    "x86_64-haswell": _Processor(_AVX2, (32, 256, 8192)),
    "x86_64-broadwell": _Processor(_AVX2, (32, 256, 8192)),
    "x86_64-skylake": _Processor(_AVX2, (32, 256, 8192)),
    "x86_64-alderlake": _Processor(f"{_AVX2} avxvnni", (48, 1280, 24576)),
    "x86_64-skylake-avx512": _Processor(_AVX512, (32, 1024, 32768)),
    "x86_64-sierraforest": _Processor(f"{_AVX2} avxvnni", (32, 4096, 65536)),
    "x86_64-cascadelake": _Processor(_VNNI, (32, 1024, 32768)),
    "x86_64-cooperlake": _Processor(f"{_VNNI} avx512bf16", (32, 1024, 32768)),
    "x86_64-icelake-server": _Processor(_VNNI, (48, 1280, 49152)),
    "x86_64-sapphirerapids": _Processor(_ALL_X86, (48, 2048, 65536), extensions=AMX),
    "x86_64-emeraldrapids": _Processor(_ALL_X86, (48, 2048, 65536), extensions=AMX),
    "x86_64-graniterapids": _Processor(_ALL_X86, (48, 2048, 65536), extensions=AMX),
    "x86_64-znver1": _Processor(_AVX2, (32, 512, 8192)),
    "x86_64-znver2": _Processor(_AVX2, (32, 512, 16384)),
    "x86_64-znver3": _Processor(_AVX2, (32, 512, 32768)),
    "x86_64-znver4": _Processor(f"{_VNNI} avx512bf16", (32, 1024, 32768)),
    "x86_64-znver5": _Processor(_ALL_X86, (48, 1024, 32768)),
    "aarch64-generic": _Processor("neon", (32, 512, 4096)),
    "aarch64-cortex-a72": _Processor("neon", (32, 512, 2048)),
    "aarch64-cortex-a76": _Processor("neon dotprod", (64, 512, 2048)),
    "aarch64-neoverse-n1": _Processor("neon dotprod", (64, 1024, 32768)),
    "aarch64-neoverse-n2": _Processor(_ALL_ARM, (64, 1024, 32768), scalable_bits=128),
    "aarch64-neoverse-v1": _Processor(_ALL_ARM, (64, 1024, 32768), scalable_bits=256),
    "aarch64-neoverse-v2": _Processor(_ALL_ARM, (64, 2048, 32768), scalable_bits=128),
    "aarch64-neoverse-v3": _Processor(_ALL_ARM, (64, 2048, 32768), scalable_bits=128),
    "aarch64-ampere1": _Processor(_ALL_ARM, (64, 2048, 65536)),
    # Apple's second level is shared by a cluster of cores, and a core's part of it is given here.
    "aarch64-apple-m1": _Processor("neon dotprod", (128, 3072, 12288), triple=_MACOS),
    "aarch64-apple-m2": _Processor(_ALL_ARM, (128, 4096, 16384), triple=_MACOS),
    "aarch64-apple-m3": _Processor(_ALL_ARM, (128, 4096, 16384), triple=_MACOS),
    "aarch64-apple-m4": _Processor(_ALL_ARM, (128, 4096, 16384), triple=_MACOS),
}

TARGET_NAMES = tuple(_PROCESSORS)


def usual_features(architecture: Architecture, cpu: str) -> frozenset[str]:
    processor = _PROCESSORS.get(f"{architecture.name}-{cpu}", _PROCESSORS[f"{architecture.name}-generic"])
    return frozenset(processor.features.split())


def describe(architecture: Architecture, cpu: str, features: frozenset[str]) -> CpuTarget:
    """Return the target for a processor with these features. An unknown processor counts as `generic`."""
    if f"{architecture.name}-{cpu}" not in _PROCESSORS:
        cpu = "generic"
    name = f"{architecture.name}-{cpu}"
    processor = _PROCESSORS[name]
    for feature in architecture.features:
        if (feature in features) != (feature in processor.features.split()):
            name += f"+{feature}" if feature in features else f"+no-{feature}"
    return CpuTarget(
        name,
        Caches(*(1024 * size for size in processor.cache_kib)),
        architecture,
        processor.llvm_name or cpu,
        features.intersection(architecture.features),
        processor.triple or architecture.linux_triple,
        processor.extensions,
        processor.scalable_bits,
    )


def parse_target(name: str) -> CpuTarget:
    base, *changes = name.strip().lower().split("+")
    if base not in _PROCESSORS:
        raise TargetError(f"unknown target {quote(name)}; `tilewright targets` lists the known ones")
    architecture_name, _, cpu = base.partition("-")
    architecture = ARCHITECTURES[architecture_name]
    features = frozenset(_PROCESSORS[base].features.split())
    widths = _SCALABLE_SPELLINGS if architecture is AARCH64 and not _PROCESSORS[base].triple else {}
    for change in (each for each in changes if each not in widths):
        feature = change.removeprefix("no-")
        if feature not in architecture.features[1:]:
            optional = ", ".join([*architecture.features[1:], *widths])
            raise TargetError(f"unknown feature {quote(change)} in target {quote(name)}; use {optional}")
        is_removed = change.startswith("no-")
        features = features - {feature} if is_removed else features | {feature}
    target = describe(architecture, cpu, features)
    for change in [each for each in changes if each in widths][-1:]:
        if widths[change] != target.scalable_bits:
            target = replace(target, name=f"{target.name}+{change}", scalable_bits=widths[change])
    return target
