"""Checks that say what the machine has."""

import platform
from importlib import metadata

from .report import Finding

_OLDEST_LLVM = 22
_PACKAGES = ("llvmlite", "numpy", "cuda-bindings", "cuda-core", "cuda-pathfinder", "optuna", "platformdirs", "torch")


def packages() -> Finding:
    def version(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "absent"

    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _PACKAGES)]
    return Finding(", ".join(versions))


def gpu(target: str | None) -> Finding:
    """Its value is the name of the target to check: the given one, or the newest that the GPU runs."""
    from tilewright.backends.registry import device_for, runs_here
    from tilewright.runtime.cuda import open_gpu
    from tilewright.targets.gpus import GPUS
    from tilewright.targets.lookup import resolve_target

    card = open_gpu()
    chosen = resolve_target(target) if target else next(filter(runs_here, reversed(GPUS)), GPUS[0])
    device_for(chosen)
    version = card.call("cuDriverGetVersion")
    driver = f"a driver for CUDA {version // 1000}.{version % 1000 // 10}"
    summary = f"{card.name}, sm_{card.capability}, {card.units} multiprocessors, {driver}; checked as {chosen}"
    return Finding(summary, value=chosen.name)


def llvm() -> Finding:
    from llvmlite.binding import llvm_version_info

    version = ".".join(map(str, llvm_version_info))
    if llvm_version_info[0] < _OLDEST_LLVM:
        return Finding(f"{version} is too old, so kernels will fail; bring the kit of `make gpu-kit`", "FAILED")
    return Finding(version)


def libdevice() -> Finding:
    from tilewright.codegen.gpu.ptx import find_libdevice

    path = find_libdevice()
    return Finding(str(path)) if path else Finding("it was not found; set CUDA_HOME", "FAILED")


def cublas() -> Finding:
    from tilewright.experiments.device_contest import open_cublas

    library = open_cublas()
    return Finding(str(library._name)) if library else Finding("it was not found; set CUDA_HOME", "FAILED")
