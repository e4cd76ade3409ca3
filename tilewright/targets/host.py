"""Detecting the processor that this process runs on."""

import ctypes
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.ir.errors import TargetError

from .catalog import AARCH64, AMX, ARCHITECTURES, describe, usual_features
from .instructions import SCALABLE_WIDTHS
from .target import Caches, CpuTarget

_LINUX_ARM_FLAGS = {"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
_PR_SVE_GET_VL, _PR_SVE_VL_LEN_MASK = 51, 0xFFFF


@cache
def host_target() -> CpuTarget:
    triple = llvm.get_process_triple()
    machine = triple.partition("-")[0].replace("arm64", "aarch64")
    if machine not in ARCHITECTURES or sys.platform == "win32":
        raise TargetError(f"Tilewright runs on Unix systems on x86-64 or AArch64, not on {triple}")
    architecture = ARCHITECTURES[machine]
    if architecture is AARCH64 and sys.platform == "darwin":
        features = set(usual_features(architecture, llvm.get_host_cpu_name()))
    elif architecture is AARCH64:
        flags = _cpuinfo("Features").split()
        features = {"neon", *(name for flag, name in _LINUX_ARM_FLAGS.items() if flag in flags)}
    else:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    target = describe(architecture, llvm.get_host_cpu_name(), frozenset(features))
    caches = read_caches(Path("/sys/devices/system/cpu/cpu0/cache"), target.caches)
    if sys.platform != "linux":
        return replace(target, caches=caches, triple=triple, extensions=frozenset(), scalable_bits=0)
    bits = _scalable_bits() if architecture is AARCH64 else 0
    return replace(
        target, caches=caches, triple=architecture.linux_triple, extensions=AMX & features, scalable_bits=bits
    )


def _scalable_bits() -> int:
    """The width of this thread's SVE vectors, or 0 if it has none that we generate code for."""
    answer = ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)
    bits: int = 8 * (answer & _PR_SVE_VL_LEN_MASK)
    return bits if bits in SCALABLE_WIDTHS else 0


def processor_name() -> str:
    return _cpuinfo("model name") or str(llvm.get_host_cpu_name())


def read_caches(folder: Path, fallback: Caches) -> Caches:
    """Read cache sizes from Linux's description of one core. Virtual machines often omit levels, hence `fallback`."""
    sizes = {}
    for entry in folder.glob("index*"):
        try:
            level, kind, size = ((entry / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and (kib := int(size.removesuffix("K"))):
                sizes[f"l{level}"] = 1024 * kib
        except (OSError, ValueError):
            continue
    return Caches(*(sizes.get(level, getattr(fallback, level)) for level in ("l1", "l2", "l3")))


def _cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    if not path.exists():
        return ""
    for line in path.read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() == field:
            return value.strip()
    return ""
